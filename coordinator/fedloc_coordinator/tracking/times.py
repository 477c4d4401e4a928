"""Parsing the times that commands and requests take. docs/reference/api.md lists the forms."""

import re
from datetime import date, datetime, time, timedelta, timezone, tzinfo

from fedloc.errors import FedlocError, InvalidDataError

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WEEKDAY_INDEXES = {key: index for index, name in enumerate(_WEEKDAYS) for key in (name, name[:3])}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_MAX_OFFSET = timedelta(hours=14)
_YEARS = range(1970, 3000)

_UNIX_TIME = re.compile(r"0|\d{9,11}(\.\d*)?", re.ASCII)
_AGE = re.compile(
    r"-?(?P<count>\d{1,9}(\.\d+)?) ?"
    r"(?P<unit>s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)( ago)?",
    re.ASCII,
)
# An offset may have a space for its sign, which is what an unescaped "+" in a URL becomes.
_CALENDAR_TIME = re.compile(
    rf"""
    (?: (?P<day> \d{{4}}-\d\d-\d\d | {"|".join([*_DAYS_AGO, *_WEEKDAY_INDEXES])} ) (?:[ t]|$) )?
    (?:
        (?P<hour>\d\d?) : (?P<minute>\d\d) (?: : (?P<second>\d\d) (?P<fraction>\.\d{{1,9}})? )?
        (?: [ ]? (?P<meridiem>am|pm) )?
        (?P<zone>
            [ ]? (?:z|utc|gmt)
            | [ ]? (?:utc|gmt)? [+-] \d\d? (?: :? \d\d )?
            | [ ]? (?:utc|gmt) [ ] \d\d? (?: :? \d\d )?
            | [ ] \d\d :? \d\d
        )?
    )?
    """,
    re.VERBOSE | re.ASCII,
)
_OFFSET = re.compile(r"(?P<hours>\d\d?)(:?(?P<minutes>[0-5]\d))?$")


def parse_time(text: str | None, now_s: float) -> float | None:
    """Return `text` as seconds since 1970, or None if it is None or empty.

    A time without a zone is local. Raises FedlocError for any form that is not documented.
    """
    if not text:
        return None
    normalized = " ".join(text.lower().split())
    if normalized == "now":
        return now_s
    if _UNIX_TIME.fullmatch(normalized):
        return float(normalized)
    if match := _AGE.fullmatch(normalized):
        return now_s - float(match["count"]) * _UNITS_S[match["unit"][0]]
    try:
        return _parse_calendar_time(normalized, now_s)
    except InvalidDataError as error:
        raise FedlocError(
            f"{text[:40]!r} is not one clear time: {error}. Write 14:30, 'yesterday 14:30', "
            "'Thursday 14:30', '2027-03-01 14:30', '2027-03-01T14:30+02:00', '2 h ago', or "
            "seconds since 1970."
        ) from error


def parse_time_range(
    start_text: str | None, end_text: str | None, now_s: float
) -> tuple[float | None, float | None]:
    """Parse both ends of a period. Raises FedlocError if it ends before it starts."""
    start_s = parse_time(start_text, now_s)
    end_s = parse_time(end_text, now_s)
    if start_s is not None and end_s is not None and start_s > end_s:
        raise FedlocError(f"'from' ({start_text}) is later than 'to' ({end_text}). Swap them.")
    return start_s, end_s


def _parse_calendar_time(text: str, now_s: float) -> float:
    match = _CALENDAR_TIME.fullmatch(text)
    if not text or match is None:
        raise InvalidDataError("its form is not supported")
    zone = _parse_zone(match["zone"]) if match["zone"] else None
    time_of_day = _parse_time_of_day(match)
    day_text = match["day"] or "today"
    today = datetime.fromtimestamp(now_s, zone).date()
    moment = datetime.combine(_parse_day(day_text, today), time_of_day, zone)
    if day_text in _WEEKDAY_INDEXES and moment.timestamp() > now_s:
        moment -= timedelta(weeks=1)
    if moment.timestamp() != moment.replace(fold=1).timestamp():
        raise InvalidDataError("a change of daylight saving time repeats or skips it; add a zone")
    return moment.timestamp() + float(match["fraction"] or 0)


def _parse_day(text: str, today: date) -> date:
    if text in _DAYS_AGO:
        return today - timedelta(days=_DAYS_AGO[text])
    if text in _WEEKDAY_INDEXES:
        return today - timedelta(days=(today.weekday() - _WEEKDAY_INDEXES[text]) % 7)
    try:
        day = date.fromisoformat(text)
    except ValueError as error:
        raise InvalidDataError("there is no such date") from error
    if day.year not in _YEARS:
        raise InvalidDataError(f"the year must be from {_YEARS[0]} to {_YEARS[-1]}")
    return day


def _parse_time_of_day(match: re.Match[str]) -> time:
    hour = int(match["hour"] or 0)
    minute = int(match["minute"] or 0)
    second = int(match["second"] or 0)
    valid_hours = range(1, 13) if match["meridiem"] else range(24)
    if hour not in valid_hours or minute > 59 or second > 59:
        raise InvalidDataError("there is no such time of day")
    if match["meridiem"]:
        hour = hour % 12 + (12 if match["meridiem"] == "pm" else 0)
    return time(hour, minute, second)


def _parse_zone(text: str) -> tzinfo:
    """Parse a zone such as "z", "utc+2" or "-05:30". A positive offset is east of Greenwich."""
    offset = timedelta()
    if offset_text := text.lstrip(" utcgmz+-"):
        match = _OFFSET.match(offset_text)
        if match is None:
            raise InvalidDataError("there is no such offset from UTC")
        offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
    if offset > _MAX_OFFSET:
        raise InvalidDataError("an offset from UTC is at most 14 hours")
    return timezone(-offset if "-" in text else offset)
