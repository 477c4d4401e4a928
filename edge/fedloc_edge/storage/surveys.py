"""A device's surveys, in SQLite. They never leave the device unless its owner exports them."""

import hashlib
import json
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedloc.arrays import Array
from fedloc.errors import DiskError, FedlocError, InvalidDataError
from fedloc.storage.database import Database
from fedloc.surveys.scan import Scan, validate_name
from fedloc.surveys.survey import Survey
from fedloc_edge.storage.key_value import KeyValueStore
from fedloc_edge.storage.locations import StateLayout
from fedloc_edge.storage.scan_loading import choose_strides, load_scans
from fedloc_edge.storage.scan_rows import ScanReader, encode_labels, encode_wifi, write_scans
from fedloc_edge.storage.survey_info import SurveyInfo, SurveyKind
from fedloc_edge.storage.survey_rows import (
    StatusTransition,
    read_statuses,
    read_surveys,
    update_statuses,
)
from fedloc_edge.storage.tables import STORE_FORMAT, TABLES
from fedloc_edge.storage.unlabelled_scans import UnlabelledScanStore
from fedloc_edge.survey_status import RecordingState, SurveyStatus, SurveyStatuses

MAX_SCANS = 250_000
MAX_FIXED_SCANS = 1000
"""A fixed survey keeps only this many of its latest scans."""
_BATCH_SIZE = 2000
_NO_LIMIT = -1
_CORRUPTION_REMEDY = (
    "Restore a copy. Or rescue what 'edge-client survey export' can read, move the file away, "
    "and import or take its surveys again."
)

ScanEdit = Callable[[Scan], Scan | None]
"""Returns the corrected scan, the same object to leave it unchanged, or None to delete it."""


class CoverageCell(NamedTuple):
    """A surveyed square metre. `x` and `y` are the mean position of its scans."""

    building: str
    floor: str
    x: float
    y: float
    scan_count: int


