"""Building a Policy from the options that `serve` and `simulate` share."""

from pathlib import Path

from fedloc.surveys.files.read import read_survey
from fedloc_coordinator.rounds.pipeline import Policy
from fedloc_coordinator.strategy.loading import load_strategy


def load_policy(
    strategy_spec: str | None, server_survey_path: Path | None, columns: dict[str, str]
) -> Policy:
    """Load the strategy ("FILE.py:Class" or "module:Class") and the coordinator's own survey."""
    strategy = load_strategy(strategy_spec)
    server_survey = read_survey(server_survey_path, columns) if server_survey_path else None
    return Policy(strategy=strategy, server_survey=server_survey)
