"""The wire format of coverage counts and AP observations.

A coverage count is sent as a logarithmic level for each parameter group, coarser when the budget
is small. A negative count marks a class that the device has no scans of, but that the model
predicts for its scans.
"""

import zlib

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError, ProtocolError
from fedloc.federation.downlink import RAW_DEFLATE_WBITS
from fedloc.storage.serialization import inflate
from fedloc.upkeep.review import Sighting

MIN_COVERAGE_COUNT = 0.125
"""A smaller count is sent as 0."""
_OCTAVES_PER_LEVEL = (1, 2, 4, 16)
_MAX_OCTAVES = 24
_FIRST_TRAINED_LEVEL = max(Sighting) + 1
_TRAINED_LEVEL_COUNT = 8


def encode_coverage(coverage: Array, budget_bytes: int) -> bytes:
    """Encode the (groups,) `coverage` at the finest resolution that fits `budget_bytes`.

    Group 0 is left out, because the update's header carries it. The result is empty if nothing
    fits, which decodes as the same count for every group.
    """
    octaves = np.log2(np.maximum(np.abs(coverage[1:]), 1e-9) / MIN_COVERAGE_COUNT)
    signs = np.sign(coverage[1:])
    for octaves_per_level in _OCTAVES_PER_LEVEL:
        levels = np.maximum(octaves // octaves_per_level + 1, 0) * signs
        compressed = min(
            _deflate_levels(levels, zlib.Z_RLE), _deflate_levels(levels, zlib.Z_FILTERED), key=len
        )
        code = bytes([octaves_per_level]) + compressed
        if len(code) <= budget_bytes:
            return code
    return b""


def decode_coverage(code: bytes, shared_count: float, group_count: int) -> Array:
    """Return (group_count,) counts. `shared_count` is the count of group 0, and caps the others."""
    if not code:
        return np.full(group_count, shared_count)
    try:
        content = inflate(code[1:], group_count, RAW_DEFLATE_WBITS)
    except InvalidDataError as error:
        raise ProtocolError(f"its coverage counts are malformed: {error}") from error
    signed_levels = np.frombuffer(content, np.int8).astype(np.intp)
    levels = np.abs(signed_levels)
    octaves_per_level = code[0]
    if len(levels) != group_count - 1:
        raise ProtocolError(f"it has {len(levels):,} coverage counts, expected {group_count - 1:,}")
    if octaves_per_level not in _OCTAVES_PER_LEVEL:
        raise ProtocolError(
            f"its coverage resolution is {octaves_per_level}, expected one of {_OCTAVES_PER_LEVEL}"
        )
    octaves = (levels.max(initial=0) - 1) * octaves_per_level
    if octaves > _MAX_OCTAVES:
        raise ProtocolError(f"its coverage counts span {octaves} octaves, max {_MAX_OCTAVES}")
    counts = np.where(
        levels > 0, MIN_COVERAGE_COUNT * 2.0 ** ((levels - 0.5) * octaves_per_level), 0
    )
    signed_counts = np.sign(signed_levels) * np.minimum(counts, shared_count)
    return np.concatenate([[shared_count], signed_counts])


def encode_ap_observations(observations: Array, scan_counts: Array, budget_bytes: int) -> bytes:
    """Encode one byte for each AP: its `Sighting` or, if it was trained, 3 + log4(scan count).

    If that exceeds `budget_bytes`, the code says only which APs were trained. If that does too,
    it is empty.
    """
    trained_mask = scan_counts > 0
    scan_count_levels = np.log2(np.maximum(scan_counts, 1)).astype(np.int8) // 2
    full_levels = np.where(trained_mask, _FIRST_TRAINED_LEVEL + scan_count_levels, observations)
    minimal_levels = np.where(trained_mask, _FIRST_TRAINED_LEVEL, 0)
    for levels in (full_levels, minimal_levels):
        code = _deflate_levels(levels, zlib.Z_RLE)
        if len(code) <= budget_bytes:
            return code
    return b""


def decode_ap_observations(code: bytes, ap_count: int) -> tuple[Array, Array]:
    """Return each AP's observation, and the approximate number of scans that it was trained on."""
    try:
        content = inflate(code, ap_count + 1, RAW_DEFLATE_WBITS) if code else bytes(ap_count)
    except InvalidDataError as error:
        raise ProtocolError(f"its AP observations are malformed: {error}") from error
    levels = np.frombuffer(content, np.int8)
    if len(levels) != ap_count:
        raise ProtocolError(f"it has {len(levels):,} AP observations, expected {ap_count:,}")
    max_level = _FIRST_TRAINED_LEVEL + _TRAINED_LEVEL_COUNT - 1
    invalid_levels = levels[(levels < Sighting.MOVED) | (levels > max_level)]
    if len(invalid_levels):
        raise ProtocolError(
            f"an AP observation is {invalid_levels[0]}, "
            f"expected {Sighting.MOVED.value} to {max_level}"
        )
    trained_mask = levels >= _FIRST_TRAINED_LEVEL
    scan_counts = np.where(
        trained_mask, 2 * 4.0 ** (levels - _FIRST_TRAINED_LEVEL).astype(float), 0
    )
    return np.where(trained_mask, Sighting.HEARD, levels), scan_counts


def _deflate_levels(levels: Array, strategy: int) -> bytes:
    stream = zlib.compressobj(9, wbits=RAW_DEFLATE_WBITS, strategy=strategy)
    return stream.compress(levels.astype(np.int8).tobytes()) + stream.flush()
