"""The output of iw, iwlist, nmcli and termux-wifi-scaninfo.

An SSID is untrusted text. Fields are therefore identified by position and indentation, never
by searching the text, and an SSID is only tested for the opt-out suffix.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from fedloc.errors import InvalidDataError
from fedloc.surveys.bssids import is_bssid
from fedloc.surveys.scan import MIN_DBM, normalize_ap_name, parse_dbm

_IW_START = re.compile(r"BSS ((?:[0-9a-fx]{2}:){5}[0-9a-fx]{2}) ?(?:\(on .*|--.*)?", re.IGNORECASE)
_IWLIST_START = re.compile(
    r"\s*Cell \d+ - Address: ((?:[0-9a-f]{2}:){5}[0-9a-f]{2})", re.IGNORECASE
)
_SIGNAL = r"(-?\d{1,3}(?:\.\d+)?)(?:/(\d{1,3}))?"
_NMCLI_FIELD = re.compile(r"((?:\\.|[^:\\])*):")
_MAX_NMCLI_LINE_CHARS = 1000
_NMCLI_FREQUENCY_FIELD = 5
_NMCLI_SIGNAL_FIELD = 6
_ZERO_PERCENT_DBM = -100
_DB_PER_PERCENT = 0.6
_NOT_TERMUX = (
    "a JSON list must be the output of termux-wifi-scaninfo; give surveys one scan to a line"
)
_OPT_OUT = re.compile(r"_nomap$|_optout", re.IGNORECASE)


@dataclass(frozen=True)
class ApObservation:
    ap: str
    rssi_dbm: int | None
    frequency_mhz: float | None
    age_s: float
    has_opted_out: bool
    is_connected: bool = False
    """Known only from nmcli."""


def parse_iw(text: str) -> list[ApObservation]:
    """Parse the output of `iw dev INTERFACE scan`."""
    return [
        _build_observation(
            ap,
            rssi_dbm=_parse_signal(_match_field(lines, rf"signal: {_SIGNAL}")),
            frequency_mhz=_find_number(lines, r"freq: (\d{3,5})"),
            age_s=_find_number(lines, r"last seen: (\d{1,12}) ms ago") / 1000,
            ssid=_find_text(lines, r"SSID: (.*)"),
        )
        for ap, lines in _split_ap_blocks(text, _IW_START)
    ]


def parse_iwlist(text: str) -> list[ApObservation]:
    """Parse the output of `iwlist INTERFACE scan`."""
    signal_pattern = rf"(?:Quality[=:][\d/]+\s+)?Signal level[=:]{_SIGNAL}"
    return [
        _build_observation(
            ap,
            rssi_dbm=_parse_signal(_match_field(lines, signal_pattern)),
            frequency_mhz=1000 * _find_number(lines, r"Frequency[=:](\d\.?\d*) GHz"),
            age_s=_find_number(lines, r"Extra: ?Last beacon: (\d{1,12})ms ago") / 1000,
            ssid=_find_text(lines, r'ESSID:"(.*)"'),
        )
        for ap, lines in _split_ap_blocks(text, _IWLIST_START)
    ]


def parse_nmcli(text: str) -> list[ApObservation]:
    """Parse terse output with the default fields, or active,ssid,bssid,mode,chan,freq,signal."""
    return list(filter(None, map(_parse_nmcli_line, text.split("\n"))))


def _parse_nmcli_line(line: str) -> ApObservation | None:
    escaped_fields = _NMCLI_FIELD.findall(line[:_MAX_NMCLI_LINE_CHARS].rstrip() + ":")
    fields = [re.sub(r"\\(.)", r"\1", field) for field in escaped_fields]
    if len(fields) <= _NMCLI_SIGNAL_FIELD:
        return None
    frequency = re.fullmatch(r"(\d{3,5}) MHz", fields[_NMCLI_FREQUENCY_FIELD])
    if frequency:
        active, ssid, ap, *_ = fields
    else:  # the default fields have the bit rate there
        active, ap, ssid, *_ = fields
    percent = fields[_NMCLI_SIGNAL_FIELD]
    if not (is_bssid(ap) and re.fullmatch(r"\d{1,3}", percent, re.ASCII)):
        return None
    observation = _build_observation(
        ap,
        rssi_dbm=_percent_to_dbm(int(percent)),
        frequency_mhz=float(frequency[1]) if frequency else 0,
        age_s=0,
        ssid=ssid,
    )
    return replace(observation, is_connected=active.strip() in ("yes", "*"))


def parse_termux(text: str, now_s: float | None = None) -> list[ApObservation]:
    """Parse termux-wifi-scaninfo's JSON. `now_s` is the time on the clock of its timestamps."""
    try:
        entries: Any = json.loads(text)
    except (ValueError, RecursionError):  # malformed, too deep, or an integer of too many digits
        raise InvalidDataError(_NOT_TERMUX) from None
    if isinstance(entries, dict) and "API_ERROR" in entries:
        raise InvalidDataError(f"Termux says: {str(entries['API_ERROR'])[:100]}")
    if not (isinstance(entries, list) and all(map(_is_termux_entry, entries))):
        raise InvalidDataError(_NOT_TERMUX)
    newest_us = max((entry.get("timestamp", 0) for entry in entries), default=0)
    now_us = max(newest_us, 1e6 * (now_s or 0))
    return [
        _build_observation(
            entry["bssid"],
            rssi_dbm=parse_dbm(entry["rssi"]),
            frequency_mhz=float(entry.get("frequency_mhz", 0)),
            age_s=(now_us - entry.get("timestamp", newest_us)) / 1e6,
            ssid=entry.get("ssid") or "",
        )
        for entry in entries
    ]


