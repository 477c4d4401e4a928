"""The held-out scores that have enough evidence to report, and the rooms that need more scans."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from fedloc.arrays import Array, find_unique_rows
from fedloc.model.metrics import Scores
from fedloc.storage.serialization import Key
from fedloc.surveys.survey import Survey
from fedloc.training.holdout import Holdout

# A score needs `_MIN_TEST_SCANS` held-out scans, of at least `_MIN_TEST_POINTS` points if
# whole blocks are held out. `_SUFFICIENT_TEST_POINTS` such points need only one scan each.
_MIN_TEST_SCANS = 20
_MIN_TEST_POINTS = 5
_SUFFICIENT_TEST_POINTS = 10
_MIN_ROOM_SCANS = 20
_Z_95 = 1.96


@dataclass(frozen=True)
class RoomScanCount:
    building: Annotated[str, Key("building")]
    floor: Annotated[str, Key("floor")]
    room: Annotated[str, Key("room")]
    scan_count: Annotated[int, Key("scans")]


@dataclass(frozen=True)
class Evidence:
    """The effective sample size behind each score of a holdout, or 0 if it is insufficient."""

    distance: float
    building: float
    floor: float
    room: float

    @classmethod
    def from_holdout(cls, survey: Survey, holdout: Holdout, interval: int) -> "Evidence":
        """`holdout` is the split of `survey` that holds out about one scan in `interval`."""
        test = holdout.test
        has_coordinates = test.has_coordinates
        building_samples = _count_samples(holdout, has_coordinates | (test.building != ""))
        floor_samples = _count_samples(holdout, has_coordinates | (test.floor != ""))
        room_samples = _count_samples(holdout, test.room != "")
        balanced_samples = _count_balanced_samples(survey, interval)
        if not holdout.has_whole_blocks:
            return cls(
                distance=0,  # the error at training points does not predict that at other points
                building=min(building_samples, balanced_samples),
                floor=min(floor_samples, balanced_samples),
                room=min(room_samples, balanced_samples),
            )
        return cls(
            distance=_count_samples(holdout, has_coordinates),
            building=building_samples,
            floor=floor_samples,
            room=(
                room_samples
                if survey.has_coordinates.all()
                else min(room_samples, balanced_samples)
            ),
        )

    def filter_scores(self, scores: Scores) -> Scores | None:
        """Return `scores` with None for each unsupported one, or None if no accuracy remains."""
        if not self.distance:
            scores = replace(
                scores, mde_2d=None, mde_3d=None, median_m=None, p95_m=None, within_radius_rate=None
            )
        scores = replace(
            scores,
            building_accuracy=scores.building_accuracy if self.building else None,
            floor_accuracy=scores.floor_accuracy if self.floor else None,
            success_rate=scores.success_rate if self.building or self.floor else None,
            room_accuracy=scores.room_accuracy if self.room else None,
        )
        return scores if self.distance or self.building or self.floor or self.room else None


def _count_samples(holdout: Holdout, scan_mask: Array) -> int:
    """Count the held-out scans in `scan_mask`, and each whole point as one. 0 if too few."""
    whole_point_mask = scan_mask & holdout.test.has_coordinates & holdout.has_whole_blocks
    point_count = len(np.unique(holdout.test.point_hashes[whole_point_mask]))
    sample_count = point_count + np.count_nonzero(scan_mask & ~whole_point_mask)
    has_enough_scans = np.count_nonzero(scan_mask) >= _MIN_TEST_SCANS
    if has_enough_scans and sample_count >= _MIN_TEST_POINTS:
        return int(sample_count)
    return point_count if point_count >= _SUFFICIENT_TEST_POINTS else 0


def _count_balanced_samples(survey: Survey, interval: int) -> float:
    """Return Kish's effective size of the holdout if all rooms weigh the same. 0 if too small.

    Many scans of one room say nothing about the others, and a single room is always correct.
    """
    _, room_indexes = find_unique_rows(survey.building, survey.floor, survey.room)
    scan_counts = np.bincount(room_indexes)
    if len(scan_counts) < 2:
        return 0
    sample_size = float(len(scan_counts) ** 2 / (interval / scan_counts).sum())
    return sample_size if round(sample_size) >= _MIN_TEST_SCANS else 0


def count_room_scans(survey: Survey) -> list[RoomScanCount]:
    """Return the rooms that `survey` names, fewest scans first."""
    survey = survey.take(survey.room != "")
    scan_indexes, room_indexes = find_unique_rows(survey.building, survey.floor, survey.room)
    rooms = [
        RoomScanCount(survey.building[index], survey.floor[index], survey.room[index], int(count))
        for index, count in zip(scan_indexes, np.bincount(room_indexes), strict=True)
    ]
    return sorted(rooms, key=lambda room: room.scan_count)


def recommend_room_scans(room_count: int, interval: int) -> int:
    """Return the scans for each room that suffice to train on and to estimate the accuracy."""
    test_scans_per_room = math.ceil(_MIN_TEST_SCANS / max(room_count, 2))
    return max(_MIN_ROOM_SCANS, test_scans_per_room * interval)


def compute_confidence_interval(rate: float, sample_size: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a `rate` that was measured on `sample_size`."""
    correction = _Z_95**2 / sample_size
    centre = (rate + correction / 2) / (1 + correction)
    half_width = math.sqrt(correction * rate * (1 - rate) + correction**2 / 4) / (1 + correction)
    return max(centre - half_width, 0.0), min(centre + half_width, 1.0)
