"""The fixes that devices have published, in an SQLite file of their own."""

import json
import math
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fedloc.errors import DiskError, FedlocError
from fedloc.storage.database import Database
from fedloc.storage.files import is_service_running
from fedloc.storage.serialization import Key
from fedloc_coordinator.config import HistorySettings
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.tracking import deletion, queries
from fedloc_coordinator.tracking.clock import (
    STEP_CONFIRMATION_S,
    ClockReading,
    advance_clock,
    read_system_clock,
)
from fedloc_coordinator.tracking.disk_space import DeleteBatch, DiskSpace
from fedloc_coordinator.tracking.insertion import (
    MAX_FIXES_PER_MINUTE,
    FixRecord,
    apply_correction,
    clear_backdated,
    insert_records,
)
from fedloc_coordinator.tracking.tables import (
    HISTORY_FORMAT,
    MAX_TIME_MS,
    TABLES,
    load_clock,
    save_clock,
    to_milliseconds,
)

__all__ = ["MIN_GAP_S", "FixDocument", "FixHistory", "FixRecord", "Gap"]

FixDocument = dict[str, Any]
"""A fix as the API gives it, with `device` and `timestamp`."""

MIN_GAP_S = 60
"""A longer period without a fix is a gap."""
_DELETION_BATCH_SIZE = 2000
_EVICTION_BATCH_SIZE = 200
_MAINTENANCE_BUDGET_S = 0.1
_MAX_MAINTENANCE_INTERVAL_S = 60.0
_RATE_ALERT_S = 60.0
_SIZE_ALERT_FRACTION = 0.95
_MAX_NAMED_DEVICES = 5
_CORRUPTION_REMEDY = "Stop the coordinator and delete that file: only the history of fixes is lost."


@dataclass(frozen=True)
class Gap:
    """A period between two fixes of a device. `end_s` is None if no fix has followed yet."""

    start_s: Annotated[float, Key("from")]
    end_s: Annotated[float | None, Key("to")]


