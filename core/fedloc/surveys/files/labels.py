"""The label columns of a table: position, time and device."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError
from fedloc.surveys.files.decimal_marks import DecimalMarkChecker
from fedloc.surveys.files.fields import (
    AXES,
    LABEL_PARSERS,
    check_axes,
    parse_coordinate,
    to_metres,
)
from fedloc.surveys.files.headings import Heading
from fedloc.surveys.files.times import TimestampParser, join_date_and_time
from fedloc.surveys.survey import LabelColumn, Survey

LABEL_FIELDS = (*AXES, *LABEL_PARSERS, "timestamp", "date", "xy_from")
Cell = TypeVar("Cell")
Value = TypeVar("Value")
_Cells = Mapping[str, Sequence[str]]
"""For each field that the table has, its cell in each row of a batch."""


class LabelColumns:
    """Accumulates labels column by column, in a few bytes for each row."""

    def __init__(self, headings: Mapping[str, Heading], source: str, delimiter: str) -> None:
        self._fields = [field for field in LABEL_FIELDS if field in headings]
        self._factors = {field: heading.factor for field, heading in headings.items()}
        self._time_parser = TimestampParser(source)
        self._decimal_marks = DecimalMarkChecker(delimiter, source)
        self._coordinates = {axis: array("d") for axis in AXES}
        self._time_s = array("d")
        self._labels = {field: LabelColumn() for field in LABEL_PARSERS}

    def __len__(self) -> int:
        return len(self._time_s)

    def add_rows(
        self, lines: Sequence[int], rows: Sequence[Sequence[str]], fields: Mapping[str, int]
    ) -> None:
        """Parse the labels of `rows`, at line numbers `lines`. `fields` gives their columns."""
        cells = {field: [row[fields[field]] for row in rows] for field in self._fields}
        blank_cells = [""] * len(rows)
        self._add_coordinates(lines, cells)
        for field, column in self._labels.items():
            column.extend(_parse_cells(LABEL_PARSERS[field], cells.get(field, blank_cells), lines))
        timestamp_texts = map(
            join_date_and_time, cells.get("date", blank_cells), cells.get("timestamp", blank_cells)
        )
        factor = self._factors.get("timestamp")
        self._time_s.extend(
            self._time_parser.parse_seconds(text, factor) for text in timestamp_texts
        )

    def _add_coordinates(self, lines: Sequence[int], cells: _Cells) -> None:
        coordinates = {axis: np.full(len(lines), np.nan) for axis in AXES}
        for axis in filter(cells.__contains__, AXES):
            values = np.array(_parse_cells(parse_coordinate, cells[axis], lines))
            coordinates[axis] = to_metres(values, self._factors[axis])
            if axis in ("x", "y"):
                self._decimal_marks.add_cells(lines, cells[axis])
        if "xy_from" in cells:
            derived_mask = np.array([bool(text) for text in cells["xy_from"]], bool)
            coordinates["x"][derived_mask] = np.nan
            coordinates["y"][derived_mask] = np.nan
        rows = np.column_stack([coordinates[axis] for axis in AXES]).tolist()
        _parse_cells(lambda row: check_axes(*row), rows, lines)
        for axis, values in coordinates.items():
            self._coordinates[axis].frombytes(values.tobytes())

    def build_survey(self, aps: Sequence[str], starts: Array, ap: Array, rssi_dbm: Array) -> Survey:
        """Return a survey of these labels and the given readings. Raises InvalidDataError."""
        self._decimal_marks.check_cells()
        coordinates = {axis: np.frombuffer(values) for axis, values in self._coordinates.items()}
        degrees = np.column_stack([coordinates["latitude"], coordinates["longitude"]])
        return Survey(
            aps=tuple(aps),
            starts=starts,
            ap=ap,
            rssi_dbm=rssi_dbm,
            xy=np.column_stack([coordinates["x"], coordinates["y"]]),
            time_s=self._time_parser.resolve_times(np.frombuffer(self._time_s)),
            building=self._labels["building"].to_array(),
            floor=self._labels["floor"].to_array(),
            room=self._labels["room"].to_array(),
            device=self._labels["device"].to_array(),
            degrees=degrees if "latitude" in self._fields else None,
        )


def _parse_cells(
    parse: Callable[[Cell], Value], cells: Sequence[Cell], lines: Sequence[int]
) -> list[Value]:
    """Apply `parse` to `cells`, and prefix an InvalidDataError with the cell's line number."""
    values: list[Value] = []
    try:
        values.extend(map(parse, cells))
    except InvalidDataError as error:
        raise InvalidDataError(f"row {lines[len(values)]}: {error}") from None
    return values
