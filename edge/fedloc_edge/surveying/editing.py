"""`edge-client survey edit`: correcting the labels of stored scans."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.surveys.files.fields import parse_scan
from fedloc.surveys.scan import MAX_COORDINATE_M, Scan
from fedloc.surveys.site import Point
from fedloc_edge.surveying.live import parse_point

_DROP_RADIUS_M = 0.5


@dataclass(frozen=True)
class LabelEdit:
    """A `ScanEdit` built from the options of `survey edit`."""

    labels: Mapping[str, Any]
    scale: float
    shift_m: Point
    drop: Point | None
    on_floor: str | None

    @classmethod
    def parse(
        cls,
        scale: float | None,
        shift: str | None,
        drop: str | None,
        on_floor: str | None,
        **labels: str | None,
    ) -> "LabelEdit":
        label_changes = {name: text for name, text in labels.items() if text is not None}
        if not (label_changes or scale or shift or drop):
            raise FedlocError(
                "Say what to change: --floor, --building, --room, --scale, --shift or --drop."
            )
        try:
            return cls(
                {name: getattr(parse_scan(label_changes, {}), name) for name in label_changes},
                scale or 1.0,
                parse_point(shift) if shift else (0.0, 0.0),
                parse_point(drop) if drop else None,
                None if on_floor is None else parse_scan({"floor": on_floor}, {}).floor.lower(),
            )
        except InvalidDataError as error:
            raise FedlocError(f"Cannot edit that way: {error}.") from error

    def __call__(self, scan: Scan) -> Scan | None:
        if self.on_floor not in (None, scan.floor.lower()):
            return scan
        if self.drop and math.dist(self.drop, (scan.x, scan.y)) <= _DROP_RADIUS_M:
            return None
        changes = {name: text for name, text in self.labels.items() if getattr(scan, name) != text}
        if (self.scale, *self.shift_m) != (1, 0, 0) and not math.isnan(scan.x):
            if not math.isnan(scan.latitude):
                raise FedlocError(
                    "This survey is in degrees. Correct its file, and import it again."
                )
            x, y = (
                round(value_m * self.scale + offset_m, 3)
                for value_m, offset_m in zip((scan.x, scan.y), self.shift_m, strict=True)
            )
            if not max(abs(x), abs(y)) <= MAX_COORDINATE_M:
                raise FedlocError(
                    f"That would move ({scan.x:g}, {scan.y:g}) to ({x:g}, {y:g}), which is beyond "
                    f"{MAX_COORDINATE_M:,.0f} m, so nothing is changed."
                )
            changes |= {"x": x, "y": y}
        return replace(scan, **changes) if changes else scan
