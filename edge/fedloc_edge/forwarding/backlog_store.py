"""The SQLite file that keeps the backlog of fixes across restarts."""

import logging
import sqlite3
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fedloc.errors import CorruptionError, FedlocError, InvalidDataError
from fedloc.storage.database import Database, append_checksum, verify_checksum
from fedloc.storage.formats import Format
from fedloc.storage.serialization import Key, from_json, parse_json, to_json
from fedloc_edge.forwarding.clock import ClockMapping
from fedloc_edge.forwarding.fix_queue import Backlog, Segment

log = logging.getLogger(__name__)

BACKLOG_FORMAT = Format[sqlite3.Connection]("queue of fixes")
_TABLES = """
CREATE TABLE segments (id INTEGER PRIMARY KEY, content BLOB);
CREATE TABLE clocks (id INTEGER PRIMARY KEY, content BLOB)
"""
_REMEDY = "It is replaced, and the fixes that only it held are lost."
_CLOCK_TOLERANCE_S = 0.2
"""A smaller change of a clock offset does not cause a write."""


@dataclass(frozen=True)
class _ClockRecord:
    clocks: Annotated[Mapping[str, ClockMapping], Key("clocks")]


class BacklogStore:
    """Writes only what has changed. Failures are logged, and the next `save` retries."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored_segments: Mapping[int, Segment | None] = {}
        """None marks a corrupt row."""
        self._stored_clocks: Mapping[str, ClockMapping] = {}
        self._error_message = ""

    def load(self) -> Backlog:
        try:
            if self._path.exists():
                self._read_rows()
        except FedlocError as error:
            self._handle_error(error)
        segments = {key: segment for key, segment in self._stored_segments.items() if segment}
        if corrupt_count := len(self._stored_segments) - len(segments):
            log.warning("Skipped %d corrupt segments of fixes in %s.", corrupt_count, self._path)
        return Backlog(segments, self._stored_clocks)

    def save(self, backlog: Backlog) -> None:
        if backlog.segments == self._stored_segments and self._has_clocks(backlog.clocks):
            return
        try:
            self._write_changes(backlog)
        except FedlocError as error:
            self._handle_error(error)
            return
        self._stored_segments = backlog.segments
        self._stored_clocks = backlog.clocks
        self._error_message = ""

    def _open_database(self) -> Database:
        return Database(self._path, _TABLES, BACKLOG_FORMAT, _REMEDY)

    def _read_rows(self) -> None:
        with self._open_database().transaction(write=False) as db:
            rows = db.execute("SELECT id, content FROM segments ORDER BY id")
            self._stored_segments = {key: _decode_segment(content) for key, content in rows}
            for (content,) in db.execute("SELECT content FROM clocks").fetchall():
                self._stored_clocks = from_json(_ClockRecord, verify_checksum(content)).clocks

    def _write_changes(self, backlog: Backlog) -> None:
        removed_ids = self._stored_segments.keys() - backlog.segments.keys()
        new_rows = [
            (segment_id, _encode_segment(segment))
            for segment_id, segment in backlog.segments.items()
            if segment != self._stored_segments.get(segment_id)
        ]
        with self._open_database().transaction() as db:
            db.executemany("DELETE FROM segments WHERE id = ?", [(key,) for key in removed_ids])
            db.executemany("REPLACE INTO segments VALUES (?, ?)", new_rows)
            if backlog.clocks != self._stored_clocks:
                content = append_checksum(to_json(_ClockRecord(backlog.clocks)))
                db.execute("REPLACE INTO clocks VALUES (0, ?)", (content,))

    def _has_clocks(self, clocks: Mapping[str, ClockMapping]) -> bool:
        stored = self._stored_clocks
        return clocks.keys() == stored.keys() and all(
            abs(clock.last.offset_s - stored[boot_id].last.offset_s) <= _CLOCK_TOLERANCE_S
            for boot_id, clock in clocks.items()
        )

    def _handle_error(self, error: FedlocError) -> None:
        if str(error) != self._error_message:
            log.warning("%s", error)
        self._error_message = str(error)
        if isinstance(error, CorruptionError):
            self._stored_segments = {}
            self._stored_clocks = {}
            with suppress(OSError):
                self._path.unlink()


def _encode_segment(segment: Segment) -> bytes:
    header = to_json([segment.stream_id, segment.boot_id, segment.fix_count])
    return append_checksum(header + b"\n" + segment.content)


def _decode_segment(stored: object) -> Segment | None:
    """Return None if `stored` is corrupt."""
    try:
        header, _, content = verify_checksum(stored).partition(b"\n")
        stream_id, boot_id, fix_count = parse_json(header)
    except InvalidDataError:
        return None
    return Segment(stream_id, boot_id, fix_count, content)
