"""The waypoints of a walk that is surveyed from the page, and the positions that they imply.

Every time here is walk time: the device's clock plus `Walk.clock_offset_s`. The offset changes
at a reboot, so that stored times stay valid.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from fedloc.storage.serialization import Key
from fedloc.surveys.site import Point
from fedloc_edge.surveying.clock import Timestamp
from fedloc_edge.surveying.live import interpolate_positions

MAX_LEG_S = 120.0
"""A longer leg has no constant speed, so its scans are not labelled."""


@dataclass(frozen=True)
class Waypoint:
    id: Annotated[str, Key("id")]
    point: Annotated[Point, Key("point")]
    time_s: Annotated[float, Key("time_s")]
    plan_revision: Annotated[int, Key("plan_revision")]
    """Identifies the floor plan on which `point` was tapped."""


@dataclass(frozen=True)
class Walk:
    waypoints: Annotated[tuple[Waypoint, ...], Key("waypoints")]
    """At least one, in order of time."""
    clock_id: Annotated[str, Key("clock_id")]
    clock_offset_s: Annotated[float, Key("clock_offset_s")] = 0.0
    end_s: Annotated[float | None, Key("end_s")] = None
    """When the surveyor finished, if the walk still lacks the position of that moment."""

    @property
    def id(self) -> str:
        return self.waypoints[0].id

    @property
    def last_waypoint(self) -> Waypoint:
        return self.waypoints[-1]

    def convert_time(self, timestamp: Timestamp) -> float | None:
        """Return `timestamp` in walk time, or None if it is from another clock."""
        if timestamp.clock_id != self.clock_id:
            return None
        return timestamp.time_s + self.clock_offset_s

    def with_clock(self, timestamp: Timestamp, walk_time_s: float) -> "Walk":
        """Switch to the clock of `timestamp`, which is the same moment as `walk_time_s`."""
        offset_s = walk_time_s - timestamp.time_s
        return replace(self, clock_id=timestamp.clock_id, clock_offset_s=offset_s)

    def with_waypoint(self, waypoint: Waypoint) -> "Walk":
        # The page estimates the device's clock, so two quick taps may have inverted times.
        time_s = max(waypoint.time_s, self.last_waypoint.time_s)
        return replace(self, waypoints=(*self.waypoints, replace(waypoint, time_s=time_s)))

    def with_last_waypoint_moved(self, point: Point, plan_revision: int) -> "Walk":
        moved = replace(self.last_waypoint, point=point, plan_revision=plan_revision)
        return replace(self, waypoints=(*self.waypoints[:-1], moved))

    def without_last_waypoint(self) -> "Walk":
        return replace(self, waypoints=self.waypoints[:-1], end_s=None)

    def count_pending_scans(self, scan_times_s: Sequence[float]) -> int:
        """Return how many of `scan_times_s` are later than the last waypoint."""
        return sum(time_s > self.last_waypoint.time_s for time_s in scan_times_s)

    def locate_scans(self, scan_times_s: Sequence[float]) -> dict[int, Point]:
        """Return the position of each scan that lies on a valid leg, by its index."""
        reached_s = [waypoint.time_s for waypoint in self.waypoints]
        indexes = [
            index
            for index, time_s in enumerate(scan_times_s)
            if self._is_valid_leg(bisect_left(reached_s, time_s))
        ]
        points = [waypoint.point for waypoint in self.waypoints]
        taken_s = [scan_times_s[index] for index in indexes]
        return dict(zip(indexes, interpolate_positions(points, reached_s, taken_s), strict=True))

    def _is_valid_leg(self, end_index: int) -> bool:
        if not 0 < end_index < len(self.waypoints):
            return False
        start = self.waypoints[end_index - 1]
        end = self.waypoints[end_index]
        return end.time_s - start.time_s <= MAX_LEG_S and start.plan_revision == end.plan_revision
