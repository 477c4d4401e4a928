"""A survey file as lines of text, whether it is plain, gzipped or a workbook."""

import codecs
import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, cast

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.surveys.files.headings import Columns
from fedloc.surveys.files.size_limits import measure_text
from fedloc.surveys.survey import MAX_SCANS

MAX_LINE_CHARS = 4_000_000
_SIZE_CHECK_LINES = 50_000
_SIZE_CHECK_CHARS = 100_000_000
_MAX_NON_SCAN_ROWS = 100
_ZIP_MAGIC = b"PK\3\4"
_GZIP_MAGIC = b"\x1f\x8b"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_SIGNATURE_BYTES = 8


@dataclass
class SurveyFile:
    path: Path
    columns: Columns = field(default_factory=dict)
    max_scans: int = MAX_SCANS
    require_labels: bool = False
    _is_row_count_limited: bool = field(default=False, init=False)

    @contextmanager
    def open_lines(self) -> Iterator[Iterator[str]]:
        """Yield the lines. Read errors, and InvalidDataError in the block, become FedlocError.

        Bytes that are not UTF-8 pass as lone surrogates: they are ignored in an SSID or a note,
        and an error in a name that is stored.
        """
        try:
            with open(self.path, "rb") as raw:
                if raw.peek().startswith(_ZIP_MAGIC):
                    from fedloc.surveys.files.workbook import read_workbook_lines

                    yield read_workbook_lines(raw, self.columns)
                    return
                with io.TextIOWrapper(_decompress(raw), "utf-8-sig", "surrogateescape") as text:
                    yield self._read_bounded_lines(text)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FedlocError(
                f"{self.path} is cut short or corrupt ({error}). Copy it again."
            ) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FedlocError(
                f"Cannot read {self.path}: {error.strerror}. Check the path."
            ) from error
        except (InvalidDataError, csv.Error) as error:
            raise FedlocError(f"{self.path}: {error}.") from error

    def limit_row_count(self) -> None:
        """Apply `max_scans` to the row count in the size check, for a form with one scan a row."""
        self._is_row_count_limited = True

    def check_scan_count(self, scan_count: int) -> None:
        """Raise InvalidDataError if `scan_count` exceeds `max_scans`."""
        if scan_count > self.max_scans:
            raise InvalidDataError(
                f"it has over {self.max_scans:,} scans, which is the limit; split it"
            )

    def _read_bounded_lines(self, text: io.TextIOBase) -> Iterator[str]:
        """Yield lines. A large file gets a size check, which is far faster than parsing it."""
        line_count = 0
        char_count = 0
        is_size_checked = not self.path.is_file()  # a pipe can be read only once
        while line := text.readline(MAX_LINE_CHARS):
            line_count += 1
            char_count += len(line)
            if len(line) == MAX_LINE_CHARS:
                raise InvalidDataError(f"a line is over {MAX_LINE_CHARS:,} characters long")
            if not is_size_checked and (
                line_count > _SIZE_CHECK_LINES or char_count > _SIZE_CHECK_CHARS
            ):
                is_size_checked = True
                self._check_file_size()
            yield line

    def _check_file_size(self) -> None:
        with open(self.path, "rb") as raw, _decompress(raw) as stream:
            for size in measure_text(stream):
                if self._is_row_count_limited:
                    self.check_scan_count(size.row_count - _MAX_NON_SCAN_ROWS)
                size.check_limits()


def _decompress(raw: io.BufferedReader) -> BinaryIO:
    start = raw.peek()
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, _XLS_MAGIC)):
        raise InvalidDataError(
            "it is UTF-16 or an old .xls workbook; save it as CSV UTF-8 or .xlsx"
        )
    if start.startswith(_GZIP_MAGIC):
        return cast(BinaryIO, gzip.GzipFile(fileobj=raw))
    if b"\0" in start[:_SIGNATURE_BYTES]:
        raise InvalidDataError("it is a binary file; give a survey as CSV, JSON lines or .xlsx")
    return raw
