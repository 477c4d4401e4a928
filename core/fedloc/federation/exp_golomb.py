"""Vectorized Exp-Golomb coding of streams of non-negative integers.

All prefixes come first, then all suffixes, then a trailer of plain bits. With that layout, neither
the encoder nor the decoder loops over values.
"""

from collections.abc import Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import ProtocolError

MAX_WIDTH = 30
"""The max length of a suffix, in bits."""
_BLOCK_LENGTH = 32_768  # coding takes about 40 bytes of memory for each number


class OrderCost(NamedTuple):
    size_bits: int
    order: int


def compute_gaps(indexes: Array) -> Array:
    """Return how many integers are skipped before each of the sorted `indexes`."""
    gaps = indexes.astype(np.int32)
    gaps[1:] -= indexes[:-1]
    gaps[1:] -= 1
    return gaps


def accumulate_gaps(gaps: Array) -> Array:
    """Invert `compute_gaps`."""
    indexes = gaps.astype(np.int64)
    indexes[1:] += 1
    return np.cumsum(indexes, out=indexes)


def find_best_order(numbers: Array) -> OrderCost:
    """Return the order that codes `numbers` in the fewest bits, with that size."""
    if not len(numbers):
        return OrderCost(0, 0)

    def count_suffix_bits(order: int) -> int:
        blocks = _iter_blocks([numbers], [order])
        return sum(int(_compute_widths(block, order).sum()) for block, _ in blocks)

    mean_width = count_suffix_bits(0) // len(numbers)
    return min(
        OrderCost(2 * count_suffix_bits(order) + len(numbers) * (1 - order), order)
        for order in (mean_width, mean_width + 1)
    )


def pack(streams: list[Array], orders: list[int], trailer_bits: Array) -> bytes:
    """Encode each of `streams` with its order, and append the boolean `trailer_bits`."""
    prefixes, suffixes = zip(*starmap(_encode_block, _iter_blocks(streams, orders)), strict=True)
    return np.packbits(np.concatenate([*prefixes, *suffixes, trailer_bits])).tobytes()


def unpack(
    code: bytes, stream_lengths: list[int], orders: list[int], trailer_length: int
) -> tuple[list[Array], Array]:
    """Invert `pack`. Raises ProtocolError unless `code` holds exactly these lengths."""
    bits = np.unpackbits(np.frombuffer(code, np.uint8))
    number_count = sum(stream_lengths)
    # Each prefix bit but the last is matched by a suffix bit, which bounds the prefixes' length.
    prefix_bits = bits[: (len(bits) + number_count) // 2].view(bool)
    prefix_ends = np.flatnonzero(prefix_bits)[:number_count].astype(np.int32)
    if not number_count:
        raise ProtocolError("the code has a header but no values")
    if len(prefix_ends) < number_count:
        raise ProtocolError(
            f"the code is truncated: it has {len(prefix_ends):,} of {number_count:,} numbers"
        )
    widths = compute_gaps(prefix_ends)
    streams = np.split(widths, np.cumsum(stream_lengths[:-1]))  # views of `widths`
    for stream, order in zip(streams, orders, strict=True):
        stream += order
    if widths.max() > MAX_WIDTH:
        raise ProtocolError(f"the code has a number of {widths.max()} bits, max {MAX_WIDTH}")
    suffix_start = int(prefix_ends[-1]) + 1
    trailer_start = suffix_start + int(widths.sum(dtype=np.int64))
    trailer_end = trailer_start + trailer_length
    if not 0 <= len(bits) - trailer_end < 8:
        raise ProtocolError(f"the code has {len(bits):,} bits, expected {trailer_end:,}")
    for block, order in _iter_blocks(streams, orders):  # overwrites each width with its number
        numbers = (1 << block) - (1 << order)
        for power, field_mask, bit_offsets in _iter_bit_planes(block):
            numbers[field_mask] += bits[suffix_start:][bit_offsets].astype(np.int32) << power
        suffix_start += int(block.sum())
        block[:] = numbers
    return streams, bits[trailer_start:trailer_end].view(bool)


def _compute_widths(numbers: Array, order: int) -> Array:
    """Return how many bits follow the leading one of each `number + 2**order`."""
    return np.asarray(np.frexp(numbers + float(1 << order))[1] - 1)


def _iter_bit_planes(widths: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield each power of two, the mask of the fields that have that bit, and its offset in each.

    The fields have these `widths` and are concatenated. One array over all bits would take 64
    times their size.
    """
    last_bit_offsets = np.cumsum(widths, dtype=np.int32) - 1
    for power in range(int(widths.max())):
        field_mask = widths > power
        yield power, field_mask, last_bit_offsets[field_mask] - power


def _iter_blocks(streams: list[Array], orders: list[int]) -> Iterator[tuple[Array, int]]:
    for stream, order in zip(streams, orders, strict=True):
        for start in range(0, len(stream), _BLOCK_LENGTH):
            yield stream[start : start + _BLOCK_LENGTH], order


def _encode_block(numbers: Array, order: int) -> tuple[Array, Array]:
    """Return the prefix bits and the suffix bits of `numbers`."""
    shifted = numbers + (1 << order)
    widths = _compute_widths(numbers, order)
    prefix_ends = np.cumsum(widths - order + 1, dtype=np.int32)
    prefixes = np.zeros(prefix_ends[-1], np.uint8)
    prefixes[prefix_ends - 1] = 1
    suffixes = np.zeros(widths.sum(), np.uint8)
    for power, field_mask, bit_offsets in _iter_bit_planes(widths):
        suffixes[bit_offsets] = shifted[field_mask] >> power & 1
    return prefixes, suffixes
