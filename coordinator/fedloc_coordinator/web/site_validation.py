"""Validation of an edited site, which is stricter than that of a site file.

Only new labels and outlines are validated, so that any site that loads can also be edited.
"""

from fedloc.errors import FedlocError
from fedloc.surveys.outlines import is_self_intersecting
from fedloc.surveys.site import RoomOutline, Site

_MIN_AREA_M2 = 1e-6


def validate_edit(old_site: Site, new_site: Site) -> None:
    """Raise FedlocError if `new_site` adds a blank label or room name, or an invalid outline."""
    old_labels = {floor.floor for floor in old_site.floors}
    old_names = {room.name for floor in old_site.floors for room in floor.rooms}
    old_polygons = {room.polygon for floor in old_site.floors for room in floor.rooms}
    for floor in new_site.floors:
        # An empty label is valid: it matches the surveys that name no floor.
        if floor.floor and floor.floor not in old_labels and _is_blank(floor.floor):
            raise FedlocError(f"The floor label {floor.floor!r} is blank. Use one such as 2 or B1.")
        for room in floor.rooms:
            if room.name not in old_names and _is_blank(room.name):
                raise FedlocError(f"A room on floor {floor.floor!r} has a blank name. Name it.")
            if room.polygon not in old_polygons:
                _validate_outline(room, floor.floor)


def _is_blank(text: str) -> bool:
    return not any(character.isprintable() and not character.isspace() for character in text)


def _validate_outline(room: RoomOutline, floor_label: str) -> None:
    subject = f"The outline of {room.name!r} on floor {floor_label!r}"
    if is_self_intersecting(room.polygon):
        raise FedlocError(f"{subject} crosses itself. Draw its corners in order along the walls.")
    if room.area_m2 < _MIN_AREA_M2:
        raise FedlocError(f"{subject} encloses no area. Draw it again.")
