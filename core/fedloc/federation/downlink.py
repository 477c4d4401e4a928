"""The coordinator's messages: a record, a binary body and a signature, in one envelope."""

import math
import re
import struct
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from fedloc.errors import InvalidDataError, ProtocolError
from fedloc.model.metadata import Calibration
from fedloc.mqtt.message import MAX_PAYLOAD_BYTES
from fedloc.storage.serialization import Key, Range, from_json, inflate, to_json
from fedloc.training.adam import AdamConfig
from fedloc.upkeep.site_upkeep import UpkeepPlan

PROTOCOL_VERSION = 2
CHUNK_BYTES = 64 * 1024
SIGNATURE_BYTES = 64
RAW_DEFLATE_WBITS = -15
"""Selects a zlib stream with no header or checksum."""
_MAX_RECORD_JSON_BYTES = 1_000_000
_HEADER = struct.Struct("<BBI")  # protocol version, kind, length of the record
_U32 = Range(0, 2**32 - 1)

Phase = Literal["train", "check", "idle"]
Weighting = Literal["coverage", "samples"]
Sign = Callable[[bytes], bytes]
Verify = Callable[[bytes, bytes], bool]
"""Takes the signed bytes and the signature, and returns whether they match."""


class VersionMismatchError(ProtocolError):
    def __init__(self, version: int) -> None:
        outdated_side = "its sender" if version < PROTOCOL_VERSION else "this machine"
        super().__init__(
            f"it is of protocol version {version}, not {PROTOCOL_VERSION}; "
            f"upgrade fedloc on {outdated_side}"
        )
        self.version = version


@dataclass(frozen=True, kw_only=True)
class TrainConfig(AdamConfig):
    """The hyperparameters of local training in one round, including Adam's."""

    local_steps: Annotated[int, Key("local_steps"), Range(0, 100_000)] = 12
    local_epochs: Annotated[int, Key("local_epochs"), Range(0, 1000)] = 0
    """Passes over the device's scans, in addition to `local_steps`."""
    batch_size: Annotated[int, Key("batch_size"), Range(1, 4096)] = 64
    dropout: Annotated[bool, Key("dropout")] = False
    weighting: Annotated[Weighting, Key("weighting")] = "coverage"
    """Whether an update is weighted by the reference points that it covers in each parameter
    group, or by its scan count."""

    def count_steps(self, scan_count: float) -> int:
        return self.local_steps + self.local_epochs * math.ceil(scan_count / self.batch_size)


class Invitation(NamedTuple):
    budget_bits: int
    """For the device's update and report together."""
    last_accepted_round: int
    """The last round that accepted the device's update."""


@dataclass(frozen=True, kw_only=True)
class Announcement:
    """The fleet's state, as a retained message. In the "check" phase its body is a patch."""

    fleet: Annotated[str, Key("fleet")]
    takeover: Annotated[bool, Key("takeover")]
    """Whether the operator allows devices with another fleet's model to switch to this fleet."""
    boot: Annotated[str, Key("boot")]
    sequence: Annotated[int, Key("sequence")]
    """Orders the announcements of one `boot` of the coordinator. Wall time never does."""
    epoch: Annotated[int, Key("epoch"), _U32] = 0
    """Increases when the model is replaced or rolled back."""
    base_version: Annotated[int, Key("base_version"), _U32] = 0
    """The version that this epoch rolled back to. Training after that version is discarded."""
    round: Annotated[int, Key("round"), _U32] = 0
    seed: Annotated[int, Key("seed"), Range(0, 2**63)] = 0
    phase: Annotated[Phase, Key("phase")]
    model_version: Annotated[int, Key("model_version"), _U32] = 0
    schema_version: Annotated[int, Key("schema_version"), _U32] = 0
    digest: Annotated[str, Key("digest")]
    calibration: Annotated[Calibration, Key("calibration")]
    site_digest: Annotated[str, Key("site_digest")]
    candidate_digest: Annotated[str, Key("candidate_digest")] = ""
    train_config: Annotated[TrainConfig | None, Key("train_config")] = None
    """None in the "train" phase means that the fleet has converged: answer, but do not train."""
    deadline_s: Annotated[float, Key("deadline_s"), Range(0, 1e6)] = 0.0
    """How long the "train" phase waits for updates. 0 means no limit on training time."""
    adaptation_plan: Annotated[UpkeepPlan, Key("upkeep")] = field(default_factory=UpkeepPlan)
    invited: Annotated[Mapping[str, Invitation], Key("invited")] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for digest in (self.digest, self.site_digest, self.candidate_digest or self.digest):
            if not re.fullmatch("[0-9a-f]{64}", digest):
                raise InvalidDataError(f"digest {digest[:70]!r} is not SHA-256 in hex")


