"""A model: its weights and the metadata that describes them."""

import struct
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError
from fedloc.model.conversion import (
    ParsedMetadata,
    compute_original_digest,
    convert_weights,
    parse_metadata,
)
from fedloc.model.metadata import ModelMetadata
from fedloc.storage.serialization import inflate, to_json

_HEADER_BYTES = 4
_MAX_METADATA_BYTES = 16_000_000


@dataclass(frozen=True, eq=False)
class Model:
    metadata: ModelMetadata
    weights: Array
    """(network size,) float32, in the layout of `Network.get_matrices`."""
    original_digest: str | None = None
    """The digest before conversion, if the model was converted when it was loaded."""

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the weights and tables: equal wherever two models are bit-identical."""
        return self.metadata.compute_digest(self.metadata.schema.digested_json, self.weights)

    def with_metadata(self, **changes: Any) -> "Model":
        return Model(replace(self.metadata, **changes), self.weights)

    def without_min_radius(self) -> "Model":
        """Return a copy for calibrating `radius_scale`, whose effect the minimum would mask."""
        return self.with_metadata(calibration=replace(self.metadata.calibration, min_radius_m=0.0))

    def without_coordinator_state(self) -> "Model":
        """Return a copy without the fields that only the coordinator maintains."""
        trained_on = replace(self.metadata.trained_on, support=(), missing_aps=(), learned_aps=())
        return self.with_metadata(trained_on=trained_on)

    def to_bytes(self) -> bytes:
        """Serialize for a snapshot or checkpoint: JSON length, compressed JSON, weights."""
        metadata = zlib.compress(to_json(self.metadata))
        return struct.pack("<I", len(metadata)) + metadata + self.weights.astype("<f4").tobytes()

    @classmethod
    def from_stored(cls, metadata: ParsedMetadata, weights: Array) -> "Model":
        """Build a model from `weights` in the layout of `metadata.stored`."""
        if not metadata.needs_conversion:
            return cls(metadata.current, weights)
        original_digest = compute_original_digest(metadata.stored, weights)
        return cls(metadata.current, convert_weights(metadata, weights), original_digest)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Model":
        """Parse the output of `to_bytes`. Raises InvalidDataError."""
        weights_start = _HEADER_BYTES + int.from_bytes(content[:_HEADER_BYTES], "little")
        metadata = parse_metadata(
            inflate(content[_HEADER_BYTES:weights_start], _MAX_METADATA_BYTES)
        )
        weight_bytes = len(content) - weights_start
        expected_bytes = 4 * metadata.stored.network.size
        if weight_bytes != expected_bytes:
            raise InvalidDataError(
                f"it has {weight_bytes} bytes of weights, expected {expected_bytes}"
            )
        weights = np.frombuffer(content[weights_start:], "<f4").astype(np.float32)
        if not np.isfinite(weights).all():
            raise InvalidDataError("a weight is not finite")
        return cls.from_stored(metadata, weights)
