"""Deciding when the service writes its checkpoint, message log and model file."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedloc.model.model import Model
from fedloc_coordinator.rounds.device_registry import DeviceRecord
from fedloc_coordinator.rounds.message_log import MessageLogEntry, RoundSummary
from fedloc_coordinator.rounds.state import Checkpoint
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_export.model_file import write_model

log = logging.getLogger(__name__)

_HEARTBEAT_FLUSH_INTERVAL_S = 30.0
"""Heartbeats are written in batches, to spare the SD card of a coordinator on a Pi."""
_MIN_EXPORT_INTERVAL_S = 5.0
"""Writing the model file can take as long as a round, so it lags during a training run."""


class StateWriter:
    def __init__(
        self, store: CoordinatorStore, checkpoint: Checkpoint, output_path: Path | None
    ) -> None:
        self._store = store
        self._output_path = output_path
        self._pending_entries: list[MessageLogEntry] = []
        self._flush_due_s = 0.0
        self._saved_devices = checkpoint.devices
        self._saved_model = checkpoint.model
        self._exported_model: Model | None = None
        self._export_due_s = 0.0

    def add_entries(self, entries: Iterable[MessageLogEntry]) -> None:
        self._pending_entries.extend(entries)

    def has_device_changes(self, devices: Mapping[str, DeviceRecord]) -> bool:
        """Return whether a pending hello changed a record in `devices`, ignoring `link_dbm`."""
        sender_ids = {entry.device for entry in self._pending_entries if entry.kind == "presence"}
        for device_id in sender_ids & devices.keys():
            saved = self._saved_devices.get(device_id)
            if saved is None or replace(devices[device_id], link_dbm=saved.link_dbm) != saved:
                return True
        return False

    @property
    def is_flush_due(self) -> bool:
        """Whether the pending entries are old enough, or include more than accepted heartbeats."""
        if not self._pending_entries:
            return False
        return time.monotonic() >= self._flush_due_s or any(
            entry.kind != "presence" or entry.rejection for entry in self._pending_entries
        )

    def save(
        self,
        devices: Mapping[str, DeviceRecord],
        checkpoint: Checkpoint | None = None,
        summaries: Sequence[RoundSummary] = (),
    ) -> None:
        """Write the pending entries, `checkpoint` and `summaries`, and log the rejections."""
        entries = self._pending_entries
        self._store.save(checkpoint, entries, summaries, devices)
        if checkpoint:
            self._saved_devices = checkpoint.devices
            self._saved_model = checkpoint.model
        rejections = {(entry.device, entry.rejection) for entry in entries if entry.rejection}
        for device_id, reason in rejections:
            log.warning("Rejected a message from %s: %s.", device_id, reason)
        self._pending_entries = []
        self._flush_due_s = time.monotonic() + _HEARTBEAT_FLUSH_INTERVAL_S

    def export_model(self, *, immediately: bool) -> None:
        """Write the last saved model to the state directory's model file, if it has changed."""
        is_due = immediately or time.monotonic() >= self._export_due_s
        if is_due and self._saved_model is not self._exported_model:
            self._store.export_model(self._saved_model)
            self._exported_model = self._saved_model
            self._export_due_s = time.monotonic() + _MIN_EXPORT_INTERVAL_S

    def write_output(self) -> None:
        """Write the last saved model to the state directory, and to `output_path` if given."""
        self.export_model(immediately=True)
        if self._output_path:
            write_model(self._output_path, self._saved_model)
