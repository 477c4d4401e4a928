"""Deleting fixes inside a transaction. Each function deletes at most `max_count` of them."""

import sqlite3

from fedloc_coordinator.tracking.tables import MAX_TIME_MS, to_milliseconds

_NOISY_PERIOD_S = 86_400
"""How long a device counts as noisy after it last exceeded `NOISY_FIXES_PER_MINUTE`."""
_DELETE_OLDEST = """
DELETE FROM fixes WHERE device = :key AND time_ms <= (
    SELECT max(time_ms) FROM (
        SELECT time_ms FROM fixes WHERE device = :key AND time_ms < :before_ms
        ORDER BY time_ms LIMIT :max_count))
"""
_SELECT_EVICTION_CANDIDATE = """
SELECT id, (SELECT max(time_ms) FROM fixes WHERE device = id) AS latest_ms FROM devices
WHERE (SELECT min(time_ms) FROM fixes WHERE device = id) < latest_ms
ORDER BY noisy_ms > ? DESC, size_bytes DESC LIMIT 1
"""
_SELECT_EXPIRED_DEVICES = """
SELECT id FROM devices WHERE (SELECT min(time_ms) FROM fixes WHERE device = id) < ? LIMIT ?
"""
_MAX_DEVICES_PER_EXPIRY = 50


def erase_fixes(db: sqlite3.Connection, max_count: int, device_id: str) -> int:
    """Delete the oldest fixes of `device_id`. Return their count, which is 0 once it has none."""
    row = db.execute("SELECT id FROM devices WHERE name = ?", (device_id,)).fetchone()
    return _delete_oldest(db, row[0], MAX_TIME_MS, max_count) if row else 0


def expire_fixes(db: sqlite3.Connection, max_count: int, before_s: float) -> int:
    """Delete fixes that are older than `before_s`. Return their count."""
    before_ms = to_milliseconds(before_s)
    rows = db.execute(_SELECT_EXPIRED_DEVICES, (before_ms, _MAX_DEVICES_PER_EXPIRY)).fetchall()
    deleted_count = 0
    for (device_key,) in rows:
        deleted_count += _delete_oldest(db, device_key, before_ms, max_count - deleted_count)
    return deleted_count


def evict_fixes(db: sqlite3.Connection, max_count: int, now_s: float) -> int:
    """Delete the oldest fixes of the largest noisy device, or else of the largest device.

    Each device keeps its latest fix. Returns the count of deleted fixes.
    """
    noisy_after_ms = to_milliseconds(now_s - _NOISY_PERIOD_S)
    row = db.execute(_SELECT_EVICTION_CANDIDATE, (noisy_after_ms,)).fetchone()
    if row is None:
        return 0
    device_key, latest_ms = row
    return _delete_oldest(db, device_key, latest_ms, max_count)


def measure_size_bytes(db: sqlite3.Connection) -> int:
    """Return the size that the file will have after the current transaction."""
    query = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size
    """
    return int(db.execute(query).fetchone()[0])


def _delete_oldest(db: sqlite3.Connection, device_key: int, before_ms: int, max_count: int) -> int:
    """Delete a device's oldest fixes before `before_ms`, and the device with its last fix."""
    parameters = {"key": device_key, "before_ms": before_ms, "max_count": max_count}
    deleted_count = db.execute(_DELETE_OLDEST, parameters).rowcount
    db.execute(
        "DELETE FROM devices WHERE id = :key "
        "AND NOT EXISTS (SELECT 1 FROM fixes WHERE device = :key)",
        parameters,
    )
    return deleted_count
