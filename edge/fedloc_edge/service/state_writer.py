"""Performing a client's store actions on the state directory."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

from fedloc.errors import CorruptionError, DiskError, FedlocError
from fedloc.federation.uplink import DeviceAlert
from fedloc.model.model import Model
from fedloc.terminal import to_printable
from fedloc_edge.client.actions import (
    ClientState,
    MarkLearned,
    MarkQuarantined,
    MarkRolledBack,
    SaveModel,
    SaveSite,
    StoreAction,
)
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_edge.survey_status import format_quarantine_message

log = logging.getLogger(__name__)

_RETRY_S = 10.0
_MODEL_BYTES_PER_S = 800
"""The write rate during a training run, 3 MB an hour. Writing every round wears an SD card out."""
_DISK_FULL_ALERT = DeviceAlert(
    "disk_full",
    "The disk is full or cannot be written, so new models are not stored. Free some space.",
)


class StateWriter:
    """A write that fails stays queued and is retried, while the client continues from memory."""

    def __init__(self, state: StateDirectory) -> None:
        self._state = state
        self._pending_writes: dict[object, Callable[[], None]] = {}
        self._retry_due_s = 0.0
        self._is_disk_full = False
        self._deferred_model: Model | None = None
        self._model_due_s = 0.0
        if state.model_path.exists():
            self._delay_next_model(state.model_path.stat().st_size)

    @property
    def alerts(self) -> list[DeviceAlert]:
        return [_DISK_FULL_ALERT] if self._is_disk_full else []

    def perform_action(self, action: StoreAction) -> None:
        """Queue `action` and flush the queue. It supersedes a pending action of the same type."""
        if isinstance(action, SaveModel) and self._throttle_model(action):
            return
        if isinstance(action, MarkQuarantined):
            for survey_id, reason in action.reasons.items():
                log.warning("%s", to_printable(format_quarantine_message(survey_id, reason)))
        key = action if isinstance(action, MarkLearned | MarkRolledBack) else type(action)
        self._pending_writes.pop(key, None)
        self._pending_writes[key] = self._build_write(action)
        self.flush()
        if isinstance(action, SaveModel) and not self._pending_writes:
            log.info("Now on model version %d.", action.model.metadata.version)

    def flush(self) -> None:
        if time.monotonic() < self._retry_due_s:
            return
        errors: list[FedlocError] = []
        for key, write in list(self._pending_writes.items()):
            # Database writes keep their order. The model and the site are separate files.
            if errors and key not in (SaveModel, SaveSite):
                continue
            try:
                write()
                del self._pending_writes[key]
            except (DiskError, CorruptionError) as error:
                errors.append(error)
        self._is_disk_full = any(isinstance(error, DiskError) for error in errors)
        if errors and not self._retry_due_s:
            log.warning("%s Still locating, with the last model that was stored.", errors[0])
        self._retry_due_s = time.monotonic() + _RETRY_S if errors else 0.0

    def close(self) -> None:
        """Write the deferred model, and try the pending writes one last time."""
        self._retry_due_s = min(self._retry_due_s, time.monotonic())
        if self._deferred_model:
            self.perform_action(SaveModel(self._deferred_model, is_final=True))
        else:
            self.flush()

    def _throttle_model(self, action: SaveModel) -> bool:
        """Return whether to skip this write."""
        if not action.model.metadata.schema.aps:
            self._model_due_s = math.inf  # a run from scratch gives wrong fixes until it ends
            return True
        if not action.is_final and time.monotonic() < self._model_due_s:
            self._deferred_model = action.model
            return True
        self._deferred_model = None
        self._delay_next_model(action.model.weights.nbytes)
        return False

    def _delay_next_model(self, size_bytes: int) -> None:
        self._model_due_s = time.monotonic() + size_bytes / _MODEL_BYTES_PER_S

    def _build_write(self, action: StoreAction) -> Callable[[], None]:
        state = self._state
        match action:
            case ClientState():
                return partial(state.save_client_state, action)
            case SaveSite():
                return partial(state.save_site, action.site_json)
            case SaveModel():
                return partial(state.save_model, action.model)
            case MarkLearned():
                return partial(state.store.mark_learned, action.survey_ids, action.model_version)
            case MarkQuarantined():
                return partial(state.store.mark_quarantined, action.reasons)
            case MarkRolledBack():
                return partial(state.store.mark_rolled_back, action.base_version)
