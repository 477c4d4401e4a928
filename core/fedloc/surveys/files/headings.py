"""Parsing a column heading or a JSON key into a field and a unit."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from fedloc.errors import InvalidDataError
from fedloc.surveys.bssids import extract_bssid
from fedloc.surveys.survey import FULL_WIDTH_TO_ASCII

_FIELD_SYNONYMS = {
    "x": "x ecoord easting",
    "y": "y ncoord northing",
    "longitude": "longitude lon lng long",
    "latitude": "latitude lat",
    "floor": "floor floorid level storey story",
    "building": "building buildingid",
    "room": "room roomname location",
    "device": "device deviceid phoneid phone",
    "timestamp": "timestamp time datetime firstseen",
    "date": "date",
    "scan": "scan scanid",
    "ap": "ap bssid mac macaddress",
    "rssi": "rssi rss dbm rssidbm signal signaldbm signalstrength signallevel",
    "ssid": "ssid essid",
    "xy_from": "xyfrom",
    # UJIIndoorLoc's SPACEID is the nearest door, not a room, and is 0 in its validation file.
    "ignore": "ignore spaceid relativeposition userid sceneid sampletimes survey frequency freq "
    "channel authmode altitudemeters accuracymeters",
}
_FIELD_BY_SYNONYM = {
    word: field for field, words in _FIELD_SYNONYMS.items() for word in words.split()
}
_IGNORED_AFFIXES = re.compile(
    r"^(current|position|pos|coord|ref|avg|mean|wifi)"
    r"|(no|nr|number|num|id|name|label|position|pos|coordinates?|coord|avg|mean|value)$"
)
"""Words that do not change the field, as in "Floor No" and "Position X"."""
_METRES_PER_UNIT = {
    "m": 1.0,
    "mm": 1e-3,
    "cm": 1e-2,
    "km": 1e3,
    "ft": 0.3048,
    "in": 0.0254,
    "yd": 0.9144,
}
_SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
_UNITS = {
    "m": "m meters? metres?",
    "mm": "mm millimet(er|re)s?",
    "cm": "cm centimet(er|re)s?",
    "km": "km",
    "ft": "ft feet foot",
    "in": "in inch(es)?",
    "yd": "yd yards?",
    "px": "px pixels?",
    "s": "s secs? seconds?",
    "ms": "ms msec millis(econds?)?",
    "us": "us µs micros(econds?)?",
    "ns": "ns nanos(econds?)?",
    "min": "min minutes?",
    "h": "h hours?",
    "dbm": "dbm",
}
_UNIT = re.compile(
    "|".join(f"(?P<_{unit}>{words.replace(' ', '|')})" for unit, words in _UNITS.items())
)
_LABEL_HINTS = {
    "floor": r"floor|stor(e)?y|\bfl\b|\blvl\b|[eé]tage|stockwerk|geschoss|planta|piso|piano",
    "building": r"building|\bbldg\b|geb[aä]ude|b[aâ]timent|edificio",
    "room": r"room|raum|zimmer|salle",
}
"""Patterns of unrecognized headings that probably name a label, and so must not be ignored."""
Columns = Mapping[str, str]
"""The `--column` overrides: from a lower-case heading to the heading to parse in its place."""


class Heading(NamedTuple):
    field: str
    """Empty if the heading is not recognized."""
    factor: float | None = None
    """The size in metres or seconds of the heading's unit, if it names one."""
    is_exact: bool = True
    """False if an affix was ignored. An exact heading takes precedence: "room" over "RoomID"."""


def parse_columns(pairs: Iterable[str]) -> dict[str, str]:
    """Parse the values of `--column FIELD=HEADING`. Raises InvalidDataError."""
    columns = {}
    for pair in pairs:
        field, _, heading = pair.partition("=")
        if not (heading.strip() and parse_heading(field).field):
            fields = ", ".join(name for name in _FIELD_SYNONYMS if name != "xy_from")
            raise InvalidDataError(
                f"{pair!r} is not FIELD=HEADING, where FIELD is one of: {fields}"
            )
        columns[heading.strip().lower()] = field
    return columns


