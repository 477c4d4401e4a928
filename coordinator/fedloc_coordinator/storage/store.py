"""The coordinator's checkpoint, earlier models and message log, in one SQLite file."""

import io
import json
import sqlite3
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.model.model import Model
from fedloc.storage.database import Database, append_checksum, validate_row_types, verify_checksum
from fedloc.storage.serialization import Key, from_json, parse_json, to_json
from fedloc_coordinator.rounds.convergence import RunProgress
from fedloc_coordinator.rounds.device_registry import DeviceRecord
from fedloc_coordinator.rounds.message_log import MessageLogEntry, RoundSummary
from fedloc_coordinator.rounds.state import Checkpoint, FleetState
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.storage.tables import STATE_FORMAT, TABLES
from fedloc_coordinator.strategy.base import State
from fedloc_export.model_file import write_model

MAX_RECENT_MODELS = 20
MAX_MILESTONE_MODELS = 10
"""A milestone (the column `landmark`) is the first or last model of a training run."""
MAX_ROUND_SUMMARIES = 2000
MAX_LOG_ENTRIES = 200_000

# After a crash a round is run again, and its updates replace their own entries.
_UPSERT_LOG_ENTRY = """
INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    bits = excluded.bits + CASE WHEN kind IN ('presence', 'snapshot') THEN bits ELSE 0 END,
    refusal = CASE WHEN excluded.refusal = '' AND kind = 'presence'
        THEN refusal ELSE excluded.refusal END
"""
_BRIEF_LOG_FILTER = """
WHERE refusal != '' OR (round, device, kind) IN
    (SELECT max(round), device, kind FROM ledger GROUP BY device, kind)
"""

_PartKey = tuple[str, str]
"""The `state_key` of a part, and a key in its `state`."""


@dataclass(frozen=True)
class Presence:
    last_seen_at_s: float
    """The Unix time of the device's last message, by the coordinator's clock."""
    digest_prefix: str
    """The start of the digest of the device's model."""


@dataclass(frozen=True)
class _CheckpointRecord:
    """The part of a checkpoint that is stored as JSON."""

    state: Annotated[FleetState, Key("state")]
    progress: Annotated[RunProgress, Key("progress")]
    devices: Annotated[Mapping[str, DeviceRecord], Key("devices")]


