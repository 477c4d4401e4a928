"""Latitude and longitude as metres east and north of a site's origin."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from fedloc.storage.serialization import Key, Range

_EQUATOR_RADIUS_M = 6_378_137.0  # WGS 84
_ECCENTRICITY_SQUARED = 0.00669438
_MAX_ORIGIN_LATITUDE = 89.9
_ORIGIN_DECIMALS = 3


@dataclass(frozen=True)
class Origin:
    """The position of x = y = 0, on whose tangent plane positions are projected.

    At 1 km from it, distances have a relative error of about 3e-4. Methods take numbers or arrays.
    """

    latitude: Annotated[
        float, Key("latitude"), Range(-_MAX_ORIGIN_LATITUDE, _MAX_ORIGIN_LATITUDE)
    ] = 0.0
    longitude: Annotated[float, Key("longitude"), Range(-180, 180)] = 0.0

    @classmethod
    def from_rounded_position(cls, latitude: float, longitude: float) -> "Origin":
        """Round a position to about 100 m, so that the origin does not disclose a scan's."""
        latitude = min(max(latitude, -_MAX_ORIGIN_LATITUDE), _MAX_ORIGIN_LATITUDE)
        return cls(round(latitude, _ORIGIN_DECIMALS), round(longitude, _ORIGIN_DECIMALS))

    @cached_property
    def _metres_per_degree(self) -> tuple[float, float]:
        latitude = math.radians(self.latitude)
        curvature_term = 1 - _ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
        east_m = math.radians(_EQUATOR_RADIUS_M) / curvature_term**0.5
        return east_m * math.cos(latitude), east_m * (1 - _ECCENTRICITY_SQUARED) / curvature_term

    def to_metres(self, latitude: Any, longitude: Any) -> tuple[Any, Any]:
        """Convert `latitude` and `longitude` in degrees to x (east) and y (north) in metres."""
        east_m, north_m = self._metres_per_degree
        x_m = wrap_degrees(longitude - self.longitude) * east_m
        y_m = (latitude - self.latitude) * north_m
        return x_m, y_m

    def to_degrees(self, x_m: Any, y_m: Any) -> tuple[Any, Any]:
        """Convert `x_m` (east) and `y_m` (north) to latitude and longitude in degrees."""
        east_m, north_m = self._metres_per_degree
        return self.latitude + y_m / north_m, wrap_degrees(self.longitude + x_m / east_m)


def wrap_degrees(angle: Any) -> Any:
    """Wrap `angle` to the range [-180, 180)."""
    return (angle + 180) % 360 - 180
