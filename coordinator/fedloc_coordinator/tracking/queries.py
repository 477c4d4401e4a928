"""The SQL that reads fixes. SQLite builds their JSON without holding the GIL, which rounds need."""

from fedloc_coordinator.tracking.tables import FIX_COLUMNS

PAGE_SIZE = 5000
_GEOGRAPHIC_COLUMNS = ("latitude", "longitude")


def _build_json_sql(row: str) -> str:
    """Return SQL for `row` of `fixes` as a `FixDocument`."""
    pairs = [
        f"'device', name, 'timestamp', {row}.time_ms / 1e3",
        f"'status', iif({row}.reason IS NULL, 'ok', 'unknown')",
        *(f"'{name}', {row}.{name}" for name in FIX_COLUMNS if name not in _GEOGRAPHIC_COLUMNS),
    ]
    geographic_pairs = [f"'{name}', {row}.{name}" for name in _GEOGRAPHIC_COLUMNS]
    local_json = f"json_object({', '.join(pairs)})"
    geographic_json = f"json_object({', '.join(pairs + geographic_pairs)})"
    return f"iif({row}.latitude IS NULL, {local_json}, {geographic_json})"


# `last_known_ms` bounds the search for `known`, which is one seek if the device is still lost.
SELECT_LATEST_FIXES = f"""
SELECT group_concat(fix) FROM (
    SELECT iif(known.device IS NULL, {_build_json_sql("latest")},
        json_set({_build_json_sql("latest")}, '$.last_known', json({_build_json_sql("known")}))
    ) AS fix
    FROM devices CROSS JOIN fixes latest ON latest.device = id AND latest.time_ms =
        (SELECT max(time_ms) FROM fixes WHERE device = id AND time_ms <= :end_ms)
    LEFT JOIN fixes known ON known.device = id AND known.time_ms = iif(latest.reason IS NULL, NULL,
        (SELECT time_ms FROM fixes WHERE device = id AND reason IS NULL
            AND time_ms <= min(latest.time_ms, last_known_ms) ORDER BY time_ms DESC LIMIT 1))
    WHERE :name IN (name, '') ORDER BY name)
"""
SELECT_FIX_PAGE = f"""
SELECT group_concat(fix), max(time_ms) FROM (
    SELECT {_build_json_sql("fixes")} AS fix, time_ms FROM devices CROSS JOIN fixes ON device = id
    WHERE name = :name AND time_ms BETWEEN :start_ms AND :end_ms ORDER BY time_ms LIMIT {PAGE_SIZE})
"""
# Each hop goes to the last fix within `:gap_ms`, or else to the next fix, so most rows are skipped.
SELECT_GAPS = """
WITH RECURSIVE hop(id, previous_ms, next_ms) AS (
    SELECT id, NULL, coalesce(
        (SELECT max(time_ms) FROM fixes WHERE device = id AND time_ms <= :start_ms),
        (SELECT min(time_ms) FROM fixes WHERE device = id))
    FROM devices WHERE name = :name
    UNION ALL
    SELECT id, next_ms, coalesce(
        (SELECT max(time_ms) FROM fixes
            WHERE device = id AND time_ms > next_ms AND time_ms <= next_ms + :gap_ms),
        (SELECT min(time_ms) FROM fixes WHERE device = id AND time_ms > next_ms))
    FROM hop WHERE next_ms < :end_ms)
SELECT previous_ms / 1e3, next_ms / 1e3 FROM hop
WHERE ifnull(next_ms, :now_ms) - previous_ms > :gap_ms ORDER BY previous_ms
"""
