"""Decides which of the devices' proposals become entries of the schema."""

from collections.abc import Sequence
from statistics import median_low
from typing import Any

import numpy as np

from fedloc.errors import ProtocolError
from fedloc.model.metadata import MAX_MODEL_BYTES, ModelMetadata
from fedloc.model.network import TABLES
from fedloc.model.schema import (
    AP_TABLE,
    BUILDING_TABLE,
    CELL_TABLE,
    FLOOR_TABLE,
    MAX_TABLE_SIZES,
    ROOM_TABLE,
    EntryKey,
    GridCell,
    Schema,
    get_entry_key,
)
from fedloc.model.schema_delta import SchemaDelta
from fedloc.storage.serialization import to_json
from fedloc.surveys.scan import normalize_ap_name, parse_label
from fedloc_coordinator.rounds.server_survey import SERVER_DEVICE
from fedloc_coordinator.strategy.base import ClientUpdate, State

_MAX_BUILDING_RADIUS_M = 1000.0
_MAX_SITE_RADIUS_M = 50_000.0
_MIN_CELL_M = 0.1
_MAX_CELL_M = 1000
_ENTRY_COSTS = dict.fromkeys(TABLES, 1) | {BUILDING_TABLE: 50, FLOOR_TABLE: 50}
"""Charged to a device's quota. A schema holds few floors and buildings, and never retires one."""
_MAX_MODEL_FRACTION = 0.9
_WEIGHT_BYTES = 4
_MAX_LAYERS_PER_ENTRY = 3
"""An entry adds weights to its own layer, and to the layers that take its output."""
_MAX_DELTA_JSON_BYTES = 1_000_000
_MAX_SCHEMA_JSON_BYTES = 8_000_000
"""Half of what the readers of a patch and of a model accept."""

_Entries = dict[str, dict[EntryKey, Any]]
"""Schema entries by table and key."""


def validate_proposal(proposal: SchemaDelta, schema: Schema) -> None:
    """Raise ProtocolError unless each name in `proposal` is spelled as a survey would have it.

    In any other spelling, a model could not report the label or match the AP with a scan. The AP
    names in `schema` are exempt, as an older model keeps its own spellings.
    """
    labels = {*proposal.buildings, *proposal.floors}
    labels |= {label for room in proposal.rooms for label in (room.building, room.floor)}
    labels |= {label for cell in proposal.grid_cells for label in (cell.building, cell.floor)}
    spellings = [(label, parse_label(label)) for label in sorted(labels)]
    new_ap_names = (
        name for ap in proposal.aps for name in ap.names if schema.find_column(name) < 0
    )
    spellings += [(name, normalize_ap_name(name)) for name in new_ap_names]
    for name, normalized in spellings:
        if name != normalized:
            raise ProtocolError(f"it proposes {name!r}, which must be written as {normalized!r}")


class SchemaAdmission:
    """Merges the proposals of a round into one schema delta.

    One device's proposal is enough to add an entry, as much of a site has only one device.
    Each device may add `quota` entries, and regains one with every published round.
    """

    state_key = "Admission"

    def __init__(self, quota: int) -> None:
        self.state: State = {}
        self._quota = quota
        self._proposers: dict[tuple[str, EntryKey], str] = {}

    def admit_proposals(
        self, updates: Sequence[ClientUpdate], metadata: ModelMetadata
    ) -> SchemaDelta:
        schema = metadata.schema
        admitted: _Entries = {table: {} for table in TABLES}
        capacity = _compute_entry_capacity(metadata)
        entry_filter = _EntryFilter(metadata, admitted)
        remaining_bytes = min(
            _MAX_SCHEMA_JSON_BYTES - len(schema.digested_json), _MAX_DELTA_JSON_BYTES
        )
        self._proposers = {}
        for update in updates:
            remaining_quota = self._quota - self.state.get("spent", {}).get(update.device, 0)
            if update.device == SERVER_DEVICE:
                remaining_quota = capacity
            for table, entry in update.proposal.iter_entries():
                key = get_entry_key(entry)
                if key in admitted[table] or not entry_filter.is_valid(table, entry):
                    continue
                entry_bytes = len(to_json(entry))
                if entry_bytes > remaining_bytes:
                    continue
                if table == AP_TABLE and schema.find_ap_index(entry) is not None:
                    admitted[table][key] = entry  # a known AP with a higher peak or more names
                    remaining_bytes -= entry_bytes
                elif key not in schema.get_index(table) and remaining_quota >= _ENTRY_COSTS[table]:
                    table_size = _count_entries(schema, table) + len(admitted[table])
                    if table_size < MAX_TABLE_SIZES[table] and len(self._proposers) < capacity:
                        admitted[table][key] = entry
                        self._proposers[table, key] = update.device
                        remaining_quota -= _ENTRY_COSTS[table]
                        remaining_bytes -= entry_bytes
        return SchemaDelta(
            cell_m=0.0 if schema.cell_m else _select_cell_size_m(updates),
            aps=tuple(sorted(admitted[AP_TABLE].values())),
            buildings=tuple(sorted(admitted[BUILDING_TABLE].values())),
            floors=tuple(sorted(admitted[FLOOR_TABLE].values())),
            rooms=tuple(sorted(admitted[ROOM_TABLE].values())),
            grid_cells=tuple(sorted(admitted[CELL_TABLE].values())),
        )

    def charge_quotas(self, schema: Schema) -> None:
        """Charge each device for its admitted entries that are in the published `schema`."""
        spent = {
            device: cost - 1 for device, cost in self.state.get("spent", {}).items() if cost > 1
        }
        for (table, key), device in self._proposers.items():
            if key in schema.get_index(table):
                spent[device] = spent.get(device, 0) + _ENTRY_COSTS[table]
        self.state["spent"] = spent


