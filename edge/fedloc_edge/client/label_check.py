"""Detecting accidental mistakes in a survey's labels, before the model learns them.

The model is also wrong about an area that nobody has surveyed, so disagreement alone is not a
contradiction. Either the labels name grid cells or rooms for which the model knows different scans,
or one systematic error, such as an offset or the wrong unit, explains the whole disagreement.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fedloc.arrays import Array, find_unique_rows
from fedloc.model.inference import Predictions, predict
from fedloc.model.metadata import ModelMetadata
from fedloc.model.metrics import Outcomes
from fedloc.model.model import Model
from fedloc.model.schema import CELL_TABLE, FLOOR_TABLE, ROOM_TABLE
from fedloc.surveys.survey import Survey
from fedloc.training.examples import get_class_labels

MIN_SCAN_COUNT = 3
"""Fewer scans can disagree with the model by chance."""
_MAX_SAMPLE_SIZE = 600
_MIN_CONFIDENCE = 0.6
"""The probability that the model must give another floor or room for a scan to conflict."""
_MIN_CONFLICT_RADII = 2.0
"""How many radii from the prediction a label must be for a scan to conflict."""
_BASELINE_CONFLICT_FRACTION = 0.25
"""Up to this fraction of correct labels may conflict, since a model can be locally wrong."""
_SINGLE_POINT_CONFLICT_FRACTION = 0.95
_MAX_MEDIAN_ERROR_RADII = 0.7
"""90% of correct labels lie within the radius, so their median lies well within this."""
_MIN_CORRECTION_POINT_COUNT = 6
"""With fewer reference points, some offset or scale fits by chance."""
_MIN_SLOPE = 0.6
_MIN_R_SQUARED = 0.5


def find_contradiction(survey: Survey, model: Model, scan_mask: Array | bool = True) -> str:
    """Describe how the scans in `scan_mask` contradict `model`. Return "" if they do not.

    `scan_mask` has shape (scans,), or is True for all scans.
    """
    metadata = model.metadata
    indexes = np.flatnonzero(survey.is_labelled & scan_mask)
    if reason := _find_unlisted_floor(survey.building[indexes], survey.floor[indexes], metadata):
        return reason
    is_in_degrees = survey.degrees is not None and not np.isnan(survey.degrees[indexes]).all()
    if is_in_degrees and metadata.schema.grid_cells and not metadata.site.origin:
        return "it is in degrees, and the site file gives no origin to measure them from"
    stride = 1 + len(indexes) // _MAX_SAMPLE_SIZE
    sample = survey.take(indexes[::stride])
    predictions = predict(model, sample)
    located_indexes = np.flatnonzero(predictions.status == 0)
    if not len(located_indexes):
        return ""
    sample = sample.take(located_indexes)
    predictions = predictions.take(located_indexes)
    return _find_systematic_error(sample, predictions) or _find_conflicting_area(
        sample, predictions, metadata, stride
    )


def _find_unlisted_floor(buildings: Array, floors: Array, metadata: ModelMetadata) -> str:
    """Describe a floor that is in neither the site file nor the model.

    A site file that omits one of the model's floors is taken to be incomplete, and forbids none.
    """
    site_floors = metadata.site.floors
    model_floors = {floor.lower() for floor in metadata.schema.floors}
    if not site_floors or not model_floors <= {entry.floor.lower() for entry in site_floors}:
        return ""
    for building, floor in sorted(set(zip(buildings, floors, strict=True))):
        is_new = floor and floor.lower() not in model_floors
        if is_new and not any(entry.matches_floor(building, floor) for entry in site_floors):
            names = ", ".join(dict.fromkeys(entry.floor for entry in site_floors))
            return f"floor {floor} is not in the site file, which has {names[:100]}"
    return ""


def _find_conflicting_area(
    sample: Survey, predictions: Predictions, metadata: ModelMetadata, stride: int
) -> str:
    """Describe a floor or room where too many scans with known labels are predicted elsewhere.

    `sample` holds one in `stride` of the survey's scans.
    """
    labels = get_class_labels(sample, metadata.schema)
    outcomes = Outcomes.from_predictions(predictions, sample)
    known_cell_mask = (labels[CELL_TABLE] >= 0) & (labels[FLOOR_TABLE] >= 0)
    known_mask = np.where(sample.has_coordinates, known_cell_mask, labels[ROOM_TABLE] >= 0)
    miss_mask = outcomes.is_miss & (predictions.confidence > _MIN_CONFIDENCE)
    conflict_mask = miss_mask
    # A linear head has one radius for all scans, so it cannot say which predictions are confident.
    if metadata.architecture.location != "linear":
        conflict_mask = miss_mask | (outcomes.error_m > _MIN_CONFLICT_RADII * predictions.radius_m)
    rooms = np.where(sample.has_coordinates, "", sample.room)
    first_indexes, area_indexes = find_unique_rows(sample.building, sample.floor, rooms)
    for area_index, first in enumerate(first_indexes):
        area_mask = area_indexes == area_index
        mask = area_mask & known_mask
        if not _has_too_many_conflicts(sample.point_hashes[mask], conflict_mask[mask]):
            continue
        area = _format_area(sample.building[first], sample.floor[first], rooms[first], metadata)
        subject = f"{stride * int(area_mask.sum()):,} scans of {area}"
        if stride > 1:
            subject = f"about {subject}"
        if miss_mask[mask].sum() * 2 < conflict_mask[mask].sum():
            error_m = np.median(outcomes.error_m[mask & conflict_mask])
            return f"{subject} match locations {error_m:.0f} m from their labels"
        predicted_rooms = np.where(sample.has_coordinates, "", predictions.room)
        columns = (predictions.building, predictions.floor, predicted_rooms)
        votes = Counter(zip(*(column[mask & miss_mask] for column in columns), strict=True))
        (building, floor, room), _ = votes.most_common(1)[0]
        return f"{subject} match {_format_area(building, floor, room, metadata)}"
    return ""


def _has_too_many_conflicts(point_hashes: Array, conflict_mask: Array) -> bool:
    """Scans at one reference point have correlated errors, so each point counts once."""
    if len(point_hashes) < MIN_SCAN_COUNT:
        return False
    point_indexes = np.unique(point_hashes, return_inverse=True)[1]
    fractions = np.bincount(point_indexes, conflict_mask) / np.bincount(point_indexes)
    margin = (_SINGLE_POINT_CONFLICT_FRACTION - _BASELINE_CONFLICT_FRACTION) / len(fractions) ** 0.5
    return bool(fractions.mean() >= _BASELINE_CONFLICT_FRACTION + margin)


def _format_area(building: str, floor: str, room: str, metadata: ModelMetadata) -> str:
    if room:
        return room
    if len(metadata.schema.buildings) > 1:
        return f"building {building}, floor {floor}"
    return f"floor {floor}"


def _find_systematic_error(sample: Survey, predictions: Predictions) -> str:
    """Describe an error whose correction brings most labels to the predictions."""
    indexes = np.flatnonzero(sample.has_coordinates & ~np.isnan(predictions.radius_m))
    point_indexes = np.unique(sample.point_hashes[indexes], return_inverse=True)[1]
    if point_indexes.max(initial=0) + 1 < _MIN_CORRECTION_POINT_COUNT:
        return ""
    columns = np.column_stack([sample.xy, predictions.xy, predictions.radius_m])[indexes].T
    scan_counts = np.bincount(point_indexes)
    means = np.column_stack(
        [np.bincount(point_indexes, values) / scan_counts for values in columns]
    )
    label_xy = means[:, :2]
    predicted_xy = means[:, 2:4]
    radius_m = means[:, 4]
    error_m = np.hypot(*(label_xy - predicted_xy).T)
    if np.median(error_m / radius_m) <= _MAX_MEDIAN_ERROR_RADII:
        return ""
    for description, corrected_xy in _iter_corrections(label_xy, predicted_xy):
        residual_m = np.hypot(*(corrected_xy - predicted_xy).T)
        if (
            np.median(residual_m) < np.median(error_m) / 2
            and np.median(residual_m / radius_m) < 1
            and _is_correlated(predicted_xy, corrected_xy, label_xy - corrected_xy)
        ):
            return description
    return ""


def _iter_corrections(label_xy: Array, predicted_xy: Array) -> Iterator[tuple[str, Array]]:
    """Yield each common error's description and the corrected labels. Shapes are (points, 2)."""
    offset_m = np.median(label_xy - predicted_xy, axis=0)
    dx_m, dy_m = map(round, offset_m)
    yield f"its coordinates are off by about {dx_m} m in x and {dy_m} m in y", label_xy - offset_m

    scale = float(np.median(np.hypot(*label_xy.T) / (np.hypot(*predicted_xy.T) + 1e-9))) or 1.0
    size = f"{scale:.1f} times too large" if scale > 1 else f"{1 / scale:.1f} times too small"
    yield f"its coordinates are about {size}", label_xy / scale

    yield "its x and y are swapped", label_xy[:, ::-1]

    mirrored_y = np.median(label_xy[:, 1] + predicted_xy[:, 1]) - label_xy[:, 1]
    yield "its y axis is reversed", np.column_stack([label_xy[:, 0], mirrored_y])


def _is_correlated(predicted_xy: Array, corrected_xy: Array, displacements: Array) -> bool:
    """Whether predictions and labels correlate along the principal axis of `displacements`.

    Outside the surveyed area they do not, because the predictions cluster at its boundary.
    """
    axis = np.linalg.eigh(displacements.T @ displacements)[1][:, -1]
    matrix = np.cov(corrected_xy @ axis, predicted_xy @ axis)
    (label_variance, covariance), (_, prediction_variance) = matrix
    return bool(
        covariance > _MIN_SLOPE * label_variance
        and covariance**2 > _MIN_R_SQUARED * label_variance * prediction_variance
    )
