"""The baseline: k-nearest neighbours on powed features with the Sørensen distance."""

from collections import Counter

import numpy as np

from fedloc.arrays import Array, index_ragged_rows
from fedloc.model.features import PAPER_FEATURES
from fedloc.model.inference import Predictions
from fedloc.model.metrics import Scores
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.survey import Survey

_NEIGHBOUR_COUNTS = (3, 13)
"""A small k suits a sparse survey, and a large one suits many scans at each reference point."""
_DISTANCE_EPSILON = 1e-6


def predict_baselines(train: Survey, test: Survey) -> dict[str, Predictions]:
    return {f"k-NN, k = {k}": predict_knn(train, test, k) for k in _NEIGHBOUR_COUNTS}


def get_ranking_key(scores: Scores) -> tuple[float, float]:
    """Return a sort key, best first. Choosing k by it on the test survey favours k-NN."""
    return scores.mde_3d or 0.0, -(scores.room_accuracy or 0.0)


def predict_knn(train: Survey, test: Survey, k: int) -> Predictions:
    """Predict the majority floor of the `k` nearest scans, and their mean position on that floor.

    The mean is weighted by inverse distance.
    """
    train = train.take(train.is_labelled)
    inverted_index = _InvertedIndex(train)
    test_features = _compute_features(test)
    test_ap_indexes = inverted_index.get_ap_indexes(test.aps)[test.ap]
    xy = np.full((len(test), 2), np.nan)
    label_indexes = np.zeros(len(test), np.intp)
    for scan_index in range(len(test)):
        readings = slice(test.starts[scan_index], test.starts[scan_index + 1])
        distances = inverted_index.compute_distances(
            test_ap_indexes[readings], test_features[readings]
        )
        neighbours = np.argpartition(distances, range(min(k, len(train))))[:k]
        floor_keys = train.building[neighbours] + "\0" + train.floor[neighbours]
        neighbours = _select_majority(neighbours, floor_keys)
        label_indexes[scan_index] = _select_majority(neighbours, train.room[neighbours])[0]
        neighbours = neighbours[train.has_coordinates[neighbours]]
        if len(neighbours):
            weights = 1 / (np.abs(distances[neighbours]) + _DISTANCE_EPSILON)
            xy[scan_index] = np.average(train.xy[neighbours], axis=0, weights=weights)
    return Predictions(
        status=np.zeros(len(test), np.intp),
        building=train.building[label_indexes],
        floor=train.floor[label_indexes],
        room=train.room[label_indexes],
        xy=xy,
        radius_m=np.full(len(test), np.nan),
        confidence=np.full(len(test), np.nan),
    )


class _InvertedIndex:
    """The readings of `survey` grouped by AP, with an extra empty group for unknown APs."""

    def __init__(self, survey: Survey) -> None:
        order = np.argsort(survey.ap, kind="stable")
        self._aps = survey.aps
        self._starts = np.searchsorted(survey.ap[order], np.arange(len(survey.aps) + 2))
        self._features = _compute_features(survey)[order]
        self._scan_indexes = survey.reading_scan_index[order]
        self._feature_sums = np.bincount(self._scan_indexes, self._features, len(survey))

    def get_ap_indexes(self, aps: tuple[str, ...]) -> Array:
        index_by_name = {name.lower(): index for index, name in enumerate(self._aps)}
        return np.array([index_by_name.get(name.lower(), len(self._aps)) for name in aps], np.intp)

    def compute_distances(self, ap_indexes: Array, features: Array) -> Array:
        """Return the Sørensen distance (scans,) from one scan's readings to each indexed scan."""
        readings, reading_counts = index_ragged_rows(self._starts, ap_indexes)
        minima = np.minimum(self._features[readings], np.repeat(features, reading_counts))
        overlaps = np.bincount(self._scan_indexes[readings], minima, len(self._feature_sums))
        return np.asarray(1 - 2 * overlaps / (self._feature_sums + features.sum()))


def _compute_features(survey: Survey) -> Array:
    return np.asarray(PAPER_FEATURES.table[survey.rssi_dbm - UNDETECTED_DBM])


def _select_majority(scan_indexes: Array, labels: Array) -> Array:
    """Return the `scan_indexes` whose label is the most common one."""
    majority_label, _ = Counter(labels).most_common(1)[0]
    return np.asarray(scan_indexes[labels == majority_label])
