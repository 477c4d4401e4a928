"""Splitting the body of a table into rows of cells."""

import csv
import re
from collections.abc import Iterator

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError
from fedloc.surveys.files.fields import unescape_text

Rows = Iterator[tuple[int, list[str]]]
"""Each row's line number and cells."""

_UNITS = re.compile(r"[(\[ ]*(dbm|m|s|deg|°|-)?[)\] ]*", re.IGNORECASE)
_STRAY_QUOTE = 'row {} opens a quote (") that encloses the rows after it; close or remove it'
_MAX_FILLER_DBM = -95
_MIN_FILLER_FRACTION = 0.2


def find_filler_mask(rssi_dbm: Array, cell_count: int) -> Array:
    """Return the mask of readings that mean "undetected".

    Some surveys fill every gap with their weakest value, such as -100. That value is a filler if
    it occupies a large fraction of the table's `cell_count` RSSI cells.
    """
    weakest_mask = rssi_dbm == rssi_dbm.min(initial=_MAX_FILLER_DBM)
    return np.asarray(weakest_mask & (weakest_mask.sum() > _MIN_FILLER_FRACTION * cell_count))


class Table:
    """A CSV table whose `lines` start with the header, at line number `header_line`."""

    def __init__(self, lines: Iterator[str], header_line: int, delimiter: str) -> None:
        self.delimiter = delimiter
        self._header_line = header_line
        self._reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        self.header = [unescape_text(cell) for cell in next(self._reader)]
        self._units_line = self._next_line

    @property
    def _next_line(self) -> int:
        return self._header_line + self._reader.line_num

    def find_column(self, pattern: str) -> int | None:
        """Return the first column whose heading matches the regular expression, in any case."""
        for column, heading in enumerate(self.header):
            if re.fullmatch(pattern, heading, re.IGNORECASE):
                return column
        return None

    def read_rows(self) -> Rows:
        """Yield the data rows, each with as many cells as the header.

        Skips blank rows, comments, a row of units and repeats of the header.
        """
        while True:
            line = self._next_line
            try:
                row = next(self._reader, None)
            except csv.Error:  # a cell exceeds csv.field_size_limit()
                raise InvalidDataError(_STRAY_QUOTE.format(line)) from None
            if row is None:
                return
            is_multiline = self._next_line > line + 1
            if is_multiline and any(map(self._contains_row, row)):
                raise InvalidDataError(_STRAY_QUOTE.format(line))
            if not self._is_skipped(line, row):
                yield line, self._fit_to_header(line, row)

    def _contains_row(self, cell: str) -> bool:
        return "\n" in cell and cell.count(self.delimiter) >= len(self.header) - 1

    def _is_skipped(self, line: int, row: list[str]) -> bool:
        if not any(map(str.strip, row)) or row == self.header:
            return True
        is_comment = len(row) == 1 and row[0].startswith("#")
        return is_comment or (line == self._units_line and all(map(_UNITS.fullmatch, row)))

    def _fit_to_header(self, line: int, row: list[str]) -> list[str]:
        """Pad or trim `row`. Raises InvalidDataError if a named column or a value would be lost."""
        column_count = len(self.header)
        if len(row) == column_count:
            return row
        if any(self.header[len(row) :]) or any(map(str.strip, row[column_count:])):
            raise InvalidDataError(
                f"row {line} has {len(row)} cells and the header has {column_count}; the file "
                "is truncated there, or the row is not a scan"
            )
        return (row + [""] * (column_count - len(row)))[:column_count]
