"""Writing scans to the `scans` table, and reading those that are intact."""

import json
import math
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from fedloc.errors import InvalidDataError
from fedloc.storage.serialization import parse_json
from fedloc.surveys.scan import UNDETECTED_DBM, Scan

_COLUMNS = "survey, wifi, x, y, building, floor, room, device, time_s, latitude, longitude"
_SELECT = f"SELECT id, checksum, {_COLUMNS} FROM scans"
_REPLACE = f"REPLACE INTO scans (id, checksum, {_COLUMNS}) VALUES ({', '.join('?' * 13)})"
_MAX_RECOVERY_IDS = 10**7


def encode_wifi(scan: Scan) -> str:
    return json.dumps(dict(scan.wifi), separators=(",", ":"))


def encode_labels(scan: Scan) -> tuple[float | None, float | None, str, str, str]:
    """Return the values of the columns x, y, building, floor and room."""
    return _encode_number(scan.x), _encode_number(scan.y), scan.building, scan.floor, scan.room


def _encode_number(value: float) -> float | None:
    """Return `value` as SQLite reads it back: NaN as None, and -0.0 as 0.0."""
    return None if math.isnan(value) else float(value) + 0.0


def _compute_checksum(values: Iterable[object]) -> int:
    """`values` are those of `_COLUMNS`. Scans that were stored in format 1 have no checksum."""
    return zlib.crc32(json.dumps(list(values)).encode())


def write_scans(
    db: sqlite3.Connection, survey_id: int, scans: Iterable[tuple[int | None, Scan]]
) -> None:
    """Write pairs of scan id and scan. A scan replaces the row with its id; None adds a row."""

    def encode_row(scan_id: int | None, scan: Scan) -> tuple[Any, ...]:
        numbers = map(_encode_number, (scan.time_s, scan.latitude, scan.longitude))
        values = (survey_id, encode_wifi(scan), *encode_labels(scan), scan.device, *numbers)
        return scan_id, _compute_checksum(values), *values

    db.executemany(_REPLACE, (encode_row(scan_id, scan) for scan_id, scan in scans))


class ScanReader:
    """Skips corrupt scans, and counts them in `corrupt_count`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.corrupt_count = 0

    def iter_scans(self, survey_id: int, stride: int = 1) -> Iterator[tuple[int, Scan]]:
        """Yield the id and scan of each row whose id is a multiple of `stride`, oldest first."""
        for row in self._iter_rows(survey_id, stride):
            try:
                yield row[0], _decode_scan(row[0], row[1], row[2:])
            except InvalidDataError:
                self.corrupt_count += 1

    def _iter_rows(self, survey_id: int, stride: int) -> Iterator[Any]:
        last_id = 0
        with suppress(sqlite3.DatabaseError, InvalidDataError):
            query = f"{_SELECT} WHERE survey = ? AND id % ? = 0 ORDER BY id"
            for row in self._db.execute(query, (survey_id, stride)):
                last_id = row[0]
                yield row
            return
        # A corrupt page aborts a query, so select each remaining scan separately.
        (max_id,) = self._db.execute("SELECT max(id) FROM scans NOT INDEXED").fetchone()
        next_id = last_id + stride - last_id % stride
        for scan_id in range(next_id, min(max_id, last_id + _MAX_RECOVERY_IDS) + 1, stride):
            try:
                query = f"{_SELECT} WHERE id = ? AND +survey = ?"
                yield from self._db.execute(query, (scan_id, survey_id))
            except (sqlite3.DatabaseError, InvalidDataError):
                self.corrupt_count += 1


def _decode_scan(scan_id: int, checksum: int | None, values: tuple[Any, ...]) -> Scan:
    survey_id, wifi_json, x, y, building, floor, room, device, time_s, latitude, longitude = values
    texts = (wifi_json, building, floor, room, device)
    numbers = (x, y, time_s, latitude, longitude)
    has_valid_texts = all(isinstance(text, str) for text in texts)
    has_valid_numbers = all(isinstance(item, int | float | None) for item in (survey_id, *numbers))
    if not (has_valid_texts and has_valid_numbers):
        raise InvalidDataError(f"scan {scan_id} has a value of the wrong type")
    wifi = parse_json(wifi_json)
    if checksum is None:
        is_intact = isinstance(wifi, dict) and all(
            type(rssi_dbm) is int and UNDETECTED_DBM < rssi_dbm < 0 for rssi_dbm in wifi.values()
        )
    else:
        is_intact = checksum == _compute_checksum(values)
    if not is_intact:
        raise InvalidDataError(f"scan {scan_id} has invalid readings or a wrong checksum")
    x, y, time_s, latitude, longitude = (
        math.nan if number is None else float(number) for number in numbers
    )
    return Scan(
        wifi,
        x=x,
        y=y,
        building=building,
        floor=floor,
        room=room,
        device=device,
        time_s=time_s,
        latitude=latitude,
        longitude=longitude,
    )
