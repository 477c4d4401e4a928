"""Detecting room outlines that intersect themselves."""

from collections.abc import Sequence

import numpy as np

from fedloc.arrays import Array
from fedloc.surveys.site import Point


def is_self_intersecting(polygon: Sequence[Point]) -> bool:
    """Return whether two non-adjacent edges of `polygon` cross or touch.

    Consecutive equal corners count as one, as does a last corner that repeats the first.
    """
    corners = np.array(polygon, float)
    starts = corners[(corners != np.roll(corners, 1, axis=0)).any(axis=1)]
    ends = np.roll(starts, -1, axis=0)
    # Each of these masks is (edges, edges).
    start_sides = _compute_sides(starts, ends, starts[:, None])
    end_sides = _compute_sides(starts, ends, ends[:, None])
    straddles_line = start_sides * end_sides <= 0
    reaches_bounds = (np.maximum(starts, ends)[:, None] >= np.minimum(starts, ends)).all(axis=2)
    intersects = straddles_line & straddles_line.T & reaches_bounds & reaches_bounds.T
    non_adjacent_intersections = np.triu(intersects, 2)
    non_adjacent_intersections[:1, -1:] = False
    return bool(non_adjacent_intersections.any())


def _compute_sides(starts: Array, ends: Array, points: Array) -> Array:
    """Return 1 where a point is left of an edge, -1 if right of it, and 0 if collinear.

    The arguments broadcast, and their last axis is (x, y).
    """
    edges = ends - starts
    offsets = points - starts
    return np.asarray(np.sign(edges[..., 0] * offsets[..., 1] - edges[..., 1] * offsets[..., 0]))
