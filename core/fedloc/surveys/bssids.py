"""Finding the BSSID in an AP's name, whatever its notation and the text around it."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

_DIGIT_COUNT = 12
_PLAIN_BSSID = re.compile(r"(?:[0-9a-f]{2}:){5}[0-9a-f]{2}")
_GENERIC_WORD = "(?:wifi|wlan|bssid|mac|address|addr|w?ap|rssi?|dbm|signal|strength|level|0?x)"
"""A word that does not distinguish two APs. R and MATLAB prefix a heading with "x"."""
_GENERIC_WORDS = re.compile(f"{_GENERIC_WORD}*")
_OTHER_RADIO = re.compile(f"{_GENERIC_WORD}*(?:bluetooth|ble|bt|i?beacon|zigbee){_GENERIC_WORD}*")
_NOTATIONS = (
    r"[0-9a-f]{2}(?P<separator>[:._ -])(?:[0-9a-f]{2}(?P=separator)){4,}[0-9a-f]{2}",
    r"[0-9a-f]{1,2}(?::[0-9a-f]{1,2}){5,}",  # without leading zeros, as BSD's ether_ntoa writes
    r"[0-9a-f]{4}(?:[.-][0-9a-f]{4}){2,}",
    r"[0-9a-f]{12}",
)
"""In order of precedence. Each matches a whole run of groups, so that a longer address, such as an
EUI-64, is not truncated to a BSSID."""
_ADDRESS_PATTERNS = [
    rf"(?<![0-9a-z]){_GENERIC_WORD}?(?P<address>{notation})(?![0-9a-z])" for notation in _NOTATIONS
]
_SERIAL_OR_UUID_PART = re.compile(r"(?:[0-9a-f]{4}-?){3}")
"""These notations count as a BSSID only in a name without a qualifier."""


class BssidMatch(NamedTuple):
    bssid: str
    """As `aa:bb:cc:dd:ee:ff`."""
    has_qualifier: bool
    """Whether the name has other text that may distinguish it, such as an SSID or a receiver."""


def is_bssid(name: str) -> bool:
    """Return whether `name` is exactly `aa:bb:cc:dd:ee:ff`, in either letter case."""
    return _PLAIN_BSSID.fullmatch(name.lower()) is not None


@lru_cache(maxsize=16_384)
def match_bssid(name: str) -> BssidMatch | None:
    """Return the BSSID in `name`, or None unless it has exactly one WiFi address."""
    name = name.lower().replace("\\:", ":")  # nmcli escapes colons
    if is_bssid(name):
        return BssidMatch(name, has_qualifier=False)
    matches = _find_addresses(name) if len(name) >= _DIGIT_COUNT - 1 else []
    if len(matches) != 1:
        return None
    (match,) = matches
    groups = re.split("[:._ -]", match["address"])
    digits = "".join(group.zfill(2) for group in groups)
    other_text = re.sub(r"[\W_]+", "", name[: match.start()] + name[match.end() :])
    has_qualifier = _GENERIC_WORDS.fullmatch(other_text) is None
    is_other_identifier = has_qualifier and _SERIAL_OR_UUID_PART.fullmatch(match["address"])
    if len(digits) != _DIGIT_COUNT or is_other_identifier or _OTHER_RADIO.fullmatch(other_text):
        return None
    return BssidMatch(bytes.fromhex(digits).hex(":"), has_qualifier)


def _find_addresses(name: str) -> list[re.Match[str]]:
    for pattern in _ADDRESS_PATTERNS:
        if matches := list(re.finditer(pattern, name)):
            return matches
    return []


def extract_bssid(name: str) -> str | None:
    """Return the BSSID in `name` as `aa:bb:cc:dd:ee:ff`, or None."""
    match = match_bssid(name)
    return match.bssid if match else None


def strip_generic_decoration(name: str) -> str:
    """Return the BSSID in `name` if the rest is punctuation and generic words, or else `name`."""
    match = match_bssid(name)
    return match.bssid if match and not match.has_qualifier else name


def resolve_ap_names(names: Sequence[str]) -> list[str]:
    """Replace each of `names` by the BSSID in it, so that distinct names stay distinct.

    If several names have one BSSID, as `rx1-BSSID` and `rx2-BSSID` do, only one without a qualifier
    is replaced.
    """
    if all(map(_PLAIN_BSSID.fullmatch, names)):  # the usual case, on the path of a cold start
        return list(names)
    indexes_by_bssid: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if bssid := extract_bssid(name):
            indexes_by_bssid.setdefault(bssid, []).append(index)
    resolved_names = list(names)
    for bssid, indexes in indexes_by_bssid.items():
        if any(is_bssid(names[index]) for index in indexes):
            continue
        for index in indexes:
            if len(indexes) == 1 or strip_generic_decoration(names[index]) == bssid:
                resolved_names[index] = bssid
                break
    return resolved_names
