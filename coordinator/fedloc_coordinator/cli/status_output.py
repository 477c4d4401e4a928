"""The text output of `coordinator status`."""

from fedloc.terminal import print_table, to_printable
from fedloc_coordinator.monitoring.alerts import format_names
from fedloc_coordinator.monitoring.device_status import DeviceStatus
from fedloc_coordinator.monitoring.status import FleetStatus
from fedloc_coordinator.rounds.device_registry import DIGEST_PREFIX_LENGTH

_MAX_ROWS = 10
_AGE_UNITS_S = {"d": 86_400, "h": 3600, "min": 60}


def print_status(status: FleetStatus) -> None:
    print(f"Site {status.site_id}: round {status.round}, {status.activity}.")
    rollback_suffix = f" (version {status.rolled_back_to} again)" if status.rolled_back_to else ""
    digest_prefix = status.model_digest[:DIGEST_PREFIX_LENGTH]
    print(f"Model version {status.model_version}{rollback_suffix}, hash {digest_prefix}.\n")
    print_table(
        ["Device", "Last seen", "Model", "Round", "Budget (bits)", "Used (bits)", "Rejections"],
        map(_build_device_row, status.devices),
    )
    print()
    lines = [str(summary) for summary in status.history[-_MAX_ROWS:]]
    lines += [
        f"Rejected in round {entry.round}, {entry.kind} from {entry.device}: {entry.rejection}."
        for entry in status.rejections[-_MAX_ROWS:]
    ]
    if status.new_aps:
        lines.append(f"New APs: {format_names(status.new_aps)}")
    for line in (*lines, *status.remarks, *status.alert_messages):
        print(to_printable(line))


def format_age(age_s: float | None) -> str:
    """Return a text such as "3 min ago", in the largest unit that gives at least 2."""
    if age_s is None:
        return "never"
    for unit, unit_s in _AGE_UNITS_S.items():
        if age_s >= 2 * unit_s:
            return f"{age_s / unit_s:.0f} {unit} ago"
    return f"{age_s:.0f} s ago"


def _build_device_row(device: DeviceStatus) -> list[object]:
    return [
        f"{device.id} (revoked)" if device.revoked else device.id,
        format_age(device.last_seen_s),
        device.model_version,
        device.round,
        device.budget_bits,
        device.used_bits,
        device.rejection_count,
    ]