class DeviceStore:
    """The surveys in device.db. `unlabelled` and `key_values` manage its other tables."""

    def __init__(self, state_directory: Path) -> None:
        path = StateLayout(state_directory).database_path
        self.database = Database(path, TABLES, STORE_FORMAT, _CORRUPTION_REMEDY)
        self.unlabelled = UnlabelledScanStore(self.database)
        self.key_values = KeyValueStore(self.database)

    def list_surveys(self) -> list[SurveyInfo]:
        with self.database.transaction(write=False) as db:
            return read_surveys(db)

    def find_survey(self, id_or_name: str) -> SurveyInfo:
        """Raises FedlocError unless exactly one survey has that id or, failing that, that name."""
        surveys = self.list_surveys()
        matches = [survey for survey in surveys if str(survey.id) == id_or_name]
        matches = matches or [survey for survey in surveys if survey.name == id_or_name]
        if len(matches) != 1:
            raise FedlocError(
                f"{len(matches)} surveys match {id_or_name!r}. "
                "Give an id from 'edge-client survey list'."
            )
        return matches[0]

    def add_survey(
        self,
        name: str,
        kind: SurveyKind,
        reference_point: Scan,
        scans: Survey | list[Scan] | None = None,
    ) -> tuple[int, bool]:
        """Add a survey. Return its id, and False if the same scans were already imported.

        A fixed survey starts active, and ends the previous one.
        """
        scans = scans or []
        name = validate_survey_name(name)
        digest = _compute_digest(scans) if kind == "import" and len(scans) <= MAX_SCANS else None
        with self.database.transaction() as db:
            duplicate = db.execute("SELECT id FROM surveys WHERE digest = ?", (digest,)).fetchone()
            if duplicate:
                return duplicate[0], False
            recording_state = RecordingState.COMPLETE
            if kind == "fixed":
                update_statuses(db, SurveyStatuses.with_fixed_survey_ended)
                recording_state = RecordingState.ACTIVE
            survey_id = insert_survey(db, name, kind, reference_point, recording_state, digest)
            insert_scans(db, survey_id, kind, scans)
        return survey_id, True

    def append_scans(self, survey_id: int, scans: list[Scan]) -> bool:
        """Return False, and store nothing, if the survey has been removed."""
        with self.database.transaction() as db:
            row = db.execute("SELECT kind FROM surveys WHERE id = ?", (survey_id,)).fetchone()
            if row:
                insert_scans(db, survey_id, row[0], scans)
            return row is not None

    def rename_survey(self, survey_id: int, name: str) -> None:
        name = validate_survey_name(name)
        with self.database.transaction() as db:
            db.execute("UPDATE surveys SET name = ? WHERE id = ?", (name, survey_id))

    def edit_scans(self, survey: SurveyInfo, edit: ScanEdit) -> int:
        """Apply `edit` to each scan, and return how many were changed or deleted.

        If any was, the survey counts as new: unchecked, unconfirmed and unlearned.
        """
        with self.database.transaction() as db:
            edited_count = _edit_scan_rows(db, survey.id, edit)
            if edited_count or not survey.scan_count:
                update_statuses(db, lambda statuses: statuses.with_withdrawal(survey.id))
                reference_point = edit(survey.reference_point) or survey.reference_point
                db.execute(
                    "UPDATE surveys SET x = ?, y = ?, building = ?, floor = ?, room = ?, "
                    "digest = NULL, edits = edits + 1 WHERE id = ?",
                    (*encode_labels(reference_point), survey.id),
                )
                update_counts(db, survey.id)
        return edited_count

    def remove_survey(self, survey_id: int) -> None:
        """Overwrite and delete a survey's scans, and free their space.

        On a full disk, batches are deleted with an in-memory journal until a journal file fits.
        """
        is_removed = False
        while not is_removed:
            try:
                is_removed = self._remove_batch(survey_id, _NO_LIMIT, "DELETE")
            except DiskError:
                is_removed = self._remove_batch(survey_id, _BATCH_SIZE, "MEMORY")
        self.database.compact()

    def _remove_batch(self, survey_id: int, limit: int, journal_mode: str) -> bool:
        """Delete up to `limit` scans. If no more remain, delete the survey and return True."""
        with self.database.transaction(journal=journal_mode) as db:
            cursor = db.execute(
                "DELETE FROM scans WHERE id IN (SELECT id FROM scans WHERE survey = ? LIMIT ?)",
                (survey_id, limit),
            )
            is_last_batch = cursor.rowcount != limit
            update_counts(db, survey_id)
            if is_last_batch:
                update_statuses(db, lambda statuses: statuses.with_withdrawal(survey_id))
                db.execute("DELETE FROM surveys WHERE id = ?", (survey_id,))
                db.execute("DELETE FROM walk_scans WHERE survey = ?", (survey_id,))
                _delete_unused_bands(db)
        return is_last_batch

    def load_statuses(self) -> SurveyStatuses:
        with self.database.transaction(write=False) as db:
            return read_statuses(db)

    def set_recording_state(self, survey_id: int, state: RecordingState) -> None:
        self._update_status(survey_id, lambda status: status.with_recording_state(state))

    def quarantine_survey(self, survey_id: int, reason: str) -> None:
        self._update_status(survey_id, lambda status: status.with_quarantine(reason))

    def confirm_survey(self, survey_id: int) -> None:
        with self.database.transaction() as db:
            confirm = SurveyStatus.with_confirmation
            update_statuses(db, lambda statuses: statuses.with_transition([survey_id], confirm))
            db.execute("UPDATE surveys SET edits = edits + 1 WHERE id = ?", (survey_id,))

    def mark_learned(self, survey_ids: Iterable[int], model_version: int) -> None:
        self._update_statuses(lambda statuses: statuses.with_learned(survey_ids, model_version))

    def mark_rolled_back(self, base_version: int) -> None:
        self._update_statuses(lambda statuses: statuses.with_rollback(base_version))

    def mark_quarantined(self, reasons: Mapping[int, str]) -> None:
        """Quarantine the surveys in `reasons` and release all others."""
        # The client reports this at every start. Take no write lock unless something changes.
        if self.load_statuses().quarantine_reasons != reasons:
            self._update_statuses(lambda statuses: statuses.with_quarantines(reasons))

    def _update_status(
        self, survey_id: int, transition: Callable[[SurveyStatus], SurveyStatus]
    ) -> None:
        self._update_statuses(lambda statuses: statuses.with_transition([survey_id], transition))

    def _update_statuses(self, transition: StatusTransition) -> None:
        with self.database.transaction() as db:
            update_statuses(db, transition)

    def load(self, survey_id: int | None = None) -> Survey:
        """Load the scans of one survey, or of all, in the order in which they were stored."""
        with self.database.transaction(write=False) as db:
            survey_ids = [survey_id] if survey_id else _read_survey_ids(db)
        scans, _ = load_scans(self.database, dict.fromkeys(survey_ids, 1))
        return scans

    def load_training_sample(self, surveys: Iterable[SurveyInfo]) -> tuple[Survey, Array]:
        """Return as many scans of `surveys` as fit in memory, and the survey id of each."""
        return load_scans(self.database, choose_strides(self.database, surveys))

    def check_integrity(self) -> None:
        """Raise CorruptionError unless every scan can be read."""
        self.database.check_integrity()
        with self.database.transaction(write=False) as db:
            reader = ScanReader(db)
            for survey_id in _read_survey_ids(db):
                deque(reader.iter_scans(survey_id), maxlen=0)
            if reader.corrupt_count:
                raise InvalidDataError(f"{reader.corrupt_count} scans cannot be read")

    def compute_coverage(self) -> list[CoverageCell]:
        with self.database.transaction(write=False) as db:
            rows = db.execute(
                "SELECT building, floor, avg(x), avg(y), count(*) FROM scans WHERE x IS NOT NULL "
                "GROUP BY building, floor, round(x), round(y) LIMIT 20000"
            )
            return [CoverageCell(*row) for row in rows]


