"""`coordinator evaluate --report`: one self-contained HTML page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedloc.arrays import Array, find_unique_rows
from fedloc.model.grid import to_cell_indexes
from fedloc.model.inference import Predictions
from fedloc.model.metrics import Outcomes, compute_cost_m, compute_mean, compute_scores
from fedloc.model.model import Model
from fedloc.surveys.site import to_data_url
from fedloc.surveys.survey import NameIndex, Survey
from fedloc_coordinator.evaluation.figures import (
    PHONE_FIGURE_DPI,
    PHONE_FIGURE_WIDTH_IN,
    create_figure,
    draw_cdf,
    format_floor_title,
    render_error_maps,
    to_png,
)
from fedloc_coordinator.evaluation.score_table import build_score_rows, format_distance, format_rate

_CDF_HEIGHT_IN = 2.8
_MAX_MATRIX_LABELS = 15
_MAX_CONFUSION_ROWS = 30
_MAX_DEVICE_ROWS = 100
_MAX_AREA_ROWS = 10
_AREA_WIDTH_CELLS = 3
_GROUP_HEADINGS = ("Scans", "Mean error", "Right floor", "Right room", "Unknown")


class _Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


def render_report(model: Model, survey: Survey, methods: Mapping[str, Predictions]) -> str:
    """Return the page. The first item of `methods` is the model's, and the others are baselines."""
    from jinja2 import Environment, PackageLoader

    predictions = next(iter(methods.values()))
    outcomes = Outcomes.from_predictions(predictions, survey)
    cdf = ""
    floor_maps = {}
    if not np.isnan(outcomes.error_m).all():
        cdf = _to_data_url(_render_cdf(methods, survey))
        pngs = render_error_maps(survey, outcomes.error_m, model.metadata.site)
        floor_maps = {caption: _to_data_url(png) for caption, png in pngs.items()}
    tables = {"Where to survey next": _build_area_table(model, survey, predictions, outcomes)}
    if any(survey.floor):
        tables["Floor confusion"] = _build_confusion_table(survey.floor, predictions.floor)
    if any(survey.room):
        tables["Room confusion"] = _build_confusion_table(survey.room, predictions.room)
    if any(survey.device):
        tables["By device"] = _build_device_table(survey, predictions, outcomes)
    scores = [compute_scores(method, survey) for method in methods.values()]
    metadata = model.metadata
    environment = Environment(loader=PackageLoader(__package__, "assets"), autoescape=True)
    return environment.get_template("report.html").render(
        title=f"Model version {metadata.version} of {metadata.site.name or metadata.site_id}",
        scores=_Table(["", *methods], build_score_rows(*scores)),
        cdf=cdf,
        floor_maps=floor_maps,
        tables=tables,
    )


def _to_data_url(png: bytes) -> str:
    return to_data_url(png, "A figure")


def _render_cdf(methods: Mapping[str, Predictions], survey: Survey) -> bytes:
    errors_m = {}
    for name, predictions in methods.items():
        error_m = np.hypot(*(predictions.xy - survey.xy).T)
        if not np.isnan(error_m).all():
            errors_m[name] = error_m
    figure = create_figure(PHONE_FIGURE_WIDTH_IN, _CDF_HEIGHT_IN)
    draw_cdf(figure.add_subplot(), errors_m)
    return to_png(figure, PHONE_FIGURE_DPI)


def _build_confusion_table(true_labels: Array, predicted_labels: Array) -> _Table:
    """Return a confusion matrix, or the most common errors if the matrix would be too wide.

    Labels that differ only in letter case are one label, spelled as in `true_labels`.
    """
    name_index = NameIndex()
    true_names = [name_index.names[name_index[label]] for label in true_labels]
    predicted_names = [name_index.names[name_index[label]] for label in predicted_labels]
    pairs = zip(true_names, predicted_names, strict=True)
    counts = Counter((true, predicted or "(none)") for true, predicted in pairs if true)
    row_labels = sorted({true for true, _ in counts})
    column_labels = sorted({label for pair in counts for label in pair})
    if len(column_labels) <= _MAX_MATRIX_LABELS:
        rows = [
            [true, *(counts[true, predicted] or "" for predicted in column_labels)]
            for true in row_labels
        ]
        return _Table(["True ↓, answered →", *column_labels], rows)
    errors = [
        (true, predicted, count)
        for (true, predicted), count in counts.most_common()
        if true != predicted
    ]
    return _Table(["True", "Answered", "Scans"], errors[:_MAX_CONFUSION_ROWS])


def _summarize_group(scan_mask: Array, predictions: Predictions, outcomes: Outcomes) -> list[str]:
    """Return the values under `_GROUP_HEADINGS` for the scans in `scan_mask`."""
    return [
        f"{int(scan_mask.sum()):,}",
        format_distance(compute_mean(outcomes.error_m[scan_mask])),
        format_rate(compute_mean(outcomes.floor[scan_mask])),
        format_rate(compute_mean(outcomes.room[scan_mask])),
        format_rate(compute_mean(predictions.status[scan_mask] != 0)),
    ]


def _build_device_table(survey: Survey, predictions: Predictions, outcomes: Outcomes) -> _Table:
    rows = [
        [device or "none", *_summarize_group(survey.device == device, predictions, outcomes)]
        for device, _ in Counter(survey.device).most_common(_MAX_DEVICE_ROWS)
    ]
    return _Table(["Device", *_GROUP_HEADINGS], rows)


def _build_area_table(
    model: Model, survey: Survey, predictions: Predictions, outcomes: Outcomes
) -> _Table:
    """Rank areas by their error above the site's mean.

    An area is a square of grid cells, or a room for scans without coordinates.
    """
    schema = model.metadata.schema
    rooms = np.where(survey.has_coordinates, "", survey.room)
    squares = to_cell_indexes(survey.xy, _AREA_WIDTH_CELLS * schema.cell_m or 1)
    first_scan_indexes, area_indexes = find_unique_rows(
        survey.building, survey.floor, rooms, *squares.T
    )
    costs_m = compute_cost_m(outcomes.error_m, outcomes.is_miss | (predictions.status != 0), schema)
    scan_excess_m = np.where(survey.is_labelled, costs_m - costs_m.mean(), 0)
    area_excess_m = np.bincount(area_indexes, scan_excess_m) / np.sqrt(np.bincount(area_indexes))
    row_count = min(_MAX_AREA_ROWS, np.count_nonzero(area_excess_m > 0))
    rows = []
    for area_index in np.argsort(-area_excess_m)[:row_count]:
        scan_mask = area_indexes == area_index
        scan_index = first_scan_indexes[area_index]
        building = survey.building[scan_index]
        floor = survey.floor[scan_index]
        x, y = survey.xy[scan_mask].mean(axis=0)
        title = rooms[scan_index] or f"near x {x:.0f}, y {y:.0f}"
        if building or floor:
            title = f"{format_floor_title(building, floor)}: {title}"
        rows.append([title, *_summarize_group(scan_mask, predictions, outcomes)])
    return _Table(["Area", *_GROUP_HEADINGS], rows)
