import numpy as np
import pytest

from fedloc.surveys.scan import Scan
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.training.central import train
from fedloc.training.estimate import compute_confidence_interval
from fedloc.training.new_model import build_metadata


def generate_scans(scan_count, **labels):
    readings = np.random.default_rng(0).integers(-80, -40, (scan_count, 4)).tolist()
    aps = [f"00:00:00:00:0{index}:00" for index in range(4)]
    return [Scan(dict(zip(aps, rssi_dbm, strict=True)), **labels) for rssi_dbm in readings]


def train_on_scans(scans):
    survey = Survey.from_scans(scans)
    return train(survey, build_metadata(survey, "default", Site()), epochs=1)


def train_on_rooms(*scan_counts):
    return train_on_scans(
        scan
        for index, scan_count in enumerate(scan_counts)
        for scan in generate_scans(scan_count, room=f"Room {index}", floor="1")
    )


@pytest.mark.parametrize(
    "scan_counts", [(8, 2, 3), (300, 5, 5), (300,)], ids=["few-scans", "unbalanced", "one-room"]
)
def test_insufficient_evidence_gives_no_figure(scan_counts):
    result = train_on_rooms(*scan_counts)
    assert "%" not in str(result)
    assert result.as_dict()["expected"] is None


def test_sparse_rooms_are_listed():
    expectation = train_on_rooms(300, 5, 3).expectation
    assert expectation.endswith("about 49 each: Room 2 (has 3), Room 1 (has 5).")


@pytest.mark.parametrize("room_count", [2, 3, 12])
def test_recommended_scans_suffice(room_count):
    scan_count = train_on_rooms(*[3] * room_count).recommended_room_scans
    result = train_on_rooms(*[scan_count] * room_count)
    assert "the right room in" in result.expectation
    assert result.sparse_rooms == ()


def test_training_points_give_no_distance():
    result = train_on_scans(scan for x in (0, 10, 20) for scan in generate_scans(100, x=x, y=0))
    assert result.estimate is None
    assert "survey more points" in result.expectation


@pytest.mark.parametrize(
    ("rate", "sample_size", "expected"), [(1.0, 20, (0.839, 1.0)), (0.5, 100, (0.404, 0.596))]
)
def test_wilson_interval(rate, sample_size, expected):
    assert compute_confidence_interval(rate, sample_size) == pytest.approx(expected, abs=1e-3)
