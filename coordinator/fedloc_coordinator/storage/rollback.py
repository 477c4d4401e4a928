"""`coordinator rollback` and `relearn`: republishing an earlier model."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.model.model import Model
from fedloc.storage.files import ServiceRunningError, lock_state_directory
from fedloc_coordinator.storage.store import CoordinatorStore

_TIMEOUT_S = 60
_POLL_INTERVAL_S = 0.1


@dataclass(frozen=True)
class RollbackResult:
    restored_version: int
    new_version: int
    """The version under which the restored model is published again."""


def _find_first_version(digests: Mapping[int, str], version: int) -> int:
    """Return the lowest version in `digests` that has the same digest as `version`."""
    return min(candidate for candidate, digest in digests.items() if digest == digests[version])


def roll_back(state_directory: Path, version: int | None) -> RollbackResult:
    """Republish model `version`.

    The default is the version before the current model was first published, so a second rollback
    goes further back and does not undo the first.
    """
    store = CoordinatorStore(state_directory)
    digests = store.load_digests()
    current_version = max(digests, default=0)
    earlier_versions = [stored for stored in digests if stored < current_version]
    if version is None and earlier_versions:
        first_version = _find_first_version(digests, current_version)
        version = max((stored for stored in digests if stored < first_version), default=None)
    if version is None or version not in earlier_versions:
        version_list = ", ".join(map(str, earlier_versions)) or "none"
        requested = "" if version is None else f" as version {version}"
        raise FedlocError(
            f"There is no such earlier model{requested}. Stored versions: {version_list}."
        )
    return _restore_version(store, state_directory, version)


def relearn(state_directory: Path) -> RollbackResult:
    """Republish the last model from before the first survey that a device has edited or removed.

    If no device has reported one, any version may be affected, so the source model is restored.
    """
    store = CoordinatorStore(state_directory)
    checkpoint = store.load_checkpoint()
    if checkpoint is None:
        raise FedlocError(
            f"Nothing has been learned in {state_directory} yet. Start 'coordinator serve'."
        )
    candidates = [
        stored for stored in store.load_digests() if stored >= checkpoint.state.source_version
    ]
    withdrawn_versions = [record.withdrawn_version for record in checkpoint.devices.values()]
    first_affected_version = min(filter(None, withdrawn_versions), default=0)
    unaffected_versions = [stored for stored in candidates if stored < first_affected_version]
    version = max(unaffected_versions, default=candidates[0])
    return _restore_version(store, state_directory, version)


def _restore_version(
    store: CoordinatorStore, state_directory: Path, version: int
) -> RollbackResult:
    """Store a rollback request and wait for the service. If none is running, execute it here."""
    model = store.load_model(version)
    previous_version = max(store.load_digests())
    store.request_rollback(version)
    for _ in range(round(_TIMEOUT_S / _POLL_INTERVAL_S)):
        with suppress(ServiceRunningError), lock_state_directory(state_directory):
            is_pending = store.load_rollback_request() is not None
            if is_pending and (checkpoint := store.load_checkpoint()):
                restored = checkpoint.switch_model(model, version)
                store.save(restored)
                store.export_model(restored.model)
                store.clear_rollback_request()
        if store.load_rollback_request() is None:
            return RollbackResult(version, _find_new_version(store, model, previous_version))
        time.sleep(_POLL_INTERVAL_S)
    raise FedlocError(
        f"The service has not responded within {_TIMEOUT_S} s. The rollback to version {version} "
        "stays pending; see the service's log."
    )


def _find_new_version(store: CoordinatorStore, model: Model, previous_version: int) -> int:
    """Return the first version after `previous_version` under which `model` was published."""
    for version, digest in store.load_digests().items():
        if version > previous_version and digest == model.digest:
            return version
    raise FedlocError(
        f"Version {model.metadata.version} was pruned before the service could restore it, so "
        "nothing has changed. Choose a later version with --to."
    )
