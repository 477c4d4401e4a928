"""The guard interface: three hooks into a round."""

from collections.abc import Sequence

from fedloc.arrays import Array
from fedloc.federation.downlink import TrainConfig
from fedloc_coordinator.guards.report_pooling import Evaluation
from fedloc_coordinator.strategy.base import ClientUpdate, Round, State


class Guard:
    """Accepts everything. A subclass overrides the hooks that it needs."""

    def __init__(self) -> None:
        self.state: State = {}
        """Saved with each round, and emptied when the model is replaced or rolled back."""

    def screen_updates(
        self, updates: Sequence[ClientUpdate], round: Round, config: TrainConfig
    ) -> dict[str, str]:
        """Return the reason for each device whose update must be rejected."""
        return {}

    def limit_change(self, change: Array) -> Array:
        """Return the part of the strategy's (weights,) `change` that may be applied."""
        return change

    def review_candidate(self, evaluation: Evaluation) -> str:
        """Return the reason to reject the candidate, or "" to accept it."""
        return ""
