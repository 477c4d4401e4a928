"""Delete fixes on a tmpfs that has no free byte, and print each device's remaining count.

Arguments: the mount point; "erase" or "expire"; and a fixes.db of format 1 to start from, if any.
"""

import json
import os
import shutil
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

from fedloc.model.fix import Fix
from fedloc_coordinator.config import HistorySettings
from fedloc_coordinator.device_erasure import erase_device
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.history import FixHistory, FixRecord

LAB = Fix("ok", "A", 0, 1.5, 2.5, "Lab", 3.5)
MAX_DISK_BYTES = 10**7


def populate_history(directory, format_1_path):
    CoordinatorStore(directory, create=True)
    if format_1_path:
        shutil.copy(format_1_path, directory)
    else:
        FixHistory(directory).run_maintenance()  # as `serve` does, which creates the reserve
    now_ms = round(1000 * time.time())
    ages_s = {1: [*range(800), *range(100_000, 130_000)], 2: range(100)}
    rows = [(key, now_ms - 1000 * age_s, *LAB[1:]) for key in ages_s for age_s in ages_s[key]]
    with closing(sqlite3.connect(directory / "fixes.db")) as database, database:
        database.executescript("DELETE FROM fixes; DELETE FROM devices")
        database.execute("INSERT INTO devices (id, name) VALUES (1, 'cart'), (2, 'pump')")
        database.executemany(f"INSERT INTO fixes VALUES (?{', ?' * 11})", sorted(rows))


def fill_disk(directory):
    usage = os.statvfs(directory)
    free_bytes = usage.f_bavail * usage.f_frsize
    assert free_bytes < MAX_DISK_BYTES
    (directory / "filler").write_bytes(bytes(free_bytes))


def main(directory, action, format_1_path=None):
    populate_history(directory, format_1_path)
    fill_disk(directory)
    if action == "erase":
        assert erase_device(directory, "cart").fix_count == 30_800
    history = FixHistory(directory, HistorySettings(days=1))
    with history.keep_open():
        for _ in range(100 if action == "expire" else 0):
            history.run_maintenance()
        history.add([FixRecord("pump", history.get_time_s(), LAB)])  # the disk has space again
    device_ids = history.list_device_ids()
    print(json.dumps({name: len(list(history.iterate_fixes(name))) for name in device_ids}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
