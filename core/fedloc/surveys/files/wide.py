"""The wide form of a table: a row for each scan, and a column for each AP."""

import logging
import re
from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, compress, islice

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError
from fedloc.surveys.bssids import extract_bssid, is_bssid, strip_generic_decoration
from fedloc.surveys.files.csv_table import Table, find_filler_mask
from fedloc.surveys.files.fields import parse_rssi
from fedloc.surveys.files.headings import AmbiguousColumnError, reject_possible_label
from fedloc.surveys.files.labels import LabelColumns
from fedloc.surveys.files.survey_file import SurveyFile
from fedloc.surveys.scan import normalize_ap_name
from fedloc.surveys.survey import Survey, check_size

log = logging.getLogger(__name__)

# Each cell is coded in one byte: one of these two codes, or else the negated RSSI.
_UNDETECTED_CODE = 0
_INVALID_CODE = 255
_CODE_COUNT = 256
_MIN_RSSI_CODE = 21
"""No AP stays at -20 dBm or above, so a column that does holds another quantity."""
_MAX_CACHED_CELLS = 50_000
_BATCH_CELLS = 50_000
_REINDEX_BATCH_SIZE = 1 << 20
_MAX_LOGGED_HEADINGS = 30
_MIN_PATTERN_COLUMNS = 2


class _CellCodes(dict[str, int]):
    """Maps a cell's text to its code. A table has few distinct cells, so each is parsed once."""

    def __missing__(self, text: str) -> int:
        try:
            code = -(parse_rssi(text) or _UNDETECTED_CODE)
        except InvalidDataError:
            code = _INVALID_CODE
        if len(self) < _MAX_CACHED_CELLS:
            self[text] = code
        return code


@dataclass(frozen=True)
class _InvalidCell:
    line: int
    text: str


class _CandidateCells:
    """Accumulates the readings and statistics of the columns that may be APs."""

    def __init__(self, column_count: int, columns: list[int]) -> None:
        self.columns = np.array(columns, np.intc)
        self.code_counts = np.zeros((column_count, _CODE_COUNT), np.int32)
        self.first_invalid: dict[int, _InvalidCell] = {}
        self.reading_columns = array("i")
        self.reading_codes = bytearray()
        self.readings_per_row = array("q")
        self._column_mask = np.isin(np.arange(column_count), columns).tolist()
        self._get_code = _CellCodes().__getitem__

    def add_rows(self, lines: list[int], rows: list[list[str]]) -> None:
        cells = chain.from_iterable(compress(row, self._column_mask) for row in rows)
        codes = np.frombuffer(bytes(map(self._get_code, cells)), np.uint8)
        cell_indices = np.flatnonzero(codes != _UNDETECTED_CODE)
        codes = codes[cell_indices]
        row_indices, candidate_indices = np.divmod(cell_indices, len(self.columns))
        columns = self.columns[candidate_indices]
        np.add.at(self.code_counts.ravel(), _CODE_COUNT * columns + codes, np.int32(1))
        valid_mask = codes != _INVALID_CODE
        for row, column in zip(
            row_indices[~valid_mask], columns[~valid_mask].tolist(), strict=True
        ):
            if column not in self.first_invalid:
                self.first_invalid[column] = _InvalidCell(lines[row], rows[row][column].strip())
        self.reading_columns.frombytes(columns[valid_mask].tobytes())
        self.reading_codes.extend(codes[valid_mask].tobytes())
        reading_counts = np.bincount(row_indices[valid_mask], minlength=len(rows))
        self.readings_per_row.extend(reading_counts.tolist())
        check_size(reading_count=len(self.reading_codes))


