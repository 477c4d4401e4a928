"""The sheet of an .xlsx workbook that holds a survey, as lines of CSV."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

import openpyxl

from fedloc.errors import InvalidDataError
from fedloc.surveys.files.header_detection import HEADER_WITHIN_LINES, find_header
from fedloc.surveys.files.headings import Columns

MAX_WORKBOOK_BYTES = 200_000_000
"""The limit on the unpacked size, which allows about five million cells."""


def read_workbook_lines(file: BinaryIO, columns: Columns) -> Iterator[str]:
    """Yield one CSV line for each row of the survey's sheet.

    Raises InvalidDataError if `file` is not a workbook, or if several sheets hold surveys.
    """
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which we do not read
    with _translate_library_errors():
        unpacked_bytes = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
    if unpacked_bytes > MAX_WORKBOOK_BYTES:
        raise InvalidDataError(f"it unpacks to over {MAX_WORKBOOK_BYTES:,} bytes; save it as CSV")
    with _translate_library_errors():
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    if not sheets:
        raise InvalidDataError("the workbook has no worksheet")
    survey_sheets = [sheet for sheet in sheets if _has_header(sheet, columns)]
    if len(survey_sheets) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in survey_sheets)
        raise InvalidDataError(
            f"the sheets {titles} each hold a survey; save each as a file of its own"
        )
    yield from _format_csv_lines((survey_sheets or sheets)[0])


@contextmanager
def _translate_library_errors() -> Iterator[None]:
    """For blocks that only call zipfile or openpyxl, whose parse errors have no common base."""
    try:
        yield
    except Exception as error:
        raise InvalidDataError(
            "it is an archive, or a corrupt workbook; save it as .xlsx or CSV"
        ) from error


def _read_rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    with _translate_library_errors():
        sheet.reset_dimensions()  # some programs write wrong ones
        yield from sheet.iter_rows(values_only=True)


def _has_header(sheet: Any, columns: Columns) -> bool:
    try:
        find_header(list(islice(_format_csv_lines(sheet), HEADER_WITHIN_LINES)), columns)
    except InvalidDataError:
        return False
    return True


def _format_csv_lines(sheet: Any) -> Iterator[str]:
    """Yield one line for each row. A line break within a cell becomes a space."""
    column_count = 0
    for row in _read_rows(sheet):
        column_count = max(column_count, len(row))
        padding = [None] * (column_count - len(row))
        line = io.StringIO()
        csv.writer(line).writerow([*row, *padding])
        yield " ".join(line.getvalue().splitlines()) + "\n"
