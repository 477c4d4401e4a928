"""The description of a stored survey, without its scans."""

import math
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from fedloc.surveys.scan import Scan
from fedloc_edge.survey_status import SurveyStatus

SurveyKind = Literal["point", "walk", "import", "fixed"]
_MIN_FIXED_SCANS_TO_LEARN = 20
_MAX_TIMESTAMP_S = 1e11


@dataclass(frozen=True)
class SurveyInfo:
    id: int
    name: str
    kind: SurveyKind
    created_s: float
    scan_count: int
    x: float | None
    y: float | None
    building: str
    floor: str
    room: str
    write_count: int
    """How often its scans were written to."""
    edit_count: int
    """How often a person has edited or confirmed it."""
    status: SurveyStatus

    @property
    def first_model_version(self) -> int | None:
        return self.status.first_model_version

    @property
    def reference_point(self) -> Scan:
        """Its labels, as a scan without readings."""
        x, y = (math.nan if value is None else value for value in (self.x, self.y))
        return Scan({}, x, y, self.building, self.floor, self.room)

    def as_dict(self) -> dict[str, Any]:
        """The JSON form of `survey list` and the page."""
        status = self.status
        created = time.localtime(min(max(self.created_s, 0), _MAX_TIMESTAMP_S))
        return {
            "id": self.id,
            "name": self.name,
            "kind": self.kind,
            "scans": self.scan_count,
            "status": "held" if status.is_quarantined else status.recording_state.value,
            "held": status.quarantine_reason,
            "confirmed": status.is_confirmed,
            "first_model_version": status.first_model_version,
            "x": self.x,
            "y": self.y,
            "building": self.building,
            "floor": self.floor,
            "room": self.room,
            "created": time.strftime("%Y-%m-%d %H:%M", created),
        }


def find_fixed_survey(surveys: Iterable[SurveyInfo]) -> SurveyInfo | None:
    return next((survey for survey in surveys if survey.status.is_current_fixed_survey), None)


def compute_revision(surveys: Iterable[SurveyInfo]) -> int:
    """Return a hash that changes with a person's edits, but not with a fixed device's scans.

    The result is stored, so the hashed text must not change between releases.
    """
    entries = []
    for survey in surveys:
        if not survey.scan_count:
            continue
        has_enough_scans = survey.scan_count >= _MIN_FIXED_SCANS_TO_LEARN
        progress = has_enough_scans if survey.kind == "fixed" else survey.write_count
        entry = (survey.id, survey.room, progress)
        entries.append((*entry, survey.edit_count) if survey.edit_count else entry)
    return zlib.crc32(repr(entries).encode())
