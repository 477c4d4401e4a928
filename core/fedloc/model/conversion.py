"""Parsing stored metadata, and converting models whose grid cells span all floors.

Format 1 had one output class for a grid cell on all floors. Release 0.2.0 rewrote such models as
format 2 with `"by_floor": false`. Conversion copies each class once for each floor. The copies
split its probability equally, so positions and radii do not change.

Weights are only copied, and the result depends only on what the digest covers. A device and its
coordinator therefore get bit-identical models on any CPU.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedloc.arrays import Array
from fedloc.model.metadata import MAX_MODEL_BYTES, MODEL_FORMAT, ModelMetadata
from fedloc.model.schema import AP_TABLE, CELL_TABLE, FLOOR_TABLE, MAX_TABLE_SIZES, ROOM_TABLE
from fedloc.storage.formats import migrate_document
from fedloc.storage.serialization import from_plain, parse_json, to_json

_MAX_WEIGHT_COUNT = MAX_MODEL_BYTES // 8
"""Half of a model file, which leaves space for its metadata, its graph and new APs."""


@dataclass(frozen=True)
class ParsedMetadata:
    stored: ModelMetadata
    """Describes the weights as they are stored."""
    current: ModelMetadata
    """Describes the weights after `convert_weights`. It is `stored` if no conversion is needed."""

    @property
    def needs_conversion(self) -> bool:
        return self.current is not self.stored


def parse_metadata(text: bytes) -> ParsedMetadata:
    """Parse a model's JSON in any released format. Raises InvalidDataError."""
    document = migrate_document(MODEL_FORMAT, parse_json(text))
    schema = document.get("schema")
    spans_floors = isinstance(schema, dict) and schema.get("by_floor") is False
    if spans_floors:
        del document["schema"]["by_floor"]
    stored = from_plain(ModelMetadata, document, strict=False)
    current = _convert_metadata(stored) if spans_floors else stored
    current.validate()
    return ParsedMetadata(stored, current)


def convert_weights(metadata: ParsedMetadata, weights: Array) -> Array:
    """Map `weights`, or a change to them, from `metadata.stored` to `metadata.current`."""
    converted = np.zeros(metadata.current.network.size, np.float32)
    targets = metadata.current.network.get_matrices(converted)
    for name, source in metadata.stored.network.get_matrices(weights).items():
        target = targets[name]
        columns = np.repeat(source, target.shape[1] // source.shape[1], axis=1)
        # A floor head that conversion added is the last input of a layer, with zero weights.
        target[: len(columns) - 1] = columns[:-1]
        target[-1] = columns[-1]
    return converted


def compute_original_digest(stored: ModelMetadata, weights: Array) -> str:
    """Return the digest that releases up to 0.2.0 gave the unconverted model."""
    fields = stored.schema.get_digest_fields()
    fields[CELL_TABLE] = [cell[:5] for cell in fields[CELL_TABLE]]
    fields[AP_TABLE] = [
        (name, peak_dbm, aliases, band) if aliases or band else (name, peak_dbm)
        for name, peak_dbm, aliases, band in fields[AP_TABLE]
    ]
    return stored.compute_digest(to_json(fields), weights)


def _convert_metadata(stored: ModelMetadata) -> ModelMetadata:
    stored.check_support()
    schema = stored.schema
    if not schema.grid_cells:
        return replace(stored)
    floors = schema.floors or ("",)
    copied_floors = floors[: _count_copies(stored, len(floors))]
    grid_cells = tuple(
        cell._replace(floor=floor) for cell in schema.grid_cells for floor in copied_floors
    )
    support = _convert_support(stored, len(copied_floors))
    return replace(
        stored,
        schema=replace(schema, floors=floors, grid_cells=grid_cells),
        trained_on=replace(stored.trained_on, support=support),
    )


def _count_copies(stored: ModelMetadata, floor_count: int) -> int:
    """Return how many floors get a copy of each cell: all, unless that exceeds a size limit.

    Fixes are the same for any count. Devices propose the cells of the other floors.
    """
    network = stored.network
    cell_count = len(stored.schema.grid_cells)
    copy_count = min(floor_count, MAX_TABLE_SIZES[CELL_TABLE] // cell_count)
    if CELL_TABLE in network.widths:
        head_size = (network.get_fan_in(network.layers[-1]) + 1) * cell_count
        copy_count = min(copy_count, 1 + (_MAX_WEIGHT_COUNT - network.size) // head_size)
    return max(copy_count, 1)


def _convert_support(stored: ModelMetadata, copy_count: int) -> tuple[float, ...]:
    """Split each cell's support among its copies, in proportion to the support of their floors."""
    support = stored.trained_on.support
    if not support:
        return ()
    floor_support = support[stored.get_group_slice(FLOOR_TABLE)] or support[:1]
    total = math.fsum(floor_support) or 1.0
    cell_support = (
        round(cell * floor / total, 2)
        for cell in support[stored.get_group_slice(CELL_TABLE)]
        for floor in floor_support[:copy_count]
    )
    return (
        *support[: stored.group_offsets[FLOOR_TABLE]],
        *floor_support,
        *support[stored.get_group_slice(ROOM_TABLE)],
        *cell_support,
    )