def read_wide(
    table: Table,
    fields: Mapping[str, int],
    unknown_columns: list[int],
    labels: LabelColumns,
    file: SurveyFile,
) -> Survey:
    """Read a table whose APs are among `unknown_columns`. `fields` gives each label's column."""
    header = table.header
    check_size(ap_count=len(header))
    cells = _CandidateCells(len(header), unknown_columns)
    numbered_rows = table.read_rows()
    batch_size = max(1, _BATCH_CELLS // len(header))
    while batch := list(islice(numbered_rows, batch_size)):
        lines = [line for line, _ in batch]
        rows = [row for _, row in batch]
        labels.add_rows(lines, rows, fields)
        file.check_scan_count(len(labels))
        cells.add_rows(lines, rows)
    if not len(labels):
        return Survey.from_scans([])
    return _build_survey(header, fields, cells, labels, str(file.path))


def _build_survey(
    header: list[str],
    fields: Mapping[str, int],
    cells: _CandidateCells,
    labels: LabelColumns,
    source: str,
) -> Survey:
    """Select the AP columns among `cells`, and return their readings with `labels`."""
    columns = np.frombuffer(cells.reading_columns, np.intc)
    rssi_dbm = -np.frombuffer(cells.reading_codes, np.int8)
    filler_mask = find_filler_mask(rssi_dbm, len(labels) * len(cells.columns))
    cells.code_counts[:, -rssi_dbm[filler_mask][:1]] = 0
    ap_mask = _select_ap_columns(header, fields, cells, source)
    aps = [normalize_ap_name(heading) for heading in compress(header, ap_mask)]
    if "ap" in fields and len(aps) == 1:
        raise AmbiguousColumnError(f"the column {aps[0]!r} may hold each row's rssi")
    starts = np.concatenate([[0], np.cumsum(cells.readings_per_row, dtype=np.intp)])
    reading_mask = ap_mask[columns] & ~filler_mask
    ap_indices = np.cumsum(ap_mask, dtype=np.intc) - 1
    for start in range(0, len(columns), _REINDEX_BATCH_SIZE):  # in place: it is the largest array
        span = slice(start, start + _REINDEX_BATCH_SIZE)
        columns[span] = ap_indices[columns[span]]
    return labels.build_survey(aps, starts, columns, rssi_dbm).with_readings(reading_mask)


def _find_ap_like_columns(header: list[str], columns: list[int]) -> set[int]:
    """Return the `columns` whose heading is a BSSID or has the majority's pattern, as in WAP001."""
    bssid_columns = {
        column for column in columns if is_bssid(strip_generic_decoration(header[column]))
    }
    patterns = {
        column: re.sub(r"\d+", "#", header[column].lower())
        for column in columns
        if header[column] and column not in bssid_columns
    }
    pattern_counts = Counter(patterns.values())
    min_count = max(_MIN_PATTERN_COLUMNS, len(columns) // 2 + 1)
    return bssid_columns | {
        column for column, pattern in patterns.items() if pattern_counts[pattern] >= min_count
    }


def _select_ap_columns(
    header: list[str], fields: Mapping[str, int], cells: _CandidateCells, source: str
) -> Array:
    """Return the mask of AP columns, judged by heading and content. Logs each doubtful column."""
    rssi_counts = cells.code_counts[:, _MIN_RSSI_CODE:_INVALID_CODE].sum(axis=1)
    other_counts = cells.code_counts[:, 1:].sum(axis=1) - rssi_counts
    columns = cells.columns.tolist()
    ap_like_columns = _find_ap_like_columns(header, columns)
    ap_columns = []
    for column in columns:
        is_valid_bssid_column = not other_counts[column] and bool(extract_bssid(header[column]))
        is_ap_like = is_valid_bssid_column or column in ap_like_columns
        if is_ap_like or rssi_counts[column] > other_counts[column]:
            _validate_ap_column(column, header[column], cells.first_invalid.get(column), is_ap_like)
            ap_columns.append(column)
        elif other_counts[column]:
            reject_possible_label(header[column], fields)
            log.warning(
                "%s: ignoring the column %r: it does not hold dBm. If it is a label, use --column.",
                source,
                header[column],
            )
    if not ap_columns:
        raise AmbiguousColumnError("no column holds signal strengths in dBm, such as -67")
    _reject_duplicate_aps([header[column] for column in ap_columns])
    doubtful_headings = [
        header[column]
        for column in ap_columns
        if column not in ap_like_columns and not extract_bssid(header[column])
    ]
    if doubtful_headings:
        _log_doubtful_aps(doubtful_headings, source)
    return np.isin(np.arange(len(header)), ap_columns)


def _validate_ap_column(
    column: int, heading: str, invalid_cell: _InvalidCell | None, is_ap_like: bool
) -> None:
    if invalid_cell:
        error_type = InvalidDataError if is_ap_like else AmbiguousColumnError
        raise error_type(
            f"row {invalid_cell.line}, column {heading!r}: {invalid_cell.text[:40]!r} is not a "
            "signal strength; write dBm, such as -67, or leave the cell empty"
        )
    if not heading:
        raise InvalidDataError(f"column {column + 1} holds dBm but has no heading; name its AP")


def _reject_duplicate_aps(headings: list[str]) -> None:
    headings_by_ap: dict[str, str] = {}
    for heading in headings:
        ap = normalize_ap_name(heading).lower()
        if ap in headings_by_ap:
            raise InvalidDataError(
                f"the columns {headings_by_ap[ap]!r} and {heading!r} are one AP; merge them"
            )
        headings_by_ap[ap] = heading


def _log_doubtful_aps(headings: list[str], source: str) -> None:
    names = ", ".join(map(repr, headings[:_MAX_LOGGED_HEADINGS]))
    if len(headings) > _MAX_LOGGED_HEADINGS:
        names += " and more"
    log.warning(
        "%s: reading %s as APs. For any that is not one, use --column ignore=HEADING.",
        source,
        names,
    )
