"""The pairs form of a table: a row for each scan, with numbered pairs of AP and RSSI columns."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fedloc.surveys.files.csv_table import Rows
from fedloc.surveys.files.headings import parse_heading
from fedloc.surveys.files.reading_rows import SurveyBuilder, remove_undetected
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.survey import Survey

_NUMBERED_HEADING = re.compile(
    r"(?:ap(?=[\W_]*\d+[\W_]*[a-z]))?(?P<prefix>\D*)(?P<number>\d+)(?P<suffix>\D*)", re.IGNORECASE
)


class ColumnPair(NamedTuple):
    ap_column: int
    rssi_column: int


def find_numbered_pairs(header: Sequence[str]) -> list[ColumnPair]:
    """Find column pairs such as MAC1 with Signal1, or "AP 2 BSSID" with "AP 2 RSSI"."""
    fields_by_number: dict[str, dict[str, int]] = {}
    for column, text in enumerate(header):
        if match := _NUMBERED_HEADING.fullmatch(text):
            heading = parse_heading(f"{match['prefix']} {match['suffix']}")
            fields_by_number.setdefault(match["number"], {})[heading.field] = column
    pairs = []
    for fields in fields_by_number.values():
        ap_column = fields.get("ap", fields.get("ssid"))
        # Android calls the RSSI "level", which `parse_heading` takes for the floor.
        rssi_column = fields.get("rssi", fields.get("floor"))
        if ap_column is not None and rssi_column is not None:
            pairs.append(ColumnPair(ap_column, rssi_column))
    return pairs


def read_pairs(rows: Rows, pairs: Sequence[ColumnPair], builder: SurveyBuilder) -> Survey:
    """Read one scan from each of `rows`. A repeated AP keeps its strongest reading."""
    for line, row in rows:
        scan_index = builder.add_scan(line, row)
        for ap_column, rssi_column in pairs:
            ap_index, rssi_dbm = builder.parse_reading(line, row[ap_column], row[rssi_column])
            if rssi_dbm != UNDETECTED_DBM:
                builder.add_reading(scan_index, ap_index, rssi_dbm)
    return remove_undetected(builder.build_survey().without_repeated_readings())
