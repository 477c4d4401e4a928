"""Applying the tracker to a survey's predictions."""

import math
from collections import defaultdict

import numpy as np

from fedloc.model.fix import Fix
from fedloc.model.inference import Predictions
from fedloc.model.tracking import Track
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey


def track_predictions(predictions: Predictions, survey: Survey, site: Site) -> Predictions:
    """Filter `predictions` with one track for each device, in the order of `survey`."""
    tracks: dict[str, Track] = defaultdict(Track)
    fixes = []
    for scan_index, (x, y) in enumerate(predictions.xy.tolist()):
        fix = Fix(
            "",
            predictions.building[scan_index],
            predictions.floor[scan_index],
            room=predictions.room[scan_index],
            reason="unknown" if predictions.status[scan_index] else None,
        )
        if not math.isnan(x):
            fix = fix.with_position(x, y, float(predictions.radius_m[scan_index]), None)
        track = tracks[survey.device[scan_index]]
        fixes.append(track.update(fix, float(survey.time_s[scan_index]), site))
    return Predictions(
        status=np.array([fix.status != "ok" for fix in fixes], np.intp),
        building=np.array([fix.building for fix in fixes], object),
        floor=np.array([fix.floor for fix in fixes], object),
        room=np.array([fix.room for fix in fixes], object),
        xy=np.array([(fix.x, fix.y) for fix in fixes], float).reshape(-1, 2),
        radius_m=np.array([fix.radius_m for fix in fixes], float),
        confidence=predictions.confidence,
    )
