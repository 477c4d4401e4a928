"""Checkpoints store each pipeline part's state under its `state_key`, which must not change."""

import pytest

from fedloc_coordinator.config import FederationSettings
from fedloc_coordinator.rounds.pipeline import Pipeline, Policy
from fedloc_coordinator.strategy import CoverageFedAvg, FedAvg

RELEASED_KEYS = {
    "Broadcast",
    "Admission",
    "SiteUpkeep",
    "ServerSurvey",
    "PlausibilityGuard",
    "AgreementGuard",
    "RegressionGuard",
}


class CustomStrategy(FedAvg):
    pass


@pytest.mark.parametrize(
    ("strategy", "strategy_key"),
    [(FedAvg, "FedAvg"), (CoverageFedAvg, "CoverageFedAvg"), (CustomStrategy, "CustomStrategy")],
)
def test_state_keys_match_release(model, survey, strategy, strategy_key):
    pipeline = Pipeline(Policy(strategy, server_survey=survey), FederationSettings(), model, {})
    assert pipeline.copy_part_states().keys() == RELEASED_KEYS | {strategy_key}
