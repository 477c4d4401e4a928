"""Sampling scans for batches. Each sampler yields arrays of indexes into `Examples`."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from fedloc.arrays import Array
from fedloc.model.schema import BUILDING_TABLE
from fedloc.training.examples import Examples

_MAX_SCANS_PER_POINT = 30
"""Further scans add no weight to a reference point."""
_GOLDEN_RATIO = 0.6180339887
"""Multiples of this, modulo 1, form a low-discrepancy sequence."""


def sample_epochs(
    examples: Examples, rng: np.random.Generator, chunk_size: int, total_count: int
) -> Iterator[Array]:
    """Sample shuffled epochs without replacement, as in the paper."""
    pending = np.zeros(0, np.intp)
    for start in range(0, total_count, chunk_size):
        size = min(chunk_size, total_count - start)
        while len(pending) < size:
            pending = np.concatenate([pending, rng.permutation(len(examples))])
        yield pending[:size]
        pending = pending[size:]


def sample_balanced(
    examples: Examples, rng: np.random.Generator, chunk_size: int, total_count: int
) -> Iterator[Array]:
    """Sample with replacement, by `_compute_scan_weights`."""
    cumulative_weights = np.cumsum(_compute_scan_weights(examples))
    for start in range(0, total_count, chunk_size):
        quantiles = rng.random(min(chunk_size, total_count - start))
        yield np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])


def sample_by_area(
    examples: Examples, rng: np.random.Generator, area_indexes: Array, area_fraction: float
) -> Iterator[Array]:
    """Yield endless chunks that have one scan for each of the ascending `area_indexes`.

    Scans with the same area index come from one area, which covers `area_fraction` of the site.
    Over many areas, the distribution is that of `sample_balanced`.
    """
    cells = (examples.xy_m - examples.xy_m.min(axis=0)) / examples.metadata.schema.cell_m
    bits = np.arange(16)
    x_bits, y_bits = (((axis.astype(np.int64)[:, None] >> bits) & 1) @ 4**bits for axis in cells.T)
    # In Z-order, a run of scans is a compact area, through all floors of a building.
    order = np.lexsort((x_bits + 2 * y_bits, examples.labels[BUILDING_TABLE]))
    cumulative_weights = np.cumsum(_compute_scan_weights(examples)[order])
    for first_area in count(0, int(area_indexes[-1]) + 1):
        area_starts = (first_area + area_indexes) * _GOLDEN_RATIO
        quantiles = (area_starts + area_fraction * rng.random(len(area_indexes))) % 1
        yield order[np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])]


def _compute_scan_weights(examples: Examples) -> Array:
    """Weight each reference point by the square root of its scan count, so that none dominates."""
    scan_counts = np.bincount(examples.point_indexes)[examples.point_indexes]
    return np.asarray(np.minimum(scan_counts, _MAX_SCANS_PER_POINT) ** 0.5 / scan_counts)
