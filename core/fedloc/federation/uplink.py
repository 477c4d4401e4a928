"""A device's messages. They are packed tightly, because every byte counts against its budget.

Each `unpack` raises ProtocolError for a malformed payload.
"""

import math
import struct
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError, ProtocolError
from fedloc.federation import codec
from fedloc.federation.coverage import decode_ap_observations, decode_coverage
from fedloc.federation.downlink import (
    PROTOCOL_VERSION,
    RAW_DEFLATE_WBITS,
    Announcement,
    VersionMismatchError,
    deflate_json,
)
from fedloc.model.metadata import ModelMetadata
from fedloc.model.schema import AP_TABLE, Schema
from fedloc.model.schema_delta import SchemaDelta
from fedloc.storage.serialization import from_json, inflate, to_dict

MIN_BUDGET_BITS = 800
ENCRYPTION_OVERHEAD_BYTES = 33
"""What encryption adds to one message, in an enrolled fleet."""
ENCRYPTION_OVERHEAD_BITS = 2 * 8 * ENCRYPTION_OVERHEAD_BYTES
"""What encryption takes from a round's budget, for the update and the report together."""
HEARTBEAT_S = 60.0
MAX_SCORED_ERROR_M = 50.0
"""Position errors are clipped to this, so that one outlier does not decide a round."""
UNKNOWN_INDEX = 255
"""In a `FloorScore`, a building or floor that the schema lacks."""
MAX_SECTION_BYTES = 0xFFFF
DIGEST_PREFIX_BYTES = 8
"""The part of a model's digest that a `Hello` carries."""

_HELLO = struct.Struct("<B8s4s8sIIbI")
_FETCH = struct.Struct("<B32sI")
_ROUND_ID = struct.Struct("<BIIII4s")
_UPDATE = struct.Struct("<fHHH")
_REPORT = struct.Struct("<?e")
_FLOOR_SCORE = struct.Struct("<BBBeeBB")
UPDATE_OVERHEAD_BYTES = _ROUND_ID.size + _UPDATE.size

_MAX_ALERT_COUNT = 8
_MAX_ALERTS_JSON_BYTES = 1000 * _MAX_ALERT_COUNT
_MAX_DELTA_JSON_BYTES = 2_000_000
_MISS_RATE_SCALE = 255


class DeviceAlert(NamedTuple):
    """A condition on a device that needs an operator. `message` gives the remedy."""

    kind: str
    message: str


@dataclass(frozen=True)
class Hello:
    """A device's presence message, which is also its heartbeat."""

    nonce: bytes
    instance: bytes
    """Random for each start of the device, which exposes clones of one SD card."""
    digest: bytes
    """The first `DIGEST_PREFIX_BYTES` of the digest of the device's model."""
    revision: int
    """Changes when the device has new training data."""
    scan_count: int
    """Labelled and unlabelled scans, rounded up to a power of two."""
    link_dbm: int
    """0 if the device cannot measure its link."""
    withdrawn_version: int = 0
    """The first model version trained on scans that were since edited or removed; 0 for none."""
    alerts: tuple[DeviceAlert, ...] = ()

    def pack(self) -> bytes:
        header = _HELLO.pack(
            PROTOCOL_VERSION,
            self.nonce,
            self.instance,
            self.digest,
            self.revision,
            self.scan_count,
            self.link_dbm,
            self.withdrawn_version,
        )
        if not self.alerts:
            return header
        return header + deflate_json(self.alerts[:_MAX_ALERT_COUNT])

    @classmethod
    def unpack(cls, payload: bytes) -> "Hello":
        header = _unpack_header(_HELLO, payload)
        nonce, instance, digest, revision, scan_count, link_dbm, withdrawn_version = header
        alerts = _unpack_alerts(payload[_HELLO.size :])
        return cls(
            nonce, instance, digest, revision, scan_count, link_dbm, withdrawn_version, alerts
        )


@dataclass(frozen=True)
class Fetch:
    """A request for the chunk at byte `offset` of the download that has this `digest`."""

    digest: bytes
    offset: int

    def pack(self) -> bytes:
        return _FETCH.pack(PROTOCOL_VERSION, self.digest, self.offset)

    @classmethod
    def unpack(cls, payload: bytes) -> "Fetch":
        digest, offset = _unpack_header(_FETCH, payload)
        if len(payload) > _FETCH.size:
            raise ProtocolError(f"it has {len(payload):,} bytes, expected {_FETCH.size}")
        return cls(digest, offset)