@lru_cache(maxsize=512)
def parse_heading(text: str) -> Heading:
    """Parse a heading, ignoring case and separators. Raises InvalidDataError for pixels."""
    if extract_bssid(text):  # it names an AP, as "RSSI (aa:bb:cc:dd:ee:ff)" does
        return Heading("")
    key, unit = _split_unit(text.translate(FULL_WIDTH_TO_ASCII).lower())
    field = _FIELD_BY_SYNONYM.get(key) or _FIELD_BY_SYNONYM.get(_IGNORED_AFFIXES.sub("", key), "")
    if field in ("x", "y") and unit == "px":
        raise InvalidDataError(
            f"{text!r} is in pixels; multiply by the plan's metres for each pixel"
        )
    factors = _SECONDS_PER_UNIT if field == "timestamp" else _METRES_PER_UNIT
    return Heading(field, factors.get(unit), key in _FIELD_BY_SYNONYM)


def _split_unit(text: str) -> tuple[str, str]:
    """Split `text`, such as "x (cm)", "x in cm" or "xcm", into its joined words and its unit."""
    name = re.split(r"[(\[]", text, maxsplit=1)[0]
    words = re.findall(r"[^\s_.#/-]+", name)
    bracketed_words = re.findall(r"\w+", text[len(name) :])
    unit = _find_unit(reversed(bracketed_words))
    if len(words) > 1 and (suffix_unit := _find_unit(words[-1:])):
        words = words[:-2] if words[-2] == "in" else words[:-1]
        unit = suffix_unit
    key = "".join(words)
    if key.startswith(("x", "y")) and key[1:] in _METRES_PER_UNIT:
        return key[0], key[1:]
    return key, unit


def _find_unit(words: Iterable[str]) -> str:
    match = next(filter(None, map(_UNIT.fullmatch, words)), None)
    return (match.lastgroup or "_")[1:] if match else ""


def parse_headings(texts: Iterable[str], columns: Columns) -> list[Heading]:
    """Parse `texts`. A field that `columns` assigns to a heading is ignored in all others."""
    texts = list(texts)
    overrides = {
        column: parse_heading(columns[key])
        for column, text in enumerate(texts)
        if (key := text.strip().lower()) in columns
    }
    overridden_fields = {heading.field for heading in overrides.values()}
    headings = []
    for column, text in enumerate(texts):
        if column in overrides:
            headings.append(overrides[column]._replace(is_exact=True))
        else:
            heading = parse_heading(text)
            headings.append(Heading("ignore") if heading.field in overridden_fields else heading)
    return headings


def find_field_columns(texts: Sequence[str], headings: Sequence[Heading]) -> dict[str, int]:
    """Return each field's column. Raises InvalidDataError if two headings match one equally."""
    field_columns: dict[str, int] = {}
    for column in sorted(range(len(texts)), key=lambda column: not headings[column].is_exact):
        field = headings[column].field
        if field in ("", "ignore"):
            continue
        first_column = field_columns.setdefault(field, column)
        if first_column != column and headings[first_column].is_exact == headings[column].is_exact:
            raise AmbiguousColumnError(
                f"{texts[first_column]!r} and {texts[column]!r} both give the {field}"
            )
    return field_columns


def reject_possible_label(text: str, fields: Collection[str]) -> None:
    """Raise AmbiguousColumnError if the heading `text` hints at a label missing from `fields`."""
    words = text.lower().replace("_", " ")
    if "noise" in words:  # as in "noise floor"
        return
    for field, pattern in _LABEL_HINTS.items():
        if field not in fields and re.search(pattern, words):
            raise AmbiguousColumnError(f"{text!r} is not understood, and may be the {field}")


class AmbiguousColumnError(InvalidDataError):
    """An error that `--column` can fix."""

    def with_remedy(
        self, texts: Sequence[str], field_columns: Mapping[str, int]
    ) -> InvalidDataError:
        """Return this error with the recognized headings among `texts`, and the remedy."""
        understood = ", ".join(
            f"{field}={texts[column]!r}" for field, column in field_columns.items()
        )
        return InvalidDataError(
            f"{self}. Understood: {understood or 'nothing'}. Say which column is which with "
            "--column FIELD=HEADING, such as --column floor=Storey or --column ignore=Notes"
        )
