"""Federated averaging, as in the paper's Algorithm 1."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from fedloc.arrays import Array
from fedloc.federation.downlink import TrainConfig
from fedloc_coordinator.strategy.base import ClientUpdate, Round, Strategy


class FedAvg(Strategy):
    """Each device trains with Adam, and the results are averaged by number of scans."""

    state_key = "FedAvg"

    def configure_train(self, round: Round) -> TrainConfig:
        """Return the arguments of ClientLocalTraining, from the `[federation]` settings."""
        values = {field.name: getattr(self.settings, field.name) for field in fields(TrainConfig)}
        decay = round.decay if self.settings.decay else 1
        return replace(
            TrainConfig(**values),
            learning_rate=self.settings.learning_rate * decay,
            weighting="samples",
        )

    def aggregate(self, updates: Sequence[ClientUpdate], round: Round) -> Array:
        """ServerGlobalUpdate: Σ |D_c| · Δ_c / Σ |D_c|.

        The paper averages weights. Averaging their changes Δ_c is equivalent.
        """
        weighted_sum = np.zeros(len(round.model.weights))
        for update in updates:
            weighted_sum[update.index] += update.weight * update.values
        return weighted_sum / sum(update.weight for update in updates)
