"""The recipe, on the NumPy backend. Keras is held to the same network and gradients elsewhere."""

import numpy as np
import pytest

from fedloc.model.inference import predict
from fedloc.model.metrics import compute_scores
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.scan import Scan
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.training.batches import generate_batches
from fedloc.training.central import train
from fedloc.training.examples import Examples
from fedloc.training.new_model import build_metadata
from fedloc.training.numpy_backend import NumpyBackend
from fedloc_coordinator.demo.synthetic import SyntheticSite
from support import get_shared_path, measure_error_m


def test_estimate_and_radius_generalize(survey, test_survey):
    result = train(survey, build_metadata(survey, "default", Site()))
    scores = compute_scores(predict(result.model, test_survey), test_survey)
    assert result.estimate.mde_3d == pytest.approx(scores.mde_3d, rel=0.35)
    assert 0.8 < scores.within_radius_rate < 0.99


@pytest.mark.parametrize(
    ("case", "min_accuracy"),
    [("hotspot-room-only", 0.92), ("unbalanced-rooms", 0.92), ("half-aps-gone", 0.85)],
)
def test_room_accuracy_on_difficult_surveys(case, min_accuracy):
    survey, test = (
        read_survey(get_shared_path(f"cases/{case}/{name}.jsonl")) for name in ("survey", "test")
    )
    model = train(survey, build_metadata(survey, "default", Site())).model
    assert len(model.metadata.schema.aps) == 12
    assert compute_scores(predict(model, test), test).room_accuracy >= min_accuracy


@pytest.fixture(scope="module")
def large_site():
    """A survey with over 1,000 grid cells, a test survey, and the model's metadata."""
    site = SyntheticSite(buildings=3, floors=2, rooms=(8, 3))
    rng = np.random.default_rng(0)
    scans = site.generate_survey(rng, 300, 1)
    test = site.generate_survey(rng, 60, 1)
    metadata = build_metadata(scans, "default", Site(cell_m=2))
    assert len(metadata.schema.grid_cells) > 1000
    return scans, test, metadata


def test_local_batches_cover_part_of_site(large_site):
    scans, _, metadata = large_site
    rng = np.random.default_rng(0)
    for batch in generate_batches(Examples.from_survey(scans, metadata), rng, 128, 20, local=True):
        assert batch.features.shape == (128, len(batch.local_groups.aps))
        assert len(batch.local_groups.grid_cells) < 0.8 * len(metadata.schema.grid_cells)
        np.testing.assert_allclose(batch.targets["places"].sum(axis=1), 1, rtol=1e-4)


def test_local_batches_match_global_accuracy(large_site, monkeypatch):
    scans, test, metadata = large_site
    local_error_m = measure_error_m(train(scans, metadata, epochs=50).model, test)
    monkeypatch.setattr(NumpyBackend, "takes_local_batches", False)
    global_error_m = measure_error_m(train(scans, metadata, epochs=50).model, test)
    assert local_error_m < 1.15 * global_error_m
    assert global_error_m < 5.2


@pytest.mark.parametrize(
    ("point_scan_count", "room_scan_count", "expects_advice"),
    [(720, 20, True), (0, 20, False), (720, 0, False)],
)
def test_outline_advice_for_mixed_surveys(
    survey, point_scan_count, room_scan_count, expects_advice
):
    scans = list(survey)
    room_scans = [Scan(scan.wifi, room="Ward 3") for scan in scans[:room_scan_count]]
    mixed_survey = Survey.from_scans([*scans[:point_scan_count], *room_scans])
    result = train(mixed_survey, build_metadata(mixed_survey, "default", Site()), epochs=1)
    assert ("Ward 3. Outline" in result.expectation) == expects_advice
