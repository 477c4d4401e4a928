import numpy as np
import pytest

from fedloc.model.decoding import FixStatus
from fedloc.model.inference import Predictions, predict
from fedloc.model.metrics import compute_scores
from fedloc.surveys.scan import Scan
from fedloc.surveys.survey import Survey


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("building_accuracy", 0.75),
        ("floor_accuracy", 0.75),
        ("success_rate", 0.5),
        ("mde_2d", (5 + 1) / 4),
        ("mde_3d", (5 + 1 + 10 + 24) / 4),
        ("unknown_rate", 0.25),
        ("within_radius_rate", 0.5),
        ("room_accuracy", None),
    ],
)
def test_metrics_include_unknown_fixes(metric, expected):
    survey = Survey.from_scans(Scan({"ap": -50}, 0, 0, "A", "1") for _ in range(4))
    predictions = Predictions(
        status=np.array([0, 0, 0, FixStatus.OFF_SITE]),
        building=np.array(list("AAAB"), object),
        floor=np.array(list("1121"), object),
        room=survey.room,
        xy=np.array([[3, 4], [0, 1], [6, 8], [0, 24.0]]),
        radius_m=np.full(4, 6.0),
        confidence=np.ones(4),
    )
    assert getattr(compute_scores(predictions, survey), metric) == expected


@pytest.mark.parametrize(
    ("unknown_ap_count", "status"),
    [(0, FixStatus.OK), (1, FixStatus.OK), (60, FixStatus.OFF_SITE)],
    ids=["plain", "one hotspot", "elsewhere"],
)
def test_status_with_unknown_aps(model, test_survey, unknown_ap_count, status):
    wifi = {**next(iter(test_survey)).wifi, **{f"other{n}": -35 for n in range(unknown_ap_count)}}
    assert predict(model, Survey.from_scans([Scan(wifi)])).status[0] == status


def test_aliases_count_as_one_radio(model):
    names = sorted(model.metadata.schema.names)
    alias = next(name for name in names if name.endswith("01"))
    one_radio = Scan({alias: -60, alias[:-1] + "0": -60})
    two_radios = Scan({names[0]: -60, names[-1]: -60})
    statuses = predict(model, Survey.from_scans([one_radio, two_radios, Scan({})])).status
    assert list(statuses) == [FixStatus.TOO_FEW_RADIOS, FixStatus.OK, FixStatus.TOO_FEW_RADIOS]
