"""Changing a model's schema while keeping what it has learned.

All arithmetic here is exact, because devices must stay bit-identical to the coordinator.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Annotated, Any, TypeVar

import numpy as np

from fedloc.arrays import Array
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.network import TABLES, Layer
from fedloc.model.schema import (
    AP_TABLE,
    BUILDING_TABLE,
    CELL_TABLE,
    FLOOR_TABLE,
    MAX_ALIASES,
    ROOM_TABLE,
    TABLE_FIELDS,
    Ap,
    GridCell,
    OutdatedAp,
    Room,
    Schema,
    get_entry_key,
)
from fedloc.storage.serialization import Key

NO_ROOM = Room("", "", "", True)
_NEW_CLASS_LOGIT_PENALTY = np.float32(1.0)
"""A new class starts this far below the logit that it copies, so it never wins untrained."""
_MAX_COPY_DISTANCE = 3
"""A new grid cell copies an existing one within this Manhattan distance, in cells and floors."""
_BUILDING_DISTANCE = 100
_FIXED_POINT_SCALE = 2**20
Entry = TypeVar("Entry", Ap, Room, GridCell, str)


@dataclass(frozen=True)
class SchemaDelta:
    """Additions to and removals from a schema, as proposed by a device or the coordinator."""

    cell_m: Annotated[float, Key("cell_m")] = 0.0
    """Ignored if the schema already has a grid."""
    buildings: Annotated[tuple[str, ...], Key("buildings")] = ()
    floors: Annotated[tuple[str, ...], Key("floors")] = ()
    rooms: Annotated[tuple[Room, ...], Key("rooms")] = ()
    grid_cells: Annotated[tuple[GridCell, ...], Key("places")] = ()
    aps: Annotated[tuple[Ap, ...], Key("aps")] = ()
    """New APs, and known ones with a higher peak or more names."""
    missing: Annotated[tuple[str, ...], Key("silent")] = ()
    """From a device: known APs that it no longer detects where they are expected."""
    retired: Annotated[tuple[str, ...], Key("retired")] = ()
    """From the coordinator: APs to remove from the schema."""
    outdated: Annotated[tuple[str, ...], Key("outdated")] = ()
    """Those of `retired` whose readings in existing surveys are now invalid."""
    moved: Annotated[tuple[str, ...], Key("moved")] = ()
    """Those of `retired` that have moved, and will be added again."""

    def iter_entries(self) -> Iterator[tuple[str, Any]]:
        """Yield (table, entry) pairs. A grid cell follows the building and floor that it names."""
        for cell in self.grid_cells:
            yield BUILDING_TABLE, cell.building
            yield FLOOR_TABLE, cell.floor
        for table in (BUILDING_TABLE, FLOOR_TABLE, ROOM_TABLE, AP_TABLE, CELL_TABLE):
            for entry in getattr(self, TABLE_FIELDS[table]):
                yield table, entry


def merge_delta(schema: Schema, delta: SchemaDelta, model_version: int = 0) -> Schema:
    """Return `schema` with `delta` applied. `model_version` is the version before the change."""
    if delta == SchemaDelta():
        return schema
    # Grid cells that were surveyed before any room was named belong to NO_ROOM.
    needs_no_room = delta.rooms and schema.grid_cells and not schema.rooms
    cell_buildings = (cell.building for cell in delta.grid_cells)
    cell_floors = (cell.floor for cell in delta.grid_cells)
    merged = replace(
        schema,
        cell_m=schema.cell_m or delta.cell_m,
        aps=_merge_aps(schema, delta),
        buildings=_merge_entries(schema.buildings, delta.buildings, cell_buildings),
        floors=_merge_entries(schema.floors, delta.floors, cell_floors),
        rooms=_merge_entries(schema.rooms, (NO_ROOM,) if needs_no_room else (), delta.rooms),
        grid_cells=_merge_entries(schema.grid_cells, delta.grid_cells),
        outdated=_merge_outdated_aps(schema, delta, model_version),
    )
    return _centre_origin(merged) if merged.grid_cells and not schema.grid_cells else merged


def _merge_outdated_aps(
    schema: Schema, delta: SchemaDelta, model_version: int
) -> tuple[OutdatedAp, ...]:
    outdated_mask = schema.build_ap_mask(delta.outdated) & schema.build_ap_mask(delta.retired)
    outdated_aps = compress(schema.aps, outdated_mask)
    additions = (OutdatedAp(model_version, schema.get_plain_names(ap)) for ap in outdated_aps)
    latest_by_name = {ap.names[0]: ap for ap in (*schema.outdated, *additions)}
    return tuple(latest_by_name.values())


def _merge_aps(schema: Schema, delta: SchemaDelta) -> tuple[Ap, ...]:
    """Remove retired APs and add the delta's. APs that share a name become one entry."""
    aps = list(compress(schema.aps, ~schema.build_ap_mask(delta.retired)))
    indexes = {name.lower(): index for index, ap in enumerate(aps) for name in ap.names}
    for ap in delta.aps:
        index = next((indexes[key] for key in map(str.lower, ap.names) if key in indexes), None)
        if index is None:
            index = len(aps)
            aps.append(Ap(ap.name, ap.peak_dbm))
            indexes[ap.name.lower()] = index
        existing = aps[index]
        aliases = list(existing.aliases)
        for name in ap.names:
            if name.lower() not in indexes and len(aliases) < MAX_ALIASES:
                aliases.append(name)
                indexes[name.lower()] = index
        aps[index] = existing._replace(
            peak_dbm=max(existing.peak_dbm, ap.peak_dbm),
            aliases=tuple(aliases),
            band=existing.band or ap.band,
        )
    return tuple(aps)


