"""Selecting the scans that a device trains on."""

import numpy as np

from fedloc.federation.local.trainer import LocalTrainer
from fedloc.model.model import Model
from fedloc.upkeep.outdated import still_current
from fedloc_edge.client.label_check import MIN_SCAN_COUNT, find_contradiction
from fedloc_edge.client.local_data import LocalData
from fedloc_edge.survey_status import NOT_LEARNED_VERSION, SurveyStatuses


class TrainingSet:
    """Runs the label check and builds the trainer for one `LocalData`, and caches both.

    A survey is checked against each new model until the model has learned it. One that is still
    being recorded may be learned before it has `MIN_SCAN_COUNT` scans, so it is checked until it
    has them.
    """

    def __init__(self, data: LocalData, previous: "TrainingSet | None" = None) -> None:
        self.data = data
        ids, scan_counts = np.unique(data.survey_ids[data.scans.is_labelled], return_counts=True)
        self.survey_ids: frozenset[int] = frozenset(ids.tolist())
        """The surveys that have a labelled scan."""
        self._short_ids: frozenset[int] = frozenset(ids[scan_counts < MIN_SCAN_COUNT].tolist())
        self._recheck_ids: frozenset[int] = self._short_ids.union(data.statuses.quarantine_reasons)
        """The surveys that are checked even if the model has learned them."""
        if previous:
            self._recheck_ids |= previous._recheck_ids
        self._check_key: object = None
        self._trainer_key: object = None
        self._trainer: LocalTrainer | None = None

    def check_labels(self, model: Model, statuses: SurveyStatuses) -> SurveyStatuses:
        """Return `statuses` with exactly the surveys that contradict `model` quarantined."""
        passed_ids = statuses.learned_versions.keys() - self._recheck_ids
        unchecked_ids = self.survey_ids - statuses.confirmed_ids - passed_ids
        check_key = (model.digest, model.metadata.site, unchecked_ids)
        if check_key == self._check_key:
            return statuses
        scans = self.data.scans.project_from(model.metadata.site.origin)
        reasons = {
            survey_id: find_contradiction(scans, model, self.data.survey_ids == survey_id)
            for survey_id in sorted(unchecked_ids)
        }
        statuses = statuses.with_quarantines(reasons)
        self._check_key = check_key
        self._recheck_ids = self._short_ids.union(statuses.quarantine_reasons)
        return statuses

    def get_trainer(self, model: Model, statuses: SurveyStatuses) -> LocalTrainer:
        """Return a trainer for the scans that are neither quarantined nor outdated."""
        schema = model.metadata.schema
        trained_points = model.metadata.trained_on.trained_point_hashes
        scans = self.data.scans.project_from(model.metadata.site.origin)
        quarantined_ids = list(statuses.quarantine_reasons)
        trainer_key = (quarantined_ids, trained_points, scans.origin, schema.outdated)
        if self._trainer is not None and trainer_key == self._trainer_key:
            return self._trainer
        self._trainer = None  # frees its memory before the next one is built
        passed_mask = ~np.isin(self.data.survey_ids, quarantined_ids)
        ids, survey_indexes = np.unique(self.data.survey_ids[passed_mask], return_inverse=True)
        learned = statuses.learned_versions
        versions = [learned.get(survey_id, NOT_LEARNED_VERSION) for survey_id in ids.tolist()]
        if quarantined_ids:
            scans = scans.take(passed_mask)
        scans = still_current(scans, schema, np.array(versions, np.int64)[survey_indexes])
        self._trainer = LocalTrainer(scans, trained_points)
        self._trainer_key = trainer_key
        return self._trainer
