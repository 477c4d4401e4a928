"""A survey's labelled scans, indexed by a model's schema."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress

import numpy as np

from fedloc.arrays import Array, find_unique_rows
from fedloc.model.grid import find_nearest_points, to_cell_indexes
from fedloc.model.inference import get_ap_indexes
from fedloc.model.metadata import ModelMetadata
from fedloc.model.schema import (
    AP_TABLE,
    BUILDING_TABLE,
    CELL_TABLE,
    FLOOR_TABLE,
    ROOM_TABLE,
    GridCell,
    Schema,
    get_entry_key,
)
from fedloc.model.schema_delta import NO_ROOM
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.survey import Survey
from fedloc.training.recipe import TARGET_WIDTH_CELLS

_SCANS_FOR_FULL_COVERAGE = 4
_MIN_COVERAGE_PROBABILITY = 0.02
_NEIGHBOUR_COUNT = 16
"""A scan is blended with one from this many nearest points: two rings of a regular survey."""
_MAX_NEIGHBOUR_CELLS = 3
_TARGET_CELLS_PER_FLOOR = 13
"""A target is spread over the cells within two cell widths. Beyond that it is almost zero."""
_MAX_TARGET_CELLS = 60


@dataclass(frozen=True, eq=False)
class Examples:
    """Training data. Readings are ragged, as in `Survey`.

    `starts` is (scans + 1,). `ap` and `rssi_index` are (readings,): the index in the schema, and
    `rssi_dbm - UNDETECTED_DBM`. `labels` holds (scans,) class indexes by table, with -1 if the scan
    or the schema lacks the label. `xy_m` is (scans, 2), relative to `Schema.origin_m`.
    `point_indexes` is (scans,), and numbers the reference points from 0.
    """

    metadata: ModelMetadata
    starts: Array
    ap: Array
    rssi_index: Array
    labels: dict[str, Array]
    xy_m: Array
    point_indexes: Array

    def __len__(self) -> int:
        return len(self.point_indexes)

    @classmethod
    def from_survey(cls, survey: Survey, metadata: ModelMetadata) -> "Examples":
        schema = metadata.schema
        ap_indexes = get_ap_indexes(survey, schema)
        known_scans = survey.reading_scan_index[ap_indexes[survey.ap] >= 0]
        usable_mask = survey.is_labelled & (np.bincount(known_scans, minlength=len(survey)) > 0)
        del known_scans
        survey = survey if usable_mask.all() else survey.take(usable_mask)
        reading_aps = ap_indexes.astype(np.int32)[survey.ap]
        # Sort by scan, AP and falling RSSI, so that a file's column order cannot affect training.
        # One packed key sorts several times as fast as a lexsort.
        sort_key = (
            (survey.reading_scan_index.astype(np.int64) << 32)
            + (reading_aps << 8)
            - survey.rssi_dbm
        )
        readings = np.argsort(sort_key, kind="stable")
        del sort_key
        readings = readings[reading_aps[readings] >= 0]
        scan_indexes = survey.reading_scan_index[readings]
        is_new_ap = np.diff(reading_aps[readings], prepend=-1) != 0
        strongest_mask = is_new_ap | (np.diff(scan_indexes, prepend=-1) != 0)
        readings = readings[strongest_mask]
        return cls(
            metadata,
            np.searchsorted(scan_indexes[strongest_mask], np.arange(len(survey) + 1)),
            reading_aps[readings],
            (survey.rssi_dbm[readings] - UNDETECTED_DBM).astype(np.uint8),
            get_class_labels(survey, schema),
            np.nan_to_num(survey.xy - schema.origin_m).astype(np.float32),
            np.unique(survey.point_hashes, return_inverse=True)[1],
        )

    @cached_property
    def sparsity(self) -> float:
        """1 where each point has one scan, as along a walk, and near 0 where each has many."""
        return float(self.point_indexes.max(initial=0) + 1) / max(len(self), 1)

    @cached_property
    def scans_by_point(self) -> tuple[Array, Array]:
        """The scan indexes sorted by reference point, and (points + 1,) offsets into them."""
        starts = np.concatenate([[0], np.cumsum(np.bincount(self.point_indexes))])
        return np.argsort(self.point_indexes, kind="stable"), starts

    @cached_property
    def neighbours(self) -> Array:
        """(points, neighbours): the nearest points in the same room, padded with the point."""
        order, starts = self.scans_by_point
        first_scans = order[starts[:-1]]
        point_indexes = np.arange(len(first_scans))
        columns = [
            self.labels[table][first_scans] for table in (BUILDING_TABLE, FLOOR_TABLE, ROOM_TABLE)
        ]
        # A point without coordinates gets a group of its own.
        singleton_ids = np.where(self.labels[CELL_TABLE][first_scans] < 0, point_indexes, -1)
        group_ids = find_unique_rows(*columns, singleton_ids)[1]
        nearest, distance_m = find_nearest_points(
            self.xy_m[first_scans], group_ids, _NEIGHBOUR_COUNT
        )
        max_distance_m = _MAX_NEIGHBOUR_CELLS * self.metadata.schema.cell_m
        return np.where(distance_m <= max_distance_m, nearest, point_indexes[:, None])

    @cached_property
    def coverage(self) -> Array:
        """(groups,): the amount of training data for each parameter group.

        The unit is a location: one grid cell, or one room. Ten thousand scans from a fixed device
        cover one location, as do four.
        """
        schema = self.metadata.schema
        offsets = self.metadata.group_offsets
        group_count = self.metadata.group_count
        location_ids = find_unique_rows(
            self.labels[CELL_TABLE], self.labels[FLOOR_TABLE], self.labels[ROOM_TABLE]
        )[1]
        scan_weights = (
            1 / np.maximum(np.bincount(location_ids), _SCANS_FOR_FULL_COVERAGE)[location_ids]
        )
        reading_weights = np.repeat(scan_weights, np.diff(self.starts))
        coverage = np.zeros(group_count)
        coverage[0] = scan_weights.sum()
        coverage += np.bincount(offsets[AP_TABLE] + self.ap, reading_weights, group_count)
        for table, labels in self.labels.items():
            has_label = labels >= 0
            groups = offsets[table] + labels[has_label]
            coverage += np.bincount(groups, scan_weights[has_label], group_count)
        # A scan's target spreads to the surrounding cells, and so does its coverage.
        cell_coverage = coverage[offsets[CELL_TABLE] :]
        cells = np.flatnonzero(cell_coverage)
        if len(cells):
            neighbours, probabilities = compute_cell_targets(schema, schema.anchors_m[cells], cells)
            probabilities = np.where(probabilities > _MIN_COVERAGE_PROBABILITY, probabilities, 0)
            amounts = cell_coverage[cells, None] * probabilities
            cell_coverage[:] = np.bincount(neighbours.ravel(), amounts.ravel(), len(cell_coverage))
        return coverage

    @cached_property
    def detected_ap_mask(self) -> Array:
        """An (APs,) mask of the APs with at least one reading."""
        return np.bincount(self.ap, minlength=len(self.metadata.schema.aps)) > 0

    @cached_property
    def with_detected_aps_only(self) -> "Examples":
        """The same examples for a model whose schema has only `detected_ap_mask`."""
        schema = self.metadata.schema
        reduced_schema = replace(schema, aps=tuple(compress(schema.aps, self.detected_ap_mask)))
        new_indexes = np.cumsum(self.detected_ap_mask, dtype=np.int32) - 1
        metadata = replace(self.metadata, schema=reduced_schema)
        return replace(self, metadata=metadata, ap=new_indexes[self.ap])


def compute_cell_targets(
    schema: Schema, xy_m: Array, cell_indexes: Array, other_floor_weight: float = 0.0
) -> tuple[Array, Array]:
    """Return a Gaussian around each of `xy_m`, over the cells near its entry in `cell_indexes`.

    The result is cell indexes and their probabilities, both (points, neighbours). Cells on other
    floors are scaled by `other_floor_weight`: signals pass through floors, so each floor's scans
    are informative about the others.
    """
    tables = _build_neighbour_tables(schema)
    neighbours, dx_m, dy_m, same_floor_mask = (table[cell_indexes] for table in tables)
    dx_m -= xy_m[:, :1]
    dy_m -= xy_m[:, 1:]
    exponents = dx_m * dx_m + dy_m * dy_m
    exponents *= np.float32(-0.5 / (TARGET_WIDTH_CELLS * schema.cell_m) ** 2)
    np.maximum(exponents, -30, out=exponents)  # avoids subnormal numbers
    probabilities = np.exp(exponents, out=exponents)
    probabilities *= np.maximum(same_floor_mask, np.float32(other_floor_weight))
    probabilities /= (probabilities @ np.ones(neighbours.shape[1], np.float32))[:, None]
    return neighbours, probabilities


def _build_neighbour_tables(schema: Schema) -> tuple[Array, Array, Array, Array]:
    """Return (cells, neighbours) tables of index, x, y and whether the floor is the same."""
    neighbours, padding_mask = _find_nearest_cells(schema.grid_cells)
    x_m, y_m = (
        np.where(padding_mask, np.float32(1e9), axis[neighbours]) for axis in schema.anchors_m.T
    )
    return neighbours, x_m, y_m, schema.cell_floors[neighbours] == schema.cell_floors[:, None]


@lru_cache(maxsize=2)
def _find_nearest_cells(grid_cells: tuple[GridCell, ...]) -> tuple[Array, Array]:
    """Return each cell's nearest cells in its building, farthest first, and a padding mask.

    Padding repeats the cell's own index. It comes first, so a scatter writes the real entry last.
    """
    coordinates = np.array([(cell.i, cell.j) for cell in grid_cells], float)
    buildings = np.unique([cell.building.lower() for cell in grid_cells], return_inverse=True)[1]
    floor_count = len({cell.floor for cell in grid_cells})
    count = min(_TARGET_CELLS_PER_FLOOR * (floor_count + 1) - 1, _MAX_TARGET_CELLS)
    nearest, distances = find_nearest_points(coordinates, buildings, count)
    padding_mask = np.isinf(distances[:, ::-1])
    return np.where(padding_mask, np.arange(len(nearest))[:, None], nearest[:, ::-1]), padding_mask


def get_class_labels(survey: Survey, schema: Schema) -> dict[str, Array]:
    """Return (scans,) by table: each scan's class index, or -1."""
    building_index = schema.get_index(BUILDING_TABLE)
    floor_index = schema.get_index(FLOOR_TABLE)
    room_index = schema.get_index(ROOM_TABLE)
    cell_index = schema.get_index(CELL_TABLE)
    no_room = room_index.get(get_entry_key(NO_ROOM), -1)
    scans = zip(
        map(str.lower, survey.building),
        map(str.lower, survey.floor),
        map(str.lower, survey.room),
        to_cell_indexes(survey.xy, schema.cell_m or 1).tolist(),
        survey.has_coordinates.tolist(),
        strict=True,
    )
    rows = [
        (
            building_index.get((building,), -1) if building or has_coordinates else -1,
            floor_index.get((floor,), -1) if floor or has_coordinates else -1,
            room_index.get((building, floor, room, has_coordinates), -1) if room else no_room,
            cell_index.get((building, floor, i, j), -1) if has_coordinates else -1,
        )
        for building, floor, room, (i, j), has_coordinates in scans
    ]
    columns = np.array(rows, np.intp).reshape(-1, 4).T.copy()
    return dict(zip((BUILDING_TABLE, FLOOR_TABLE, ROOM_TABLE, CELL_TABLE), columns, strict=True))
