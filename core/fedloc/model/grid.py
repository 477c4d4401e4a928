"""The site's grid: choosing the cell size from a survey, and finding cells and neighbours."""

import numpy as np

from fedloc.arrays import Array, find_unique_rows, index_ragged_rows
from fedloc.model.features import Features
from fedloc.model.schema import ANCHOR_STEPS, DEFAULT_CELL_M, MAX_CELL_M, GridCell, Schema
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.survey import Survey

_CELL_RANGE_M = (2.0, 5.0)
"""WiFi cannot distinguish smaller cells, and larger ones limit the accuracy."""
_MIN_POINT_COUNT = 10
_MAX_CELL_COUNT = 5000
_CELL_GROWTH_FACTOR = 1.2
_SEARCH_WINDOW = 256
_SAME_WALK_S = 30.0
_RESOLUTION_SAMPLE_SIZE = 500
_MAX_MATCH_DISTANCE_M = 50


def to_cell_indexes(xy_m: Array, cell_m: float) -> Array:
    """Return (points, 2): the grid coordinates (i, j) of each point. NaN counts as 0."""
    return np.asarray(np.floor(np.nan_to_num(xy_m) / cell_m), np.int64)


def find_nearest_points(xy_m: Array, group: Array, count: int) -> tuple[Array, Array]:
    """Return the indexes and distances of the `count` nearest points in each point's `group`.

    Both are (points, count), starting with the point itself. Distances are infinite where the group
    has too few points. Only a window along x is searched, which takes linear time and is exact for
    groups of up to `_SEARCH_WINDOW` points.
    """
    order = np.lexsort((xy_m[:, 0], group))
    nearest_indexes = np.repeat(np.arange(len(order))[:, None], count, axis=1)
    nearest_m = np.full(nearest_indexes.shape, np.inf)
    for start in range(0, len(order), _SEARCH_WINDOW):
        queries = order[start : start + _SEARCH_WINDOW]
        candidates = order[max(0, start - _SEARCH_WINDOW) : start + 2 * _SEARCH_WINDOW]
        distance_m = np.hypot(
            xy_m[queries, :1] - xy_m[candidates, 0], xy_m[queries, 1:] - xy_m[candidates, 1]
        )
        distance_m[group[queries, None] != group[candidates]] = np.inf
        match_count = min(count, len(candidates))
        matches = np.argpartition(distance_m, match_count - 1, axis=1)[:, :match_count]
        match_order = np.take_along_axis(distance_m, matches, axis=1).argsort(axis=1)
        matches = np.take_along_axis(matches, match_order, axis=1)
        nearest_indexes[queries, :match_count] = candidates[matches]
        nearest_m[queries, :match_count] = np.take_along_axis(distance_m, matches, axis=1)
    return nearest_indexes, nearest_m


def choose_cell_m(survey: Survey) -> float:
    """Return a cell size of about half the survey's spatial resolution, or 0 with no positions."""
    points = survey.take(survey.has_coordinates & survey.is_labelled)
    points = points.take(np.unique(points.point_hashes, return_index=True)[1])
    if len(points) < _MIN_POINT_COUNT:
        return DEFAULT_CELL_M if len(points) else 0.0
    cell_m = float(np.clip(_estimate_resolution_m(points) / 2, *_CELL_RANGE_M))
    while (
        cell_m < MAX_CELL_M
        and len(find_grid_cells(points, Schema(cell_m=cell_m))) > _MAX_CELL_COUNT
    ):
        cell_m *= _CELL_GROWTH_FACTOR
    return round(min(cell_m, MAX_CELL_M), 1)


def _estimate_resolution_m(points: Survey) -> float:
    """Return the mean distance from a sampled scan to its best match by cosine similarity."""
    scan_indexes = points.reading_scan_index
    features = Features().table[points.rssi_dbm - UNDETECTED_DBM]
    norms = np.sqrt(np.bincount(scan_indexes, features * features))
    features = features / norms[scan_indexes]
    ap_order = np.argsort(points.ap, kind="stable")
    ap_starts = np.searchsorted(points.ap[ap_order], np.arange(len(points.aps) + 1))
    distances_m = []
    for scan_index in range(0, len(points), 1 + len(points) // _RESOLUTION_SAMPLE_SIZE):
        scan_readings = slice(points.starts[scan_index], points.starts[scan_index + 1])
        sorted_indexes, counts = index_ragged_rows(ap_starts, points.ap[scan_readings])
        same_ap_readings = ap_order[sorted_indexes]
        products = features[same_ap_readings] * np.repeat(features[scan_readings], counts)
        similarity = np.bincount(scan_indexes[same_ap_readings], products)
        # Consecutive scans of a walk are always similar, which says nothing about the site.
        time_gap_s = np.abs(points.time_s[: len(similarity)] - points.time_s[scan_index])
        similarity[time_gap_s < _SAME_WALK_S] = -1
        similarity[scan_index] = -1
        distances_m.append(np.hypot(*(points.xy[scan_index] - points.xy[similarity.argmax()])))
    return float(np.minimum(distances_m, _MAX_MATCH_DISTANCE_M).mean())


def find_grid_cells(survey: Survey, schema: Schema) -> list[GridCell]:
    """Return the cells of the schema's grid that contain scans, anchored at their centroids."""
    xy_m = survey.xy[survey.has_coordinates]
    if not len(xy_m):
        return []
    buildings = survey.building[survey.has_coordinates]
    floors = survey.floor[survey.has_coordinates]
    cells = to_cell_indexes(xy_m, schema.cell_m)
    first_scans, cell_ids = find_unique_rows(buildings, floors, *cells.T)
    offsets = xy_m / schema.cell_m - cells
    offset_sums = np.column_stack([np.bincount(cell_ids, axis) for axis in offsets.T])
    mean_offsets = offset_sums / np.bincount(cell_ids)[:, None]
    anchors = np.minimum(mean_offsets * ANCHOR_STEPS, ANCHOR_STEPS - 1).astype(np.int64)
    coordinates = np.hstack([cells[first_scans], anchors]).tolist()
    rows = zip(buildings[first_scans], coordinates, floors[first_scans], strict=True)
    return [GridCell(building, i, j, u, v, floor) for building, (i, j, u, v), floor in rows]
