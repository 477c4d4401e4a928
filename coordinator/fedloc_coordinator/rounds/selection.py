"""Selects a round's devices, and computes the budgets that the channel allows them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_high

from fedloc.federation.uplink import MIN_BUDGET_BITS
from fedloc_coordinator.config import CoordinatorConfig, FederationSettings
from fedloc_coordinator.rounds.device_registry import DeviceRecord

_ANNOUNCEMENT_BYTES = 560
_INVITATION_BYTES = 12
_MIN_PATCH_BYTES = 200
_MIN_BROADCAST_FRACTION = 0.5
_MIN_MEDIAN_FRACTION = 0.25
"""A link is faded if it carries less than these fractions of the broadcast and of the median."""
_OVERDUE_ROUNDS = 5
_ARRIVAL_WAIT_S = 1.0
_NEW_DATA_PRIORITY = 3


@dataclass(frozen=True)
class Cohort:
    budgets: Mapping[str, int]
    """The uplink bits of each invited device."""
    downlink_bits: int


def compute_announcement_bytes(device_count: int) -> int:
    """Return an upper bound on an announcement's size, without its patch and the device names."""
    return _ANNOUNCEMENT_BYTES + _INVITATION_BYTES * device_count


def has_enough_devices(
    eligible_count: int,
    needs_min_clients: bool,
    since_arrival_s: float,
    settings: FederationSettings,
) -> bool:
    """The first round of a run `needs_min_clients`. Later ones wait for a quorum of that.

    If `min_clients` is 1, the first also waits `_ARRIVAL_WAIT_S` for devices starting together.
    """
    if not needs_min_clients:
        return eligible_count >= settings.min_clients * settings.quorum
    has_waited = settings.min_clients > 1 or since_arrival_s >= _ARRIVAL_WAIT_S
    return eligible_count >= settings.min_clients and has_waited


def select_cohort(
    devices: Mapping[str, DeviceRecord],
    snrs: Mapping[str, float],
    round_number: int,
    broadcast_bits: int,
    config: CoordinatorConfig,
    overhead_bits: int = 0,
) -> Cohort:
    """Select from the devices in `snrs`, favouring good links, new data and long waits.

    The worst selected link sets B_D, so a device too faded to receive half of `broadcast_bits` is
    skipped until it is overdue. Waiting raises priority without bound, so no device starves unless
    the channel cannot carry its smallest update plus `overhead_bits` even with no other device.
    """
    channel = config.channel
    federation = config.federation
    waited_rounds = {device: round_number - devices[device].last_invited for device in snrs}

    def compute_priority(device: str) -> float:
        record = devices[device]
        data_factor = _NEW_DATA_PRIORITY if record.revision != record.learned_revision else 1
        return waited_rounds[device] * data_factor * (1 + math.log2(1 + snrs[device]))

    def is_feasible(min_snr: float, client_count: int, name_bytes: int) -> bool:
        min_bytes = 2 * (compute_announcement_bytes(client_count) + name_bytes) + _MIN_PATCH_BYTES
        return (
            channel.compute_uplink_bits(min_snr, client_count) >= MIN_BUDGET_BITS + overhead_bits
            and channel.compute_downlink_bits([min_snr]) >= 8 * min_bytes
        )

    ranked = sorted(snrs, key=lambda device: (-compute_priority(device), device))
    reachable = [device for device in ranked if is_feasible(snrs[device], 1, len(device))]
    if not reachable:
        return Cohort({}, 0)
    downlink_bits = {device: channel.compute_downlink_bits([snrs[device]]) for device in reachable}
    min_bits = min(
        _MIN_BROADCAST_FRACTION * broadcast_bits,
        _MIN_MEDIAN_FRACTION * median_high(downlink_bits.values()),
    )
    faded = {
        device
        for device in reachable
        if downlink_bits[device] < min_bits and waited_rounds[device] <= _OVERDUE_ROUNDS
    }
    max_count = min(
        federation.max_clients, max(federation.min_clients, len(reachable) - len(faded))
    )

    selected: list[str] = []
    min_snr = math.inf
    name_bytes = 0
    for device in sorted(reachable, key=lambda device: device in faded):
        snr = min(min_snr, snrs[device])
        if len(selected) < max_count and is_feasible(
            snr, len(selected) + 1, name_bytes + len(device)
        ):
            selected.append(device)
            min_snr = snr
            name_bytes += len(device)
    budgets = {}
    for device in sorted(selected):
        capacity_bits = channel.compute_uplink_bits(snrs[device], len(selected))
        budgets[device] = min(capacity_bits, federation.uplink_bits or capacity_bits)
    return Cohort(budgets, channel.compute_downlink_bits([min_snr]))
