"""Reading the fleet's status from its state directory."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

from fedloc.errors import FedlocError
from fedloc.model.model import Model
from fedloc.storage.files import is_service_running
from fedloc.storage.serialization import Key
from fedloc.upkeep.health import Area, areas
from fedloc_coordinator.monitoring.alerts import (
    Alert,
    build_offline_alert,
    collect_ap_alerts,
    collect_area_alerts,
    collect_certificate_alerts,
    collect_device_alerts,
    collect_rejection_alerts,
    collect_service_alerts,
)
from fedloc_coordinator.monitoring.device_status import (
    DeviceStatus,
    build_device_statuses,
    load_last_fixes,
)
from fedloc_coordinator.pki.registry import MemberRegistry
from fedloc_coordinator.rounds.device_registry import DeviceRecord
from fedloc_coordinator.rounds.message_log import MessageLogEntry, RoundSummary
from fedloc_coordinator.rounds.state import Checkpoint
from fedloc_coordinator.storage.status_socket import query_status
from fedloc_coordinator.storage.store import CoordinatorStore

DEFAULT_OFFLINE_TIMEOUT_S = 300
_AP_CHANGE_WINDOW_S = 24 * 3600

Activity = Literal["not running", "a round is open", "quiet", "between rounds"]


@dataclass(frozen=True)
class FleetStatus:
    site_id: Annotated[str, Key("site_id")]
    round: Annotated[int, Key("round")]
    activity: Annotated[Activity, Key("activity")]
    model_version: Annotated[int, Key("model_version")]
    rolled_back_to: Annotated[int | None, Key("rolled_back_to")]
    model_digest: Annotated[str, Key("model_digest")]
    stored_versions: Annotated[list[int], Key("versions_kept")]
    held_out_error_m: Annotated[float | None, Key("held_out_error_m")]
    devices: Annotated[list[DeviceStatus], Key("devices")]
    new_aps: Annotated[list[str], Key("aps_appeared")]
    """The APs that were added in the last day."""
    missing_aps: Annotated[list[str], Key("aps_vanished")]
    """The APs that went missing in the last day, and still are."""
    alerts: Annotated[list[Alert], Key("alerts")]
    alert_messages: Annotated[list[str], Key("problems")]
    remarks: Annotated[list[str], Key("remarks")]
    history: Annotated[list[RoundSummary], Key("history")]
    rejections: Annotated[list[MessageLogEntry], Key("refusals")]
    message_log: Annotated[list[MessageLogEntry], Key("ledger")]
    areas: Annotated[list[Area], Key("areas")]


@dataclass(frozen=True)
class _ApChanges:
    new: list[str]
    missing: list[str]


def read_status(
    state_directory: Path, offline_timeout_s: float = DEFAULT_OFFLINE_TIMEOUT_S, brief: bool = False
) -> FleetStatus:
    """Return the status. If `brief`, `message_log` has only the entries that other fields need."""
    store = CoordinatorStore(state_directory)
    registry = MemberRegistry.load(state_directory)
    now_s = time.time()
    checkpoint = store.load_checkpoint()
    if checkpoint is None:
        raise FedlocError(
            f"The coordinator has saved nothing in {state_directory} yet. "
            "Start 'coordinator serve'."
        )
    model = checkpoint.model
    presence = store.load_presence()
    history = store.load_history()
    message_log = store.load_message_log(brief)
    last_fixes = load_last_fixes(state_directory)
    digests = store.load_digests()
    devices = build_device_statuses(presence, registry, message_log, digests, last_fixes, now_s)
    monitored = {device.id: device for device in devices if device.is_monitored}
    records = {name: record for name, record in checkpoint.devices.items() if name in monitored}
    ap_changes = _collect_ap_changes(store.load_history(now_s - _AP_CHANGE_WINDOW_S), model)
    is_running = is_service_running(state_directory)
    site_areas = areas(model)

    alerts = list(collect_service_alerts(query_status(state_directory) if is_running else None))
    for device in monitored.values():
        if device.is_offline(offline_timeout_s):
            alerts.append(build_offline_alert(device.id, device.last_seen_s is not None))
    alerts += collect_device_alerts(records)
    updates = [entry for entry in message_log if entry.kind == "update"]
    last_updates = {entry.device: entry for entry in updates if entry.device in monitored}
    alerts += collect_rejection_alerts(last_updates)
    if registry:
        alerts += collect_certificate_alerts(registry, date.today())
    alerts += collect_ap_alerts(checkpoint, history)
    if not checkpoint.state.is_round_open:
        alerts += collect_area_alerts(site_areas)

    held_out_error_m = _find_last_held_out_error_m(history)
    remarks = list(_describe_withdrawn_surveys(records))
    if history and held_out_error_m is None:
        remarks.append(_explain_missing_held_out_error(model))
    return FleetStatus(
        site_id=model.metadata.site_id,
        round=checkpoint.state.round,
        activity=_get_activity(checkpoint, is_running),
        model_version=model.metadata.version,
        rolled_back_to=_find_restored_version(checkpoint, digests),
        model_digest=model.digest,
        stored_versions=list(digests),
        held_out_error_m=held_out_error_m,
        devices=devices,
        new_aps=ap_changes.new,
        missing_aps=ap_changes.missing,
        alerts=alerts,
        alert_messages=[alert.message for alert in alerts],
        remarks=remarks,
        history=history,
        rejections=[entry for entry in message_log if entry.rejection],
        message_log=message_log,
        areas=site_areas,
    )


def _collect_ap_changes(summaries: Sequence[RoundSummary], model: Model) -> _ApChanges:
    reported_missing = {ap for summary in summaries for ap in summary.aps_missing}
    return _ApChanges(
        new=sorted({ap for summary in summaries for ap in summary.aps_added}),
        missing=sorted(reported_missing.intersection(model.metadata.trained_on.missing_aps)),
    )


def _get_activity(checkpoint: Checkpoint, is_running: bool) -> Activity:
    if not is_running:
        return "not running"
    if checkpoint.state.is_round_open:
        return "a round is open"
    return "quiet" if checkpoint.progress.is_converged else "between rounds"


def _find_restored_version(checkpoint: Checkpoint, digests: Mapping[int, str]) -> int | None:
    """Return the version that the last rollback restored, until a round changes the weights."""
    base_version = checkpoint.state.base_version
    return base_version if digests.get(base_version) == checkpoint.model.digest else None


def _find_last_held_out_error_m(history: Sequence[RoundSummary]) -> float | None:
    for summary in reversed(history):
        if summary.held_out_error_m is not None:
            return summary.held_out_error_m
    return None


def _describe_withdrawn_surveys(records: Mapping[str, DeviceRecord]) -> Iterator[str]:
    for device_id, record in records.items():
        if record.withdrawn_version:
            yield (
                f"A survey on {device_id} was edited or removed after version "
                f"{record.withdrawn_version} had learned it. "
                "If it was wrong, run 'coordinator relearn'."
            )


def _explain_missing_held_out_error(model: Model) -> str:
    if not model.metadata.schema.grid_cells:
        return "There is no held-out error, as the surveys have rooms but no coordinates."
    explanation = (
        "There is no held-out error, as no device has walks or points to spare that the model has "
        "not trained on. A new walk or a few dozen new points would give one."
    )
    if expected_error_m := model.metadata.trained_on.expected_error_m:
        explanation += f" 'coordinator train' measured {expected_error_m:.1f} m."
    return explanation
