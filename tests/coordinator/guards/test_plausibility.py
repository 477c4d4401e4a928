"""The limit on a weight's change, with `local_epochs` set."""

from dataclasses import replace

import numpy as np
import pytest

from fedloc.federation.downlink import TrainConfig
from fedloc.federation.local.trainer import LocalTrainer
from fedloc.federation.local.update import UpdateTask, build_update
from fedloc.federation.uplink import RoundId
from fedloc.surveys.survey import MAX_SCANS
from fedloc_coordinator.guards import PlausibilityGuard
from fedloc_coordinator.strategy.base import ClientUpdate, Round

CONFIG = TrainConfig(local_epochs=1)


def screen_update(update, model, config):
    return PlausibilityGuard().screen_updates([update], Round(1, model), config)


@pytest.mark.parametrize(("weighting", "weight"), [("coverage", 1), ("samples", MAX_SCANS)])
@pytest.mark.parametrize("change", [5.0, 2000.0])
def test_large_change_is_rejected(model, weighting, weight, change):
    counts = np.full(model.metadata.group_count, weight)
    update = ClientUpdate("pi", counts, np.zeros(1, int), np.array([change]))
    rejections = screen_update(update, model, replace(CONFIG, weighting=weighting))
    assert "changes a weight" in rejections["pi"]


@pytest.mark.parametrize("budget_bits", [8000, 10**8])
def test_device_stays_within_limit(model, survey, budget_bits):
    task = UpdateTask(model, CONFIG, RoundId(1, 1, 1, 1, b"abcd"), 0, budget_bits)
    residual = np.random.default_rng(0).normal(0, 10, len(model.weights)).astype(np.float32)
    payload = build_update(task, LocalTrainer(survey, ()), residual=residual).payload
    update = ClientUpdate.decode("pi", payload, model.metadata)
    assert len(update.values)
    assert not screen_update(update, model, CONFIG)