class RoundId(NamedTuple):
    """Identifies the announcement that an update or report answers."""

    epoch: int
    round: int
    model_version: int
    schema_version: int
    digest: bytes
    """The first 4 bytes of the model's digest or, in a report, of the candidate's."""

    @classmethod
    def from_announcement(cls, announcement: Announcement) -> "RoundId":
        return cls(
            announcement.epoch,
            announcement.round,
            announcement.model_version,
            announcement.schema_version,
            bytes.fromhex(announcement.candidate_digest or announcement.digest)[:4],
        )

    @classmethod
    def from_payload(cls, payload: bytes) -> "RoundId":
        return cls(*_unpack_header(_ROUND_ID, payload))

    def pack(self) -> bytes:
        return _ROUND_ID.pack(PROTOCOL_VERSION, *self)


@dataclass(frozen=True, eq=False)
class UpdateCounts:
    """The decoded coverage and AP observations of an update."""

    group_counts: Array
    """(groups,) signed coverage counts, from labelled scans."""
    ap_observations: Array
    """(aps,) `Sighting` values, from unlabelled scans."""
    ap_scan_counts: Array
    """(aps,) approximate number of unlabelled scans that each AP was trained on."""
    sent_group_mask: Array
    """(groups,) the groups that either kind of scan trained. Only their weights are encoded."""


@dataclass(frozen=True)
class Update:
    """A device's answer in the "train" phase, with its four sections still encoded."""

    round_id: RoundId
    weight: float
    """The update's aggregation weight for the shared parameters."""
    coverage: bytes
    delta: bytes
    changes: bytes
    sightings: bytes = b""

    def pack(self) -> bytes:
        sections = (self.coverage, self.sightings, self.delta)
        header = _UPDATE.pack(self.weight, *map(len, sections))
        return b"".join([self.round_id.pack(), header, *sections, self.changes])

    @classmethod
    def unpack(cls, payload: bytes) -> "Update":
        round_id = RoundId.from_payload(payload)
        _require_length(payload, UPDATE_OVERHEAD_BYTES)
        weight, *section_sizes = _UPDATE.unpack_from(payload, _ROUND_ID.size)
        offsets = list(accumulate(section_sizes, initial=UPDATE_OVERHEAD_BYTES))
        _require_length(payload, offsets[-1])
        if not 0 <= weight < math.inf:
            raise ProtocolError(f"its weight is {weight:g}, expected a finite number from 0")
        coverage, observations, delta = (payload[start:end] for start, end in pairwise(offsets))
        return cls(
            round_id,
            weight,
            coverage=coverage,
            sightings=observations,
            delta=delta,
            changes=payload[offsets[-1] :],
        )

    def decode_counts(self, metadata: ModelMetadata) -> Array:
        """Return the (groups,) signed coverage counts."""
        return decode_coverage(self.coverage, self.weight, metadata.group_count)

    def decode_all_counts(self, metadata: ModelMetadata) -> UpdateCounts:
        group_counts = self.decode_counts(metadata)
        observations, scan_counts = decode_ap_observations(self.sightings, len(metadata.schema.aps))
        sent_group_mask = group_counts != 0
        sent_group_mask[metadata.get_group_slice(AP_TABLE)] |= scan_counts > 0
        return UpdateCounts(group_counts, observations, scan_counts, sent_group_mask)

    def decode_changes(
        self, metadata: ModelMetadata, counts: UpdateCounts | None = None
    ) -> tuple[Array, Array]:
        """Return the weight indexes and the values of the changes.

        Pass `counts` if they are decoded already.
        """
        group_mask = (counts or self.decode_all_counts(metadata)).sent_group_mask
        indexes, values = codec.decode_sparse(self.changes, metadata.count_weights(group_mask))
        return metadata.select_weight_indexes(group_mask, indexes), values


