"""Deciding whether a survey's coordinates are degrees or metres."""

from dataclasses import replace

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError
from fedloc.surveys.geography import wrap_degrees
from fedloc.surveys.survey import Survey

_MAX_LATITUDE = 90
_MAX_LONGITUDE = 180
_MAX_SITE_SPAN_DEGREES = 0.5
"""About 50 km."""
_MAX_MEDIAN_DEVIATION_DEGREES = 0.005
"""About 500 m."""
_METRE_RESOLUTION = 0.01
"""Positions in metres rarely have finer digits than this, and positions in degrees do."""
_ROUNDING_TOLERANCE = 1e-9
_MIN_FINE_FRACTION = 0.9
_POINT_RESOLUTION = 1e-6
_CLUSTER_SIZE_M = 0.05
_MAX_CLUSTER_COUNT = 4
_MIN_POINTS_PER_CLUSTER = 2


def resolve_degrees(survey: Survey) -> Survey:
    """Keep latitude and longitude only for scans without x and y, and only if they are degrees.

    Some surveys, such as UJIIndoorLoc, give metres under those headings. Those become y and x.
    Raises InvalidDataError for degrees that span more than a site.
    """
    if survey.degrees is None:
        return survey
    degrees = np.where(survey.has_coordinates[:, None], np.nan, survey.degrees)
    no_fix_mask = (degrees == 0).all(axis=1)  # a GPS logger writes (0, 0) indoors
    if _are_site_degrees(degrees[~np.isnan(degrees[:, 0]) & ~no_fix_mask]):
        return replace(survey, degrees=np.where(no_fix_mask[:, None], np.nan, degrees))
    xy = np.where(survey.has_coordinates[:, None], survey.xy, degrees[:, ::-1])
    return replace(survey, xy=xy, degrees=None)


def _are_site_degrees(positions: Array) -> bool:
    """Return whether `positions`, (scans, 2), are the latitudes and longitudes of one site."""
    if not len(positions) or (np.abs(positions) > (_MAX_LATITUDE, _MAX_LONGITUDE)).any():
        return False
    offsets = wrap_degrees(positions - positions[0])
    if np.ptp(offsets, axis=0).max() < _MAX_SITE_SPAN_DEGREES:
        return True
    deviations = np.abs(offsets - np.median(offsets, axis=0))
    is_clustered = np.median(deviations) < _MAX_MEDIAN_DEVIATION_DEGREES
    fine_fraction = (positions % _METRE_RESOLUTION > _ROUNDING_TOLERANCE).mean()
    if is_clustered and fine_fraction > _MIN_FINE_FRACTION:
        latitude, longitude = positions[deviations.sum(axis=1).argmax()]
        raise InvalidDataError(
            "its latitudes and longitudes span over 50 km; remove the rows that are not at the "
            f"site, such as {latitude}, {longitude}"
        )
    return False


def reject_degrees_as_metres(survey: Survey) -> None:
    """Raise InvalidDataError if x and y vary so little that they must be degrees."""
    xy = survey.xy[survey.has_coordinates]
    if not len(xy) or np.abs(xy).max() > _MAX_LONGITUDE or survey.degrees is not None:
        return
    point_count = _count_occupied_cells(xy, _POINT_RESOLUTION)
    cluster_count = _count_occupied_cells(xy, _CLUSTER_SIZE_M)
    is_one_cluster = 0 < np.ptp(xy, axis=0).max() < _CLUSTER_SIZE_M
    has_dense_clusters = point_count >= _MIN_POINTS_PER_CLUSTER * cluster_count
    if is_one_cluster or (has_dense_clusters and cluster_count <= _MAX_CLUSTER_COUNT):
        raise InvalidDataError(
            f"the first scan is at {xy[0, 0]}, {xy[0, 1]} and others are as close, so these are "
            "degrees; say which is which, as in --column latitude=Y --column longitude=X"
        )


def _count_occupied_cells(xy: Array, cell_size: float) -> int:
    columns, rows = np.round(xy / cell_size).T
    return len(np.unique(columns + 1j * rows))  # much faster than unique(axis=0)
