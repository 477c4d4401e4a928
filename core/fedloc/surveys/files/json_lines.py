"""Scans as JSON lines: fedloc's own form, FIND3's dumps, and lists of APs."""

import json
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedloc.errors import InvalidDataError
from fedloc.surveys.files.fields import (
    AXES,
    check_axes,
    parse_coordinate,
    parse_labels,
    parse_rssi,
    to_metres,
)
from fedloc.surveys.files.headings import (
    AmbiguousColumnError,
    find_field_columns,
    parse_heading,
    parse_headings,
    reject_possible_label,
)
from fedloc.surveys.files.survey_file import SurveyFile
from fedloc.surveys.files.times import TimestampParser, join_date_and_time
from fedloc.surveys.scan import UNDETECTED_DBM, Scan, normalize_ap_name, parse_band, to_json_label

log = logging.getLogger(__name__)

_FIND3_KEYS = {"l": "room", "d": "device", "t": "timestamp", "f": "ignore"}
_NESTED_POSITION_KEYS = ("pose", "position", "location", "coordinates", "coords")
_MAX_KEY_SETS = 1000


class _FieldKeys(NamedTuple):
    keys: dict[str, str]
    """The record's key for each field."""
    factors: dict[str, float | None]
    """The `Heading.factor` of each field."""


class _ApEntry(NamedTuple):
    name: str
    rssi: object
    frequency: object = None


class JsonLinesReader:
    def __init__(self, file: SurveyFile) -> None:
        self._file = file
        self.time_parser = TimestampParser(str(file.path))
        self._field_keys_cache: dict[tuple[str, ...], _FieldKeys] = {}
        self._ignored_keys: set[str] = set()
        file.limit_row_count()

    def read_scans(self, lines: Iterable[str]) -> Iterator[Scan]:
        """Parse `lines` lazily. Raises InvalidDataError."""
        numbered_lines = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        for scan_count, (line_number, line) in enumerate(numbered_lines, 1):
            self._file.check_scan_count(scan_count)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                raise InvalidDataError(
                    f"line {line_number} is not complete JSON; give one scan to a line"
                ) from None
            try:
                yield self._parse_record(record)
            except InvalidDataError as error:
                raise InvalidDataError(f"line {line_number}: {error}") from None

    def _parse_record(self, record: Any) -> Scan:
        if not isinstance(record, dict):
            raise InvalidDataError("a scan is a JSON object")
        record = {key.strip().lower(): value for key, value in record.items()}
        wifi, bands = _pop_wifi(record)
        for key in _NESTED_POSITION_KEYS:
            if isinstance(record.get(key), dict):
                record = {name.lower(): value for name, value in record.pop(key).items()} | record
        keys, factors = self._get_field_keys(record)
        texts = {field: _format_value(key, record[key]) for field, key in keys.items()}
        timestamp_text = join_date_and_time(texts.get("date", ""), texts.get("timestamp", ""))
        return Scan(
            wifi,
            time_s=self.time_parser.parse_seconds(timestamp_text, factors.get("timestamp")),
            bands=bands,
            **_parse_position(texts, factors),
            **parse_labels(texts),
        )

    def _get_field_keys(self, record: dict[str, Any]) -> _FieldKeys:
        keys = tuple(record)
        if keys not in self._field_keys_cache:
            if len(self._field_keys_cache) > _MAX_KEY_SETS:
                raise InvalidDataError(
                    f"its lines have over {_MAX_KEY_SETS:,} different sets of keys"
                )
            self._field_keys_cache[keys] = self._resolve_field_keys(record)
        return self._field_keys_cache[keys]

    def _resolve_field_keys(self, record: dict[str, Any]) -> _FieldKeys:
        keys = list(record)
        headings = parse_headings(keys, _FIND3_KEYS | dict(self._file.columns))
        key_indexes: dict[str, int] = {}
        try:
            key_indexes = find_field_columns(keys, headings)
            for key, heading in zip(keys, headings, strict=True):
                if not heading.field and not isinstance(record[key], dict | list):
                    self._ignore_key(key, key_indexes)
        except AmbiguousColumnError as error:
            raise error.with_remedy(keys, key_indexes) from None
        return _FieldKeys(
            keys={field: keys[index] for field, index in key_indexes.items()},
            factors={field: headings[index].factor for field, index in key_indexes.items()},
        )

    def _ignore_key(self, key: str, fields: Collection[str]) -> None:
        """Log `key` once. Raises AmbiguousColumnError if it may be a label that `fields` lacks."""
        if key not in self._ignored_keys:
            reject_possible_label(key, fields)
            log.warning("%s: ignoring %r. If it is a label, use --column.", self._file.path, key)
            self._ignored_keys.add(key)


