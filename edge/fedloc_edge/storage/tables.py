"""The tables of device.db, and the migrations from its earlier formats."""

import json
import sqlite3

from fedloc.storage.database import append_checksum
from fedloc.storage.formats import Format
from fedloc.storage.serialization import parse_json

_WITHDRAWN_TABLE = "CREATE TABLE withdrawn (first_model_version INTEGER PRIMARY KEY)"
_UNLABELLED_TABLE = (
    "CREATE TABLE daily (id INTEGER PRIMARY KEY AUTOINCREMENT, area INTEGER, scans BLOB)"
)
_BANDS_TABLE = "CREATE TABLE bands (ap TEXT PRIMARY KEY, band INTEGER) WITHOUT ROWID"
_WALK_SCANS_TABLE = (
    "CREATE TABLE walk_scans "
    "(id INTEGER PRIMARY KEY, survey INTEGER, walk_time_s REAL, content BLOB)"
)
TABLES = f"""
CREATE TABLE surveys (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, kind TEXT, created_s REAL,
    scans INTEGER DEFAULT 0, status TEXT DEFAULT '', first_model_version INTEGER, digest TEXT,
    x REAL, y REAL, building TEXT, floor TEXT, room TEXT, changes INTEGER DEFAULT 0,
    held TEXT DEFAULT '', confirmed INTEGER DEFAULT 0, edits INTEGER DEFAULT 0);
CREATE TABLE scans (
    id INTEGER PRIMARY KEY AUTOINCREMENT, survey INTEGER, wifi TEXT,
    x REAL, y REAL, building TEXT, floor TEXT, room TEXT, device TEXT, time_s REAL,
    latitude REAL, longitude REAL, checksum INTEGER);
CREATE INDEX scans_by_survey ON scans (survey);
CREATE TABLE memory (name TEXT PRIMARY KEY, content BLOB);
{_WITHDRAWN_TABLE};
{_UNLABELLED_TABLE};
{_BANDS_TABLE};
{_WALK_SCANS_TABLE}
"""


def _migrate_to_version_2(db: sqlite3.Connection) -> None:
    """Rewrites no scan, so it needs little free space."""
    db.execute("ALTER TABLE surveys DROP COLUMN one_band")
    for column in (
        "held TEXT DEFAULT ''",
        "confirmed INTEGER DEFAULT 0",
        "edits INTEGER DEFAULT 0",
    ):
        db.execute(f"ALTER TABLE surveys ADD COLUMN {column}")
    for column in ("latitude REAL", "longitude REAL", "checksum INTEGER"):
        db.execute(f"ALTER TABLE scans ADD COLUMN {column}")
    for table in (_WITHDRAWN_TABLE, _UNLABELLED_TABLE, _BANDS_TABLE):
        db.execute(table)
    records = dict(db.execute("SELECT name, content FROM memory"))
    state = parse_json(records.pop("saved", b"{}"))
    state |= {"drift": state.get("novelty", {}), "epoch": 0}
    records.pop("wanted", None)  # the unsent residual, which training recomputes
    if update := records.pop("update", None):
        state["epoch"] = int.from_bytes(update[1:5], "little")
    records["identity"] = records["client"] = json.dumps(state).encode()
    db.execute("DELETE FROM memory")
    rows = ((key, append_checksum(value)) for key, value in records.items())
    db.executemany("INSERT INTO memory VALUES (?, ?)", rows)


def _migrate_to_version_3(db: sqlite3.Connection) -> None:
    db.execute(_WALK_SCANS_TABLE)


STORE_FORMAT = Format("device store", (_migrate_to_version_2, _migrate_to_version_3))
