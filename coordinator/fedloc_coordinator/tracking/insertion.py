"""Writing fixes inside a transaction: duplicates, the rate limit, and clock corrections."""

import sqlite3
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedloc.model.fix import Fix
from fedloc_coordinator.tracking.clock import Correction
from fedloc_coordinator.tracking.tables import (
    FIX_COLUMNS,
    MAX_TIME_MS,
    UPDATE_LAST_KNOWN,
    to_milliseconds,
)

MAX_FIXES_PER_MINUTE = 1200
"""For each device, by the fixes' own times, so a backlog may arrive at any speed. Above it, one fix
for each second is stored, so that the device's position stays current."""
NOISY_FIXES_PER_MINUTE = 120
"""A device above this rate is the first to lose fixes at the size limit."""
MAX_RANGES_PER_DEVICE = 1000
"""Of received sequence numbers. A stream that arrives whole needs one."""
_MINUTE_MS = 60_000
_CORRECTION_PAGE_SIZE = 5000
_INSERT_FIX = f"INSERT INTO fixes VALUES (?, ?{', ?' * len(FIX_COLUMNS)})"
_PRUNE_RANGES = f"""
DELETE FROM received WHERE name = :name AND (stream_id, first) IN (
    SELECT stream_id, first FROM received WHERE name = :name
    ORDER BY updated_ms DESC, first DESC LIMIT -1 OFFSET {MAX_RANGES_PER_DEVICE})
"""


@dataclass(frozen=True)
class FixRecord:
    device: str
    time_s: float
    """On the clock of `FixHistory.get_time_s`."""
    fix: Fix
    stream_id: str = ""
    """Empty for a plain fix, which cannot be recognized as a duplicate."""
    sequence: int = 0


class _FixKey(NamedTuple):
    device_key: int
    time_ms: int


class _SequenceSet:
    """A set of integers, as sorted and disjoint (first, last) ranges."""

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        self.ranges = list(ranges)

    def add(self, sequence: int) -> bool:
        """Add `sequence`. Return False if it was already in the set."""
        start = end = bisect_right(self.ranges, sequence, key=lambda bounds: bounds[0])
        first = last = sequence
        if start > 0 and self.ranges[start - 1][1] >= sequence:
            return False
        if start > 0 and self.ranges[start - 1][1] == sequence - 1:
            start -= 1
            first = self.ranges[start][0]
        if end < len(self.ranges) and self.ranges[end][0] == sequence + 1:
            last = self.ranges[end][1]
            end += 1
        self.ranges[start:end] = [(first, last)]
        return True


