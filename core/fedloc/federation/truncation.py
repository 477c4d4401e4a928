"""Truncates a schema delta to a byte budget."""

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from fedloc.arrays import Array
from fedloc.federation.uplink import pack_delta
from fedloc.model.schema_delta import SchemaDelta

T = TypeVar("T")
_RANDOM_START_COUNT = 6
"""Part of every seeded result, as training continues with the same generator."""
_MAX_SHRINK_FACTOR = 0.9


def truncate_delta(delta: SchemaDelta, budget_bytes: int, rng: np.random.Generator) -> SchemaDelta:
    """Return as much of `delta` as packs into `budget_bytes`. A later round carries the rest.

    Each list is cut to a slice with a random start, so that devices with the same proposals send
    different ones.
    """
    starts = rng.random(_RANDOM_START_COUNT)
    truncated = delta
    fraction = 1.0
    while (size_bytes := len(pack_delta(truncated))) > max(budget_bytes, 0):
        if _get_max_list_length(truncated) <= 1:
            return _select_single_field(truncated, budget_bytes)
        fraction *= min(_MAX_SHRINK_FACTOR, max(budget_bytes, 1) / size_bytes)
        truncated = _slice_lists(delta, starts, fraction)
    return truncated


def _get_max_list_length(delta: SchemaDelta) -> int:
    lists = (delta.rooms, delta.grid_cells, delta.aps, delta.missing, delta.retired)
    return max(len(entries) for entries in lists)


def _slice_lists(delta: SchemaDelta, starts: Array, fraction: float) -> SchemaDelta:
    return replace(
        _select_retired(delta, _slice_cyclic(delta.retired, starts[4], fraction)),
        rooms=_slice_cyclic(delta.rooms, starts[0], fraction),
        grid_cells=_slice_cyclic(delta.grid_cells, starts[1], fraction),
        aps=_slice_cyclic(delta.aps, starts[2], fraction),
        missing=_slice_cyclic(delta.missing, starts[3], fraction),
    )


def _select_retired(delta: SchemaDelta, retired: tuple[str, ...]) -> SchemaDelta:
    """Retire only `retired`. Each keeps its marks, which cannot be added once it is removed."""
    names = set(retired)
    return replace(
        delta,
        retired=retired,
        outdated=tuple(name for name in delta.outdated if name in names),
        moved=tuple(name for name in delta.moved if name in names),
    )


def _slice_cyclic(entries: tuple[T, ...], start_fraction: float, fraction: float) -> tuple[T, ...]:
    start = int(start_fraction * len(entries))
    return (entries + entries)[start : start + math.ceil(fraction * len(entries))]


def _select_single_field(delta: SchemaDelta, budget_bytes: int) -> SchemaDelta:
    """Return the first non-empty field of `delta` that fits by itself, or an empty delta."""
    candidates = (
        SchemaDelta(cell_m=delta.cell_m),
        SchemaDelta(buildings=delta.buildings),
        SchemaDelta(floors=delta.floors),
        SchemaDelta(rooms=delta.rooms),
        SchemaDelta(grid_cells=delta.grid_cells),
        SchemaDelta(aps=delta.aps),
        SchemaDelta(missing=delta.missing),
        SchemaDelta(retired=delta.retired, outdated=delta.outdated, moved=delta.moved),
    )
    for candidate in candidates:
        if 0 < len(pack_delta(candidate)) <= budget_bytes:
            return candidate
    return SchemaDelta()
