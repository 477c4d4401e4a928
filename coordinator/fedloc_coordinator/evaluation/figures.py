"""Matplotlib figures of localization errors, as PNG."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedloc.arrays import Array, find_unique_rows
from fedloc.errors import import_extra
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey

PHONE_FIGURE_WIDTH_IN = 4.0
"""At this width, 10-point text is 12 pixels high on a phone."""
PHONE_FIGURE_DPI = 180
_MAX_FLOOR_MAPS = 60
_MAP_HEIGHT_IN = 3.6
_CDF_POINT_COUNT = 401
_CDF_X_LIMIT_INDEX = 392
"""The x axis ends at the 98th percentile."""


def create_figure(width_in: float, height_in: float) -> Any:
    # Without this, a room called "$x" would be parsed as mathtext.
    import_extra("matplotlib", "coordinator").rcParams["text.parse_math"] = False
    figure_module = import_extra("matplotlib.figure", "coordinator")
    return figure_module.Figure((width_in, height_in), layout="constrained")


def to_png(figure: Any, dpi: int = 90) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # glyphs that are missing from the font
        figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def format_floor_title(building: str, floor: str) -> str:
    """Return a title such as "building A, floor 1", or "site" if both labels are empty."""
    labels = {"building": building, "floor": floor}
    return ", ".join(f"{kind} {name}" for kind, name in labels.items() if name) or "site"


def draw_cdf(axes: Any, errors_m: Mapping[str, Array]) -> None:
    """Plot the cumulative distribution of each method's errors. NaN is ignored."""
    fractions = np.linspace(0, 1, _CDF_POINT_COUNT)
    curves = {name: np.nanquantile(error_m, fractions) for name, error_m in errors_m.items()}
    for name, curve in curves.items():
        axes.plot(curve, 100 * fractions, label=name)
    axes.set(xlabel="Error (m)", ylabel="Scans within it (%)", ylim=(0, 100))
    axes.set_xlim(0, max(curve[_CDF_X_LIMIT_INDEX] for curve in curves.values()) + 0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")


def draw_error_map(axes: Any, xy: Array, error_m: Array, max_error_m: float, title: str) -> Any:
    """Plot each reference point in `xy` (scans, 2), coloured by its mean `error_m` (scans,).

    The colour scale ends at `max_error_m`. Returns the scatter plot, for a colour bar.
    """
    first_scan_indexes, point_indexes = find_unique_rows(*xy.T)
    mean_error_m = np.bincount(point_indexes, error_m) / np.bincount(point_indexes)
    order = np.argsort(mean_error_m)
    x, y = xy[first_scan_indexes][order].T
    scatter = axes.scatter(
        x, y, c=mean_error_m[order], s=14, cmap="viridis_r", vmin=0, vmax=max_error_m
    )
    axes.set_title(title, fontsize=10)
    axes.set_aspect("equal", adjustable="datalim")
    axes.tick_params(labelsize=7)
    axes.ticklabel_format(style="plain", useOffset=False)  # map coordinates can be in the millions
    axes.locator_params(nbins=4)
    return scatter


def render_error_maps(survey: Survey, error_m: Array, site: Site) -> dict[str, bytes]:
    """Return a PNG for each floor by caption, all on one colour scale. NaN errors are omitted."""
    scored_mask = ~np.isnan(error_m)
    survey = survey.take(scored_mask)
    error_m = error_m[scored_mask]
    first_scan_indexes, floor_indexes = find_unique_rows(survey.building, survey.floor)
    max_error_m = float(np.quantile(error_m, 0.95)) + 0.1
    maps = {}
    for floor_index, scan_index in enumerate(first_scan_indexes[:_MAX_FLOOR_MAPS]):
        mask = floor_indexes == floor_index
        building = survey.building[scan_index]
        floor = survey.floor[scan_index]
        figure = create_figure(PHONE_FIGURE_WIDTH_IN, _MAP_HEIGHT_IN)
        axes = figure.add_subplot()
        _draw_outlines(axes, site, building, floor)
        scatter = draw_error_map(axes, survey.xy[mask], error_m[mask], max_error_m, title="")
        axes.tick_params(labelsize=10)
        figure.colorbar(scatter, location="bottom", label="Mean error (m)", aspect=30)
        caption = f"{format_floor_title(building, floor)}: {error_m[mask].mean():.1f} m"
        maps[caption] = to_png(figure, PHONE_FIGURE_DPI)
    return maps


def _draw_outlines(axes: Any, site: Site, building: str, floor: str) -> None:
    for site_floor in site.floors:
        if site_floor.matches_floor(building, floor):
            for room in site_floor.rooms:
                axes.fill(*np.transpose(room.polygon), fill=False, edgecolor="0.75", zorder=0)


def draw_lines(
    axes: Any, lines: Mapping[str, tuple[Sequence[float], Sequence[float]]], **properties: str
) -> None:
    """Plot `lines`, which maps a label to (x values, y values). `properties` go to `axes.set`."""
    for label, (x_values, y_values) in lines.items():
        axes.plot(x_values, y_values, marker=".", label=label)
    axes.set(**properties)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":  # its default labels are mathtext, which is disabled
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    if len(lines) > 1:
        axes.legend()
