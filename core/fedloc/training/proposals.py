"""Proposing schema changes from a survey."""

from functools import cached_property
from itertools import compress

import numpy as np

from fedloc.arrays import Array, find_unique_rows
from fedloc.model.grid import choose_cell_m, find_grid_cells, to_cell_indexes
from fedloc.model.metadata import ModelMetadata
from fedloc.model.schema import (
    ANCHOR_STEPS,
    BUILDING_TABLE,
    CELL_TABLE,
    DEFAULT_CELL_M,
    FLOOR_TABLE,
    MAX_ALIASES,
    ROOM_TABLE,
    UNKNOWN_PEAK_DBM,
    Ap,
    GridCell,
    Room,
    Schema,
    get_entry_key,
    quantize_peak_dbm,
)
from fedloc.model.schema_delta import NO_ROOM, Entry, SchemaDelta
from fedloc.radio_map.stability import ApHistory, ap_history
from fedloc.surveys.survey import Survey
from fedloc.training.presets import PRESETS

_PEAK_MARGIN_DB = 3
"""A known peak is raised only if a reading exceeds it by more than this."""
_WITHHELD_PEAK_MARGIN_DB = 10
"""The same margin for replacing a known peak by `UNKNOWN_PEAK_DBM`."""
_SUFFICIENT_PEAK_DBM = -35
"""A peak near this was measured next to the AP, and is not raised further."""
_MIN_PRIVATE_LOCATIONS = 8
"""The peaks of a survey with fewer locations would approximate one of its scans."""


class SchemaProposer:
    """Builds schema deltas from one survey of labelled scans, and caches its analysis.

    Devices set `private`. Their proposals reach the whole fleet, so they contain no exact reading,
    and no position finer than a grid cell.
    """

    def __init__(self, survey: Survey, private: bool = False) -> None:
        self._survey = survey
        self._is_private = private
        self._ap_groups: list[list[int]] | None = None
        self._cells_by_size: dict[float, list[GridCell]] = {}

    @cached_property
    def history(self) -> ApHistory:
        return ap_history(self._survey)

    @cached_property
    def cell_m(self) -> float:
        return choose_cell_m(self._survey)

    @cached_property
    def _labels(self) -> list[Room]:
        """Each distinct combination of building, floor, room and `has_coordinates`."""
        survey = self._survey
        columns = (survey.building, survey.floor, survey.room, survey.has_coordinates)
        first_scans = find_unique_rows(*columns)[0]
        return list(map(Room, *(column[first_scans].tolist() for column in columns)))

    def propose(self, metadata: ModelMetadata) -> SchemaDelta:
        """Return what the schema lacks. If it has no grid, propose a cell size instead of cells."""
        schema = metadata.schema
        labels = self._labels
        rooms = [room for room in labels if room.name]
        if (rooms or schema.rooms) and len(rooms) < len(labels):
            rooms.insert(0, NO_ROOM)
        buildings = [label.building for label in labels if label.building or label.has_coordinates]
        floors = [label.floor for label in labels if label.floor or label.has_coordinates]
        return SchemaDelta(
            cell_m=0.0 if schema.cell_m else metadata.site.cell_m or self.cell_m,
            buildings=_select_new_entries(schema, BUILDING_TABLE, buildings),
            floors=_select_new_entries(schema, FLOOR_TABLE, floors),
            rooms=_select_new_entries(schema, ROOM_TABLE, rooms),
            grid_cells=_select_new_entries(schema, CELL_TABLE, self._get_grid_cells(schema)),
            aps=self._propose_aps(metadata),
            missing=self._find_missing_aps(schema),
        )

    def _get_grid_cells(self, schema: Schema) -> list[GridCell]:
        if not schema.cell_m:
            return []
        if schema.cell_m not in self._cells_by_size:
            cells = find_grid_cells(self._survey, schema)
            if self._is_private:
                centre = ANCHOR_STEPS // 2
                cells = [cell._replace(u=centre, v=centre) for cell in cells]
            self._cells_by_size[schema.cell_m] = cells
        return self._cells_by_size[schema.cell_m]

    def _find_missing_aps(self, schema: Schema) -> tuple[str, ...]:
        """Return the known APs that have disappeared, unless an alias is still detected."""
        names = self._survey.aps
        missing_mask = schema.build_ap_mask(compress(names, self.history.gone))
        active_names = compress(names, self.history.lasting & ~self.history.gone)
        missing_mask &= ~schema.build_ap_mask(active_names)
        return tuple(ap.name for ap in compress(schema.aps, missing_mask))

    def _propose_aps(self, metadata: ModelMetadata) -> tuple[Ap, ...]:
        if self._ap_groups is None:
            self._ap_groups = PRESETS[metadata.preset].choose_aps(self._survey, self.history)
        proposals = (self._propose_ap(metadata, group) for group in self._ap_groups)
        return tuple(sorted(ap for ap in proposals if ap))

    def _propose_ap(self, metadata: ModelMetadata, group: list[int]) -> Ap | None:
        """Return an entry for the survey APs `group`, unless it is denied or adds nothing."""
        schema = metadata.schema
        group_names = (self._survey.aps[index] for index in group)
        names = [name for name in group_names if not metadata.site.is_ap_denied(name)]
        if not names:
            return None
        peak_dbm = int(self.history.peak_dbm[group].max())
        reported_dbm = self._get_reported_peak_dbm(peak_dbm, group[0])
        ap = Ap(names[0], reported_dbm, tuple(names[1:]), self._survey.bands.get(names[0], 0))
        index = schema.find_ap_index(ap)
        if index is None:
            return ap
        ap = schema.with_stored_names(ap)
        existing = schema.aps[index]
        is_withheld = reported_dbm == UNKNOWN_PEAK_DBM
        margin_db = _WITHHELD_PEAK_MARGIN_DB if is_withheld else _PEAK_MARGIN_DB
        if min(peak_dbm, reported_dbm, _SUFFICIENT_PEAK_DBM) > existing.peak_dbm + margin_db:
            return ap
        if _has_new_band_or_alias(ap, existing, schema):
            return ap._replace(peak_dbm=existing.peak_dbm)
        return None

    def _get_reported_peak_dbm(self, peak_dbm: int, ap_index: int) -> int:
        if not self._is_private:
            return peak_dbm
        if self._location_counts[ap_index] < _MIN_PRIVATE_LOCATIONS:
            return UNKNOWN_PEAK_DBM
        return quantize_peak_dbm(peak_dbm)

    @cached_property
    def _location_counts(self) -> Array:
        """(survey APs,): the number of grid cells and rooms in which each AP was detected."""
        survey = self._survey
        cells = to_cell_indexes(survey.xy, DEFAULT_CELL_M)
        location_ids = find_unique_rows(survey.building, survey.floor, survey.room, *cells.T)[1]
        pairs = np.unique(
            survey.ap.astype(np.int64) * len(survey) + location_ids[survey.reading_scan_index]
        )
        return np.bincount((pairs // len(survey)).astype(np.intp), minlength=len(survey.aps))


def _has_new_band_or_alias(ap: Ap, existing: Ap, schema: Schema) -> bool:
    if ap.band and not existing.band:
        return True
    has_new_name = any(schema.find_column(name) < 0 for name in ap.names)
    return has_new_name and len(existing.aliases) < MAX_ALIASES


def _select_new_entries(schema: Schema, table: str, entries: list[Entry]) -> tuple[Entry, ...]:
    index = schema.get_index(table)
    return tuple(entry for entry in dict.fromkeys(entries) if get_entry_key(entry) not in index)
