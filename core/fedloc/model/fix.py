"""A fix: the location estimated from one scan."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedloc.model.decoding import FixLabels, FixStatus
from fedloc.model.metadata import ModelMetadata
from fedloc.surveys.geography import Origin
from fedloc.surveys.scan import to_json_label
from fedloc.terminal import to_printable

REASONS = {
    FixStatus.TOO_FEW_RADIOS: "too few known access points were heard",
    FixStatus.OFF_SITE: "the access points heard do not fit any surveyed place",
}


class Fix(NamedTuple):
    """`status` is "ok", or "unknown" with a `reason` and no location.

    The true position is within `radius_m` of (x, y) with 90% probability. A field that the survey
    did not record is None.
    """

    status: str
    building: int | str | None = None
    floor: int | str | None = None
    x: float | None = None
    y: float | None = None
    room: str | None = None
    radius_m: float | None = None
    reason: str | None = None
    model_version: int | None = None
    latitude: float | None = None
    longitude: float | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return the fields by name, omitting latitude and longitude if the site has none."""
        fields = self._asdict()
        if self.latitude is None:
            del fields["latitude"]
            del fields["longitude"]
        return fields

    def with_position(
        self, x_m: float, y_m: float, radius_m: float, origin: Origin | None
    ) -> "Fix":
        """Return a copy at this position, rounded to 1 mm, and in degrees if `origin` is given."""
        latitude = longitude = None
        if origin:
            latitude, longitude = (round(degrees, 8) for degrees in origin.to_degrees(x_m, y_m))
        return Fix(
            self.status,
            self.building,
            self.floor,
            round(x_m * 1000) / 1000,
            round(y_m * 1000) / 1000,
            self.room,
            round(radius_m * 1000) / 1000,
            self.reason,
            self.model_version,
            latitude,
            longitude,
        )

    def hide_if_unknown(self) -> "Fix":
        """Return the fix as users receive it: without a location if its status is "unknown"."""
        if not self.reason:
            return self
        return Fix("unknown", reason=self.reason, model_version=self.model_version)

    def as_json(self, age_s: float | None = None) -> str:
        """Serialize the fix. `age_s` is the age of its scan, for a live fix."""
        fields = self.as_dict()
        if age_s is not None:
            fields["age_s"] = round(age_s, 1)
        return json.dumps(fields)

    def format_text(self, age_s: float | None) -> str:
        """Return one printable line, which includes `age_s` if it is at least 1 s."""
        text = to_printable(str(self))
        return f"{text} ({age_s:.0f} s old)" if age_s and age_s >= 1 else text

    def __str__(self) -> str:
        if self.status != "ok":
            return f"unknown: {self.reason}"
        parts = [self.room] if self.room else []
        if self.building is not None:
            parts.append(f"building {self.building}")
        if self.floor is not None:
            parts.append(f"floor {self.floor}")
        if self.x is not None:
            parts.append(f"x {self.x:.1f}, y {self.y:.1f}, ±{self.radius_m:.1f} m")
        return ", ".join(parts)


class FixBuilder:
    """Converts one scan's values, in the order of `DecodedFix`, to a `Fix`."""

    def __init__(self, metadata: ModelMetadata) -> None:
        labels = FixLabels.from_metadata(metadata)
        # Index -1 selects the trailing None.
        self._buildings = [*map(to_json_label, labels.buildings), None]
        self._floors = [*map(to_json_label, labels.floors), None]
        self._rooms = [*(name or None for name in labels.rooms), None]
        self._origin_x_m, self._origin_y_m = metadata.schema.origin_m
        self._geographic_origin = metadata.site.origin
        self._model_version = metadata.version

    def __call__(self, decoded: Sequence[float]) -> Fix:
        return self.estimate_fix(decoded).hide_if_unknown()

    def estimate_fix(self, decoded: Sequence[float]) -> Fix:
        """Return a fix that has a location even if its status is "unknown"."""
        status, building, floor, room, has_coordinates, x_m, y_m, radius_m = decoded[:8]
        fix = Fix(
            "unknown" if status else "ok",
            self._buildings[int(building)],
            self._floors[int(floor)],
            room=self._rooms[int(room)],
            reason=REASONS[FixStatus(int(status))] if status else None,
            model_version=self._model_version,
        )
        if not has_coordinates:
            return fix
        return fix.with_position(
            x_m + self._origin_x_m, y_m + self._origin_y_m, radius_m, self._geographic_origin
        )
