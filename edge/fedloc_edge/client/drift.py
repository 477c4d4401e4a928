"""Detecting when a device has something new to learn. More of the same scans do not count."""

import secrets
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from fedloc.model.inference import predict
from fedloc.model.metrics import Outcomes, compute_cost_m
from fedloc.model.model import Model
from fedloc.model.schema_delta import SchemaDelta
from fedloc.storage.serialization import Key
from fedloc.surveys.survey import Survey

_RECENT_SCAN_COUNT = 100
_MAX_REPORTED_CHANGES = 5000
_MAX_COST_RATIO = 1.5
_COST_MARGIN_M = 2


@dataclass(frozen=True)
class Drift:
    revision: Annotated[int, Key("revision")] = 0
    """Changes whenever there is something new to learn. The coordinator then starts a run."""
    surveys_revision: Annotated[int, Key("edition")] = 0
    """The last `LocalData.revision` that was seen."""
    baseline_cost_m: Annotated[float | None, Key("usual_cost_m")] = None
    """The model's mean cost on the most recent scans, measured when the model was new."""
    reported_changes: Annotated[tuple[int, ...], Key("raised")] = ()
    """Hashes of the AP changes in surveys that have already started a run."""
    reported_unlabelled_changes: Annotated[tuple[int, ...], Key("raised_daily")] = ()
    """Hashes of the AP changes in unlabelled scans that have already started a run."""

    def with_surveys_revision(self, surveys_revision: int) -> "Drift":
        if surveys_revision == self.surveys_revision:
            return self
        return replace(self._with_new_revision(), surveys_revision=surveys_revision)

    def check_surveys(self, model: Model, survey: Survey, proposals: SchemaDelta) -> "Drift":
        """Start a new revision if an AP is new or missing, or `model` has become clearly worse."""
        schema = model.metadata.schema
        new_aps = [ap.name for ap in proposals.aps if schema.find_ap_index(ap) is None]
        missing_aps = [f"-{name}" for name in proposals.missing]
        changes = _hash_changes(new_aps + missing_aps)
        recent = survey.take(np.flatnonzero(survey.is_labelled)[-_RECENT_SCAN_COUNT:])
        outcomes = Outcomes.from_predictions(predict(model, recent), recent)
        cost_m = float(compute_cost_m(outcomes.error_m, outcomes.is_miss, schema).mean())
        if self.baseline_cost_m is None:
            return replace(self, baseline_cost_m=cost_m, reported_changes=tuple(sorted(changes)))
        is_worse = cost_m > _MAX_COST_RATIO * self.baseline_cost_m + _COST_MARGIN_M
        if is_worse or changes != set(self.reported_changes):
            return self._with_new_revision()
        return self

    def with_unlabelled_changes(self, descriptions: Iterable[str]) -> "Drift":
        """Start a new revision if any of the AP changes in `descriptions` is unreported."""
        changes = _hash_changes(descriptions)
        if changes <= set(self.reported_unlabelled_changes):
            return self
        older = (change for change in self.reported_unlabelled_changes if change not in changes)
        reported = (*older, *sorted(changes))[-_MAX_REPORTED_CHANGES:]
        return replace(self._with_new_revision(), reported_unlabelled_changes=reported)

    def _with_new_revision(self) -> "Drift":
        # It is random, so that a re-imaged SD card does not repeat its old revisions.
        return replace(self, revision=secrets.randbits(32), baseline_cost_m=None)


def _hash_changes(descriptions: Iterable[str]) -> set[int]:
    return {zlib.crc32(description.encode()) for description in descriptions}
