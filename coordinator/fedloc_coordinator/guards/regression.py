"""Rejects a candidate that makes an area significantly worse than its best."""

import math

from fedloc.arrays import Array
from fedloc_coordinator.guards.base import Guard
from fedloc_coordinator.guards.report_pooling import Evaluation, SiteArea

_TOLERANCE = 0.05
"""In log cost."""
_DECAY_PER_ROUND = 0.1
_SITE_STANDARD_ERRORS = 1
_FLOOR_STANDARD_ERRORS = 3
"""A floor gets a wider margin, because one of many floors always scores badly by chance."""


class RegressionGuard(Guard):
    """Tracks each area's regression: the increase in its log cost since its best round.

    Small losses therefore cannot accumulate undetected. A rejection halves the next step.
    """

    state_key = "RegressionGuard"

    def limit_change(self, change: Array) -> Array:
        return change * float(self.state.get("server_lr", 1.0))

    def review_candidate(self, evaluation: Evaluation) -> str:
        previous = {
            name: regression * (1 - _DECAY_PER_ROUND)
            for name, regression in self.state.get("regression", {}).items()
        }
        updated = dict(previous)
        reason = ""
        for area, score in evaluation.areas.items():
            regression = max(previous.get(area.name, 0.0) - score.gain, 0.0)
            updated[area.name] = regression
            is_site = isinstance(area, SiteArea)
            standard_errors = _SITE_STANDARD_ERRORS if is_site else _FLOOR_STANDARD_ERRORS
            noise = standard_errors / math.sqrt(score.point_count)
            if score.gain < 0 and regression > _TOLERANCE + noise:
                reason = f"{area.name} would be {math.expm1(regression):.0%} worse than at its best"
        server_lr = self.state.get("server_lr", 1.0)
        self.state["regression"] = previous if reason else updated
        self.state["server_lr"] = server_lr / 2 if reason else min(2 * server_lr, 1.0)
        return reason