def validate_survey_name(name: str) -> str:
    try:
        return validate_name(name)
    except InvalidDataError as error:
        raise FedlocError(f"Choose another name: {error}.") from error


def _read_survey_ids(db: sqlite3.Connection) -> list[int]:
    return [survey_id for (survey_id,) in db.execute("SELECT id FROM surveys")]


def _compute_digest(scans: Iterable[Scan]) -> str:
    """Hash `scans` as format 1 did, so that a file imported then is still recognized."""
    digest = hashlib.sha256()
    for index, scan in enumerate(scans):
        labels = (scan.x, scan.y, scan.building, scan.floor, scan.room)
        row = (encode_wifi(scan), *labels, scan.device, scan.time_s)
        separator = ", " if index else "["
        digest.update(f"{separator}{row!r}".encode())
    digest.update(b"]")
    return digest.hexdigest()


def insert_survey(
    db: sqlite3.Connection,
    name: str,
    kind: SurveyKind,
    reference_point: Scan,
    recording_state: RecordingState,
    digest: str | None = None,
) -> int:
    """Insert a survey without scans, and return its id."""
    (survey_id,) = db.execute(
        "INSERT INTO surveys (name, kind, created_s, status, digest, x, y, building, floor, room) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING id",
        (name, kind, time.time(), str(recording_state), digest, *encode_labels(reference_point)),
    ).fetchone()
    return int(survey_id)


def insert_scans(
    db: sqlite3.Connection, survey_id: int, kind: SurveyKind, scans: Survey | list[Scan]
) -> None:
    if not len(scans):
        return
    (stored_count,) = db.execute("SELECT total(scans) FROM surveys").fetchone()
    total_count = int(stored_count) + len(scans)
    if kind != "fixed" and total_count > MAX_SCANS:
        raise FedlocError(
            f"A device stores {MAX_SCANS:,} scans at most, and this would make {total_count:,}. "
            "Remove a survey, or split this one among devices."
        )
    write_scans(db, survey_id, ((None, scan) for scan in scans))
    band_tables = [scans.bands] if isinstance(scans, Survey) else [scan.bands for scan in scans]
    for bands in band_tables:
        db.executemany("INSERT OR IGNORE INTO bands VALUES (?, ?)", bands.items())
    if kind == "fixed":
        oldest_query = "SELECT id FROM scans WHERE survey = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
        db.execute(f"DELETE FROM scans WHERE id IN ({oldest_query})", (survey_id, MAX_FIXED_SCANS))
    update_counts(db, survey_id)


def _edit_scan_rows(db: sqlite3.Connection, survey_id: int, edit: ScanEdit) -> int:
    """Apply `edit` in batches, and return how many scans it changed or deleted."""
    edited_count = 0
    last_id = 0
    rows = ScanReader(db).iter_scans(survey_id)
    while batch := list(islice(rows, _BATCH_SIZE)):
        deleted_ids = []
        replacements = []
        for scan_id, scan in batch:
            if scan_id <= last_id:  # the open cursor may return a rewritten row again
                continue
            edited_scan = edit(scan)
            if edited_scan is None:
                deleted_ids.append((scan_id,))
            elif edited_scan is not scan:
                replacements.append((scan_id, edited_scan))
        db.executemany("DELETE FROM scans WHERE id = ?", deleted_ids)
        write_scans(db, survey_id, replacements)
        edited_count += len(deleted_ids) + len(replacements)
        last_id = max(last_id, batch[-1][0])
    return edited_count


def _delete_unused_bands(db: sqlite3.Connection) -> None:
    unused_aps = {ap for (ap,) in db.execute("SELECT ap FROM bands")}
    if not unused_aps:
        return
    with suppress(sqlite3.DatabaseError, ValueError, TypeError):  # a corrupt scan ends the search
        for (wifi_json,) in db.execute("SELECT wifi FROM scans"):
            unused_aps.difference_update(json.loads(wifi_json))
            if not unused_aps:
                break
    db.executemany("DELETE FROM bands WHERE ap = ?", ((ap,) for ap in unused_aps))


def update_counts(db: sqlite3.Connection, survey_id: int) -> None:
    db.execute(
        "UPDATE surveys SET scans = (SELECT count(*) FROM scans WHERE survey = :id), "
        "changes = changes + 1 WHERE id = :id",
        {"id": survey_id},
    )
