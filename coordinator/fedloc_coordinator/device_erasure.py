"""Erasing where a device has been, from the history and from the brokers."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from fedloc.storage.serialization import Key
from fedloc_coordinator.device_lookup import check_exact_device_id
from fedloc_coordinator.pki.retained import clear_retained_messages
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.tracking.deletion import erase_fixes
from fedloc_coordinator.tracking.disk_space import DiskSpace
from fedloc_coordinator.tracking.history import FixHistory


@dataclass(frozen=True)
class ErasureResult:
    fix_count: Annotated[int, Key("erased")]
    warnings: Annotated[list[str], Key("warnings")]
    """One for each broker that may still hold the device's last location."""


def erase_device(state_directory: Path, name: str) -> ErasureResult:
    """Erase the fixes and retained messages of the known device whose exact ID is `name`."""
    disk_space = DiskSpace(CoordinatorDirectory(state_directory).fix_database)
    fix_count = disk_space.recover_journal_space(partial(erase_fixes, device_id=name))
    history = FixHistory(state_directory)
    if not fix_count:
        check_exact_device_id(state_directory, history, name)
    fix_count += history.erase(name)
    return ErasureResult(fix_count, clear_retained_messages(state_directory, name))
