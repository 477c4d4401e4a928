"""The broadcast patch, which turns the published model into the next candidate, bit for bit."""

import struct

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError, ProtocolError
from fedloc.federation import codec
from fedloc.federation.uplink import pack_delta, unpack_delta
from fedloc.model.model import Model
from fedloc.model.schema_delta import SchemaDelta, apply_delta

_DELTA_LENGTH = struct.Struct("<I")


def build_patch(change: Array, delta: SchemaDelta, budget_bytes: int) -> tuple[bytes, Array]:
    """Return a patch of at most `budget_bytes`, and the part of `change` that it carries.

    `delta` is never cut, so the caller must first fit it to the budget with `truncate_delta`.
    """
    packed_delta = pack_delta(delta)
    header = _DELTA_LENGTH.pack(len(packed_delta)) + packed_delta
    code = codec.encode(change, budget_bytes - len(header))
    return header + code, codec.decode(code, len(change))


def apply_patch(model: Model, patch: bytes) -> Model:
    """Apply the weight change in the schema of `model`, and then the schema delta.

    Raises ProtocolError if `patch` is malformed or does not fit `model`.
    """
    delta_end = _DELTA_LENGTH.size + int.from_bytes(patch[: _DELTA_LENGTH.size], "little")
    change = codec.decode(patch[delta_end:], len(model.weights))
    delta = unpack_delta(patch[_DELTA_LENGTH.size : delta_end], model.metadata.schema)
    try:
        return apply_delta(Model(model.metadata, model.weights + change), delta)
    except InvalidDataError as error:
        raise ProtocolError(f"the patch does not fit the model: {error}") from error
