"""Conditions that need an operator, each with its remedy. An alert lasts as long as its cause."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from enum import StrEnum
from typing import Annotated

from fedloc.clock import EXPIRY_WARNING
from fedloc.federation.downlink import PROTOCOL_VERSION
from fedloc.storage.serialization import Key
from fedloc.upkeep.health import Area
from fedloc_coordinator.evaluation.figures import format_floor_title
from fedloc_coordinator.pki.registry import MemberRegistry
from fedloc_coordinator.rounds.device_registry import DeviceRecord
from fedloc_coordinator.rounds.message_log import MessageLogEntry, RoundSummary
from fedloc_coordinator.rounds.state import Checkpoint
from fedloc_coordinator.storage.service_status import ServiceStatus

_MAX_LISTED_NAMES = 10
_MAX_LISTED_AREAS = 3


class AlertKind(StrEnum):
    """The kinds that the coordinator raises or acts on. See docs/reference/alerts.md."""

    COORDINATOR_DOWN = "coordinator_down"
    COORDINATOR_HUNG = "coordinator_hung"
    DISK_FULL = "disk_full"
    SITE_INVALID = "site_invalid"
    BROKER_DOWN = "broker_down"
    HISTORY_NOT_STORED = "history_not_kept"
    CERTIFICATE_EXPIRY = "certificate_expiry"
    MESSAGE_FORGED = "message_forged"
    DEVICE_OFFLINE = "device_silent"
    RADIO_FAILED = "radio_failed"
    OLD_PROTOCOL = "old_protocol"
    DEADLINE_MISSED = "deadline_missed"
    UPDATE_REJECTED = "update_refused"
    AP_MISSING = "ap_silent"
    AP_MOVED = "ap_moved"
    SURVEY_AGAIN = "survey_again"


@dataclass(frozen=True)
class Alert:
    kind: Annotated[str, Key("kind")]
    """An AlertKind, or the kind that a device has reported."""
    message: Annotated[str, Key("message")]
    device: Annotated[str | None, Key("device")] = None


def format_names(names: Sequence[str]) -> str:
    """Join `names` with commas, and abbreviate a long list."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def build_offline_alert(device_id: str, has_connected: bool) -> Alert:
    remedy = (
        "Check its power and its network."
        if has_connected
        else "It has never connected. Set it up with its enrolment file, or revoke it."
    )
    return Alert(AlertKind.DEVICE_OFFLINE, f"Offline device: {device_id}. {remedy}", device_id)


def collect_device_alerts(devices: Mapping[str, DeviceRecord]) -> list[Alert]:
    """Return the alerts that `devices` have reported, and one for each protocol mismatch."""
    alerts = []
    for device_id, record in sorted(devices.items()):
        if record.protocol != PROTOCOL_VERSION:
            message = (
                f"{device_id} speaks protocol version {record.protocol}, not {PROTOCOL_VERSION}. "
                "It keeps locating, but takes no part in rounds. "
                "Upgrade fedloc so that both sides match."
            )
            alerts.append(Alert(AlertKind.OLD_PROTOCOL, message, device_id))
        if record.missed_deadline_s and record.scan_count:
            message = (
                f"{device_id} did not answer its last round in time, with deadline_s = "
                f"{record.missed_deadline_s:g}, so the model may lack its surveys. If it is on and "
                "connected, raise deadline_s in the [federation] settings and restart "
                "'coordinator serve'."
            )
            alerts.append(Alert(AlertKind.DEADLINE_MISSED, message, device_id))
        for kind, message in record.alerts:
            alerts.append(Alert(kind, f"On {device_id}: {message}", device_id))
    return alerts


def collect_rejection_alerts(last_updates: Mapping[str, MessageLogEntry]) -> Iterator[Alert]:
    for device_id, entry in sorted(last_updates.items()):
        if entry.rejection:
            message = (
                f"The last update of {device_id} was rejected: {entry.rejection}. "
                "Check the device, or exclude it with 'coordinator revoke'."
            )
            yield Alert(AlertKind.UPDATE_REJECTED, message, device_id)


