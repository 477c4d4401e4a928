"""Pools the devices' score reports into one evaluation of a candidate."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedloc.arrays import Array
from fedloc.federation.uplink import FloorScore, Report
from fedloc.model.metrics import compute_cost_m
from fedloc.model.schema import Schema

_MAX_POINT_COUNT = 30
"""Caps a device's weight on one floor, so that no device outweighs the rest."""
_MAX_RADIUS_FACTOR = 2
"""No single report can claim that the radius should grow or shrink by more than this factor."""


@dataclass(frozen=True)
class SiteArea:
    """The whole site. An area's `name` is its key in checkpoints, so it must not change."""

    name = "the site"


@dataclass(frozen=True)
class FloorArea:
    building: str
    floor: str

    @property
    def name(self) -> str:
        floor_name = f"floor {self.floor}"
        return f"building {self.building}, {floor_name}" if self.building else floor_name


Area = SiteArea | FloorArea


class AreaScore(NamedTuple):
    gain: float
    """The log of the factor by which the cost fell."""
    point_count: float


class ScorePair(NamedTuple):
    """A score of the published model, and of the candidate."""

    before: float
    after: float


@dataclass(frozen=True)
class Evaluation:
    """All fields but `areas` come only from reference points that were not trained on."""

    areas: Mapping[Area, AreaScore]
    """Each floor, and the whole site. Empty if no device has held-out scans."""
    error_m: ScorePair | None = None
    success_rate: ScorePair | None = None
    radius_shortfall: float = 1.0
    radius_point_count: float = 0.0

    @property
    def gain(self) -> float:
        return self.areas[SiteArea()].gain if self.areas else 0.0


def pool_reports(reports: Sequence[Report], schema: Schema) -> Evaluation:
    """Combine `reports`, whose indexes refer to the candidate's `schema`.

    A model gets slightly worse on the reference points that it was fitted to as it learns others.
    So scores from trained points count only on floors that have no unseen ones.
    """
    seen_reports = [report for report in reports if not report.is_unseen]
    unseen_reports = [report for report in reports if report.is_unseen and report.floors]
    by_area = _group_by_floor(seen_reports, schema) | _group_by_floor(unseen_reports, schema)
    if not by_area:
        return Evaluation({})
    by_area[SiteArea()] = [score for scores in by_area.values() for score in scores]
    areas = {area: _compute_area_score(scores, schema) for area, scores in by_area.items()}
    if not unseen_reports:
        return Evaluation(areas)

    scores = [score for report in unseen_reports for score in report.floors]
    point_counts = _cap_point_counts(scores)
    errors_m = np.average(_tabulate_errors_m(scores), axis=0, weights=point_counts)
    miss_rates = np.average(_tabulate_miss_rates(scores), axis=0, weights=point_counts)
    shortfalls = np.clip(
        [report.radius_shortfall or 1 for report in unseen_reports],
        1 / _MAX_RADIUS_FACTOR,
        _MAX_RADIUS_FACTOR,
    )
    report_weights = [
        min(sum(score.point_count for score in report.floors), _MAX_POINT_COUNT)
        for report in unseen_reports
    ]
    return Evaluation(
        areas,
        error_m=ScorePair(*errors_m.tolist()),
        success_rate=ScorePair(*(1 - miss_rates).tolist()),
        radius_shortfall=float(np.average(shortfalls, axis=0, weights=report_weights)),
        radius_point_count=sum(report_weights),
    )


def _group_by_floor(reports: Iterable[Report], schema: Schema) -> dict[Area, list[FloorScore]]:
    by_area: dict[Area, list[FloorScore]] = defaultdict(list)
    for report in reports:
        for score in report.floors:
            building = _get_label(schema.buildings, score.building_index)
            floor = _get_label(schema.floors, score.floor_index) or "?"
            by_area[FloorArea(building, floor)].append(score)
    return dict(by_area)


def _get_label(labels: Sequence[str], index: int) -> str:
    return labels[index] if index < len(labels) else ""


def _tabulate_errors_m(scores: Sequence[FloorScore]) -> Array:
    """Return (scores, 2): before and after the candidate."""
    return np.array([(score.error_before_m, score.error_after_m) for score in scores])


def _tabulate_miss_rates(scores: Sequence[FloorScore]) -> Array:
    """Return (scores, 2): before and after the candidate."""
    return np.array([(score.miss_rate_before, score.miss_rate_after) for score in scores])


def _cap_point_counts(scores: Sequence[FloorScore]) -> Array:
    return np.array([min(score.point_count, _MAX_POINT_COUNT) for score in scores], float)


def _compute_area_score(scores: Sequence[FloorScore], schema: Schema) -> AreaScore:
    point_counts = _cap_point_counts(scores)
    costs_m = compute_cost_m(_tabulate_errors_m(scores), _tabulate_miss_rates(scores), schema)
    # One miss is added to both sides, which damps the ratio where there are few points.
    cost_before_m, cost_after_m = point_counts @ costs_m + schema.miss_penalty_m
    return AreaScore(math.log(cost_before_m / cost_after_m), float(point_counts.sum()))
