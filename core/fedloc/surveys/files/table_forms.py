"""Detecting a table's form (wide, long or pairs) and dispatching to its reader."""

import csv
import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from fedloc.errors import InvalidDataError
from fedloc.surveys.files.csv_table import Table
from fedloc.surveys.files.fields import parse_number
from fedloc.surveys.files.header_detection import HEADER_WITHIN_LINES, find_header
from fedloc.surveys.files.headings import (
    AmbiguousColumnError,
    Heading,
    find_field_columns,
    parse_headings,
    reject_possible_label,
)
from fedloc.surveys.files.labels import LabelColumns
from fedloc.surveys.files.long import read_long
from fedloc.surveys.files.pairs import find_numbered_pairs, read_pairs
from fedloc.surveys.files.reading_rows import SurveyBuilder
from fedloc.surveys.files.survey_file import SurveyFile
from fedloc.surveys.files.wide import read_wide
from fedloc.surveys.survey import Survey

log = logging.getLogger(__name__)

_POSITION_FIELDS = frozenset(["x", "latitude", "room"])
_TYPICAL_DBM_RANGE = (-120, -20)


def read_table(lines: Iterator[str], file: SurveyFile) -> Survey:
    """Read the CSV table in `lines`, in any form. Raises InvalidDataError."""
    first_lines = list(islice(lines, HEADER_WITHIN_LINES))
    header_index, delimiter = find_header(first_lines, file.columns)
    table = Table(chain(first_lines[header_index:], lines), header_index + 1, delimiter)
    sample_rows = list(csv.reader(first_lines[header_index:], delimiter=delimiter))[1:]
    headings = parse_headings(table.header, file.columns)
    _infer_reading_columns(table.header, headings, sample_rows)
    fields: dict[str, int] = {}
    try:
        fields = find_field_columns(table.header, headings)
        survey = _read_body(table, headings, fields, file)
        has_unknown_heading = any(not heading.field for heading in headings)
        if file.require_labels and has_unknown_heading and _POSITION_FIELDS.isdisjoint(fields):
            raise AmbiguousColumnError("no column gives the position")
    except AmbiguousColumnError as error:
        raise error.with_remedy(table.header, fields) from None
    return survey


def _read_body(
    table: Table, headings: list[Heading], fields: dict[str, int], file: SurveyFile
) -> Survey:
    source = str(file.path)
    field_headings = {field: headings[column] for field, column in fields.items()}
    labels = LabelColumns(field_headings, source, table.delimiter)
    unknown_columns = [
        column
        for column, heading in enumerate(headings)
        if heading.field != "ignore" and fields.get(heading.field) != column
    ]
    if "ap" in fields and "rssi" in fields:
        _log_ignored_columns(table, set(unknown_columns), fields, source)
        survey = read_long(table, fields, SurveyBuilder(labels, fields, file), source)
        file.check_scan_count(len(survey))
        return survey
    file.limit_row_count()
    if pairs := find_numbered_pairs(table.header):
        _log_ignored_columns(table, set(unknown_columns).difference(*pairs), fields, source)
        return read_pairs(table.read_rows(), pairs, SurveyBuilder(labels, fields, file))
    return read_wide(table, fields, unknown_columns, labels, file)


def _log_ignored_columns(
    table: Table, columns: set[int], fields: dict[str, int], source: str
) -> None:
    """Log each of `columns`. Raises AmbiguousColumnError for one that may be a label."""
    for column in sorted(columns):
        heading = table.header[column]
        if heading not in ("", "Type"):  # WiGLE's column of radio types
            reject_possible_label(heading, fields)
            log.warning(
                "%s: ignoring the column %r. If it is a label, use --column.", source, heading
            )


def _infer_reading_columns(
    header: list[str], headings: list[Heading], sample_rows: list[list[str]]
) -> None:
    """Update `headings` in place from `sample_rows`.

    Android calls the RSSI "level", which elsewhere is the floor. Without a BSSID column, the SSID
    names the AP.
    """
    fields = [heading.field for heading in headings]
    if ("ap" in fields or "ssid" in fields) and "rssi" not in fields:
        for column, text in enumerate(header):
            is_level = fields[column] == "floor" and "level" in text.lower()
            if is_level and _is_mostly_dbm(sample_rows, column):
                headings[column] = Heading("rssi")
                fields[column] = "rssi"
    if "ssid" in fields and "rssi" in fields and "ap" not in fields:
        headings[fields.index("ssid")] = Heading("ap")


def _is_mostly_dbm(rows: list[list[str]], column: int) -> bool:
    values = []
    for row in rows:
        with suppress(InvalidDataError, IndexError):
            values.append(parse_number(row[column]))
    min_dbm, max_dbm = _TYPICAL_DBM_RANGE
    return sum(min_dbm < value < max_dbm for value in values) > len(values) / 2
