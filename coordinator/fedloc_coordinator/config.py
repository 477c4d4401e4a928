"""The coordinator's config file: the channel, and the settings of federation."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from fedloc.federation.channel import Channel
from fedloc.federation.downlink import TrainConfig
from fedloc.federation.uplink import MIN_BUDGET_BITS
from fedloc.storage.serialization import Key, Range
from fedloc.storage.settings import load_settings, merge_settings
from fedloc.training.presets import PRESETS

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class FederationSettings(TrainConfig):
    """The `[federation]` table, including `TrainConfig`; see docs/reference/settings.md."""

    decay: Annotated[bool, Key("decay")] = True
    momentum: Annotated[float, Key("momentum"), Range(0, 0.99)] = 0.5
    safeguards: Annotated[bool, Key("safeguards")] = True
    max_rounds: Annotated[int, Key("max_rounds"), Range(1, 1e6)] = 60
    patience_rounds: Annotated[int, Key("patience_rounds"), Range(1, 1e6)] = 20
    min_clients: Annotated[int, Key("min_clients"), Range(1, 1e6)] = 1
    quorum: Annotated[float, Key("quorum"), Range(0, 1)] = 0.5
    max_clients: Annotated[int, Key("max_clients"), Range(1, 10_000)] = 100
    deadline_s: Annotated[float, Key("deadline_s"), Range(0.01, 1e6)] = 30.0
    uplink_bits: Annotated[int | None, Key("uplink_bits"), Range(MIN_BUDGET_BITS, 1e12)] = None
    broadcast_share: Annotated[float, Key("broadcast_share"), Range(1e-4, 2)] = 0.01
    max_new_rows: Annotated[int, Key("max_new_rows"), Range(0, 100_000)] = 3000


@dataclass(frozen=True)
class HistorySettings:
    """The `[history]` table."""

    days: Annotated[float, Key("days"), Range(1e-5, 3660)] = 30.0
    """The retention period of published fixes."""
    max_megabytes: Annotated[float, Key("max_megabytes"), Range(1, 1e7)] = 40_000.0
    """The size limit of fixes.db. The default holds 30 days of 1,000 devices at a fix in 5 s."""

    @property
    def retention_s(self) -> float:
        return 86_400 * self.days

    @property
    def max_bytes(self) -> float:
        return 1e6 * self.max_megabytes


@dataclass(frozen=True)
class CoordinatorConfig:
    channel: Annotated[Channel, Key("channel")] = field(default_factory=Channel)
    federation: Annotated[FederationSettings, Key("federation")] = field(
        default_factory=FederationSettings
    )
    history: Annotated[HistorySettings, Key("history")] = field(default_factory=HistorySettings)


def load_config(
    path: Path | None,
    preset: str = "default",
    *,
    min_clients: int | None = None,
    uplink_bits: int | None = None,
) -> CoordinatorConfig:
    """Return the settings of `preset`, overridden by the file at `path` and then by the flags."""
    config = load_settings(
        merge_settings(CoordinatorConfig(), PRESETS[preset].federation, preset), path
    )
    flags = {"min_clients": min_clients, "uplink_bits": uplink_bits}
    overrides = {key: value for key, value in flags.items() if value is not None}
    config = merge_settings(config, {"federation": overrides}, "Options")
    federation = config.federation
    if federation.uplink_bits and not federation.decay and not federation.momentum:
        log.warning(
            "The paper's settings expect whole updates, and learn very slowly from ones cut to %s "
            "bits. Leave out --uplink-bits, or use the default preset, which is made for a budget.",
            f"{federation.uplink_bits:,}",
        )
    return config
