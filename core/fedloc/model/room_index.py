"""Finding the room outline that contains a point. decoding.py does the same inside the model."""

from itertools import pairwise
from typing import NamedTuple

from fedloc.surveys.site import RoomOutline, Site


class _BoundedOutline(NamedTuple):
    min_x: float
    max_x: float
    min_y: float
    max_y: float
    outline: RoomOutline


class RoomIndex:
    """The outlines of `site` by floor, each with its bounding box."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self._floors: dict[tuple[str, str], list[_BoundedOutline]] = {}

    def find_room(self, building: str, floor: str, x: float, y: float) -> str | None:
        """Return the name of the smallest outline on that floor that contains (`x`, `y`)."""
        if (building, floor) not in self._floors:
            self._floors[building, floor] = self._index_floor(building, floor)
        for min_x, max_x, min_y, max_y, outline in self._floors[building, floor]:
            if min_x <= x <= max_x and min_y <= y <= max_y and _contains_point(outline, x, y):
                return outline.name
        return None

    def _index_floor(self, building: str, floor: str) -> list[_BoundedOutline]:
        outlines = [
            outline
            for site_floor in self.site.floors
            if site_floor.matches_floor(building, floor)
            for outline in site_floor.rooms
        ]
        bounded_outlines = []
        for outline in sorted(outlines, key=lambda outline: outline.area_m2):
            xs, ys = zip(*outline.polygon, strict=True)
            bounded_outlines.append(_BoundedOutline(min(xs), max(xs), min(ys), max(ys), outline))
        return bounded_outlines


def _contains_point(outline: RoomOutline, x: float, y: float) -> bool:
    """Whether the winding number of `outline` around the point is nonzero."""
    winding_number = 0
    for (x0, y0), (x1, y1) in pairwise((*outline.polygon, outline.polygon[0])):
        if (y0 > y) != (y1 > y) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0):
            winding_number += 1 if y1 > y else -1
    return winding_number != 0
