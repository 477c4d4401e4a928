"""Compresses a vector of weight changes to any size, from empty to lossless.

One dead-zone quantizer covers the range. A coarse step keeps only the signs of the largest values,
a fine step keeps several bits of every value, and a search finds the finest step that fits the
budget. The gaps between nonzero values, and the levels above 1, are Exp-Golomb coded.
docs/reference/protocol.md gives the bit format.
"""

import math
import struct

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import ProtocolError
from fedloc.federation import exp_golomb

_RAW = 0
_QUANTIZED = 1
_HEADER = struct.Struct("<BIIff3B")
"""Kind, count of nonzero values, count above level 1, value of level 1, step, three orders."""
_ROUNDING_OFFSET = 0.3  # under one half, because a zero costs fewer bits than a one
_MIN_MAGNITUDE = np.float32(1e-12)  # avoids subnormal sums, which 32-bit ARM flushes to zero
_MAX_STEP = 1e9
_MIN_BODY_BITS = 64
_MIN_BITS_PER_VALUE = 2
_MAX_SEARCH_ITERATIONS = 30
_TARGET_FILL = 0.995
_ACCEPTED_FILL = 0.99
"""The step search aims at the first of these fractions of the budget, and stops at the second."""


def compute_lossless_bytes(value_count: int) -> int:
    return 1 + 4 * value_count


def encode(values: Array, budget_bytes: int) -> bytes:
    """Return a code of at most `budget_bytes` that approximates the float32 `values`."""
    magnitudes = np.abs(values)
    if not len(values) or magnitudes.max() < _MIN_MAGNITUDE:
        return b""
    if budget_bytes >= compute_lossless_bytes(len(values)):
        flushed_values = np.where(magnitudes < _MIN_MAGNITUDE, 0, values)
        return bytes([_RAW]) + flushed_values.astype("<f4").tobytes()
    budget_bits = 8 * (budget_bytes - _HEADER.size)
    if budget_bits < _MIN_BODY_BITS:
        return b""
    indexes, magnitudes = _select_candidates(magnitudes, budget_bits)
    step = _find_finest_step(indexes, magnitudes, budget_bits)
    levels, streams = _quantize(indexes, magnitudes, step)
    if not levels.any():
        return b""
    orders = [exp_golomb.find_best_order(stream).order for stream in streams]
    level_one_indexes = indexes[levels == 1]
    level_one_value = np.abs(values[level_one_indexes]).mean() if len(level_one_indexes) else step
    header = _HEADER.pack(
        _QUANTIZED, len(streams[0]), len(streams[1]), level_one_value, step, *orders
    )
    sign_bits = values[indexes[levels > 0]] < 0
    return header + exp_golomb.pack(streams, orders, sign_bits)


def decode(code: bytes, value_count: int) -> Array:
    """Return the (value_count,) float32 values of `code`, bit-identical on every processor."""
    indexes, nonzero_values = decode_sparse(code, value_count)
    values = np.zeros(value_count, np.float32)
    values[indexes] = nonzero_values
    return values


def decode_sparse(code: bytes, value_count: int) -> tuple[Array, Array]:
    """Return the sorted indexes and the values of the nonzero entries in `code`.

    Raises ProtocolError unless `code` encodes `value_count` finite values.
    """
    if not code:
        return np.zeros(0, np.intp), np.zeros(0, np.float32)
    lossless_bytes = compute_lossless_bytes(value_count)
    if code[0] == _RAW and len(code) == lossless_bytes:
        dense_values = np.frombuffer(code, "<f4", offset=1).astype(np.float32)
        indexes = np.flatnonzero(dense_values != 0)
        values = dense_values[indexes]
    elif code[0] == _QUANTIZED and _HEADER.size < len(code) < lossless_bytes:
        indexes, values = _decode_quantized(code, value_count)
    else:
        raise ProtocolError(
            f"a code of kind {code[0]} and {len(code):,} bytes cannot hold {value_count:,} weights"
        )
    if not np.isfinite(values).all():
        raise ProtocolError("the weights are not finite")
    return indexes.astype(np.intp, copy=False), values


