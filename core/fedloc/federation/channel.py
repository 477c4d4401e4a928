"""The channel model of the paper's §III-C: how many bits a round may carry each way."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from fedloc.errors import InvalidDataError
from fedloc.storage.serialization import Key, Range

_MIN_SNR_DB = -30
_MAX_SNR_DB = 100


def compute_uplink_capacity_bits(channel_uses: float, client_count: int, snr: float) -> int:
    """Return B_U = (T_U / C) · log2(1 + C · |h|² · P_U), where `snr` is |h|² · P_U as a ratio."""
    return int(channel_uses / client_count * math.log2(1 + client_count * snr))


def compute_downlink_capacity_bits(channel_uses: float, snrs: Iterable[float]) -> int:
    """Return B_D, the min over devices of T_D · log2(1 + |g|² · P_D). `snrs` are |g|² · P_D."""
    return int(channel_uses * math.log2(1 + min(snrs)))


@dataclass(frozen=True, kw_only=True)
class Channel:
    """The `[channel]` table of the coordinator's config file; see docs/reference/settings.md."""

    bandwidth_hz: Annotated[float, Key("bandwidth_hz"), Range(1, 1e12)] = 1e6
    uplink_airtime_s: Annotated[float, Key("uplink_airtime_s"), Range(1e-6, 1e6)] = 0.2
    downlink_airtime_s: Annotated[float, Key("downlink_airtime_s"), Range(1e-6, 1e6)] = 0.5
    snr_db: Annotated[float, Key("snr_db"), Range(_MIN_SNR_DB, _MAX_SNR_DB)] = 20.0
    max_snr_db: Annotated[float, Key("max_snr_db"), Range(_MIN_SNR_DB, _MAX_SNR_DB)] = 30.0
    downlink_gain_db: Annotated[float, Key("downlink_gain_db"), Range(-60, 60)] = 10.0
    noise_dbm: Annotated[float, Key("noise_dbm"), Range(-130, -30)] = -92.0
    fading: Annotated[Literal["rayleigh", "none"], Key("fading")] = "rayleigh"
    device_snr_db: Annotated[Mapping[str, float], Key("device_snr_db")] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        for device, snr_db in self.device_snr_db.items():
            if not _MIN_SNR_DB <= snr_db <= _MAX_SNR_DB:
                raise InvalidDataError(
                    f"device_snr_db must be from {_MIN_SNR_DB} to {_MAX_SNR_DB}, "
                    f"but {device} has {snr_db:g}"
                )

    def compute_link_snr(self, device: str, measured_dbm: int | None) -> float:
        """Return the uplink SNR of `device` as a ratio.

        The device reports `measured_dbm` itself, so the result is capped at its `device_snr_db`
        entry, or else at `max_snr_db`.
        """
        configured_db = self.device_snr_db.get(device)
        if measured_dbm is None:
            snr_db = self.snr_db if configured_db is None else configured_db
        else:
            max_db = self.max_snr_db if configured_db is None else configured_db
            snr_db = min(measured_dbm - self.noise_dbm, max_db)
        return float(10 ** (snr_db / 10))

    def compute_uplink_bits(self, snr: float, client_count: int) -> int:
        channel_uses = self.bandwidth_hz * self.uplink_airtime_s
        return compute_uplink_capacity_bits(channel_uses, client_count, snr)

    def compute_downlink_bits(self, uplink_snrs: Iterable[float]) -> int:
        """Return B_D for reciprocal links, with `downlink_gain_db` more power than a device has."""
        gain = 10 ** (self.downlink_gain_db / 10)
        channel_uses = self.bandwidth_hz * self.downlink_airtime_s
        return compute_downlink_capacity_bits(channel_uses, (snr * gain for snr in uplink_snrs))