def _is_termux_entry(entry: object) -> bool:
    if not isinstance(entry, dict):
        return False
    numbers = (entry.get("rssi"), entry.get("frequency_mhz", 0), entry.get("timestamp", 0))
    return (
        isinstance(entry.get("bssid"), str)
        and isinstance(entry.get("ssid") or "", str)
        and all(isinstance(value, int | float) and abs(value) < 2**63 for value in numbers)
    )


def select_parser(first_text: str) -> Callable[[str], list[ApObservation]] | None:
    """Return the parser for a capture that starts with `first_text`, or None if there is none."""
    lines = [line.rstrip() for line in first_text.split("\n")]
    if re.match(r'\s*(\[\s*[{\]]|\{\s*"API_ERROR")', first_text):
        return parse_termux
    if any(map(_IW_START.fullmatch, lines)):
        return parse_iw
    if any(map(_IWLIST_START.fullmatch, lines)):
        return parse_iwlist
    return parse_nmcli if parse_nmcli(first_text) else None


def _split_ap_blocks(text: str, start: re.Pattern[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each BSSID with the lines of its block that have the first line's indentation."""
    ap = ""
    indent = None
    lines: list[str] = []
    for line in map(str.rstrip, text.split("\n")):
        if match := start.fullmatch(line):
            if ap:
                yield ap, lines
            ap = match[1].lower()
            indent = None
            lines = []
        elif line:
            depth = len(line) - len(line.lstrip())
            indent = depth if indent is None else indent
            if depth == indent:
                lines.append(line[depth:])
    if ap:
        yield ap, lines


def _match_field(lines: list[str], pattern: str) -> re.Match[str] | None:
    return next(filter(None, map(re.compile(pattern, re.ASCII).match, lines)), None)


def _find_text(lines: list[str], pattern: str) -> str:
    match = _match_field(lines, pattern)
    return match[1] if match else ""


def _find_number(lines: list[str], pattern: str) -> float:
    return float(_find_text(lines, pattern) or 0)


def _parse_signal(match: re.Match[str] | None) -> int | None:
    if match is None:
        return None
    signal = float(match[1])
    if match[2] or signal > 0:
        return _percent_to_dbm(100 * signal / (int(match[2] or 100) or 100))
    return parse_dbm(max(signal, MIN_DBM))


def _percent_to_dbm(percent: float) -> int | None:
    """Invert NetworkManager's mapping of -100 to -40 dBm onto 0 to 100, for any tool's percent."""
    return parse_dbm(_ZERO_PERCENT_DBM + _DB_PER_PERCENT * min(max(percent, 0), 100))


def _build_observation(
    ap: str, *, rssi_dbm: int | None, frequency_mhz: float, age_s: float, ssid: str
) -> ApObservation:
    """`frequency_mhz` is 0 if it is unknown."""
    return ApObservation(
        normalize_ap_name(ap),
        rssi_dbm=rssi_dbm,
        frequency_mhz=frequency_mhz or None,
        age_s=age_s,
        has_opted_out=_OPT_OUT.search(ssid) is not None,
    )
