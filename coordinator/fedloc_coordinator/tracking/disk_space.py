"""Keeping enough of the disk free for the coordinator's other state, and for deleting fixes."""

import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from fedloc.errors import DiskError, InvalidDataError
from fedloc.storage.files import write_atomically
from fedloc_coordinator.tracking.tables import HISTORY_FORMAT

DeleteBatch = Callable[[sqlite3.Connection, int], int]
"""Deletes at most the given number of fixes, and returns their count."""

_MIN_FREE_FRACTION = 0.05
_MAX_MIN_FREE_BYTES = 100 * 10**6
_RESERVE_BYTES = 2**19
_MIN_JOURNAL_BYTES = 2**18
"""The free space that the WAL needs for the smallest deletion."""
_UNJOURNALED_BATCH_SIZE = 10_000
_EXCLUSIVE_LOCK_TIMEOUT_S = 2.0
_UNJOURNALED_SETUP = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = MEMORY; PRAGMA temp_store = MEMORY;
PRAGMA cache_spill = OFF; PRAGMA secure_delete = ON
"""


class DiskSpace:
    """The disk of `database_path`. SQLite needs free space even to delete rows, so a reserve file
    holds some until the disk is full."""

    def __init__(self, database_path: Path) -> None:
        self._database_path = database_path
        self._reserve_path = database_path.with_name(f"{database_path.name}-reserve")

    def is_low(self) -> bool:
        return self._measure_spare_bytes() < 0

    def check_free_space(self) -> None:
        """Raise DiskError if the disk is too full for new fixes."""
        if self.is_low():
            raise DiskError(
                f"The disk of {self._database_path} is nearly full, so no new fix is stored. Free "
                "some space, lower [history] days or max_megabytes, or erase a device's history."
            )

    def create_reserve(self) -> None:
        """Create the reserve file if it is missing and the disk has space for it."""
        with suppress(DiskError):
            if not self._reserve_path.exists() and self._measure_spare_bytes() > _RESERVE_BYTES:
                write_atomically(self._reserve_path, bytes(_RESERVE_BYTES), 0o600)

    def release_reserve(self) -> bool:
        """Delete the reserve file. Return False if there was none to delete."""
        try:
            self._reserve_path.unlink()
        except OSError:
            return False
        return True

    def recover_journal_space(self, delete: DeleteBatch) -> int:
        """If the disk has neither a reserve nor space for the WAL, run `delete` until it has.

        This is the last resort: it needs no free space, but a crash during a commit can corrupt
        the file. Returns the count of deleted fixes.
        """
        deleted_count = 0
        # The journaled access that follows reports any error, with its remedy.
        with suppress(sqlite3.DatabaseError, InvalidDataError):
            while self._is_exhausted() and (batch_count := self._delete_unjournaled(delete)):
                deleted_count += batch_count
        return deleted_count

    def _is_exhausted(self) -> bool:
        if self._reserve_path.exists() or not self._database_path.exists():
            return False
        free_bytes, _ = self._measure_disk_bytes()
        return free_bytes < _MIN_JOURNAL_BYTES

    def _delete_unjournaled(self, delete: DeleteBatch) -> int:
        with closing(
            sqlite3.connect(
                self._database_path, timeout=_EXCLUSIVE_LOCK_TIMEOUT_S, isolation_level=None
            )
        ) as db:
            db.executescript(_UNJOURNALED_SETUP)
            db.execute("BEGIN")
            # A migration fits only in the same transaction, as it uses the deleted pages.
            HISTORY_FORMAT.migrate(db, db.execute("PRAGMA user_version").fetchone()[0])
            db.execute(f"PRAGMA user_version = {HISTORY_FORMAT.version}")
            deleted_count = delete(db, _UNJOURNALED_BATCH_SIZE)
            db.execute("COMMIT" if deleted_count else "ROLLBACK")
        return deleted_count

    def _measure_spare_bytes(self) -> float:
        free_bytes, total_bytes = self._measure_disk_bytes()
        return free_bytes - min(_MIN_FREE_FRACTION * total_bytes, _MAX_MIN_FREE_BYTES)

    def _measure_disk_bytes(self) -> tuple[int, int]:
        """Return the disk's free and total size."""
        try:
            usage = shutil.disk_usage(self._database_path.parent)
        except OSError as error:
            raise DiskError(f"Cannot use {self._database_path}: {error.strerror}.") from error
        return usage.free, usage.total
