"""For each area, how much of its signal is surveyed, learned or missing. This is worked out from
the model alone, so it needs no device to say where it has been."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from fedloc.arrays import Array, find_unique_rows
from fedloc.model.grid import to_cell_indexes
from fedloc.model.model import Model
from fedloc.storage.serialization import Key
from fedloc.upkeep.pseudo_labels import area_head, footprints

AREA_CELLS = 3
"""An area is a square of this many cells, or a room that has no coordinates."""
_MOST_MISSING = 0.6
"""With half of the APs gone, fixes are still of use, and new APs can still be placed."""
_THIN_SPOTS = 1.0


@dataclass(frozen=True)
class Area:
    building: Annotated[str, Key("building")]
    floor: Annotated[str, Key("floor")]
    room: Annotated[str, Key("room")]
    x: Annotated[float | None, Key("x")]
    y: Annotated[float | None, Key("y")]
    """Its middle."""
    surveyed: Annotated[float, Key("surveyed")]
    learned: Annotated[float, Key("learned")]
    missing: Annotated[float, Key("missing")]
    """Shares of its signal."""
    state: Annotated[Literal["surveyed", "thin", "survey_again"], Key("state")]


def areas(model: Model) -> list[Area]:
    metadata, schema, head = model.metadata, model.metadata.schema, area_head(model.metadata)
    if not (head and schema.aps):
        return []
    if head == "places":
        size_m = AREA_CELLS * schema.cell_m
        xy = (to_cell_indexes(schema.anchors_m + np.array(schema.origin_m), size_m) + 0.5) * size_m
        labels = [(place.building, place.floor, "") for place in schema.grid_cells]
    else:
        xy, labels = np.zeros((len(schema.rooms), 2)), [room[:3] for room in schema.rooms]
    first, area = find_unique_rows(*np.array(labels, object).T, *xy.T)
    signal = np.array([np.bincount(area, kind) for kind in _signal(model)])
    shares = (signal / (signal.sum(axis=0) + 1e-12)).round(2).T.tolist()
    spots = np.bincount(area, metadata.support[metadata.get_group_slice(head)]) + _THIN_SPOTS * (
        head == "rooms"
    )
    found = []
    for row, (surveyed, learned, missing), known in zip(first, shares, spots, strict=True):
        x, y = xy[row].round(1).tolist() if head == "places" else (None, None)
        state: Literal["surveyed", "thin", "survey_again"] = (
            "survey_again"
            if missing > _MOST_MISSING
            else "thin"
            if known < _THIN_SPOTS
            else "surveyed"
        )
        building, floor, room = labels[row]
        found.append(Area(building, floor, room, x, y, surveyed, learned, missing, state))
    return found


def _signal(model: Model) -> Array:
    """(3, places or rooms): the signal of surveyed, learned and silent APs."""
    metadata, schema = model.metadata, model.metadata.schema
    units = metadata.network.widths[area_head(metadata)]
    silent = schema.build_ap_mask(metadata.trained_on.missing_aps)
    learned = schema.build_ap_mask(metadata.trained_on.learned_aps) & ~silent
    if not (silent.any() or learned.any()):
        return np.outer([1, 0, 0], np.ones(units))
    kinds = np.array([~(silent | learned), learned, silent]) * metadata.features.transform(
        schema.effective_peaks_dbm
    )
    return np.asarray(
        sum(kinds[:, aps] @ np.sqrt(footprint) for aps, footprint in footprints(model))
    )
