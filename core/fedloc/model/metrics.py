"""The paper's metrics (§IV), and additional ones for rooms, the radius and "unknown"."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike

from fedloc.arrays import Array
from fedloc.model.inference import Predictions
from fedloc.model.schema import Schema
from fedloc.storage.serialization import Key
from fedloc.surveys.survey import Survey


@dataclass(frozen=True, eq=False)
class Outcomes:
    """(scans,) arrays: 1 if correct and 0 if wrong, or the error. NaN where the label is absent."""

    building: Array
    floor: Array
    room: Array
    error_m: Array
    has_coordinates: Array
    """Whether the scan has coordinates."""

    @classmethod
    def from_predictions(cls, predictions: Predictions, survey: Survey) -> "Outcomes":
        return cls(
            building=_compare_labels(predictions.building, survey.building, survey.has_coordinates),
            floor=_compare_labels(predictions.floor, survey.floor, survey.has_coordinates),
            room=_compare_labels(predictions.room, survey.room, False),
            error_m=_compute_errors_m(predictions, survey),
            has_coordinates=survey.has_coordinates,
        )

    @property
    def is_success(self) -> Array:
        """Whether neither building nor floor is wrong."""
        return np.asarray((self.building != 0) & (self.floor != 0))

    @property
    def is_miss(self) -> Array:
        """Whether building or floor is wrong, or the room of a scan that has no coordinates."""
        return np.asarray(~self.is_success | (~self.has_coordinates & (self.room == 0)))


def _compare_labels(predicted: Array, expected: Array, is_empty_valid: Array | bool) -> Array:
    """Return (scans,): 1 where the labels match in any case, 0 where not, and NaN for no label.

    Where `is_empty_valid`, two empty labels count as a match.
    """
    match_mask = predicted == expected
    differing_pairs = zip(predicted[~match_mask], expected[~match_mask], strict=True)
    match_mask[~match_mask] = [left.lower() == right.lower() for left, right in differing_pairs]
    has_label = (expected != "") | (is_empty_valid & (predicted == ""))
    return np.where(has_label, match_mask, np.nan)


def _compute_errors_m(predictions: Predictions, survey: Survey) -> Array:
    return np.asarray(np.hypot(*(predictions.xy - survey.xy).T))


def compute_cost_m(error_m: ArrayLike, miss_rate: ArrayLike, schema: Schema) -> Array:
    """Return `error_m` plus the miss penalty times `miss_rate`, which is a mask or a fraction."""
    return np.asarray(np.nan_to_num(error_m) + schema.miss_penalty_m * np.asarray(miss_rate))


@dataclass(frozen=True)
class Scores:
    """A metric is None if the survey lacks its labels or the model lacks its output."""

    scan_count: Annotated[int, Key("scans")]
    building_accuracy: Annotated[float | None, Key("building_accuracy")]
    floor_accuracy: Annotated[float | None, Key("floor_accuracy")]
    success_rate: Annotated[float | None, Key("success_rate")]
    mde_2d: Annotated[float | None, Key("mde_2d")]
    mde_3d: Annotated[float | None, Key("mde_3d")]
    median_m: Annotated[float | None, Key("median_m")]
    p95_m: Annotated[float | None, Key("p95_m")]
    unknown_rate: Annotated[float | None, Key("unknown_rate")]
    room_accuracy: Annotated[float | None, Key("room_accuracy")]
    within_radius_rate: Annotated[float | None, Key("within_radius_rate")]


def compute_scores(predictions: Predictions, survey: Survey) -> Scores:
    """Score the estimate of every scan, so that a status of "unknown" improves no metric."""
    outcomes = Outcomes.from_predictions(predictions, survey)
    measured_mask = ~np.isnan(outcomes.error_m)
    error_m = outcomes.error_m[measured_mask]
    radius_m = predictions.radius_m[measured_mask]
    has_floor_label = ~(np.isnan(outcomes.building) & np.isnan(outcomes.floor))
    return Scores(
        scan_count=len(survey),
        building_accuracy=compute_mean(outcomes.building),
        floor_accuracy=compute_mean(outcomes.floor),
        success_rate=compute_mean(outcomes.is_success[has_floor_label]),
        # Eq. 6: a wrong building or floor counts as 0 m.
        mde_2d=compute_mean(np.where(outcomes.is_success[measured_mask], error_m, 0)),
        mde_3d=compute_mean(error_m),  # eq. 7
        median_m=float(np.median(error_m)) if len(error_m) else None,
        p95_m=float(np.quantile(error_m, 0.95)) if len(error_m) else None,
        unknown_rate=compute_mean(predictions.status != 0),
        room_accuracy=compute_mean(outcomes.room),
        within_radius_rate=compute_mean((error_m <= radius_m)[~np.isnan(radius_m)]),
    )


def compute_mean(values: Array) -> float | None:
    """Return the mean of `values` without NaNs, or None if nothing remains."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if len(valid_values) else None


def compute_radius_shortfall(predictions: Predictions, survey: Survey) -> float | None:
    """Return the factor on the radii that would make them contain 90% of the errors."""
    radius_m = np.where(predictions.radius_m > 0, predictions.radius_m, np.nan)
    ratio = _compute_errors_m(predictions, survey) / radius_m
    ratio = ratio[np.isfinite(ratio)]
    return float(np.quantile(ratio, 0.9)) if len(ratio) else None
