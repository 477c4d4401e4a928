"""The messages that carry fixes: the plain JSON fix, the batch and its acknowledgement.

Every decoder raises InvalidDataError.
"""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from fedloc.errors import InvalidDataError
from fedloc.model.fix import Fix
from fedloc.storage.serialization import (
    Key,
    Range,
    from_json,
    from_plain,
    inflate,
    parse_json,
    to_json,
)
from fedloc.surveys.scan import MAX_COORDINATE_M, validate_name
from fedloc.surveys.site import is_id

MAX_BATCH_FIXES = 500
MAX_BATCH_BYTES = 1_000_000
"""Applies both before and after decompression."""
_VERSION = 1
_MAX_FIX_BYTES = 4000
_MAX_SEQUENCE = 2**53
_MAX_INTEGER_LABEL = 2**31 - 1
_COORDINATE_RANGE = Range(-2 * MAX_COORDINATE_M, 2 * MAX_COORDINATE_M)
_TIME_RANGE = Range(0, 1e11)


@dataclass(frozen=True)
class _FixFields:
    status: Annotated[str, Key("status")]
    building: Annotated[int | str | None, Key("building")] = None
    floor: Annotated[int | str | None, Key("floor")] = None
    x_m: Annotated[float | None, Key("x"), _COORDINATE_RANGE] = None
    y_m: Annotated[float | None, Key("y"), _COORDINATE_RANGE] = None
    room: Annotated[str | None, Key("room")] = None
    radius_m: Annotated[float | None, Key("radius_m"), Range(0, MAX_COORDINATE_M)] = None
    reason: Annotated[str | None, Key("reason")] = None
    model_version: Annotated[int | None, Key("model_version"), Range(0, 2**32)] = None
    latitude: Annotated[float | None, Key("latitude"), Range(-90, 90)] = None
    longitude: Annotated[float | None, Key("longitude"), Range(-180, 180)] = None
    age_s: Annotated[float, Key("age_s"), Range(0, 86_400)] = 0.0
    is_queued: Annotated[bool, Key("queued")] = False


class PlainFix(NamedTuple):
    fix: Fix
    age_s: float
    is_queued: bool
    """Whether the sender also delivers this fix in a batch."""


class BatchEntry(NamedTuple):
    stream_id: str
    """Random for each run of the sender."""
    sequence: int
    time_s: float
    fields: Any
    """The fix as a JSON object."""


@dataclass(frozen=True, kw_only=True)
class FixBatch:
    """Times are by the coordinator's clock. A batch with no entries only requests that clock."""

    version: Annotated[int, Key("version"), Range(_VERSION, _VERSION)] = _VERSION
    request_id: Annotated[str, Key("request")]
    sent_s: Annotated[float | None, Key("sent_at"), _TIME_RANGE] = None
    """None until the sender has synchronized its clock."""
    entries: Annotated[tuple[BatchEntry, ...], Key("fixes")] = ()

    def encode(self) -> bytes:
        return zlib.compress(to_json(self), wbits=-zlib.MAX_WBITS)

    @classmethod
    def decode(cls, payload: bytes) -> "FixBatch":
        batch = from_json(cls, inflate(payload, MAX_BATCH_BYTES, -zlib.MAX_WBITS))
        if not is_id(batch.request_id):
            raise InvalidDataError("request is not an id")
        if len(batch.entries) > MAX_BATCH_FIXES:
            raise InvalidDataError(f"it has {len(batch.entries)} fixes, max {MAX_BATCH_FIXES}")
        return batch

    def parse_fixes(self, max_time_s: float) -> list[tuple[BatchEntry, Fix]]:
        """Return each entry with its fix. Skip those that are invalid or after `max_time_s`."""
        parsed = []
        for entry in self.entries:
            has_valid_key = is_id(entry.stream_id) and 0 <= entry.sequence < _MAX_SEQUENCE
            if has_valid_key and 0 <= entry.time_s <= max_time_s:
                with suppress(InvalidDataError):
                    parsed.append((entry, _parse_fields(entry.fields).fix))
        return parsed


@dataclass(frozen=True, kw_only=True)
class Acknowledgement:
    version: Annotated[int, Key("version"), Range(_VERSION, _VERSION)] = _VERSION
    request_id: Annotated[str, Key("request")]
    is_stored: Annotated[bool, Key("stored")]
    """If false, the sender must correct its clock mapping and send the fixes again."""
    time_s: Annotated[float, Key("time"), _TIME_RANGE]
    """The coordinator's time when it sent this message."""
    processing_s: Annotated[float, Key("processing_s"), _TIME_RANGE]
    """The time from the batch's arrival until `time_s`."""

    def encode(self) -> bytes:
        return to_json(self)

    @classmethod
    def decode(cls, payload: bytes) -> "Acknowledgement":
        return from_json(cls, payload)


def encode_queued_fix(fix: Fix, age_s: float, timestamp: float | None) -> bytes:
    """Return the plain JSON of a fix that is also delivered in a batch."""
    extra_fields = {"age_s": round(age_s, 1), "timestamp": timestamp, "queued": True}
    return to_json(fix.as_dict() | extra_fields)


def parse_fix(payload: bytes) -> PlainFix:
    if len(payload) > _MAX_FIX_BYTES:
        raise InvalidDataError(f"it has {len(payload)} bytes, max {_MAX_FIX_BYTES}")
    return _parse_fields(parse_json(payload))


def _parse_fields(document: object) -> PlainFix:
    fields = from_plain(_FixFields, document, strict=False)
    for label in (fields.building, fields.floor, fields.room, fields.reason):
        if isinstance(label, str):
            validate_name(label)
        elif label and abs(label) > _MAX_INTEGER_LABEL:
            raise InvalidDataError(f"an integer label exceeds {_MAX_INTEGER_LABEL}")
    return PlainFix(_build_fix(fields), fields.age_s, fields.is_queued)


def _build_fix(fields: _FixFields) -> Fix:
    if fields.status != "ok":
        reason = fields.reason or "no reason given"
        return Fix("unknown", reason=reason, model_version=fields.model_version)
    if (fields.x_m is None) != (fields.y_m is None):
        raise InvalidDataError("it has only one of x and y")
    return Fix(
        "ok",
        building=fields.building,
        floor=fields.floor,
        x=fields.x_m,
        y=fields.y_m,
        room=fields.room,
        radius_m=None if fields.x_m is None else fields.radius_m or 0.0,
        model_version=fields.model_version,
        latitude=fields.latitude,
        longitude=fields.longitude,
    )
