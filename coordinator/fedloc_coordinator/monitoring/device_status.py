"""The status of each device, from the message log, the registry and its last fix."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from fedloc.errors import FedlocError
from fedloc.storage.serialization import Key
from fedloc_coordinator.pki.registry import MemberRegistry
from fedloc_coordinator.rounds.device_registry import DIGEST_PREFIX_LENGTH
from fedloc_coordinator.rounds.message_log import MessageLogEntry
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.storage.store import Presence
from fedloc_coordinator.tracking.history import FixHistory

_UNENROLLED_DEVICE_EXPIRY_S = 30 * 24 * 3600


@dataclass(frozen=True)
class DeviceStatus:
    id: Annotated[str, Key("id")]
    last_seen_s: Annotated[float | None, Key("last_seen_s")]
    """The age of the device's last message, or None if it has never connected."""
    model_version: Annotated[int | None, Key("model_version")]
    round: Annotated[int | None, Key("round")]
    """The last round in which it sent an update or a report."""
    budget_bits: Annotated[int | None, Key("budget_bits")]
    used_bits: Annotated[int | None, Key("used_bits")]
    """The total size of its update and report in `round`."""
    rejection_count: Annotated[int, Key("refusals")]
    revoked: Annotated[bool, Key("revoked")]
    certificate_expires: Annotated[str | None, Key("certificate_expires")]

    @property
    def is_monitored(self) -> bool:
        """False for a device that is revoked, or was never enrolled and has long been offline."""
        is_enrolled = self.certificate_expires is not None
        is_recent = (self.last_seen_s or 0) < _UNENROLLED_DEVICE_EXPIRY_S
        return not self.revoked and (is_enrolled or is_recent)

    def is_offline(self, timeout_s: float) -> bool:
        return self.last_seen_s is None or self.last_seen_s > timeout_s


@dataclass(frozen=True)
class LastFix:
    age_s: float
    """By the history's clock, which can differ from the system's."""
    model_version: int | None


def load_last_fixes(state_directory: Path) -> dict[str, LastFix]:
    """Return the last fix of each device, or none if the history is missing or unreadable."""
    if CoordinatorDirectory(state_directory).fix_database.exists():
        with suppress(FedlocError):  # the service raises its own alert for this
            history = FixHistory(state_directory)
            now_s = history.get_time_s()
            return {
                fix["device"]: LastFix(now_s - fix["timestamp"], fix["model_version"])
                for fix in history.load_latest_fixes()
            }
    return {}


def build_device_statuses(
    presence_by_device: Mapping[str, Presence],
    registry: MemberRegistry | None,
    message_log: Sequence[MessageLogEntry],
    digests: Mapping[int, str],
    last_fixes: Mapping[str, LastFix],
    now_s: float,
) -> list[DeviceStatus]:
    """Return the status of each device that is enrolled or has connected, sorted by ID."""
    versions = {digest[:DIGEST_PREFIX_LENGTH]: version for version, digest in digests.items()}
    all_members = registry.members if registry else ()
    members = {member.name: member for member in all_members if member.role == "device"}
    usage_by_device = _sum_last_round_usage(message_log)
    rejection_counts = Counter(entry.device for entry in message_log if entry.rejection)
    statuses = []
    for device_id in sorted({*presence_by_device, *members}):
        seen_at_s = None
        version = None
        if presence := presence_by_device.get(device_id):
            seen_at_s = presence.last_seen_at_s
            version = versions.get(presence.digest_prefix)
        if fix := last_fixes.get(device_id):  # a tag sends nothing else
            seen_at_s = max(seen_at_s or 0, now_s - fix.age_s)
            version = version or fix.model_version
        usage = usage_by_device.get(device_id)
        member = members.get(device_id)
        status = DeviceStatus(
            id=device_id,
            last_seen_s=None if seen_at_s is None else round(max(now_s - seen_at_s, 0), 1),
            model_version=version,
            round=usage.round if usage else None,
            budget_bits=usage.budget_bits if usage else None,
            used_bits=usage.bits if usage else None,
            rejection_count=rejection_counts[device_id],
            revoked=member.revoked if member else False,
            certificate_expires=member.expires if member else None,
        )
        statuses.append(status)
    return statuses


def _sum_last_round_usage(message_log: Sequence[MessageLogEntry]) -> dict[str, MessageLogEntry]:
    """Return each device's last update or report, with `bits` summed over both in that round."""
    usage_by_device: dict[str, MessageLogEntry] = {}
    for entry in message_log:
        if entry.kind in ("update", "report"):
            previous = usage_by_device.get(entry.device)
            previous_bits = previous.bits if previous and previous.round == entry.round else 0
            usage_by_device[entry.device] = replace(entry, bits=previous_bits + entry.bits)
    return usage_by_device