class FixHistory:
    """Any thread or process may read or erase. The recorder calls `add` and `run_maintenance`."""

    def __init__(
        self,
        state_directory: Path,
        settings: HistorySettings | None = None,
        read_clock: Callable[[], ClockReading] = read_system_clock,
    ) -> None:
        """With `settings`, opening a history on a full disk deletes some of the excess fixes."""
        paths = CoordinatorDirectory(state_directory)
        if not paths.database.exists():
            raise FedlocError(
                f"No coordinator has run on {state_directory}. "
                "Check --state, or start 'coordinator serve'."
            )
        self._settings = settings or HistorySettings()
        self._read_clock = read_clock
        self._maintenance_due_s = -math.inf
        self._rate_limited_at_s: dict[str, float] = {}
        """The uptime at which each device last lost a fix to the rate limit."""
        self._is_at_size_limit = False
        self._disk_space = DiskSpace(paths.fix_database)
        if settings:
            self._disk_space.recover_journal_space(self._delete_excess)
        try:
            self._open(paths.fix_database)
        except DiskError:
            if not self._disk_space.release_reserve():
                raise
            self._open(paths.fix_database)
        _, correction = advance_clock(self._clock, read_clock())
        if correction and not is_service_running(state_directory):  # or else its recorder does this
            with suppress(DiskError):
                self._write_records([])

    def _open(self, path: Path) -> None:
        self._database = Database(path, TABLES, HISTORY_FORMAT, _CORRUPTION_REMEDY, "WAL")
        with self._database.transaction(write=False) as db:
            self._clock = load_clock(db)

    def keep_open(self) -> AbstractContextManager[None]:
        return self._database.keep_open()

    def copy_to(self, output_path: Path) -> None:
        """Write a consistent copy. Raises CorruptionError if the history is corrupt."""
        self._database.check_integrity()
        self._database.copy_to(output_path)

    def get_time_s(self) -> float:
        """Return the time of a fix taken now. `add` and `run_maintenance` may correct the clock."""
        return self._clock.get_time_s(self._read_clock())

    @property
    def error_message(self) -> str:
        """Describes each limit that is dropping fixes, and a wrong clock. Empty if none is."""
        messages = []
        alert_start_s = self._read_clock().uptime_s - _RATE_ALERT_S
        limited_at_s = self._rate_limited_at_s.copy()  # the recorder's thread changes it
        if device_ids := sorted(key for key, at_s in limited_at_s.items() if at_s > alert_start_s):
            messages.append(
                f"More than {MAX_FIXES_PER_MINUTE:,} fixes a minute come from "
                f"{', '.join(device_ids[:_MAX_NAMED_DEVICES])}, so most of them are dropped. "
                "Lengthen the scan interval there, or revoke the device."
            )
        if self._is_at_size_limit:
            messages.append(
                f"The history is at its size limit of {self._settings.max_megabytes:,g} MB, so "
                "the oldest fixes are deleted early. Raise [history] max_megabytes, or lower days."
            )
        if self._clock.step_s < 0 and self._clock.step_age_s > STEP_CONFIRMATION_S:
            messages.append(
                "The system clock is behind the stored fixes, so new ones are timed by the uptime "
                "instead. Check the date. If it is right, the history adopts it within a day."
            )
        return " ".join(messages)

    def add(self, records: Sequence[FixRecord]) -> None:
        """Store `records` in one transaction, except duplicates and those above the rate limit.

        Raises FedlocError if nothing was stored.
        """
        if not records:
            return
        if self._disk_space.is_low():
            self._release_wal_space()
            self._disk_space.check_free_space()
        self._write_records(records)

    def run_maintenance(self) -> None:
        """Delete a bounded number of expired fixes, and follow the system clock.

        Call it several times a second, also after `add` has failed: it can free a full disk.
        """
        reading = self._read_clock()
        has_clock_stepped = self._clock.get_time_s(reading) != reading.system_time_s
        if reading.uptime_s < self._maintenance_due_s and not has_clock_stepped:
            return
        while self._delete_batch(self._delete_excess):
            if self._read_clock().uptime_s > reading.uptime_s + _MAINTENANCE_BUDGET_S:
                return
        self._write_records([])
        self._disk_space.create_reserve()
        interval_s = min(self._settings.retention_s / 10, _MAX_MAINTENANCE_INTERVAL_S)
        self._maintenance_due_s = reading.uptime_s + interval_s

    def erase(self, device_id: str) -> int:
        """Overwrite all fixes of `device_id`, oldest first. Return their count."""
        erased_count = 0
        erase_batch = partial(deletion.erase_fixes, device_id=device_id)
        with self.keep_open():
            while batch_count := self._delete_batch(erase_batch):
                erased_count += batch_count
            self._database.truncate_wal()
        return erased_count

    def _write_records(self, records: Sequence[FixRecord]) -> None:
        """Insert `records`, and then advance the clock, so that a correction covers them."""
        with self._database.transaction() as db:
            clock = load_clock(db)
            reading = self._read_clock()
            jump_s = clock.get_unsettled_jump_s(reading)
            if jump_s is None or not clock.is_same_boot(reading):
                clear_backdated(db)
            limited_device_ids = insert_records(db, records, clock.get_time_s(reading), jump_s)
            clock, correction = advance_clock(clock, reading)
            if correction:
                apply_correction(db, correction)
            save_clock(db, clock)
            while records and self._evict_batch(db, _EVICTION_BATCH_SIZE, clock.time_s):
                pass
        self._clock = clock
        self._rate_limited_at_s |= dict.fromkeys(limited_device_ids, reading.uptime_s)

    def _delete_excess(self, db: sqlite3.Connection, max_count: int) -> int:
        """Delete expired fixes, or else those beyond the size limit. Return their count."""
        clock = load_clock(db)
        reading = self._read_clock()
        before_s = clock.get_expiry_time_s(reading) - self._settings.retention_s
        expired_count = deletion.expire_fixes(db, max_count, before_s)
        return expired_count or self._evict_batch(db, max_count, clock.get_time_s(reading))

    def _evict_batch(self, db: sqlite3.Connection, max_count: int, now_s: float) -> int:
        used_fraction = deletion.measure_size_bytes(db) / self._settings.max_bytes
        if used_fraction < _SIZE_ALERT_FRACTION:
            self._is_at_size_limit = False
        if used_fraction <= 1:
            return 0
        self._is_at_size_limit = True
        return deletion.evict_fixes(db, max_count, now_s)

    def _delete_batch(self, delete: DeleteBatch) -> int:
        """Run `delete(db, max_count)` in a transaction small enough for the disk's free space."""
        max_count = _DELETION_BATCH_SIZE
        while True:
            try:
                with self._database.transaction() as db:
                    return delete(db, max_count)
            except DiskError:
                if not self._disk_space.release_reserve():
                    max_count //= 4
                if not max_count:
                    raise
                self._release_wal_space()

    def _release_wal_space(self) -> None:
        """Checkpoint, which frees the WAL and the deleted pages, unless the file has to grow."""
        with suppress(DiskError):
            self._database.truncate_wal()

    def list_device_ids(self) -> list[str]:
        """Return the sorted IDs of the devices that have fixes."""
        with self._database.transaction(write=False) as db:
            return [name for (name,) in db.execute("SELECT name FROM devices ORDER BY name")]

    def load_latest_fixes(
        self, device_id: str | None = None, at_s: float | None = None
    ) -> list[FixDocument]:
        """Return the latest fix up to `at_s` of `device_id`, or of each device.

        An "unknown" fix has `last_known`: the last fix before it that has a location.
        """
        return _parse_items(self.load_latest_json(device_id, at_s))

    def load_latest_json(self, device_id: str | None, at_s: float | None) -> str:
        """Return `load_latest_fixes` as comma-separated JSON objects."""
        parameters = _build_range_parameters(device_id or "", None, at_s)
        with self._database.transaction(write=False) as db:
            return db.execute(queries.SELECT_LATEST_FIXES, parameters).fetchone()[0] or ""

    def iterate_fixes(
        self, device_id: str, start_s: float | None = None, end_s: float | None = None
    ) -> Iterator[FixDocument]:
        """Yield the fixes from `start_s` to `end_s` inclusive, oldest first."""
        for page in self.iterate_json_pages(device_id, start_s, end_s):
            yield from _parse_items(page)

    def iterate_json_pages(
        self, device_id: str, start_s: float | None, end_s: float | None
    ) -> Iterator[str]:
        """Yield `iterate_fixes` as pages of comma-separated JSON objects, to bound memory."""
        parameters = _build_range_parameters(device_id, start_s, end_s)
        while True:
            with self._database.transaction(write=False) as db:
                page, last_ms = db.execute(queries.SELECT_FIX_PAGE, parameters).fetchone()
            if not page:
                return
            yield page
            parameters["start_ms"] = last_ms + 1

    def find_gaps(
        self, device_id: str, start_s: float | None = None, end_s: float | None = None
    ) -> list[Gap]:
        """Return the gaps that overlap `start_s` to `end_s`, oldest first and not clipped."""
        parameters = _build_range_parameters(device_id, start_s, end_s)
        parameters["now_ms"] = to_milliseconds(self.get_time_s())
        parameters["gap_ms"] = to_milliseconds(MIN_GAP_S)
        with self._database.transaction(write=False) as db:
            return [Gap(*row) for row in db.execute(queries.SELECT_GAPS, parameters)]


def _build_range_parameters(
    device_id: str, start_s: float | None, end_s: float | None
) -> dict[str, str | int]:
    return {
        "name": device_id,
        "start_ms": -MAX_TIME_MS if start_s is None else to_milliseconds(start_s),
        "end_ms": MAX_TIME_MS if end_s is None else to_milliseconds(end_s),
    }


def _parse_items(items_json: str) -> list[FixDocument]:
    return list(json.loads(f"[{items_json}]"))