class CoordinatorStore:
    def __init__(self, state_directory: Path, create: bool = False) -> None:
        paths = CoordinatorDirectory(state_directory)
        if not create and not paths.database.exists():
            raise FedlocError(
                f"No coordinator has run on {state_directory}. "
                "Check --state, or start 'coordinator serve'."
            )
        self.model_path = paths.model
        remedy = (
            f"Restore a backup. Without one, move that file away and serve {self.model_path}: "
            "only the fleet's history is then lost."
        )
        self._database = Database(paths.database, TABLES, STATE_FORMAT, remedy)
        # What the last `save` wrote. The next one skips values that are the same object.
        self._saved_model: Model | None = None
        self._saved_parts: dict[_PartKey, object] = {}

    def load_checkpoint(self) -> Checkpoint | None:
        with self._database.transaction(write=False) as db:
            row = db.execute("SELECT state, version FROM checkpoint").fetchone()
            if row is None:
                if db.execute("SELECT 1 FROM models").fetchone():
                    raise InvalidDataError("it has models but no checkpoint")
                return None
            record_content, version = row
            record = from_json(_CheckpointRecord, verify_checksum(record_content))
            parts: dict[str, State] = {}
            for owner, name, kind, content in db.execute("SELECT * FROM parts"):
                parts.setdefault(owner, {})[name] = _decode_part(kind, verify_checksum(content))
            model = _select_model(db, version)
            return Checkpoint(record.state, model, record.progress, record.devices, parts)

    def save(
        self,
        checkpoint: Checkpoint | None,
        entries: Sequence[MessageLogEntry] = (),
        summaries: Sequence[RoundSummary] = (),
        devices: Mapping[str, DeviceRecord] | None = None,
    ) -> None:
        """Write everything in one transaction, so that the message log always matches the model.

        The presence of each device in `devices` is updated if it has an authentic entry in
        `entries`. With `checkpoint` None, the stored checkpoint is unchanged.
        """
        parts = _flatten_parts(checkpoint.parts) if checkpoint else {}
        changed_part_rows = [
            (*key, *_encode_part(key, value))
            for key, value in parts.items()
            if key not in self._saved_parts or self._saved_parts[key] is not value
        ]
        with self._database.transaction() as db:
            db.executemany(_UPSERT_LOG_ENTRY, map(_to_log_row, entries))
            _update_presence(db, entries, devices or {})
            for summary in summaries:
                row = (summary.round, time.time(), append_checksum(to_json(summary)))
                db.execute("REPLACE INTO rounds VALUES (?, ?, ?)", row)
            if checkpoint is None:
                return
            removed_keys = set(db.execute("SELECT owner, name FROM parts")) - parts.keys()
            db.executemany("DELETE FROM parts WHERE owner = ? AND name = ?", removed_keys)
            db.executemany("REPLACE INTO parts VALUES (?, ?, ?, ?)", changed_part_rows)
            self._write_checkpoint(db, checkpoint)
            _prune_tables(db, checkpoint)
        self._saved_model = checkpoint.model
        self._saved_parts = parts

    def _write_checkpoint(self, db: sqlite3.Connection, checkpoint: Checkpoint) -> None:
        model = checkpoint.model
        version = model.metadata.version
        record = _CheckpointRecord(checkpoint.state, checkpoint.progress, checkpoint.devices)
        record_content = append_checksum(to_json(record))
        db.execute("REPLACE INTO checkpoint VALUES (1, ?, ?)", (record_content, version))
        if model is not self._saved_model:
            db.execute(
                "INSERT INTO models VALUES (?, ?, 0, ?) "
                "ON CONFLICT DO UPDATE SET content = excluded.content",
                (version, model.digest, append_checksum(model.to_bytes())),
            )
        if _is_milestone(checkpoint):
            db.execute(
                "UPDATE models SET landmark = 1 WHERE version = ? AND NOT landmark", (version,)
            )

    def export_model(self, model: Model) -> None:
        """Write `model` to `model_path`, unless it has no APs yet."""
        if model.metadata.schema.aps:
            write_model(self.model_path, model)

    def load_digests(self) -> dict[int, str]:
        """Return the digest of each stored model version, oldest first."""
        with self._database.transaction(write=False) as db:
            rows = db.execute("SELECT version, digest FROM models ORDER BY version")
            return dict(validate_row_types(rows, int, str))

    def load_model(self, version: int) -> Model:
        with self._database.transaction(write=False) as db:
            return _select_model(db, version)

    def load_history(self, since_s: float = 0) -> list[RoundSummary]:
        """Return the summaries of the rounds that closed at Unix time `since_s` or later."""
        with self._database.transaction(write=False) as db:
            rows = db.execute(
                "SELECT summary FROM rounds WHERE time_s >= ? ORDER BY round", (since_s,)
            )
            return [from_json(RoundSummary, verify_checksum(summary)) for (summary,) in rows]

    def load_message_log(self, brief: bool = False) -> list[MessageLogEntry]:
        """Return the log. If `brief`, only rejections and each device's last entry of each kind."""
        row_filter = _BRIEF_LOG_FILTER if brief else ""
        with self._database.transaction(write=False) as db:
            cursor = db.execute(f"SELECT * FROM ledger {row_filter} ORDER BY round, device, kind")
            rows = validate_row_types(cursor, int, str, str, int, int, str)
            return [MessageLogEntry(*row) for row in rows]

    def load_presence(self) -> dict[str, Presence]:
        with self._database.transaction(write=False) as db:
            rows = validate_row_types(db.execute("SELECT * FROM presence"), str, float, str)
            return {device_id: Presence(time_s, digest) for device_id, time_s, digest in rows}

    def request_rollback(self, version: int) -> None:
        """Store a request, which the running service polls for."""
        with self._database.transaction() as db:
            db.execute("REPLACE INTO requests VALUES (1, ?)", (version,))

    def clear_rollback_request(self) -> None:
        with self._database.transaction() as db:
            db.execute("REPLACE INTO requests VALUES (1, NULL)")

    def load_rollback_request(self) -> int | None:
        with self._database.transaction(write=False) as db:
            rows = db.execute("SELECT rollback_to FROM requests WHERE rollback_to IS NOT NULL")
            return next((version for (version,) in validate_row_types(rows, int)), None)

    def check_integrity(self) -> None:
        """Read the whole database. Raises CorruptionError if any part is corrupt."""
        self._database.check_integrity()
        self.load_checkpoint()
        self.load_history()
        self.load_message_log()
        self.load_presence()
        for version in self.load_digests():
            self.load_model(version)

    def build_lost_database_error(self) -> FedlocError:
        """Return the error for a model file that the database has no record of."""
        return FedlocError(
            f"{self._database.path} has no record of {self.model_path}, so it was lost or "
            f"replaced. Restore a backup, or serve {self.model_path} itself to continue from it."
        )

    def copy_to(self, output_path: Path) -> None:
        """Write a consistent copy of the database, also while the service runs."""
        self._database.copy_to(output_path)


