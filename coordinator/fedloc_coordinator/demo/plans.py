"""SVG floor plans for the synthetic site, drawn from its rooms."""

from dataclasses import replace

import numpy as np

from fedloc.surveys.site import Floor, FloorPlan, Site, to_data_url

_MARGIN_M = 0.5
_DOOR_WIDTH_M = 1.2
_DOOR_OFFSET_M = 1.0
_PIXELS_PER_M = 20


def add_floor_plans(site: Site) -> Site:
    floors = tuple(replace(floor, plan=_draw_plan(floor)) for floor in site.floors)
    return replace(site, floors=floors)


def _draw_plan(floor: Floor) -> FloorPlan:
    """Draw each room as a rectangle, with a door in each interior wall."""
    corners = np.array([room.polygon for room in floor.rooms])  # (rooms, 4, 2)
    left, bottom = corners.min(axis=(0, 1))
    right, top = corners.max(axis=(0, 1))
    door_m = _DOOR_WIDTH_M
    door_arc = f"a{door_m} {door_m} 0 0 0"
    wall_path = ""
    door_path = ""
    for (x, y), (x_end, y_end) in zip(corners.min(axis=1), corners.max(axis=1), strict=True):
        if y > bottom:
            wall_path += f"M{x} {y}h{_DOOR_OFFSET_M}m{door_m} 0H{x_end}"
            door_path += f"M{x + _DOOR_OFFSET_M} {y}v{door_m}{door_arc} {door_m} {-door_m}"
        if x > left:
            wall_path += f"M{x} {y_end}v{-_DOOR_OFFSET_M}m0 {-door_m}V{y}"
            door_path += f"M{x} {y_end - _DOOR_OFFSET_M}h{door_m}{door_arc} {-door_m} {-door_m}"
    width_m = right - left + 2 * _MARGIN_M
    height_m = top - bottom + 2 * _MARGIN_M
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" '
        f'width="{_PIXELS_PER_M * width_m}" height="{_PIXELS_PER_M * height_m}" '
        f'viewBox="{left - _MARGIN_M} {-top - _MARGIN_M} {width_m} {height_m}">'
        '<g transform="scale(1 -1)" fill="none" stroke="#4a5865">'
        f'<path d="M{left} {bottom}H{right}V{top}H{left}z" fill="#fff" stroke-width=".36"/>'
        f'<path d="{wall_path}" stroke-width=".16"/>'
        f'<path d="{door_path}" stroke-width=".04"/></g></svg>'
    )
    origin = (float(left - _MARGIN_M), float(bottom - _MARGIN_M))
    return FloorPlan(to_data_url(svg.encode(), "The drawing"), float(width_m), origin)
