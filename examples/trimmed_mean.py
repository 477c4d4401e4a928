"""A strategy of your own: the trimmed mean, which ignores each weight's most extreme changes.

coordinator simulate survey.csv --test test.csv --strategy examples/trimmed_mean.py:TrimmedMean
"""

from collections.abc import Sequence

import numpy as np

from fedloc_coordinator.strategy import ClientUpdate, FedAvg, Round


class TrimmedMean(FedAvg):
    trim_fraction = 0.2
    """The fraction of the devices to drop at each end."""

    def aggregate(self, updates: Sequence[ClientUpdate], round: Round) -> np.ndarray:
        size = len(round.model.weights)
        changes = np.sort([update.dense(size) for update in updates], axis=0)
        trim_count = int(self.trim_fraction * len(updates))
        return changes[trim_count : len(updates) - trim_count].mean(axis=0)