def _to_log_row(entry: MessageLogEntry) -> tuple[object, ...]:
    return entry.round, entry.device, entry.kind, entry.bits, entry.budget_bits, entry.rejection


def _update_presence(
    db: sqlite3.Connection, entries: Sequence[MessageLogEntry], devices: Mapping[str, DeviceRecord]
) -> None:
    sender_ids = {entry.device for entry in entries if entry.kind != "forgery"}
    for device_id in sender_ids & devices.keys():
        row = (device_id, time.time(), devices[device_id].digest)
        db.execute("REPLACE INTO presence VALUES (?, ?, ?)", row)


def _is_milestone(checkpoint: Checkpoint) -> bool:
    last_closed_round = checkpoint.state.last_closed_round
    return checkpoint.progress.is_converged or last_closed_round == checkpoint.progress.run_start


def _prune_tables(db: sqlite3.Connection, checkpoint: Checkpoint) -> None:
    """Delete old rows. The source model and the latest milestones outlast other models."""
    state = checkpoint.state
    last_expired_version = checkpoint.model.metadata.version - MAX_RECENT_MODELS
    db.execute(
        "DELETE FROM models WHERE version <= ? AND version != ? AND version NOT IN "
        "(SELECT version FROM models WHERE landmark ORDER BY version DESC LIMIT ?)",
        (last_expired_version, state.source_version, MAX_MILESTONE_MODELS),
    )
    db.execute("DELETE FROM rounds WHERE round <= ?", (state.round - MAX_ROUND_SUMMARIES,))
    db.execute(
        "DELETE FROM ledger WHERE rowid <= (SELECT max(rowid) FROM ledger) - ?", (MAX_LOG_ENTRIES,)
    )


def _select_model(db: sqlite3.Connection, version: int) -> Model:
    row = db.execute("SELECT content FROM models WHERE version = ?", (version,)).fetchone()
    if row is None:
        raise InvalidDataError(f"model version {version} is missing")
    model = Model.from_bytes(verify_checksum(row[0]))
    if model.metadata.version != version:
        raise InvalidDataError(f"model has version {model.metadata.version}, expected {version}")
    return model


def _flatten_parts(parts: Mapping[str, Mapping[str, object]]) -> dict[_PartKey, object]:
    return {(owner, name): value for owner, state in parts.items() for name, value in state.items()}


def _encode_part(key: _PartKey, value: object) -> tuple[str, bytes]:
    """Return the `kind` and `content` columns for `value`."""
    if isinstance(value, Model):
        return "model", append_checksum(value.to_bytes())
    try:
        if isinstance(value, np.ndarray):
            buffer = io.BytesIO()
            np.save(buffer, value, allow_pickle=False)
            return "array", append_checksum(buffer.getvalue())
        return "json", append_checksum(json.dumps(value).encode())
    except (TypeError, ValueError) as error:
        owner, name = key
        raise FedlocError(
            f"Cannot save {owner}.state[{name!r}], of type {type(value).__name__}. "
            "Store only models, arrays or JSON values there."
        ) from error


def _decode_part(kind: str, content: bytes) -> Any:
    if kind == "array":
        return np.load(io.BytesIO(content))
    return Model.from_bytes(content) if kind == "model" else parse_json(content)
