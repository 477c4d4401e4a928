"""Deriving room labels from the site's outlines, for scoring."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from fedloc.model.inference import Predictions
from fedloc.model.room_index import RoomIndex
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey

Positions = TypeVar("Positions", Survey, Predictions)


def fill_missing_rooms(positions: Positions, site: Site) -> Positions:
    """Give each position with coordinates and no room the room of `site` that contains it."""
    room_index = RoomIndex(site)
    rooms = positions.room.copy()
    for index in np.flatnonzero((rooms == "") & ~np.isnan(positions.xy[:, 0])):
        x, y = positions.xy[index].tolist()
        room = room_index.find_room(positions.building[index], positions.floor[index], x, y)
        rooms[index] = room or ""
    return replace(positions, room=rooms)
