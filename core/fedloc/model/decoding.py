"""From RSSI in dBm to a fix: preprocessing, the network, position, radius, room and status.

The computation is written once, against `Ops`. NumPy runs it directly, and the TFLite writer
records it as a graph, so the Pi, the phone and `evaluate` agree. Every value is (scans, n) float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from fedloc.arrays import Array
from fedloc.model.metadata import ModelMetadata
from fedloc.model.network import XY_HEAD
from fedloc.model.schema import BUILDING_TABLE, CELL_TABLE, FLOOR_TABLE, ROOM_TABLE, Schema
from fedloc.surveys.scan import UNDETECTED_DBM

Value = Any
"""An array or a graph tensor. Both support + - * / with each other and with constants."""

UNKNOWN_AP_SLOTS = 32
"""How many readings of APs outside the model count as evidence, strongest first."""
SHARPNESS = 1.25
"""The exponent applied to cell probabilities before averaging, which damps distant outliers."""
UNEXPLAINED_EVIDENCE_RATIO = 2.4
"""A scan is off site if its unexplained evidence exceeds this multiple of the explained."""
EVIDENCE = np.asarray((np.minimum(np.arange(106), 60) / 60) ** 6, np.float32)
"""A reading's weight, indexed by `rssi_dbm - UNDETECTED_DBM`. It saturates at -45 dBm."""
_SMALL_SITE_MAX_RADIOS = 8


class FixStatus(IntEnum):
    OK = 0
    TOO_FEW_RADIOS = 1
    """Too few known radios were detected."""
    OFF_SITE = 2
    """The readings match no surveyed location."""


class Ops(Protocol):
    """The array operations that decoding uses. Reductions run over the columns of each scan."""

    def greater(self, a: Value, b: Value) -> Value:
        """Return 1 where `a` > `b`, and 0 elsewhere."""

    def minimum(self, a: Value, b: Value) -> Value: ...
    def maximum(self, a: Value, b: Value) -> Value: ...
    def sqrt(self, a: Value) -> Value: ...
    def sharpen(self, probabilities: Value, exponent: float) -> Value:
        """Raise a softmax output to `exponent`, up to a factor for each scan."""

    def sum(self, a: Value, groups: int = 1) -> Value:
        """Return (scans, groups): the sums of `groups` equal runs of columns."""

    def gather(self, a: Value, columns: Array) -> Value:
        """Return `a[:, columns]`."""

    def max(self, a: Value, groups: int = 1) -> Value: ...
    def argmax(self, a: Value) -> Value: ...
    def lookup(self, table: Array, index: Value) -> Value:
        """Return `table[index]`, with `index` truncated and clipped to the table's bounds."""


class DecodedFix(NamedTuple):
    """One column for each field. x and y are relative to `Schema.origin_m`. -1 is no index."""

    status: Value
    building: Value
    floor: Value
    room: Value
    has_coordinates: Value
    x_m: Value
    y_m: Value
    radius_m: Value
    confidence: Value
    """The probability of the floor or, without coordinates, of the room."""


@dataclass(frozen=True)
class FixLabels:
    """The label for each index in a `DecodedFix`."""

    buildings: tuple[str, ...]
    floors: tuple[str, ...]
    rooms: tuple[str, ...]
    """The rooms of the schema, then the outlines of the site file."""

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata) -> "FixLabels":
        schema = metadata.schema
        rooms = [room.name for room in schema.rooms]
        rooms += [outline.name for outline in locate_outlines(metadata)]
        return cls(schema.buildings, schema.floors, tuple(rooms))


class IndexedOutline(NamedTuple):
    """A room polygon of the site file, with the schema's indexes of its building and floor."""

    name: str
    building: int
    floor: int
    corners_m: Array
    """(corners, 2), relative to `Schema.origin_m`."""