@dataclass(frozen=True)
class Welcome:
    """Echoes a hello's `nonce`, which proves that `boot` is current and not a replay."""

    nonce: Annotated[str, Key("nonce")]
    boot: Annotated[str, Key("boot")]
    sequence: Annotated[int, Key("sequence")]


@dataclass(frozen=True)
class Chunk:
    """Its body starts at byte `offset` of the snapshot or site description with this `digest`."""

    digest: Annotated[str, Key("digest")]
    offset: Annotated[int, Key("offset")]
    total: Annotated[int, Key("total"), Range(1, 140_000_000)] = 0


@dataclass(frozen=True)
class Renewal:
    """A renewed certificate for the device's key, and the CA certificate, as PEM."""

    certificate: Annotated[str, Key("certificate")]
    authority: Annotated[str, Key("authority")]


Downlink = Announcement | Welcome | Chunk | Renewal
_MESSAGE_TYPES: tuple[type[Downlink], ...] = (Announcement, Welcome, Chunk, Renewal)
"""A type's index is its kind on the wire."""


def deflate_json(record: object) -> bytes:
    return zlib.compress(to_json(record), 9, wbits=RAW_DEFLATE_WBITS)


def pack_signed(topic: str, message: Downlink, body: bytes, sign: Sign | None) -> bytes:
    """Return the payload for `topic`. Without `sign`, the signature is all zeros."""
    record = deflate_json(message)
    header = _HEADER.pack(PROTOCOL_VERSION, _MESSAGE_TYPES.index(type(message)), len(record))
    content = header + record + body
    signature = sign(build_signed_bytes(topic, content)) if sign else bytes(SIGNATURE_BYTES)
    return content + signature


def unpack_signed(topic: str, payload: bytes, verify: Verify | None) -> tuple[Downlink, bytes]:
    """Return the message and its body. Without `verify`, the signature is not checked.

    Raises ProtocolError if `payload` is malformed, forged or of another protocol version.
    """
    content = payload[:-SIGNATURE_BYTES]
    signature = payload[-SIGNATURE_BYTES:]
    if not _HEADER.size <= len(content) <= MAX_PAYLOAD_BYTES:
        raise ProtocolError(
            f"it is not a fedloc message: it has {len(payload):,} bytes, expected "
            f"{_HEADER.size + SIGNATURE_BYTES} to {MAX_PAYLOAD_BYTES + SIGNATURE_BYTES:,}"
        )
    if verify and not verify(build_signed_bytes(topic, content), signature):
        raise ProtocolError("it is not signed by this fleet's coordinator")
    version, kind, record_bytes = _HEADER.unpack_from(content)
    if version != PROTOCOL_VERSION:
        raise VersionMismatchError(version)
    if kind >= len(_MESSAGE_TYPES):
        raise ProtocolError(f"it is of unknown kind {kind}, max {len(_MESSAGE_TYPES) - 1}")
    body_start = _HEADER.size + record_bytes
    compressed_record = content[_HEADER.size : body_start]
    try:
        record = inflate(compressed_record, _MAX_RECORD_JSON_BYTES, RAW_DEFLATE_WBITS)
        return from_json(_MESSAGE_TYPES[kind], record), content[body_start:]
    except InvalidDataError as error:
        raise ProtocolError(f"it is malformed: {error}") from error


def build_signed_bytes(topic: str, content: bytes) -> bytes:
    """Prefix `content` with `topic`, so that one device's message cannot be replayed to another."""
    return topic.encode() + b"\0" + content