def collect_certificate_alerts(registry: MemberRegistry, today: date) -> Iterator[Alert]:
    latest_members = {member.name: member for member in registry.active_members}
    for name, member in latest_members.items():
        if member.expires > (today + EXPIRY_WARNING).isoformat():
            continue
        verb = "expired" if member.expires < today.isoformat() else "expires"
        remedy = {
            "coordinator": "Start 'coordinator serve', which renews it.",
            "device": "Switch it on: a Pi then renews it. Or run "
            f"'coordinator enroll {name} --renew', and join with the new file.",
            "reader": f"Run 'coordinator enroll {name} --reader --renew'.",
        }[member.role]
        message = f"The certificate of {name} {verb} on {member.expires}. {remedy}"
        device_id = name if member.role == "device" else None
        yield Alert(AlertKind.CERTIFICATE_EXPIRY, message, device_id)


def collect_service_alerts(service_status: ServiceStatus | None) -> Iterator[Alert]:
    """`service_status` is None if no service is running."""
    if service_status is None:
        yield Alert(
            AlertKind.COORDINATOR_DOWN,
            "The coordinator is not running, so nothing is learned or recorded. Start it with "
            "'coordinator serve', or 'systemctl start fedloc-coordinator'.",
        )
        return
    if service_status.is_hung:
        yield Alert(
            AlertKind.COORDINATOR_HUNG,
            "The coordinator is running but does not respond. Check its log, and restart it: "
            "'systemctl restart fedloc-coordinator'.",
        )
    if service_status.disk_error_message:
        yield Alert(AlertKind.DISK_FULL, service_status.disk_error_message)
    if service_status.broker_error_message:
        yield Alert(AlertKind.BROKER_DOWN, service_status.broker_error_message)
    if service_status.history_error_message:
        yield Alert(AlertKind.HISTORY_NOT_STORED, service_status.history_error_message)
    if service_status.site_error_message:
        yield Alert(
            AlertKind.SITE_INVALID,
            "The fleet uses the last valid site until the site file is corrected. "
            f"{service_status.site_error_message}",
        )
    for device_id, forgery in sorted(service_status.forgeries.items()):
        message = (
            f"A message in the name of {device_id} was rejected: {forgery.reason}. "
            "It changed nothing. Check who controls the broker."
        )
        yield Alert(AlertKind.MESSAGE_FORGED, message, device_id)


def collect_ap_alerts(checkpoint: Checkpoint, history: Sequence[RoundSummary]) -> Iterator[Alert]:
    """Report the model's missing APs, and the moved APs that the training run is relearning."""
    metadata = checkpoint.model.metadata
    missing_aps = sorted(
        ap for ap in metadata.trained_on.missing_aps if not metadata.site.is_ap_denied(ap)
    )
    progress = checkpoint.progress
    run_summaries = [summary for summary in history if summary.round > progress.run_start]
    moved_aps = sorted({ap for summary in run_summaries for ap in summary.aps_moved})
    if missing_aps:
        yield Alert(
            AlertKind.AP_MISSING,
            f"Missing APs: {format_names(missing_aps)}. Check their power. If they were replaced, "
            "devices that pass there will learn the new ones. If they were removed, list them "
            "under deny_aps in the site file.",
        )
    if moved_aps and not progress.is_converged:
        yield Alert(
            AlertKind.AP_MOVED,
            f"Moved APs: {format_names(moved_aps)}. They are relearned from unlabelled scans. "
            "If fixes near them stay poor, survey there again.",
        )


def collect_area_alerts(areas: Sequence[Area]) -> Iterator[Alert]:
    """Yield one alert for each floor that needs a new survey, naming its worst areas."""
    areas_by_floor: dict[tuple[str, str], list[Area]] = {}
    for area in sorted(areas, key=lambda area: -area.missing):
        if area.state == "survey_again":
            areas_by_floor.setdefault((area.building, area.floor), []).append(area)
    for (building, floor), floor_areas in sorted(areas_by_floor.items()):
        descriptions = [_describe_area(area) for area in floor_areas[:_MAX_LISTED_AREAS]]
        if omitted_count := len(floor_areas) - len(descriptions):
            descriptions.append(f"and {omitted_count} more areas")
        title = format_floor_title(building, floor)
        yield Alert(
            AlertKind.SURVEY_AGAIN,
            "Survey here again, as most of the APs are missing and no replacements have been "
            f"learned. {title[0].upper()}{title[1:]}: {'; '.join(descriptions)}.",
        )


def _describe_area(area: Area) -> str:
    return area.room or f"near x {area.x or 0:.0f}, y {area.y or 0:.0f}"
