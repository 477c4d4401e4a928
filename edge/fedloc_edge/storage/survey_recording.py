"""The survey in progress on the page, stored so that it survives a restart.

Its state is one key-value record. Every scan of a walk stays in `walk_scans`, unlabelled, until the
walk ends: a later tap may label it, and an undone tap may unlabel it.
"""

import math
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

from fedloc.storage.database import append_checksum, validate_row_types, verify_checksum
from fedloc.storage.serialization import Key, from_json, to_json
from fedloc.surveys.scan import Scan
from fedloc_edge.storage.scan_rows import encode_labels
from fedloc_edge.storage.survey_info import SurveyKind
from fedloc_edge.storage.survey_rows import update_statuses
from fedloc_edge.storage.surveys import DeviceStore, insert_scans, insert_survey, update_counts
from fedloc_edge.survey_status import RecordingState, SurveyStatus

_STATE_KEY = "page_survey"


@dataclass(frozen=True)
class _WalkScan:
    wifi: Annotated[Mapping[str, int], Key("wifi")]
    bands: Annotated[Mapping[str, int], Key("bands")]
    time_s: Annotated[float | None, Key("time_s")]


class RecordingStore:
    def __init__(self, store: DeviceStore) -> None:
        self._store = store

    def load_state(self) -> bytes:
        return self._store.key_values.get(_STATE_KEY)

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator["RecordingTransaction"]:
        with self._store.database.transaction(write) as db:
            yield RecordingTransaction(db)


class RecordingTransaction:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def save_state(self, state: bytes) -> None:
        self._db.execute("REPLACE INTO memory VALUES (?, ?)", (_STATE_KEY, append_checksum(state)))

    def add_survey(self, name: str, kind: SurveyKind, reference_point: Scan) -> int:
        return insert_survey(self._db, name, kind, reference_point, RecordingState.UNFINISHED)

    def has_survey(self, survey_id: int) -> bool:
        query = "SELECT 1 FROM surveys WHERE id = ?"
        return self._db.execute(query, (survey_id,)).fetchone() is not None

    def relabel_survey(self, survey_id: int, name: str, reference_point: Scan) -> None:
        """Change the survey's own name and labels, but not those of its scans."""
        self._db.execute(
            "UPDATE surveys SET (name, x, y, building, floor, room) = (?, ?, ?, ?, ?, ?) "
            "WHERE id = ?",
            (name, *encode_labels(reference_point), survey_id),
        )

    def append_scans(self, survey_id: int, kind: SurveyKind, scans: list[Scan]) -> None:
        insert_scans(self._db, survey_id, kind, scans)

    def delete_last_scans(self, survey_id: int, scan_count: int) -> None:
        """Like any edit, this withdraws the survey from a model that has learned it."""
        if not scan_count:
            return
        last_ids = "SELECT id FROM scans WHERE survey = ? ORDER BY id DESC LIMIT ?"
        self._db.execute(f"DELETE FROM scans WHERE id IN ({last_ids})", (survey_id, scan_count))
        update_statuses(self._db, lambda statuses: statuses.with_withdrawal(survey_id))
        update_counts(self._db, survey_id)

    def close_survey(self, survey_id: int, state: RecordingState) -> None:
        """Delete the survey's unlabelled scans, and the survey itself if it has no others."""

        def set_state(status: SurveyStatus) -> SurveyStatus:
            return status.with_recording_state(state)

        update_statuses(self._db, lambda statuses: statuses.with_transition([survey_id], set_state))
        self._db.execute("DELETE FROM walk_scans WHERE survey = ?", (survey_id,))
        self._db.execute("DELETE FROM surveys WHERE id = ? AND scans = 0", (survey_id,))

    def add_walk_scan(self, survey_id: int, walk_time_s: float, scan: Scan) -> None:
        time_s = None if math.isnan(scan.time_s) else scan.time_s
        content = to_json(_WalkScan(dict(scan.wifi), dict(scan.bands), time_s))
        self._db.execute(
            "INSERT INTO walk_scans (survey, walk_time_s, content) VALUES (?, ?, ?)",
            (survey_id, walk_time_s, append_checksum(content)),
        )

    def read_walk_times(self, survey_id: int) -> tuple[float, ...]:
        """Return the walk time of each scan, in the order in which they were added."""
        query = "SELECT walk_time_s FROM walk_scans WHERE survey = ? ORDER BY id"
        rows = validate_row_types(self._db.execute(query, (survey_id,)), float)
        return tuple(time_s for (time_s,) in rows)

    def read_walk_scan(self, survey_id: int, index: int) -> Scan:
        query = "SELECT content FROM walk_scans WHERE survey = ? ORDER BY id LIMIT 1 OFFSET ?"
        (content,) = self._db.execute(query, (survey_id, index)).fetchone()
        stored = from_json(_WalkScan, verify_checksum(content))
        time_s = math.nan if stored.time_s is None else stored.time_s
        return Scan(stored.wifi, time_s=time_s, bands=stored.bands)
