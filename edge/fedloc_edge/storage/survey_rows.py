"""Converting between the `surveys` and `withdrawn` tables and their typed values."""

import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

from fedloc.errors import InvalidDataError
from fedloc.storage.database import validate_row_types
from fedloc.storage.serialization import from_plain
from fedloc_edge.storage.survey_info import SurveyInfo, SurveyKind
from fedloc_edge.survey_status import RecordingState, SurveyStatus, SurveyStatuses

_INFO_COLUMNS = "id, name, kind, created_s, scans, x, y, building, floor, room, changes, edits"
_INFO_ROW_TYPE: Any = tuple[
    int, str, SurveyKind, float, int, float | None, float | None, str, str, str, int, int
]
_STATUS_COLUMNS = "status, held, confirmed, first_model_version"
_STATUS_ROW_TYPE: Any = tuple[str, str, int, int | None]
_STATUS_COLUMN_COUNT = 4
_VERSION_MODULUS = 2**32
"""A model version is sent as a uint32, also if the stored one is corrupt."""

StatusTransition = Callable[[SurveyStatuses], SurveyStatuses]


def read_surveys(db: sqlite3.Connection) -> list[SurveyInfo]:
    surveys = []
    for row in db.execute(f"SELECT {_STATUS_COLUMNS}, {_INFO_COLUMNS} FROM surveys ORDER BY id"):
        status = _parse_status(row[:_STATUS_COLUMN_COUNT])
        values: tuple[Any, ...] = (
            *from_plain(_INFO_ROW_TYPE, list(row[_STATUS_COLUMN_COUNT:])),
            status,
        )
        surveys.append(SurveyInfo(*values))
    return surveys


def read_statuses(db: sqlite3.Connection) -> SurveyStatuses:
    rows = db.execute(f"SELECT id, {_STATUS_COLUMNS} FROM surveys")
    by_id = {survey_id: _parse_status(values) for survey_id, *values in rows}
    withdrawn_rows = validate_row_types(db.execute("SELECT * FROM withdrawn"), int)
    versions = frozenset(version % _VERSION_MODULUS for (version,) in withdrawn_rows)
    return SurveyStatuses(by_id, versions)


def update_statuses(db: sqlite3.Connection, transition: StatusTransition) -> None:
    """Apply `transition` to the stored statuses, and write only the rows that change."""
    previous = read_statuses(db)
    statuses = transition(previous)
    for survey_id, status in statuses.by_id.items():
        if status != previous[survey_id]:
            values = (
                status.recording_state.value,
                status.quarantine_reason,
                status.is_confirmed,
                status.first_model_version,
            )
            db.execute(
                f"UPDATE surveys SET ({_STATUS_COLUMNS}) = (?, ?, ?, ?) WHERE id = ?",
                (*values, survey_id),
            )
    if statuses.withdrawn_versions != previous.withdrawn_versions:
        db.execute("DELETE FROM withdrawn")
        rows = ((version,) for version in statuses.withdrawn_versions)
        db.executemany("INSERT INTO withdrawn VALUES (?)", rows)


def _parse_status(values: Sequence[Any]) -> SurveyStatus:
    validated: tuple[str, str, int, int | None] = from_plain(_STATUS_ROW_TYPE, list(values))
    state, reason, confirmed, first_model_version = validated
    if state not in list(RecordingState):
        raise InvalidDataError(f"a survey has the unknown status {state[:40]!r}")
    return SurveyStatus(RecordingState(state), reason, bool(confirmed), first_model_version)
