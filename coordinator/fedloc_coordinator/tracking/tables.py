"""The tables of fixes.db, and the migration from its earlier format."""

import sqlite3
import time

from fedloc.errors import InvalidDataError
from fedloc.storage.database import append_checksum, verify_checksum
from fedloc.storage.formats import Format
from fedloc.storage.serialization import from_json, to_json
from fedloc_coordinator.tracking.clock import ClockState, Jump

MAX_TIME_MS = 2**62
FIX_COLUMNS = (
    "building",
    "floor",
    "x",
    "y",
    "room",
    "radius_m",
    "reason",
    "model_version",
    "latitude",
    "longitude",
)
"""The columns of `fixes` after `device` and `time_ms`, in the order of `Fix` after `status`."""


def _build_size_sql(row: str) -> str:
    """Return SQL that estimates the bytes of `row` of `fixes`. Only its labels vary much."""
    labels = ("building", "floor", "room", "reason")
    return " + ".join(["50", *(f"ifnull(length({row}.{label}), 0)" for label in labels)])


_VERSION_2_STATEMENTS = (
    "ALTER TABLE devices ADD COLUMN size_bytes INTEGER DEFAULT 0",
    # The time of its last fix in a minute in which the device exceeded `NOISY_FIXES_PER_MINUTE`.
    "ALTER TABLE devices ADD COLUMN noisy_ms INTEGER DEFAULT 0",
    "CREATE TABLE clock (id INTEGER PRIMARY KEY, state BLOB)",
    # The sequence numbers that have been received. These rows outlast the fixes and the device.
    """CREATE TABLE received (
        name TEXT, stream_id TEXT, first INTEGER, last INTEGER, updated_ms INTEGER,
        PRIMARY KEY (name, stream_id, first)) WITHOUT ROWID""",
    # Fixes received after the clock's last jump, but timed before it. Its correction covers them.
    "CREATE TABLE backdated (device, time_ms, PRIMARY KEY (device, time_ms)) WITHOUT ROWID",
    f"""CREATE TRIGGER count_insert AFTER INSERT ON fixes BEGIN
        UPDATE devices SET size_bytes = size_bytes + {_build_size_sql("new")}
        WHERE id = new.device; END""",
    f"""CREATE TRIGGER count_delete AFTER DELETE ON fixes BEGIN
        UPDATE devices SET size_bytes = size_bytes - ({_build_size_sql("old")})
        WHERE id = old.device; END""",
)
# A device's fixes are adjacent and in order of time, so a day of them is one short read.
# `last_known_ms` is the time of the device's latest fix that has a location.
TABLES = f"""
CREATE TABLE devices (id INTEGER PRIMARY KEY, name TEXT UNIQUE, last_known_ms INTEGER);
CREATE TABLE fixes (
    device INTEGER, time_ms INTEGER, building, floor, x REAL, y REAL, room TEXT, radius_m REAL,
    reason TEXT, model_version INTEGER, latitude REAL, longitude REAL,
    PRIMARY KEY (device, time_ms)) WITHOUT ROWID;
{";".join(_VERSION_2_STATEMENTS)}
"""
UPDATE_LAST_KNOWN = """
UPDATE devices SET last_known_ms = (
    SELECT time_ms FROM fixes WHERE device = id AND reason IS NULL ORDER BY time_ms DESC LIMIT 1)
"""


def to_milliseconds(time_s: float) -> int:
    return round(1000 * time_s)


def load_clock(db: sqlite3.Connection) -> ClockState:
    row = db.execute("SELECT state FROM clock").fetchone()
    if row is None:
        return ClockState()
    state = from_json(ClockState, verify_checksum(row[0]))
    if not state.jumps:
        raise InvalidDataError("the clock's jumps are empty")
    return state


def save_clock(db: sqlite3.Connection, state: ClockState) -> None:
    db.execute("REPLACE INTO clock VALUES (1, ?)", (append_checksum(to_json(state)),))


def _migrate_to_version_2(db: sqlite3.Connection) -> None:
    """Add sizes, sequence numbers and the clock. `fixes` is read once, and not rewritten."""
    for statement in _VERSION_2_STATEMENTS:
        db.execute(statement)
    db.execute(
        "UPDATE devices SET size_bytes = "
        f"(SELECT ifnull(sum({_build_size_sql('fixes')}), 0) FROM fixes WHERE device = id)"
    )
    db.execute(UPDATE_LAST_KNOWN)
    first_s = _select_time_s(db, "min", 0, MAX_TIME_MS)
    last_s = _select_time_s(db, "max", 0, MAX_TIME_MS)
    if first_s is None or last_s is None:
        return
    # Fixes in the future come from a wrong clock. The jump before them lets it be corrected.
    now_ms = to_milliseconds(time.time())
    last_past_s = _select_time_s(db, "max", 0, now_ms)
    first_future_s = _select_time_s(db, "min", now_ms + 1, MAX_TIME_MS)
    jumps = [Jump(0.0, first_s)]
    if last_past_s and first_future_s:
        jumps.append(Jump(last_past_s, first_future_s))
    expiry_time_s = last_past_s or last_s
    save_clock(db, ClockState(time_s=last_s, expiry_time_s=expiry_time_s, jumps=tuple(jumps)))


def _select_time_s(
    db: sqlite3.Connection, aggregate: str, start_ms: int, end_ms: int
) -> float | None:
    """Return the "min" or "max" time of the fixes from `start_ms` to `end_ms`."""
    query = f"""
    SELECT {aggregate}((
        SELECT {aggregate}(time_ms) FROM fixes WHERE device = id AND time_ms BETWEEN ? AND ?
    )) / 1e3 FROM devices
    """
    time_s: float | None = db.execute(query, (start_ms, end_ms)).fetchone()[0]
    return time_s


HISTORY_FORMAT = Format("history of fixes", (_migrate_to_version_2,))
