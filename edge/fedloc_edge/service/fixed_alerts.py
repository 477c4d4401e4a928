"""The alerts of a device that stays at a fixed reference point."""

from collections.abc import Sequence

import numpy as np

from fedloc.federation.uplink import DeviceAlert
from fedloc.model.inference import predict
from fedloc.model.metrics import Outcomes
from fedloc.model.model import Model
from fedloc.surveys.survey import Survey
from fedloc_edge.storage.survey_info import SurveyInfo

_RECENT_SCAN_COUNT = 15
_MIN_SCAN_COUNT = 8
_MAX_ERROR_RADII = 1.5
_MAX_ERROR_PENALTIES = 3
_MAX_WRONG_FRACTION = 0.7
_MAX_LISTED_APS = 6
_PAUSED_ALERT = DeviceAlert(
    "fixed_paused",
    "It seems to have been moved, and has paused its labelling. "
    "Put it back, or give its new position with 'edge-client survey add --fixed'.",
)


def build_fixed_survey_alerts(
    survey: SurveyInfo, scans: Survey, model: Model | None
) -> list[DeviceAlert]:
    """Alert if `survey` is paused, or `model` mislocates the latest of its `scans`."""
    if survey.status.is_paused:
        return [_PAUSED_ALERT]
    if model is None or not model.metadata.schema.aps or len(scans) < _MIN_SCAN_COUNT:
        return []
    recent = scans.take(np.arange(len(scans))[-_RECENT_SCAN_COUNT:])
    recent = recent.project_from(model.metadata.site.origin)
    predictions = predict(model, recent)
    outcomes = Outcomes.from_predictions(predictions, recent)
    max_error_m = np.fmin(
        _MAX_ERROR_RADII * predictions.radius_m,
        _MAX_ERROR_PENALTIES * model.metadata.schema.miss_penalty_m,
    )
    far_mask = outcomes.error_m > max_error_m
    if (outcomes.is_miss | far_mask).mean() <= _MAX_WRONG_FRACTION:
        return []
    location = "on another floor or in another room"
    if far_mask.mean() > 0.5:
        location = f"{np.median(outcomes.error_m):.0f} m from its fixed position"
    message = (
        f"The model puts it {location}. If the position is right, survey around it. "
        "If not, give the right one with 'edge-client survey add --fixed'."
    )
    return [DeviceAlert("fixed_off_spot", message)]


def build_moved_ap_alerts(moved_aps: Sequence[str]) -> list[DeviceAlert]:
    if not moved_aps:
        return []
    names = ", ".join(name[:40] for name in moved_aps[:_MAX_LISTED_APS])
    if len(moved_aps) > _MAX_LISTED_APS:
        names += " and more"
    message = (
        f"These APs seem to have been moved: {names}. Devices that pass them will relearn them. "
        "If fixes near them stay poor, survey there again."
    )
    return [DeviceAlert("ap_moved", message)]
