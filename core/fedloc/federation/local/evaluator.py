"""Scores a candidate and the published model on a participant's held-out scans."""

from dataclasses import dataclass

import numpy as np

from fedloc.arrays import Array, find_unique_rows
from fedloc.federation.uplink import MAX_SCORED_ERROR_M, UNKNOWN_INDEX, FloorScore, Report, RoundId
from fedloc.model.inference import predict
from fedloc.model.metrics import Outcomes, compute_radius_shortfall
from fedloc.model.model import Model
from fedloc.model.schema import BUILDING_TABLE, FLOOR_TABLE, Schema, get_entry_key
from fedloc.training.holdout import Holdout

_MAX_SCAN_COUNT = 400
_MAX_POINT_COUNT = 255  # one byte on the wire
_MAX_RADIUS_SHORTFALL = 100.0


@dataclass(frozen=True, eq=False)
class _ModelScores:
    errors_m: Array
    """(floors,) mean position errors."""
    miss_rates: Array
    """(floors,) fractions of fixes with a wrong building, floor or room."""
    radius_shortfall: float


class LocalEvaluator:
    """Every reference point has the same weight in a score, whatever its scan count."""

    def __init__(self, holdout: Holdout) -> None:
        self._is_unseen = holdout.has_whole_blocks
        stride = 1 + len(holdout.test) // _MAX_SCAN_COUNT
        self._scans = holdout.test.take(np.arange(0, len(holdout.test), stride))
        self._first_scan_indexes, self._floor_indexes = find_unique_rows(
            self._scans.building, self._scans.floor
        )
        _, point_indexes = np.unique(self._scans.point_hashes, return_inverse=True)
        self._scan_weights = 1 / np.bincount(point_indexes)[point_indexes]
        self._point_counts = np.bincount(self._floor_indexes, self._scan_weights)
        self._scores_by_digest: dict[str, _ModelScores] = {}
        self.floor_count = len(self._first_scan_indexes)

    def build_report(
        self, published: Model, candidate: Model, round_id: RoundId, budget_bytes: int
    ) -> Report:
        """Score both models on as many floors as fit `budget_bytes`, largest floor first."""
        if not self.floor_count:
            return Report(round_id, False, 0.0, ())
        before = self._scores_by_digest.get(published.digest) or self._score_model(published)
        after = self._score_model(candidate)
        self._scores_by_digest = {published.digest: before, candidate.digest: after}
        floor_scores: dict[tuple[int, int], FloorScore] = {}
        for index in np.argsort(-self._point_counts, kind="stable").tolist():
            if Report.compute_size_bytes(len(floor_scores) + 1) > budget_bytes:
                break
            score = self._build_floor_score(index, candidate.metadata.schema, before, after)
            floor_scores.setdefault((score.building_index, score.floor_index), score)
        shortfall = min(after.radius_shortfall, _MAX_RADIUS_SHORTFALL) if self._is_unseen else 0.0
        return Report(round_id, self._is_unseen, shortfall, tuple(floor_scores.values()))

    def _build_floor_score(
        self, index: int, schema: Schema, before: _ModelScores, after: _ModelScores
    ) -> FloorScore:
        scan_index = self._first_scan_indexes[index]
        building_key = get_entry_key(self._scans.building[scan_index])
        floor_key = get_entry_key(self._scans.floor[scan_index])
        return FloorScore(
            building_index=schema.get_index(BUILDING_TABLE).get(building_key, UNKNOWN_INDEX),
            floor_index=schema.get_index(FLOOR_TABLE).get(floor_key, UNKNOWN_INDEX),
            point_count=int(np.clip(round(self._point_counts[index]), 1, _MAX_POINT_COUNT)),
            error_before_m=before.errors_m[index],
            error_after_m=after.errors_m[index],
            miss_rate_before=before.miss_rates[index],
            miss_rate_after=after.miss_rates[index],
        )

    def _score_model(self, model: Model) -> _ModelScores:
        predictions = predict(model.without_min_radius(), self._scans)
        outcomes = Outcomes.from_predictions(predictions, self._scans)
        clipped_errors_m = np.fmin(outcomes.error_m, MAX_SCORED_ERROR_M)
        return _ModelScores(
            self._average_by_floor(np.where(self._scans.has_coordinates, clipped_errors_m, 0)),
            np.minimum(self._average_by_floor(outcomes.is_miss), 1),
            compute_radius_shortfall(predictions, self._scans) or 0.0,
        )

    def _average_by_floor(self, values: Array) -> Array:
        sums = np.bincount(self._floor_indexes, self._scan_weights * values)
        return np.asarray(sums / self._point_counts)