def decode(
    ops: Ops,
    metadata: ModelMetadata,
    network: Callable[[Value], dict[str, Value]],
    dbm: Value,
    other_dbm: Value,
) -> DecodedFix:
    """Compute the fix for each scan.

    `dbm` is (scans, columns), in the order of `Schema.names`. `other_dbm` is (scans,
    `UNKNOWN_AP_SLOTS`) and holds the readings of all other APs. In both, 0 is undetected.
    `network` maps (scans, APs) features to each head's output.
    """
    schema = metadata.schema
    rssi_index = _to_rssi_index(ops, dbm)
    status = _compute_status(ops, schema, rssi_index, _to_rssi_index(ops, other_dbm))
    features = ops.lookup(metadata.features.table, _merge_aliases(ops, schema, rssi_index))  # eq. 4
    heads = network(features)
    zero = status * 0
    building, floor, room = (
        ops.argmax(heads[name]) if name in heads else zero - 1
        for name in (BUILDING_TABLE, FLOOR_TABLE, ROOM_TABLE)
    )
    x_m, y_m, spread_m = _compute_position(ops, schema, heads, building) or (zero, zero, zero)
    has_coordinates = zero + (1.0 if schema.grid_cells else 0.0)
    confidence = ops.max(heads[FLOOR_TABLE]) if FLOOR_TABLE in heads else zero
    if not all(entry.has_coordinates for entry in schema.rooms):
        room_table = build_room_table(schema)
        has_coordinates = ops.lookup(room_table[:, 0], room)
        building = _select_by_mask(has_coordinates, building, ops.lookup(room_table[:, 1], room))
        floor = _select_by_mask(has_coordinates, floor, ops.lookup(room_table[:, 2], room))
        confidence = _select_by_mask(has_coordinates, confidence, ops.max(heads[ROOM_TABLE]))
    if outlines := locate_outlines(metadata):
        inside_mask = _test_outlines(ops, outlines, building, floor, x_m, y_m) * has_coordinates
        is_in_outline = ops.max(inside_mask)
        outline_room = ops.argmax(inside_mask) + len(schema.rooms)
        room = _select_by_mask(is_in_outline, outline_room, room)
    calibration = metadata.calibration
    radius_m = ops.maximum(spread_m * calibration.radius_factor, calibration.min_radius_m)
    return DecodedFix(
        status, building, floor, room, has_coordinates, x_m, y_m, radius_m, confidence
    )


def _select_by_mask(mask: Value, if_true: Value, if_false: Value) -> Value:
    return if_false + (if_true - if_false) * mask


def _to_rssi_index(ops: Ops, dbm: Value) -> Value:
    """Convert dBm to an index into RSSI tables. Readings of 0 dBm and above give 0, undetected."""
    return (dbm + (0.5 - UNDETECTED_DBM)) * ops.greater(0.0, dbm)


def _merge_aliases(ops: Ops, schema: Schema, rssi_index: Value) -> Value:
    """Reduce (scans, columns) to (scans, APs), by the maximum over each AP's names."""
    if len(schema.names) == len(schema.aps):
        return rssi_index
    columns = schema.ap_columns
    return ops.max(ops.gather(rssi_index, columns.ravel()), len(columns))


def _compute_status(ops: Ops, schema: Schema, rssi_index: Value, other_index: Value) -> Value:
    """Return each scan's `FixStatus`.

    Evidence is unexplained if its AP is not in the model, or to the extent that it exceeds the AP's
    peak. The largest such reading is ignored, because it may be a mobile hotspot.
    """
    evidence = ops.lookup(EVIDENCE, rssi_index)
    foreign = ops.lookup(EVIDENCE, other_index)
    peak_evidence = EVIDENCE[[ap.peak_dbm - UNDETECTED_DBM for ap in schema.aps]]
    explained = ops.minimum(evidence, peak_evidence[schema.column_ap_indexes])
    excess = evidence - explained
    unexplained = (
        ops.sum(excess) + ops.sum(foreign) - ops.maximum(ops.max(excess), ops.max(foreign))
    )
    is_off_site = ops.greater(unexplained, ops.sum(explained) * UNEXPLAINED_EVIDENCE_RATIO)
    has_enough_radios = _test_radio_count(ops, schema, ops.greater(evidence, 0.0))
    return ops.maximum(
        is_off_site * float(FixStatus.OFF_SITE),
        (has_enough_radios * -1 + 1) * float(FixStatus.TOO_FEW_RADIOS),
    )


def _test_radio_count(ops: Ops, schema: Schema, detected_mask: Value) -> Value:
    """Return 1 for each scan that detected enough distinct radios for a fix."""
    radios = schema.radio_numbers[schema.column_ap_indexes]
    if not needs_two_radios(radios):
        return ops.max(detected_mask)
    # The two maxima sum to radio_count + 1 if exactly one radio is detected, and to more otherwise.
    radio_count = float(radios.max())
    highest = ops.max(detected_mask * radios)
    highest_reversed = ops.max(detected_mask * (radio_count + 1 - radios))
    return ops.greater(highest + highest_reversed, radio_count + 1.5)


def needs_two_radios(radios: Array) -> bool:
    """Whether a fix requires two radios, given `Schema.radio_numbers`. Small sites need one."""
    return bool(radios.max() > _SMALL_SITE_MAX_RADIOS)


