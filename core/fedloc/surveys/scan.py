"""One scan, and the spelling of the names and signal strengths in it."""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from fedloc.errors import InvalidDataError
from fedloc.surveys.bssids import is_bssid, strip_generic_decoration

UNDETECTED_DBM = -105
"""The paper's min_RSSI. A reading this weak or weaker counts as undetected."""

MAX_NAME_BYTES = 200
MAX_COORDINATE_M = 1e8

_BAND_RANGES_MHZ = {2: (2000, 2500), 5: (4900, 5930), 6: (5930, 7200)}
_MAX_FREQUENCY_GHZ = 10
MIN_DBM = -200
_UNDETECTED_CODES = (0, 100)
_INTEGER = re.compile(r"([+-]?\d{1,9})(?:[.,]0*)?", re.ASCII)


@dataclass(frozen=True)
class Scan:
    """The RSSI of each detected AP, with the scan's labels. Unknown labels are NaN or empty."""

    wifi: Mapping[str, int]
    x: float = math.nan
    y: float = math.nan
    building: str = ""
    floor: str = ""
    room: str = ""
    device: str = ""
    time_s: float = math.nan
    latitude: float = math.nan
    longitude: float = math.nan
    """Set if the position was given in degrees. x and y then derive from the site's origin."""
    bands: Mapping[str, int] = field(default_factory=dict, compare=False)
    """2, 5 or 6 GHz, for the APs whose frequency is known."""


@lru_cache(maxsize=16_384)
def normalize_ap_name(text: str) -> str:
    """Return a BSSID with generic decoration as `aa:bb:cc:dd:ee:ff`, and any other name as it is.

    Raises InvalidDataError for an invalid name.
    """
    return strip_generic_decoration(validate_name(text.strip()))


def normalize_text(text: str) -> str:
    """Return `text` in NFC, with plain spaces, and none at either end."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ")).strip()


def validate_name(text: str) -> str:
    """Return `text`. Raises InvalidDataError if it is too long, is not UTF-8 or contains a NUL."""
    try:
        size_bytes = len(text.encode())
    except UnicodeEncodeError:  # readers pass undecodable bytes on as lone surrogates
        raise InvalidDataError("the text is not UTF-8; save it as CSV UTF-8") from None
    if size_bytes > MAX_NAME_BYTES:
        raise InvalidDataError(
            f"the name {text[:30]!r} is over {MAX_NAME_BYTES} bytes: it has {size_bytes:,}"
        )
    if "\0" in text:
        raise InvalidDataError(f"the name {text[:30]!r} contains a NUL")
    return text


def parse_label(text: str) -> str:
    """Normalize a building or floor label. A spreadsheet's `3.0` is floor `3`."""
    text = normalize_text(text).replace("\N{MINUS SIGN}", "-")
    match = _INTEGER.fullmatch(text)
    return str(int(match[1])) if match else validate_name(text)


def to_json_label(name: str) -> int | str | None:
    """Convert a building or floor label for JSON: an integer to a number, and "" to None."""
    match = _INTEGER.fullmatch(name)
    return int(match[1]) if match else name or None


def parse_dbm(value: float) -> int | None:
    """Round `value` to whole dBm. Returns None for the common codes for an undetected AP."""
    if MIN_DBM <= value < 0:
        rounded = math.floor(value + 0.5)
        return min(rounded, -1) if rounded > UNDETECTED_DBM else None
    if value in _UNDETECTED_CODES or (isinstance(value, float) and math.isnan(value)):
        return None
    raise InvalidDataError(f"{value} is not a signal strength in dBm, which is negative")


@lru_cache(maxsize=512)
def parse_band(frequency: str) -> int:
    """Return 2, 5 or 6 for a frequency in MHz or GHz, and 0 for anything else."""
    match = re.match(r"\d+(\.\d+)?", frequency.strip().replace(",", "."))
    value = float(match[0]) if match else 0
    frequency_mhz = 1000 * value if value < _MAX_FREQUENCY_GHZ else value
    for band, (min_mhz, max_mhz) in _BAND_RANGES_MHZ.items():
        if min_mhz <= frequency_mhz < max_mhz:
            return band
    return 0


def get_radio_id(ap: str) -> str:
    """Return a key shared by one radio's BSSIDs, which differ in their first byte or last digit."""
    return ap[2:-1] if is_bssid(ap) else ap
