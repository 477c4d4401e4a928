"""Adapting the model to AP changes on a device that is in no fleet."""

import logging
import threading

from fedloc.errors import FedlocError
from fedloc.storage.files import FileWatcher
from fedloc.upkeep.alone import kept_up
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_edge.storage.unlabelled_scans import SampleRevision

log = logging.getLogger(__name__)

_POLL_S = 2.0
_COOLDOWN_S = 3600.0


def run_standalone_adaptation(state: StateDirectory, stop_event: threading.Event) -> None:
    """Adapt the model whenever it or the unlabelled scans change, until `stop_event` is set."""
    last_revision = SampleRevision()
    model_watcher = FileWatcher(state.model_path)
    while not stop_event.wait(_POLL_S):
        try:
            revision = state.store.unlabelled.read_revision()
            has_changed = model_watcher.has_changed() or revision != last_revision
            if has_changed and revision.segment_count and not state.is_in_fleet():
                last_revision = revision
                if _adapt_stored_model(state):
                    stop_event.wait(_COOLDOWN_S)
        except FedlocError as error:
            log.warning("Cannot learn from the unlabelled scans. %s", error)
            stop_event.wait(_COOLDOWN_S)


def _adapt_stored_model(state: StateDirectory) -> bool:
    """Return whether a new model was saved."""
    model = state.load_model()
    if model is None:
        return False
    adapted = kept_up(model, state.store.unlabelled.load())
    if adapted is model:
        return False
    current = state.load_model()  # `train` or `join` may have run in the meantime
    if state.is_in_fleet() or current is None or current.metadata != model.metadata:
        return False
    state.save_model(adapted)
    new_ap_count = (adapted.metadata.schema.map_indexes_to(model.metadata.schema, "aps") < 0).sum()
    log.info("Learned %d new APs. Now on model version %d.", new_ap_count, adapted.metadata.version)
    return True
