"""The map data that the survey page and the console share."""

from typing import Any

from fedloc.model.metadata import ModelMetadata
from fedloc.model.schema import Schema
from fedloc.surveys.site import Site


def describe_floors(site: Site, metadata: ModelMetadata | None) -> dict[str, Any]:
    """Return the JSON for a map: `site`, and the model's grid cells and surveyed floors."""
    schema = metadata.schema if metadata else Schema()
    anchors_m = (schema.anchors_m.astype(float) + schema.origin_m).round(1).tolist()
    grid_cells = [
        [cell.building, *anchor_m, cell.floor]
        for cell, anchor_m in zip(schema.grid_cells, anchors_m, strict=True)
    ]
    floors = [(building, floor) for building in schema.buildings for floor in schema.floors]
    if schema.grid_cells:
        surveyed_floors = {(cell.building, cell.floor) for cell in schema.grid_cells}
        floors = [floor for floor in floors if floor in surveyed_floors]
    return {"site": site, "places": grid_cells, "levels": floors, "cell_m": schema.cell_m}
