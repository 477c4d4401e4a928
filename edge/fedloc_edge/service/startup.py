"""Opening the state directory at the start of `edge-client run`."""

import logging
import threading
from pathlib import Path

from fedloc.errors import CorruptionError, DiskError
from fedloc_edge.locating.scan_loop import FixCallback, ScanLoop
from fedloc_edge.scanning.source import ScanSource
from fedloc_edge.storage.locations import StateLayout
from fedloc_edge.storage.state_directory import StateDirectory

log = logging.getLogger(__name__)

STORE_RETRY_S = 10.0
LOCATING_ONLY_WARNING = "%s Until then, this device only locates."


def open_state_directory(
    path: Path, source: ScanSource | None, interval_s: float, on_fix: FixCallback
) -> StateDirectory:
    """Open the state directory. While its store is unreadable, locate and retry.

    Raises the store's error if the device cannot locate, or a replay has ended.
    """
    model_path = StateLayout(path).model_path
    try:
        return _open_and_check(path)
    except (DiskError, CorruptionError) as error:
        if source is None or not model_path.exists():
            raise
        log.warning(LOCATING_ONLY_WARNING, error)
    loop = ScanLoop(source, model_path, None, interval_s, on_fix)
    thread = threading.Thread(target=loop.run, daemon=True)
    thread.start()
    while True:
        thread.join(STORE_RETRY_S)
        try:
            state = _open_and_check(path)
        except (DiskError, CorruptionError):
            if not thread.is_alive():
                raise
        else:
            loop.stop()
            thread.join()
            return state


def _open_and_check(path: Path) -> StateDirectory:
    state = StateDirectory(path)
    state.check_readable()
    return state
