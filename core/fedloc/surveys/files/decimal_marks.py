"""Detecting coordinates such as 1,204, whose mark may be a decimal mark or separate thousands."""

import logging
import re
from collections.abc import Sequence

from fedloc.errors import InvalidDataError

log = logging.getLogger(__name__)

_AMBIGUOUS_NUMBER = re.compile(r"\D*[1-9]\d{0,2}(?P<mark>[.,])\d{3}\D*")
_LAST_MARK = re.compile(r"(?P<mark>[.,])\d+\D*$")


class DecimalMarkChecker:
    """`parse_number` takes a lone mark as decimal. This checks that against the whole table."""

    def __init__(self, delimiter: str, source: str) -> None:
        self._source = source
        self._delimiter = delimiter
        self._decimal_marks: set[str] = set()
        self._has_integers = False
        self._first_ambiguous_cells: dict[str, tuple[int, str]] = {}

    def add_cells(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        for text in dict.fromkeys(cells):
            if match := _AMBIGUOUS_NUMBER.fullmatch(text):
                if match["mark"] not in self._first_ambiguous_cells:
                    self._first_ambiguous_cells[match["mark"]] = lines[cells.index(text)], text
            elif match := _LAST_MARK.search(text):
                self._decimal_marks.add(match["mark"])
            elif text.strip():
                self._has_integers = True

    def check_cells(self) -> None:
        """Check each ambiguous mark that is not the table's decimal mark.

        Raises InvalidDataError, or logs a warning if all coordinates may have three decimals.
        """
        default_mark = "," if self._delimiter == ";" else "."
        for mark, (line, text) in self._first_ambiguous_cells.items():
            if mark in (self._decimal_marks or {default_mark}):
                continue
            message = (
                f"row {line}: {mark!r} in {text[:40]!r} may be a decimal mark or a thousands "
                "separator; write coordinates without thousands separators, and with "
                f"{default_mark!r} as the decimal mark"
            )
            if self._decimal_marks or self._has_integers or mark == self._delimiter:
                raise InvalidDataError(message)
            log.warning("%s: %s. It is read as a decimal mark.", self._source, message)