def _format_value(key: str, value: object) -> str:
    if isinstance(value, dict | list):
        raise InvalidDataError(f'"{key}" must be a number or text')
    return "" if value is None else str(value)


def _parse_position(
    texts: Mapping[str, str], factors: Mapping[str, float | None]
) -> dict[str, Any]:
    """Parse the coordinates in `texts`, as keyword arguments of `Scan`."""
    position = {
        axis: float(to_metres(parse_coordinate(texts.get(axis, "")), factors.get(axis)))
        for axis in AXES
    }
    if texts.get("xy_from"):
        position.update(x=math.nan, y=math.nan)
    check_axes(**position)
    return position


def _pop_wifi(record: dict[str, Any]) -> tuple[dict[str, int], dict[str, int]]:
    """Remove the readings from `record`, and return the RSSI and the band of each AP."""
    readings = _pop_readings(record)
    declared_bands = record.pop("bands", None)
    if isinstance(readings, list):
        entries = [_parse_ap_entry(entry) for entry in readings]
        wifi = _parse_readings((entry.name, entry.rssi) for entry in entries)
        return wifi, _parse_bands({entry.name: entry.frequency for entry in entries})
    if isinstance(readings, dict):
        bands = _parse_bands(declared_bands) if isinstance(declared_bands, dict) else {}
        return _parse_readings(readings.items()), bands
    raise InvalidDataError(
        'a scan needs "wifi": {AP: dBm}, or a list of {"bssid": AP, "rssi": dBm}'
    )


def _pop_readings(record: dict[str, Any]) -> object:
    """Remove and return FIND3's WiFi sensor, or "wifi", or else the first list of objects."""
    if isinstance(record.get("s"), dict):
        return record.pop("s").get("wifi", {})
    if "wifi" in record:
        return record.pop("wifi")
    for key, value in record.items():
        if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
            return record.pop(key)
    return None


def _parse_readings(readings: Iterable[tuple[str, object]]) -> dict[str, int]:
    """Return the RSSI of each detected AP. A repeated AP keeps its strongest reading."""
    wifi: dict[str, int] = {}
    for name, value in readings:
        if type(value) is int and UNDETECTED_DBM < value < 0:
            rssi_dbm: int | None = value
        else:
            rssi_dbm = parse_rssi(str(value))
        if rssi_dbm is not None:
            ap = normalize_ap_name(name)
            if rssi_dbm > wifi.get(ap, UNDETECTED_DBM):
                wifi[ap] = rssi_dbm
    return wifi


def _parse_bands(frequencies: Mapping[str, object]) -> dict[str, int]:
    bands = {name: parse_band(str(frequency)) for name, frequency in frequencies.items()}
    return {normalize_ap_name(name): band for name, band in bands.items() if band}


def _parse_ap_entry(entry: object) -> _ApEntry:
    """Parse one entry of a list of APs."""
    fields = {}
    for key, value in entry.items() if isinstance(entry, dict) else ():
        if key.lower() == "level":  # Android's name for the RSSI
            fields["rssi"] = value
        elif key.lower().startswith("freq"):
            fields.setdefault("frequency", value)
        else:
            fields[parse_heading(key).field] = value
    name = fields.get("ap") or fields.get("ssid")
    if not isinstance(name, str) or "rssi" not in fields:
        raise InvalidDataError('each entry in a list of APs needs a "bssid" and an "rssi"')
    return _ApEntry(name, fields["rssi"], fields.get("frequency"))


def scan_to_dict(scan: Scan) -> dict[str, Any]:
    """Return the JSON object for `scan`, without its unknown fields.

    "xy_from" marks x and y that derive from degrees. A reader recomputes them from its own origin.
    """
    record = {
        "wifi": dict(scan.wifi),
        "bands": dict(scan.bands) or None,
        "x": scan.x,
        "y": scan.y,
        "building": to_json_label(scan.building),
        "floor": to_json_label(scan.floor),
        "room": scan.room or None,
        "device": scan.device or None,
        "timestamp": scan.time_s,
        "latitude": scan.latitude,
        "longitude": scan.longitude,
        "xy_from": None if math.isnan(scan.latitude + scan.x) else "degrees",
    }
    return {key: value for key, value in record.items() if not _is_unknown(value)}


def _is_unknown(value: object) -> bool:
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))
