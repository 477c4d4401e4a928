"""Limits on a survey file's size, checked far faster than the file can be parsed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from fedloc.errors import InvalidDataError
from fedloc.surveys.survey import MAX_READINGS

MAX_FILE_BYTES = 1_500_000_000
MAX_BLANK_LINES = 3_000_000
_BLOCK_BYTES = 1 << 20
_DIGITS_AS_ONES = bytes.maketrans(b"0123456789", b"1" * 10)
_OTHER_BYTES = bytes(set(range(256)) - set(b"0123456789\n\r"))


@dataclass(frozen=True)
class TextSize:
    size_bytes: int = 0
    line_count: int = 0
    row_count: int = 0
    """The number of lines that contain a digit."""

    def check_limits(self) -> None:
        """Raise InvalidDataError if a count exceeds its limit."""
        for count, limit, unit in (
            (self.size_bytes, MAX_FILE_BYTES, "bytes of text"),
            (self.row_count, MAX_READINGS, "rows"),
            (self.line_count - self.row_count, MAX_BLANK_LINES, "lines without a number"),
        ):
            if count > limit:
                raise InvalidDataError(f"it has over {limit:,} {unit}; split it")


def measure_text(stream: BinaryIO) -> Iterator[TextSize]:
    """Yield the cumulative size of `stream` after each block."""
    size = TextSize()
    while block := stream.read(_BLOCK_BYTES):
        marks = block.translate(_DIGITS_AS_ONES, _OTHER_BYTES)
        size = TextSize(
            size_bytes=size.size_bytes + len(block),
            line_count=size.line_count + max(marks.count(b"\n"), marks.count(b"\r")),
            row_count=size.row_count + marks.count(b"1\n") + marks.count(b"1\r"),
        )
        yield size
