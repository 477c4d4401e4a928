"""Timestamps, as people and spreadsheets write them."""

import logging
import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError
from fedloc.surveys.files.fields import parse_number

log = logging.getLogger(__name__)

SERIAL_DAYS = (36_526, 55_153)
"""The years 2000 to 2050 as a spreadsheet counts them, in days since the end of 1899."""
_EPOCH = datetime(1970, 1, 1)
_SERIAL_OF_1970 = 25_569
_SECONDS_PER_DAY = 86_400
_MAX_TIME_S = 1e11
_MAX_DATE_CHARS = 60
_SERIAL_DATE = re.compile(r"(\d{5})(?:[.,]0*)?")
_DAY_FRACTION = re.compile(r"0[.,]\d+")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d\d)\b,?(.*)")


class TimestampParser:
    """Parses the times of one file to seconds since 1970. A time with no zone is taken as UTC.

    `resolve_times` resolves the ambiguities that depend on the whole file.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._month_first_s: dict[float, float] = {}
        self._day_first_flags: set[bool] = set()
        """For each date that could be read in one way only, whether its day came first."""
        self._has_only_numbers = True
        self._has_warned = False

    def parse_seconds(self, text: str, factor: float | None = None) -> float:
        """Return the time in `text`, or NaN. `factor` is the unit of a number, in seconds."""
        if not text:
            return math.nan
        try:
            value = float(text) if text.isdecimal() else parse_number(text)
        except InvalidDataError:
            self._has_only_numbers = False
            return self._parse_date(text.strip())
        if factor:
            value = round(value * factor, 6)
            self._has_only_numbers = False
        while _MAX_TIME_S < value < math.inf:  # milliseconds, or finer
            value /= 1000
        return value if 0 <= value <= _MAX_TIME_S else math.nan

    def _parse_date(self, text: str) -> float:
        day_first_s, month_first_s = _parse_both_orders(text)
        if math.isnan(day_first_s) != math.isnan(month_first_s):
            self._day_first_flags.add(math.isnan(month_first_s))
            return month_first_s if math.isnan(day_first_s) else day_first_s
        if math.isnan(day_first_s) and not self._has_warned:
            self._has_warned = True
            log.warning("%s: %r is not a time, so it counts as unknown.", self._source, text[:40])
        elif abs(day_first_s - month_first_s) > 0:
            self._month_first_s[day_first_s] = month_first_s
        return day_first_s

    def resolve_times(self, time_s: Array) -> Array:
        """Correct `time_s`, from `parse_seconds`, for serial days and the date order."""
        known_s = time_s[~np.isnan(time_s)]
        if (
            self._has_only_numbers
            and len(known_s)
            and SERIAL_DAYS[0] <= known_s.min() <= known_s.max() <= SERIAL_DAYS[1]
        ):
            return np.asarray(((time_s - _SERIAL_OF_1970) * _SECONDS_PER_DAY).round(2))
        if not self._month_first_s or self._day_first_flags == {True}:
            return time_s
        if self._day_first_flags == {False}:
            return np.array([self._month_first_s.get(t, t) for t in time_s.tolist()])
        log.warning(
            "%s: no date shows whether its day or its month comes first, so such times count as "
            "unknown. Write dates as 2024-03-05.",
            self._source,
        )
        return np.where(np.isin(time_s, list(self._month_first_s)), np.nan, time_s)


def join_date_and_time(date: str, time: str) -> str:
    """Prefix `time` with `date` if it is only a time of day. Returns `date` for a blank `time`.

    Either may be a spreadsheet's serial value: a day number, or a fraction of a day.
    """
    if not (date and time):
        return time or date
    if _DAY_FRACTION.fullmatch(time.strip()):
        time = str(timedelta(seconds=round(parse_number(time) * _SECONDS_PER_DAY)))
    hours, colon, _ = time.partition(":")
    if not (colon and hours.strip().isdigit()):
        return time
    if match := _SERIAL_DATE.fullmatch(date.strip()):
        date = f"{_EPOCH + timedelta(days=int(match[1]) - _SERIAL_OF_1970)}"
    return f"{date.removesuffix(' 00:00:00')} {time}"  # a workbook's dates are datetimes


@lru_cache(maxsize=1024)
def _parse_both_orders(text: str) -> tuple[float, float]:
    """Return the day-first and month-first times, which differ for dates such as 05/03/2024."""
    if match := _DAY_AND_MONTH.fullmatch(text):
        first, second, year, time_of_day = match.groups()
        year = year if len(year) == 4 else f"20{year}"
        day_first_s = _parse_datetime(f"{year}-{second:0>2}-{first:0>2}{time_of_day}")
        month_first_s = _parse_datetime(f"{year}-{first:0>2}-{second:0>2}{time_of_day}")
        return day_first_s, month_first_s
    return (_parse_datetime(text),) * 2


def _parse_datetime(text: str) -> float:
    with suppress(ValueError, ArithmeticError):  # dateutil lets decimal's errors through
        try:
            parsed = datetime.fromisoformat(text)
        except ValueError:
            from dateutil import parser

            if re.match(r"\d{4}-(1[3-9]|[2-9]\d)", text):  # it would swap the day and the month
                raise
            parsed = parser.parse(
                text[:_MAX_DATE_CHARS],
                default=_EPOCH,
                tzinfos=lambda name, offset: offset,
            )
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    return math.nan
