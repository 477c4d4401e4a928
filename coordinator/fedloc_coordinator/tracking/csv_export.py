"""Fixes and gaps as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain, islice

from fedloc.model.fix import Fix
from fedloc.surveys.files.write import escape_formula
from fedloc_coordinator.tracking.history import FixDocument, Gap

_FIX_FIELDS = ("device", "timestamp", *Fix._fields)
_ROWS_PER_CHUNK = 5000


def format_fixes_csv(fixes: Iterable[FixDocument]) -> Iterator[str]:
    """Yield the CSV text in chunks. The first column is the time in UTC."""
    return _format_rows(["time", *_FIX_FIELDS], map(_build_fix_row, fixes))


def format_gaps_csv(gaps: Iterable[Gap]) -> Iterator[str]:
    """Yield the CSV text in chunks. Times are in UTC, and `to` is empty while a gap lasts."""
    rows = ([_format_utc_time(gap.start_s), _format_utc_time(gap.end_s)] for gap in gaps)
    return _format_rows(["from", "to"], rows)


def _format_rows(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    all_rows = chain([header], rows)
    while page := list(islice(all_rows, _ROWS_PER_CHUNK)):
        buffer = io.StringIO()
        csv.writer(buffer).writerows(page)
        yield buffer.getvalue()


def _build_fix_row(fix: FixDocument) -> list[object]:
    values = (escape_formula(fix.get(field)) for field in _FIX_FIELDS)
    return [_format_utc_time(fix["timestamp"]), *values]


def _format_utc_time(time_s: float | None) -> str:
    if time_s is None:
        return ""
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec="seconds")
