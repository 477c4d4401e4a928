"""Parsers for the numbers, RSSI values and labels in a survey's cells."""

import math
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from fedloc.errors import InvalidDataError
from fedloc.surveys.scan import (
    MAX_COORDINATE_M,
    Scan,
    normalize_text,
    parse_dbm,
    parse_label,
    validate_name,
)
from fedloc.surveys.survey import FULL_WIDTH_TO_ASCII

AXES = ("x", "y", "latitude", "longitude")
_MICROMETRE_DECIMALS = 6
_BLANK_TEXTS = frozenset(["", "nan", "na", "n/a", "#n/a", "null", "none", "-"])
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
"""A spreadsheet evaluates text that starts so, unless an apostrophe precedes it."""


def parse_number(text: str) -> float:
    """Parse a number with a decimal point or comma. Returns NaN for a blank cell."""
    text = text.translate(FULL_WIDTH_TO_ASCII).strip().replace("\N{MINUS SIGN}", "-")
    if text.lower() in _BLANK_TEXTS:
        return math.nan
    text = re.sub(r"(?<=\d)[\s'](?=\d{3})", "", text)
    if "," in text and "." in text:
        thousands_separator = min(",.", key=text.rindex)
        text = text.replace(thousands_separator, "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise InvalidDataError(f"{text[:40]!r} is not a number") from None


def parse_rssi(text: str) -> int | None:
    """Parse an RSSI in dBm. Returns None for an undetected AP."""
    return parse_dbm(parse_number(text.strip().lower().removesuffix("dbm")))


def unescape_text(text: str) -> str:
    """Normalize Unicode and spaces, and remove the apostrophe that escapes a formula."""
    text = normalize_text(text)
    return text[1:] if text.startswith("'") and text[1:].startswith(FORMULA_STARTS) else text


def parse_scan(fields: Mapping[str, str], wifi: Mapping[str, int]) -> Scan:
    """Build a scan from its x and y in metres and its labels, as text. Raises InvalidDataError."""
    x = parse_coordinate(fields.get("x", ""))
    y = parse_coordinate(fields.get("y", ""))
    check_axes(x, y)
    return Scan(wifi, x=x, y=y, **parse_labels(fields))


def parse_labels(fields: Mapping[str, str]) -> dict[str, Any]:
    """Parse the building, floor, room and device in `fields`, as keyword arguments of `Scan`."""
    return {name: parse(fields.get(name, "")) for name, parse in LABEL_PARSERS.items()}


def check_axes(x: float, y: float, latitude: float = math.nan, longitude: float = math.nan) -> None:
    """Raise InvalidDataError if the position has only one of its two coordinates."""
    if math.isnan(x) != math.isnan(y):
        raise InvalidDataError("it has only one of x and y; give both or neither")
    if math.isnan(x) and math.isnan(latitude) != math.isnan(longitude):
        raise InvalidDataError("it has only one of latitude and longitude; give both or neither")


def to_metres(value: Any, factor: float | None) -> Any:
    """Convert a number or an array from a unit of `factor` metres. None means metres."""
    return value if factor in (None, 1) else np.round(value * factor, _MICROMETRE_DECIMALS)


@lru_cache(maxsize=4096)
def _parse_label_cell(text: str) -> str:
    return "" if text.strip().lower() in _BLANK_TEXTS else parse_label(unescape_text(text))


@lru_cache(maxsize=4096)
def _parse_room_cell(text: str) -> str:
    return validate_name(unescape_text(text))


@lru_cache(maxsize=4096)
def parse_coordinate(text: str) -> float:
    value = parse_number(text.strip().removesuffix("m").removesuffix("°"))
    if abs(value) > MAX_COORDINATE_M:
        raise InvalidDataError(f"the coordinate {text[:40]} is too large to be metres")
    return value


LABEL_PARSERS: dict[str, Callable[[str], str]] = {
    "building": _parse_label_cell,
    "floor": _parse_label_cell,
    "room": _parse_room_cell,
    "device": _parse_label_cell,
}