class _Timeline:
    """The times of one device's fixes, loaded a minute at a time."""

    def __init__(self, db: sqlite3.Connection, device_key: int) -> None:
        self._db = db
        self._device_key = device_key
        self._times_ms_by_minute: dict[int, set[int]] = {}
        self._occupied_seconds: set[int] = set()

    def count_fixes_in_minute(self, time_ms: int) -> int:
        return len(self._load_minute(time_ms))

    def exceeds_rate_limit(self, time_ms: int) -> bool:
        is_minute_full = self.count_fixes_in_minute(time_ms) >= MAX_FIXES_PER_MINUTE
        return is_minute_full and time_ms // 1000 in self._occupied_seconds

    def allocate_time_ms(self, time_ms: int) -> int:
        """Occupy and return the first free millisecond at or after `time_ms`."""
        while time_ms in self._load_minute(time_ms):
            time_ms += 1
        self._load_minute(time_ms).add(time_ms)
        self._occupied_seconds.add(time_ms // 1000)
        return time_ms

    def _load_minute(self, time_ms: int) -> set[int]:
        start_ms = time_ms - time_ms % _MINUTE_MS
        if start_ms not in self._times_ms_by_minute:
            rows = self._db.execute(
                "SELECT time_ms FROM fixes WHERE device = ? AND time_ms >= ? AND time_ms < ?",
                (self._device_key, start_ms, start_ms + _MINUTE_MS),
            )
            times_ms = {stored_ms for (stored_ms,) in rows}
            self._times_ms_by_minute[start_ms] = times_ms
            self._occupied_seconds.update(stored_ms // 1000 for stored_ms in times_ms)
        return self._times_ms_by_minute[start_ms]


def insert_records(
    db: sqlite3.Connection, records: Sequence[FixRecord], now_s: float, jump_s: float | None
) -> set[str]:
    """Insert the new ones of `records`. Return the devices that exceeded the rate limit.

    Those timed at or before `jump_s` are also listed in the table `backdated`.
    """
    records_by_device: dict[str, list[FixRecord]] = defaultdict(list)
    for record in _remove_duplicates(db, records, now_s):
        records_by_device[record.device].append(record)
    limited_device_ids = set()
    for device_id, device_records in records_by_device.items():
        keys = _insert_device_records(db, device_id, device_records)
        if len(keys) < len(device_records):
            limited_device_ids.add(device_id)
        if jump_s is not None:
            backdated_keys = [key for key in keys if key.time_ms <= to_milliseconds(jump_s)]
            db.executemany("INSERT OR IGNORE INTO backdated VALUES (?, ?)", backdated_keys)
    return limited_device_ids


def _remove_duplicates(
    db: sqlite3.Connection, records: Sequence[FixRecord], now_s: float
) -> list[FixRecord]:
    """Return the records that have not been received before, and mark them as received."""
    streams: dict[tuple[str, str], list[FixRecord]] = defaultdict(list)
    for record in records:
        streams[record.device, record.stream_id].append(record)
    new_records = []
    for (device_id, stream_id), stream_records in streams.items():
        if not stream_id:
            new_records += stream_records
            continue
        stream_filter = "FROM received WHERE name = ? AND stream_id = ?"
        stored_ranges = db.execute(
            f"SELECT first, last {stream_filter} ORDER BY first", (device_id, stream_id)
        ).fetchall()
        received = _SequenceSet(stored_ranges)
        new_records += [record for record in stream_records if received.add(record.sequence)]
        db.executemany(
            f"DELETE {stream_filter} AND first = ?",
            [(device_id, stream_id, first) for first, _ in {*stored_ranges} - {*received.ranges}],
        )
        db.executemany(
            "INSERT INTO received VALUES (?, ?, ?, ?, ?)",
            [
                (device_id, stream_id, first, last, to_milliseconds(now_s))
                for first, last in {*received.ranges} - {*stored_ranges}
            ],
        )
        if len(received.ranges) > len(stored_ranges):
            db.execute(_PRUNE_RANGES, {"name": device_id})
    return new_records


def _insert_device_records(
    db: sqlite3.Connection, device_id: str, records: Sequence[FixRecord]
) -> list[_FixKey]:
    """Insert those of `records` that are within the rate limit, and return their keys."""
    db.execute("INSERT OR IGNORE INTO devices (name) VALUES (?)", (device_id,))
    device_key, last_known_ms, noisy_ms = db.execute(
        "SELECT id, last_known_ms, noisy_ms FROM devices WHERE name = ?", (device_id,)
    ).fetchone()
    timeline = _Timeline(db, device_key)
    rows = []
    for record in records:
        time_ms = to_milliseconds(record.time_s)
        if timeline.exceeds_rate_limit(time_ms):
            continue
        time_ms = timeline.allocate_time_ms(time_ms)
        rows.append((device_key, time_ms, *record.fix[1:]))
        if record.fix.reason is None:
            last_known_ms = max(last_known_ms or time_ms, time_ms)
        if timeline.count_fixes_in_minute(time_ms) > NOISY_FIXES_PER_MINUTE:
            noisy_ms = max(noisy_ms, time_ms)
    db.executemany(_INSERT_FIX, rows)
    db.execute(
        "UPDATE devices SET last_known_ms = ?, noisy_ms = ? WHERE id = ?",
        (last_known_ms, noisy_ms, device_key),
    )
    return [_FixKey(*row[:2]) for row in rows]


def apply_correction(db: sqlite3.Connection, correction: Correction) -> None:
    """Shift the times of the fixes that `correction` covers. No fix replaces another."""
    after_s = correction.after_s
    times = {
        "after_ms": -MAX_TIME_MS if after_s is None else to_milliseconds(after_s),
        "shift_ms": to_milliseconds(correction.shift_s),
    }
    for (device_key,) in db.execute("SELECT id FROM devices").fetchall():
        # The negated key keeps the rows that have yet to be shifted apart from all others.
        db.execute(
            "UPDATE fixes SET device = -device WHERE device = :key AND time_ms > :after_ms",
            times | {"key": device_key},
        )
        db.execute(
            "UPDATE fixes SET device = -device WHERE device = :key "
            "AND time_ms IN (SELECT time_ms FROM backdated WHERE device = :key)",
            {"key": device_key},
        )
        while _shift_page(db, device_key, times["shift_ms"]):
            pass
    db.execute(
        "UPDATE devices SET noisy_ms = noisy_ms + :shift_ms WHERE noisy_ms > max(:after_ms, 0)",
        times,
    )
    db.execute(UPDATE_LAST_KNOWN)
    clear_backdated(db)


def clear_backdated(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM backdated")


def _shift_page(db: sqlite3.Connection, device_key: int, shift_ms: int) -> int:
    """Move the oldest rows of `-device_key` back to `device_key`. Return their count."""
    rows = db.execute(
        "SELECT time_ms FROM fixes WHERE device = ? ORDER BY time_ms LIMIT ?",
        (-device_key, _CORRECTION_PAGE_SIZE),
    ).fetchall()
    timeline = _Timeline(db, device_key)
    db.executemany(
        "UPDATE fixes SET device = -device, time_ms = ? WHERE device = ? AND time_ms = ?",
        [(timeline.allocate_time_ms(old_ms + shift_ms), -device_key, old_ms) for (old_ms,) in rows],
    )
    return len(rows)
