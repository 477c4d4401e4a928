"""The tables of coordinator.db, and the migrations from its earlier formats."""

import sqlite3
from contextlib import suppress
from dataclasses import replace

from fedloc.errors import InvalidDataError
from fedloc.model.model import Model
from fedloc.storage.database import append_checksum, verify_checksum
from fedloc.storage.formats import Format
from fedloc.storage.serialization import parse_json, to_json

_CREATE_PARTS_TABLE = (
    "CREATE TABLE parts (owner TEXT, name TEXT, kind TEXT, content BLOB, UNIQUE (owner, name))"
)
TABLES = f"""
CREATE TABLE checkpoint (id INTEGER PRIMARY KEY, state BLOB, version INTEGER);
CREATE TABLE models (version INTEGER PRIMARY KEY, digest TEXT, landmark INTEGER, content BLOB);
CREATE TABLE rounds (round INTEGER PRIMARY KEY, time_s REAL, summary BLOB);
CREATE TABLE ledger (
    round INTEGER, device TEXT, kind TEXT, bits INTEGER, budget_bits INTEGER, refusal TEXT,
    UNIQUE (round, device, kind));
CREATE TABLE presence (device TEXT PRIMARY KEY, seen_s REAL, digest TEXT);
CREATE TABLE requests (id INTEGER PRIMARY KEY, rollback_to INTEGER);
{_CREATE_PARTS_TABLE}
"""
_SELECT_MODEL = "SELECT content FROM models WHERE version = ?"


def _migrate_to_version_2(db: sqlite3.Connection) -> None:
    """Split the state record into one record for each owner, and add checksums to the blobs."""
    db.execute(_CREATE_PARTS_TABLE)
    db.create_function("with_checksum", 1, append_checksum)
    if row := db.execute("SELECT state, version, carry FROM checkpoint").fetchone():
        _split_state(db, *row)
    db.execute("ALTER TABLE checkpoint DROP COLUMN carry")
    for table, column in (
        ("checkpoint", "state"),
        ("models", "content"),
        ("rounds", "summary"),
        ("parts", "content"),
    ):
        db.execute(f"UPDATE {table} SET {column} = with_checksum({column})")


def _split_state(db: sqlite3.Connection, state: bytes, version: int, carry: bytes) -> None:
    """Convert the format-1 checkpoint. `carry` is the residual followed by the momentum."""
    old_state = parse_json(state)
    (content,) = db.execute(_SELECT_MODEL, (version,)).fetchone()
    model = Model.from_bytes(content)
    model = model.with_metadata(
        trained_on=replace(model.metadata.trained_on, missing_aps=tuple(old_state["lost_aps"]))
    )
    db.execute("UPDATE models SET content = ? WHERE version = ?", (model.to_bytes(), version))

    # Both vectors in `carry` have the layout of the stored weights, so they reuse that header.
    vector_bytes = len(carry) // 2
    header = content[: len(content) - vector_bytes]
    teacher_row = db.execute(_SELECT_MODEL, (old_state["teacher_version"],)).fetchone() or (
        model.to_bytes(),
    )
    added_group_counts = {
        name: device["rows_added"] for name, device in old_state["devices"].items()
    }
    db.executemany(
        "INSERT INTO parts VALUES (?, ?, ?, ?)",
        [
            ("Broadcast", "residual", "model", header + carry[:vector_bytes]),
            ("CoverageFedAvg", "momentum", "model", header + carry[vector_bytes:]),
            ("CoverageFedAvg", "teacher", "model", teacher_row[0]),
            ("Admission", "spent", "json", to_json(added_group_counts)),
            ("ServerSurvey", "digest", "json", to_json(old_state["seed_digest"])),
            ("ServerSurvey", "since", "json", to_json(old_state["seed_since"])),
        ],
    )
    (source_version,) = db.execute(
        "SELECT min(version) FROM models WHERE digest = ?", (old_state["source_digest"],)
    ).fetchone()
    record = {
        "state": old_state | {"source_version": source_version or 1},
        "progress": old_state
        | {
            "run_start": old_state["lesson_start"],
            "converged": old_state["quiet"],
            "gain": old_state["progress"],
        },
        "devices": {
            name: device | {"learned_revision": device["taught_revision"]}
            for name, device in old_state["devices"].items()
        },
    }
    db.execute("UPDATE checkpoint SET state = ?", (to_json(record),))


def _migrate_to_version_3(db: sqlite3.Connection) -> None:
    """Update the digests of format-1 models, which change when the models are converted.

    The source model may no longer be stored, so `load_initial_checkpoint` updates `source_digest`.
    """
    for version, old_digest in db.execute("SELECT version, digest FROM models").fetchall():
        row = db.execute(_SELECT_MODEL, (version,)).fetchone()
        with suppress(InvalidDataError):  # a corrupt model is reported when it is used
            digest = Model.from_bytes(verify_checksum(row[0])).digest
            db.execute("UPDATE models SET digest = ? WHERE version = ?", (digest, version))
            db.execute(
                "UPDATE presence SET digest = ? WHERE digest = substr(?, 1, 16)",
                (digest[:16], old_digest),
            )


STATE_FORMAT = Format("coordinator state", (_migrate_to_version_2, _migrate_to_version_3))
