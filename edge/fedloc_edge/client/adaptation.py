"""Deciding when a client's unlabelled scans call for a training run."""

from fedloc.federation.local.unlabelled_data import UNKNOWN_LOCATION_ALERT, UnlabelledData
from fedloc.federation.uplink import DeviceAlert
from fedloc.model.model import Model
from fedloc.surveys.survey import Survey
from fedloc.upkeep.site_upkeep import UpkeepPlan
from fedloc_edge.client.drift import Drift

_COOLDOWN_S = 3600.0
"""Unlabelled scans start at most one training run in this time, which limits SD card wear."""


class AdaptationMonitor:
    def __init__(self) -> None:
        self.unlabelled_data = UnlabelledData(Survey.from_scans([]))
        self.alerts: tuple[DeviceAlert, ...] = ()
        self._check_due_s = 0.0

    def set_scans(self, scans: Survey) -> None:
        self.unlabelled_data = UnlabelledData(scans)
        if not len(scans):
            self.alerts = ()

    def start_cooldown(self, now_s: float) -> None:
        self._check_due_s = now_s + _COOLDOWN_S

    def detect_drift(self, model: Model, drift: Drift, now_s: float) -> Drift:
        """Return `drift`, with a new revision if the scans show AP changes that are unreported."""
        if not self.unlabelled_data or now_s < self._check_due_s:
            return drift
        review = self.unlabelled_data.review_scans(model, UpkeepPlan())
        self.alerts = (UNKNOWN_LOCATION_ALERT,) if review and review.lost else ()
        if not review:
            return drift
        new_drift = drift.with_unlabelled_changes(review.news)
        if new_drift is not drift:
            self.start_cooldown(now_s)
        return new_drift