def _compute_position(
    ops: Ops, schema: Schema, heads: dict[str, Value], building: Value
) -> tuple[Value, Value, Value] | None:
    """Return x, y and their spread in metres, or None if the model has no location head.

    With a cell head, the position is the probability-weighted mean of the anchors in `building`.
    """
    if XY_HEAD in heads:
        axes_m = np.eye(2, dtype="f") * schema.extent_m
        x_m, y_m = (ops.sum(heads[XY_HEAD] * axis_m) for axis_m in axes_m)
        return x_m, y_m, x_m * 0 + schema.cell_m
    if CELL_TABLE not in heads:
        return None
    weight = ops.sharpen(heads[CELL_TABLE], SHARPNESS) + 1e-20
    if len(schema.buildings) > 1:
        weight = weight * _test_equal(ops, building, schema.cell_buildings) + 1e-30
    weight = weight / ops.sum(weight)
    anchors_x_m, anchors_y_m = schema.anchors_m.T
    x_m = ops.sum(weight * anchors_x_m)
    y_m = ops.sum(weight * anchors_y_m)
    dx_m = x_m - anchors_x_m
    dy_m = y_m - anchors_y_m
    variance_m2 = ops.sum(weight * (dx_m * dx_m + dy_m * dy_m)) + schema.cell_m**2 / 4
    return x_m, y_m, ops.sqrt(variance_m2)


def _test_equal(ops: Ops, index: Value, constants: Array) -> Value:
    """Return (scans, constants): 1 where the integer `index` equals the constant."""
    difference = index - constants.astype(np.float32)
    return ops.greater(0.25, difference * difference)


def build_room_table(schema: Schema) -> Array:
    """Return (rooms, 3): each room's `has_coordinates`, building index and floor index."""
    building_index = schema.get_index(BUILDING_TABLE)
    floor_index = schema.get_index(FLOOR_TABLE)
    rows = [
        (
            room.has_coordinates,
            building_index.get((room.building.lower(),), -1),
            floor_index.get((room.floor.lower(),), -1),
        )
        for room in schema.rooms
    ]
    return np.array(rows, np.float32)


def locate_outlines(metadata: ModelMetadata) -> list[IndexedOutline]:
    """Return the site file's rooms on the floors that the model knows.

    They are sorted by area, so that a room nested in a larger one takes precedence.
    """
    schema = metadata.schema
    if not schema.grid_cells:
        return []
    matches = [
        (room, building_index, floor_index)
        for site_floor in metadata.site.floors
        for floor_index, floor in enumerate(schema.floors)
        if floor.lower() == site_floor.floor.lower()
        for building_index, building in enumerate(schema.buildings)
        if site_floor.matches_floor(building, floor)
        for room in site_floor.rooms
    ]
    matches.sort(key=lambda match: match[0].area_m2)
    return [
        IndexedOutline(room.name, building, floor, np.array(room.polygon) - schema.origin_m)
        for room, building, floor in matches
    ]


def _test_outlines(
    ops: Ops, outlines: list[IndexedOutline], building: Value, floor: Value, x_m: Value, y_m: Value
) -> Value:
    """Return (scans, outlines): 1 where the outline contains the position, by winding number."""
    corner_count = max(len(outline.corners_m) for outline in outlines) + 1
    corners_m = np.array(
        [_pad_polygon(outline.corners_m, corner_count) for outline in outlines], np.float32
    )
    x0, y0 = corners_m[:, :-1].reshape(-1, 2).T
    x1, y1 = corners_m[:, 1:].reshape(-1, 2).T
    slope = (x1 - x0) / np.where(y1 == y0, np.float32(1), y1 - y0)
    crossing_sign = ops.greater(y1, y_m) - ops.greater(y0, y_m)
    is_left_of_edge = ops.greater((y_m - y0) * slope + x0, x_m)
    winding = ops.sum(crossing_sign * is_left_of_edge, len(outlines))
    building_mask = _test_equal(ops, building, np.array([outline.building for outline in outlines]))
    floor_mask = _test_equal(ops, floor, np.array([outline.floor for outline in outlines]))
    same_floor_mask = building_mask * floor_mask
    return ops.greater(winding * winding, 0.5) * same_floor_mask


def _pad_polygon(corners_m: Array, corner_count: int) -> Array:
    """Extend a polygon to `corner_count` corners by repeating its first corner."""
    return np.vstack([corners_m, *[corners_m[:1]] * (corner_count - len(corners_m))])
