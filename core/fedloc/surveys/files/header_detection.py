"""Finding the header of a table, under any title rows, and its separator."""

import csv
import re
from collections.abc import Sequence

from fedloc.errors import InvalidDataError
from fedloc.surveys.bssids import extract_bssid
from fedloc.surveys.files.headings import AmbiguousColumnError, Columns, parse_headings

HEADER_WITHIN_LINES = 50
_DELIMITERS = ",;\t|"
_NUMBERED_AP = re.compile(r"(w?ap|mac)\d+", re.IGNORECASE)
_FIELD_SCORE = 2
_MAX_AP_SCORE = 2
"""AP names score 1 each, up to this, so that a data row with BSSIDs cannot outscore the header."""
_MIN_HEADER_SCORE = 2
_SENSOR_RECORD = re.compile(
    r"\W*(?:[\w ]+:\W*)?(?P<name>ACCE|GYRO|MAGN|AHRS|POSI);(?:[\d.]+|AppTimestamp[^;]*);"
    r"|\d+\t(?P<android_name>TYPE_[A-Z_]+)\t"
)
"""A record of GetSensorData's log or its description, or a record named for an Android sensor."""


def find_header(first_lines: list[str], columns: Columns) -> tuple[int, str]:
    """Return the line index and the delimiter that give the most recognized headings.

    Raises InvalidDataError if `first_lines` are not the start of a table.
    """
    _reject_sensor_log(first_lines)
    scores = {
        (index, delimiter): _score_header(first_lines[index:], delimiter, columns)
        for index in range(len(first_lines))
        for delimiter in _DELIMITERS
    }
    if max(scores.values(), default=0) < _MIN_HEADER_SCORE:
        raise AmbiguousColumnError(
            "no header found; a survey has the columns x, y and floor (or room), "
            "and one for each AP"
        ).with_remedy([], {})
    return max(scores, key=scores.__getitem__)


def _score_header(lines: Sequence[str], delimiter: str, columns: Columns) -> int:
    """Score the first row of `lines`, which may span several of them, as a header."""
    cells = next(csv.reader(lines, delimiter=delimiter), [])
    if len(cells) <= 1:
        return 0
    names = {cell.strip(' "') for cell in cells}
    ap_names = {name for name in names if _NUMBERED_AP.fullmatch(name) or extract_bssid(name)}
    field_count = sum(bool(heading.field) for heading in parse_headings(names - ap_names, columns))
    return _FIELD_SCORE * field_count + min(len(ap_names), _MAX_AP_SCORE)


def _reject_sensor_log(lines: Sequence[str]) -> None:
    for line_number, line in enumerate(lines, 1):
        if match := _SENSOR_RECORD.match(line):
            layout = " in the GetSensorData layout" if match["name"] else ""
            raise InvalidDataError(
                f"it is a mixed sensor log{layout}, not a table: line {line_number} has the record "
                f"type {match['name'] or match['android_name']}. Convert its WiFi records to CSV "
                "with the columns time, bssid, rssi and a position"
            )