def _count_entries(schema: Schema, table: str) -> int:
    """Return the size of `table`, counting the `NO_ROOM` entry that comes with the first room."""
    return max(len(schema.get_table(table)), 1 if table == ROOM_TABLE else 0)


def _select_cell_size_m(updates: Sequence[ClientUpdate]) -> float:
    sizes_m = [update.proposal.cell_m for update in updates]
    valid_sizes_m = [size_m for size_m in sizes_m if _MIN_CELL_M <= size_m <= _MAX_CELL_M]
    return median_low(valid_sizes_m) if valid_sizes_m else 0.0


def _compute_entry_capacity(metadata: ModelMetadata) -> int:
    """Return how many more entries keep the weights within their fraction of a model file."""
    max_width = max(layer.units for layer in metadata.network.layers if layer.activation == "relu")
    remaining_weight_count = int(
        _MAX_MODEL_FRACTION * MAX_MODEL_BYTES / _WEIGHT_BYTES - metadata.network.size
    )
    return remaining_weight_count // (_MAX_LAYERS_PER_ENTRY * max_width + 1)


class _EntryFilter:
    """Validates an entry against the schema, and against the entries `admitted` so far."""

    def __init__(self, metadata: ModelMetadata, admitted: _Entries) -> None:
        self._schema = metadata.schema
        self._site = metadata.site
        self._admitted = admitted
        cells_by_building: dict[str, list[tuple[int, int]]] = {}
        for cell in self._schema.grid_cells:
            cells_by_building.setdefault(cell.building.lower(), []).append((cell.i, cell.j))
        self._building_centres = {
            building: np.median(cells, axis=0) for building, cells in cells_by_building.items()
        }

    def is_valid(self, table: str, entry: Any) -> bool:
        if table == CELL_TABLE:
            return (
                self._has_label(BUILDING_TABLE, entry.building)
                and self._has_label(FLOOR_TABLE, entry.floor)
                and self._is_in_range(entry)
            )
        return table != AP_TABLE or not any(map(self._site.is_ap_denied, entry.names))

    def _has_label(self, table: str, label: str) -> bool:
        key = get_entry_key(label)
        return key in self._schema.get_index(table) or key in self._admitted[table]

    def _is_in_range(self, cell: GridCell) -> bool:
        """Return whether `cell` is near its building. A mistyped one would bias every fix."""
        schema = self._schema
        position = np.array([cell.i, cell.j])
        if schema.grid_cells:
            origin_distance_m = np.abs(position * schema.cell_m - schema.origin_m).max()
            if origin_distance_m > _MAX_SITE_RADIUS_M:
                return False
        centre = self._building_centres.get(cell.building.lower(), position)
        distance_m = np.abs(position - centre).max() * schema.cell_m
        return bool(schema.cell_m and distance_m <= _MAX_BUILDING_RADIUS_M + schema.extent_m)
