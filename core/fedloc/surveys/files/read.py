"""Reading a survey file of any supported kind."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from fedloc.errors import InvalidDataError
from fedloc.surveys.ap_resolution import resolve_aps
from fedloc.surveys.bssids import extract_bssid, is_bssid
from fedloc.surveys.files.degrees import reject_degrees_as_metres, resolve_degrees
from fedloc.surveys.files.headings import Columns
from fedloc.surveys.files.json_lines import JsonLinesReader
from fedloc.surveys.files.survey_file import SurveyFile
from fedloc.surveys.geography import Origin
from fedloc.surveys.scan import Scan
from fedloc.surveys.survey import MAX_SCANS, Survey

log = logging.getLogger(__name__)

_DETECTION_LINES = 50


def read_survey(
    path: Path,
    columns: Columns | None = None,
    origin: Origin | None = None,
    max_scans: int = MAX_SCANS,
    require_labels: bool = True,
) -> Survey:
    """Read a survey file. Raises FedlocError if it is invalid.

    Positions in degrees are projected from `origin`, which defaults to the first of them. With
    `require_labels`, a file in which no scan has a label is invalid.
    """
    file = SurveyFile(path, columns or {}, max_scans, require_labels)
    with file.open_lines() as lines:
        survey = resolve_degrees(_parse_survey(lines, file)).project_from(origin)
        if not len(survey):
            raise InvalidDataError("it has a header but no scans")
        if not survey.is_labelled.any() and (require_labels or not len(survey.ap)):
            raise InvalidDataError(
                "no scan has both a reading and a position; give x and y, or a room"
            )
        reject_degrees_as_metres(survey)
    _log_unresolved_aps(survey, path)
    return survey


def parse_scans(lines: Iterator[str], file: SurveyFile) -> Iterable[Scan]:
    """Parse the scans in `lines` for a replay. JSON lines are parsed lazily."""
    is_json, lines = _detect_json(lines)
    return JsonLinesReader(file).read_scans(lines) if is_json else _parse_survey(lines, file)


def _parse_survey(lines: Iterator[str], file: SurveyFile) -> Survey:
    is_json, lines = _detect_json(lines)
    if is_json:
        reader = JsonLinesReader(file)
        survey = Survey.from_scans(reader.read_scans(lines))
        survey = replace(survey, time_s=reader.time_parser.resolve_times(survey.time_s))
    else:
        from fedloc.surveys.files.table_forms import read_table

        survey = read_table(lines, file)
    return resolve_aps(survey)


def _detect_json(lines: Iterator[str]) -> tuple[bool, Iterator[str]]:
    """Return whether `lines` are JSON, and an iterator over all of them."""
    first_lines = list(islice(lines, _DETECTION_LINES))
    text = "".join(first_lines).lstrip()
    if not text:
        raise InvalidDataError(f"the file is empty, or starts with {_DETECTION_LINES} blank lines")
    if text.startswith("[") and text.lstrip("[ \t\n").startswith("{"):
        raise InvalidDataError(
            "it is one JSON list; give one scan to a line, as \"jq -c '.[]'\" does"
        )
    object_count = sum(line.startswith('{"') for line in first_lines)
    is_json = text.startswith("{") or object_count >= len(first_lines) / 2
    return is_json, chain(first_lines, lines)


def _log_unresolved_aps(survey: Survey, path: Path) -> None:
    names = [name for name in survey.aps if extract_bssid(name) and not is_bssid(name)]
    if names:
        log.warning(
            "%s: %d AP names, such as %r, share their BSSID with another name. They stay separate "
            "labels, which live scans do not match. If they are one AP, name it by its BSSID.",
            path,
            len(names),
            names[0],
        )