class FloorScore(NamedTuple):
    """Means over one floor's held-out reference points, before and after a candidate.

    A miss is a wrong building, floor or room. The indexes refer to the candidate's schema.
    """

    building_index: int
    floor_index: int
    point_count: int
    error_before_m: float
    error_after_m: float
    miss_rate_before: float
    miss_rate_after: float

    def pack(self) -> bytes:
        return _FLOOR_SCORE.pack(
            self.building_index,
            self.floor_index,
            self.point_count,
            self.error_before_m,
            self.error_after_m,
            round(_MISS_RATE_SCALE * self.miss_rate_before),
            round(_MISS_RATE_SCALE * self.miss_rate_after),
        )

    @classmethod
    def unpack(cls, content: bytes) -> "FloorScore":
        scaled = cls(*_FLOOR_SCORE.unpack(content))
        if not scaled.point_count:
            raise ProtocolError("it scores a floor on 0 reference points")
        max_error_m = MAX_SCORED_ERROR_M + 1  # allows for rounding
        for error_m in (scaled.error_before_m, scaled.error_after_m):
            if not 0 <= error_m <= max_error_m:
                raise ProtocolError(
                    f"it has an error of {error_m:g} m, expected 0 to {max_error_m:g}"
                )
        return scaled._replace(
            miss_rate_before=scaled.miss_rate_before / _MISS_RATE_SCALE,
            miss_rate_after=scaled.miss_rate_after / _MISS_RATE_SCALE,
        )


@dataclass(frozen=True)
class Report:
    """A device's answer in the "check" phase: its scores of the candidate."""

    round_id: RoundId
    is_unseen: bool
    """Whether the scans are from walks or reference points that the model was not trained on."""
    radius_shortfall: float
    """0 if not measured."""
    floors: tuple[FloorScore, ...]

    @staticmethod
    def compute_size_bytes(floor_count: int) -> int:
        return _ROUND_ID.size + _REPORT.size + floor_count * _FLOOR_SCORE.size

    def pack(self) -> bytes:
        header = self.round_id.pack() + _REPORT.pack(self.is_unseen, self.radius_shortfall)
        return header + b"".join(score.pack() for score in self.floors)

    @classmethod
    def unpack(cls, payload: bytes) -> "Report":
        round_id = RoundId.from_payload(payload)
        header_bytes = cls.compute_size_bytes(0)
        _require_length(payload, header_bytes)
        offsets = range(header_bytes, len(payload), _FLOOR_SCORE.size)
        _require_length(payload, cls.compute_size_bytes(len(offsets)))
        is_unseen, shortfall = _REPORT.unpack_from(payload, _ROUND_ID.size)
        if not 0 <= shortfall < math.inf:
            raise ProtocolError(
                f"its radius shortfall is {shortfall:g}, expected a finite number from 0"
            )
        floors = tuple(
            FloorScore.unpack(payload[offset : offset + _FLOOR_SCORE.size]) for offset in offsets
        )
        if len({(score.building_index, score.floor_index) for score in floors}) < len(floors):
            raise ProtocolError("it scores a floor twice")
        return cls(round_id, is_unseen, shortfall, floors)


def pack_delta(delta: SchemaDelta) -> bytes:
    """Return the non-empty fields of `delta` as deflated JSON, or no bytes if it has none."""
    document = {key: value for key, value in to_dict(delta).items() if value}
    return deflate_json(document) if document else b""


def unpack_delta(content: bytes, schema: Schema) -> SchemaDelta:
    """Invert `pack_delta`. Raises ProtocolError for an entry that no survey could produce."""
    if not content:
        return SchemaDelta()
    try:
        delta = from_json(SchemaDelta, inflate(content, _MAX_DELTA_JSON_BYTES, RAW_DEFLATE_WBITS))
        cell_m = schema.cell_m or delta.cell_m
        Schema(
            delta.aps, delta.buildings, delta.floors, delta.rooms, delta.grid_cells, cell_m
        ).validate_entries()
    except InvalidDataError as error:
        raise ProtocolError(f"its proposals are malformed: {error}") from error
    return delta


def _unpack_alerts(content: bytes) -> tuple[DeviceAlert, ...]:
    if not content:
        return ()
    try:
        text = inflate(content, _MAX_ALERTS_JSON_BYTES, RAW_DEFLATE_WBITS)
        return from_json(tuple[DeviceAlert, ...], text)[:_MAX_ALERT_COUNT]
    except InvalidDataError as error:
        raise ProtocolError(f"its alerts are malformed: {error}") from error


def _unpack_header(layout: struct.Struct, payload: bytes) -> tuple[Any, ...]:
    """Check the protocol version in the first byte, and return the other fields of `layout`."""
    if payload and payload[0] != PROTOCOL_VERSION:
        raise VersionMismatchError(payload[0])
    _require_length(payload, layout.size)
    return layout.unpack_from(payload)[1:]


def _require_length(payload: bytes, min_bytes: int) -> None:
    if len(payload) < min_bytes:
        raise ProtocolError(f"it is truncated: {len(payload):,} bytes, expected {min_bytes:,}")
