"""Fixes for a device that keeps scanning: more stable and more accurate than one scan's."""

import time
from collections.abc import Mapping

from fedloc.model.fix import Fix
from fedloc.model.tracking import Track
from fedloc_edge.locating.localizer import Localizer


class Tracker:
    """`Tracker(localizer).update(scan)`, for each scan of one device in turn."""

    def __init__(self, localizer: Localizer) -> None:
        self.localizer = localizer
        """Replace it when there is a new model. The track carries on."""
        self._track = Track()

    def update(self, wifi: Mapping[str, float], time_s: float | None = None) -> Fix:
        """`time_s` is the scan's time in seconds on any monotonic clock. By default, now."""
        estimate = self.localizer.estimate_fix(wifi)
        if time_s is None:
            time_s = time.monotonic()
        return self._track.update(estimate, time_s, self.localizer.metadata.site).hide_if_unknown()