def _merge_entries(*sources: Iterable[Entry]) -> tuple[Entry, ...]:
    """Concatenate `sources`, keeping the first entry for each key."""
    entries: dict[object, Entry] = {}
    for source in sources:
        for entry in source:
            entries.setdefault(get_entry_key(entry), entry)
    return tuple(entries.values())


def _centre_origin(schema: Schema) -> Schema:
    """Set `origin_m` and `extent_m` from the mean and standard deviation of the grid cells."""
    cells = schema.grid_cells
    mean_i = sum(cell.i for cell in cells) // len(cells)
    mean_j = sum(cell.j for cell in cells) // len(cells)
    square_sum = sum((cell.i - mean_i) ** 2 + (cell.j - mean_j) ** 2 for cell in cells)
    return replace(
        schema,
        origin_m=(round(mean_i * schema.cell_m), round(mean_j * schema.cell_m)),
        extent_m=(1 + math.isqrt(square_sum // (2 * len(cells)))) * schema.cell_m,
    )


def apply_delta(model: Model, delta: SchemaDelta) -> Model:
    """Return `model` with `delta` applied, or `model` itself if its schema would not change.

    New APs get zero weights and new classes low logits, so predictions barely change.
    """
    old = model.metadata
    schema = merge_delta(old.schema, delta, old.version)
    if schema == old.schema:
        return model
    new = replace(old, schema=schema, schema_version=old.schema_version + 1)
    weights = remap_weights(model.weights, old, new)
    for name, matrix in new.network.get_matrices(weights).items():
        if name in TABLES:
            _initialize_new_classes(matrix, schema, name, len(old.schema.get_table(name)))
    support = tuple(_remap_groups(np.array(old.trained_on.support), old, new).tolist())
    return Model(replace(new, trained_on=replace(old.trained_on, support=support)), weights)


def remap_weights(weights: Array, old: ModelMetadata, new: ModelMetadata) -> Array:
    """Map `weights`, or a change to them, from the layout of `old` to `new`. New weights are 0."""
    if old.schema == new.schema:
        return weights
    remapped = np.zeros(new.network.size, np.float32)
    sources = old.network.get_matrices(weights)
    targets = new.network.get_matrices(remapped)
    old_layers = {layer.name: layer for layer in old.network.layers}
    for layer in new.network.layers:
        if layer.name not in sources:
            continue
        rows = _map_input_rows(old_layers[layer.name], layer, old, new)
        columns = _map_units(layer.name, old, new)
        retained = sources[layer.name][rows[rows >= 0]][:, columns[columns >= 0]]
        targets[layer.name][np.ix_(rows >= 0, columns >= 0)] = retained
    return remapped


def _map_units(layer_name: str, old: ModelMetadata, new: ModelMetadata) -> Array:
    """Return the index in `old` of each unit of a layer of `new`, or -1."""
    if layer_name in TABLES:
        return new.schema.map_indexes_to(old.schema, layer_name)
    return np.arange(new.network.widths[layer_name])


def _map_input_rows(
    old_layer: Layer, new_layer: Layer, old: ModelMetadata, new: ModelMetadata
) -> Array:
    """Return the row in `old_layer`'s matrix of each row of `new_layer`'s, or -1."""
    offsets = {}
    row_count = 0
    for name in old_layer.inputs:
        offsets[name] = row_count
        row_count += old.network.widths[name]
    rows = []
    for name in new_layer.inputs:
        units = _map_units(name, old, new)
        rows.append(np.where(units < 0, -1, units + offsets.get(name, 0)))
    bias_row = np.full(1, row_count, np.intp)
    return np.concatenate([*rows, bias_row])


def _remap_groups(group_values: Array, old: ModelMetadata, new: ModelMetadata) -> Array:
    """Map a group vector from `old` to `new`. New parameter groups get 0."""
    if not len(group_values):
        return group_values
    padded_values = np.concatenate([group_values, np.zeros(1, group_values.dtype)])
    parts = [group_values[:1]]
    for table in TABLES:
        indexes = new.schema.map_indexes_to(old.schema, table)
        parts.append(padded_values[np.where(indexes < 0, -1, indexes + old.group_offsets[table])])
    return np.concatenate(parts)


def _initialize_new_classes(matrix: Array, schema: Schema, table: str, old_count: int) -> None:
    """Fill the columns of a head's `matrix` from `old_count` on.

    A new class copies the mean of the old classes, or a grid cell its nearest neighbour.
    """
    if old_count:
        scaled = matrix[:, :old_count] * np.float32(_FIXED_POINT_SCALE)
        exact_sums = np.rint(scaled).astype(np.int64).sum(axis=1)
        matrix[:, old_count:] = (exact_sums // old_count / _FIXED_POINT_SCALE)[:, None]
    if old_count and table == CELL_TABLE:
        cells = np.array([(cell.i, cell.j) for cell in schema.grid_cells], np.int64)
        buildings = schema.cell_buildings * _BUILDING_DISTANCE
        cells = np.column_stack([cells, buildings, schema.cell_floors])
        for index in range(old_count, len(cells)):
            distances = np.abs(cells[:old_count] - cells[index]).sum(axis=1)
            if distances.min() <= _MAX_COPY_DISTANCE:
                matrix[:, index] = matrix[:, distances.argmin()]
    matrix[-1, max(old_count, 1) :] -= _NEW_CLASS_LOGIT_PENALTY
