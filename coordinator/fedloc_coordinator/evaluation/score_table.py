"""Formatting scores for the terminal and the report."""

from fedloc.model.metrics import Scores

_SCORE_TITLES = {
    "scan_count": "Scans",
    "mde_3d": "Mean error",
    "mde_2d": "The same with wrong floors as 0 m (the paper's eq. 6)",
    "median_m": "Median error",
    "p95_m": "95th percentile",
    "building_accuracy": "Right building",
    "floor_accuracy": "Right floor",
    "success_rate": "Right building and floor",
    "room_accuracy": "Right room",
    "within_radius_rate": "Inside the radius",
    "unknown_rate": "Answered unknown",
}


def build_score_rows(*columns: Scores) -> list[list[str]]:
    """Return a row of title and values for each score that is not None in the first column."""
    return [
        [title, *(_format_score(field, getattr(scores, field)) for scores in columns)]
        for field, title in _SCORE_TITLES.items()
        if getattr(columns[0], field) is not None
    ]


def format_distance(distance_m: float | None) -> str:
    return "" if distance_m is None else f"{distance_m:.2f} m"


def format_rate(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"


def _format_score(field: str, value: float | None) -> str:
    if field == "scan_count":
        return f"{value:,}"
    return format_rate(value) if field.endswith(("accuracy", "rate")) else format_distance(value)