def _decode_quantized(code: bytes, value_count: int) -> tuple[Array, Array]:
    _, nonzero_count, large_count, level_one_value, step, *orders = _HEADER.unpack_from(code)
    if not large_count <= nonzero_count <= value_count:
        raise ProtocolError(
            f"the code has {nonzero_count:,} values, {large_count:,} of them above level 1, "
            f"for {value_count:,} weights"
        )
    if max(orders) > exp_golomb.MAX_WIDTH:
        raise ProtocolError(f"the code has order {max(orders)}, max {exp_golomb.MAX_WIDTH}")
    if not (0 < level_one_value < _MAX_STEP and 0 < step < _MAX_STEP):
        raise ProtocolError(
            f"the code's first level {level_one_value:g} and step {step:g} must be finite, "
            f"positive and under {_MAX_STEP:g}"
        )
    stream_lengths = [nonzero_count, large_count, large_count]
    streams, sign_bits = exp_golomb.unpack(
        code[_HEADER.size :], stream_lengths, orders, nonzero_count
    )
    index_gaps, rank_gaps, excess_levels = streams
    indexes = exp_golomb.accumulate_gaps(index_gaps)
    large_ranks = exp_golomb.accumulate_gaps(rank_gaps)
    if indexes[-1] >= value_count:
        raise ProtocolError(f"the code has index {indexes[-1]:,}, for {value_count:,} weights")
    if large_count and large_ranks[-1] >= nonzero_count:
        raise ProtocolError(f"the code has rank {large_ranks[-1]:,}, for {nonzero_count:,} values")
    magnitudes = np.full(nonzero_count, level_one_value, np.float32)
    large_levels = (excess_levels.astype(np.int64) + 2).astype(np.float32)
    magnitudes[large_ranks] = large_levels * np.float32(step)
    return indexes, np.where(sign_bits, -magnitudes, magnitudes)


def _select_candidates(magnitudes: Array, budget_bits: int) -> tuple[Array, Array]:
    """Return the indexes and magnitudes of as many of the largest values as could possibly fit."""
    indexes = np.flatnonzero(magnitudes >= _MIN_MAGNITUDE)
    max_count = budget_bits // _MIN_BITS_PER_VALUE
    if len(indexes) > max_count:
        # Break ties: equal values would cross a threshold together and leave the budget unfilled.
        magnitudes = magnitudes * np.linspace(1.01, 0.99, len(magnitudes), dtype=np.float32)
        threshold = np.partition(magnitudes, -max_count)[-max_count]
        indexes = np.flatnonzero(magnitudes >= threshold)
    return indexes.astype(np.int32), magnitudes[indexes]


def _find_finest_step(indexes: Array, magnitudes: Array, budget_bits: int) -> float:
    """Search between a `coarse_step` whose code fits and a `fine_step` whose code does not."""
    coarse_step = float(magnitudes.max()) * 2
    fine_step = coarse_step * 2.0**-24
    if _MIN_BITS_PER_VALUE * len(indexes) >= budget_bits:
        fine_step = max(fine_step, float(magnitudes.min()))
    fine_excess: float | None = None
    coarse_excess: float | None = None
    for iteration in range(_MAX_SEARCH_ITERATIONS):
        # log(size) is nearly linear in log(step). Bisecting at every third iteration, in place of
        # interpolating, bounds the worst case.
        if fine_excess is None or coarse_excess is None or iteration % 3 == 0:
            fraction = 0.5
        else:
            fraction = fine_excess / (fine_excess - coarse_excess)
        step = float(np.float32(fine_step * (coarse_step / fine_step) ** fraction))
        nonzero_mask, size_bits = _measure_step(indexes, magnitudes, step)
        excess = math.log((size_bits + 1) / (_TARGET_FILL * budget_bits))
        if size_bits > budget_bits:
            fine_step = step
            fine_excess = excess
            indexes = indexes[nonzero_mask]
            magnitudes = magnitudes[nonzero_mask]
        else:
            coarse_step = step
            coarse_excess = excess
            if size_bits > _ACCEPTED_FILL * budget_bits:
                break
    return coarse_step


def _measure_step(indexes: Array, magnitudes: Array, step: float) -> tuple[Array, int]:
    """Return the mask of the values that `step` leaves nonzero, and their coded size in bits."""
    levels, streams = _quantize(indexes, magnitudes, step)
    sign_bit_count = len(streams[0])
    stream_bits = sum(exp_golomb.find_best_order(stream).size_bits for stream in streams)
    return levels > 0, sign_bit_count + stream_bits


def _quantize(indexes: Array, magnitudes: Array, step: float) -> tuple[Array, list[Array]]:
    """Return each value's level, and the three integer streams that encode the levels.

    The streams are the gaps between nonzero values, the gaps between the ranks of those above
    level 1, and the levels of those minus 2.
    """
    levels = (magnitudes / np.float32(step) + np.float32(_ROUNDING_OFFSET)).astype(np.int32)
    nonzero_mask = levels > 0
    index_gaps = exp_golomb.compute_gaps(indexes.compress(nonzero_mask))
    nonzero_levels = levels.compress(nonzero_mask)
    large_ranks = np.flatnonzero(nonzero_levels > 1)
    rank_gaps = exp_golomb.compute_gaps(large_ranks)
    return levels, [index_gaps, rank_gaps, nonzero_levels[large_ranks] - 2]
