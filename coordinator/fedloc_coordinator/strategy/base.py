"""The strategy interface and its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedloc.arrays import Array
from fedloc.federation.downlink import TrainConfig
from fedloc.federation.uplink import Update, unpack_delta
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.schema_delta import SchemaDelta
from fedloc.upkeep.site_upkeep import DailyUpdate
from fedloc_coordinator.config import FederationSettings

State = dict[str, Any]
"""A pipeline part's checkpointed models, arrays and JSON values, by name.
Replace a value and never mutate it, because checkpoints share it."""


@dataclass(frozen=True, eq=False)
class Round:
    number: int
    model: Model
    """The published model, from which every device starts."""
    seed: int = 0
    decay: float = 1.0
    """Falls from 1 towards 0 as the training run nears its end."""


@dataclass(frozen=True, eq=False)
class ClientUpdate:
    """One device's sparse change to the weights: `index` gives the index of each of `values`."""

    device: str
    counts: Array
    """(groups,) the device's reference points in each parameter group (see
    `ModelMetadata.group_offsets`). Negative for a class that it lacks but the model predicts."""
    index: Array
    values: Array
    proposal: SchemaDelta = field(default_factory=SchemaDelta)
    """The APs, grid cells and labels that the device has and the model lacks."""
    adaptation: DailyUpdate | None = None
    """The part from unlabelled scans. It is aggregated separately, so a strategy can ignore it."""

    @classmethod
    def decode(cls, device: str, payload: bytes, metadata: ModelMetadata) -> "ClientUpdate":
        """Raises ProtocolError if `payload` is malformed."""
        update = Update.unpack(payload)
        counts = update.decode_all_counts(metadata)
        index, values = update.decode_changes(metadata, counts)
        adaptation = None
        if update.sightings:
            labelled_mask = counts.group_counts[metadata.weight_groups[index]] != 0
            adaptation = DailyUpdate(
                counts.ap_observations,
                counts.ap_scan_counts,
                index[~labelled_mask],
                values[~labelled_mask],
            )
            index = index[labelled_mask]
            values = values[labelled_mask]
        proposal = unpack_delta(update.delta, metadata.schema)
        return cls(device, counts.group_counts, index, values, proposal, adaptation)

    @property
    def weight(self) -> float:
        """The number of scans, or of reference points if the round's `weighting` is "coverage"."""
        return float(self.counts[0])

    @property
    def group_weights(self) -> Array:
        return np.abs(self.counts)

    @property
    def coverage(self) -> Array:
        return np.maximum(self.counts, 0)

    @property
    def is_empty(self) -> bool:
        """Whether the device had no survey to train on and nothing to propose."""
        return not self.weight and self.proposal == SchemaDelta()

    def dense(self, size: int) -> Array:
        """Return the change to each of the model's `size` weights."""
        change = np.zeros(size, np.float32)
        change[self.index] = self.values
        return change


class Strategy(ABC):
    def __init__(self, settings: FederationSettings) -> None:
        self.settings = settings
        self.state: State = {}
        """Saved with each round, and emptied when the model is replaced or rolled back."""

    @abstractmethod
    def configure_train(self, round: Round) -> TrainConfig:
        """Return the round's training configuration. It may be called more than once a round."""

    @abstractmethod
    def aggregate(self, updates: Sequence[ClientUpdate], round: Round) -> Array:
        """Return the change to `round.model.weights`. `updates` is never empty."""

    def begin_run(self, model: Model) -> None:  # noqa: B027
        """Called when new training data starts a training run from `model`."""

    def rejected(self) -> None:  # noqa: B027
        """Called when the last result of `aggregate` was not published."""
