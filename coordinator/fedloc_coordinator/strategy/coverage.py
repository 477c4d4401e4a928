"""The default strategy: FedAvg weighted by parameter group, with distillation and momentum."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedloc.arrays import Array
from fedloc.federation.downlink import TrainConfig
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.schema import AP_TABLE, BUILDING_TABLE
from fedloc.model.schema_delta import remap_weights
from fedloc_coordinator.strategy.base import ClientUpdate, Round
from fedloc_coordinator.strategy.distillation import Distillation
from fedloc_coordinator.strategy.fedavg import FedAvg

_FULL_WEIGHT_POINT_COUNT = 8
"""A device with fewer reference points than a room or two has less weight in the output layers."""
_NEW_AP_SUPPORT_FRACTION = 0.3
"""Of the median AP's support. A walk can outweigh that, but a fixed device cannot."""
UNTRAINED_RATE_FACTOR = 4
"""Multiplies the learning rate of a run from untrained weights, which has nothing to forget and
must move far with few changes in each round."""
_MOVING_AVERAGE_RATE = 0.03
"""The moving average spans about one run of 30 rounds."""


class CoverageFedAvg(FedAvg):
    """Averages each AP and grid cell among the devices that cover it.

    With the paper's settings, this is `FedAvg`.
    """

    state_key = "CoverageFedAvg"

    _distillation: Distillation | None = None

    def begin_run(self, model: Model) -> None:
        self.state["teacher"] = model
        self.state["average"] = model

    def configure_train(self, round: Round) -> TrainConfig:
        config = replace(super().configure_train(round), weighting=self.settings.weighting)
        teacher = self.state.get("teacher", round.model)
        if config.weighting == "coverage" and not teacher.metadata.support.any():
            return replace(
                config, learning_rate=min(UNTRAINED_RATE_FACTOR * config.learning_rate, 1)
            )
        return config

    def aggregate(self, updates: Sequence[ClientUpdate], round: Round) -> Array:
        metadata = round.model.metadata
        if self.settings.weighting == "samples":
            change = super().aggregate(updates, round)
        else:
            change = average_by_coverage(updates, metadata, self._distil_teacher(updates, round))
            if self._distillation:  # a single-band device covers its grid cells only in part
                change *= self._distillation.detected_fraction**2
        if previous := self.state.get("momentum"):
            previous_change = remap_weights(previous.weights, previous.metadata, metadata)
            change += self.settings.momentum * previous_change
        if self.settings.momentum:
            self.state["momentum"] = Model(metadata, change.astype(np.float32))
        if self.settings.weighting == "coverage" and self.settings.safeguards:
            change += self._compute_averaging_step(round)
        return change

    def rejected(self) -> None:
        self.state.pop("momentum", None)

    def _compute_averaging_step(self, round: Round) -> Array:
        """Update the moving average of the run's models, and return a step towards it.

        This Polyak averaging reduces the noise of single rounds. The step grows as the learning
        rate falls. It is small if the run has added much support, as such a run starts poorly.
        """
        model = round.model
        metadata = model.metadata
        average = self.state.get("average", model)
        shared_mask = remap_weights(np.ones_like(average.weights), average.metadata, metadata) > 0
        average_weights = remap_weights(average.weights, average.metadata, metadata)
        difference = shared_mask * (average_weights - model.weights)
        difference *= np.float32(1 - _MOVING_AVERAGE_RATE)
        self.state["average"] = Model(metadata, model.weights + difference)

        initial = self.state["teacher"].metadata
        initial_fraction = min(initial.support[0] / max(metadata.support[0], 1e-9), 1)
        if len(metadata.schema.rooms) != len(initial.schema.rooms):
            initial_fraction = 0  # support understates a new room, which is one reference point
        step_size = np.float32((initial_fraction * (1 - round.decay)) ** 2 / 2)
        return np.asarray(step_size * difference)

    def _distil_teacher(self, updates: Sequence[ClientUpdate], round: Round) -> ClientUpdate | None:
        if not self.settings.safeguards:
            return None
        teacher = self.state.setdefault("teacher", round.model)
        if self._distillation is None or self._distillation.teacher is not teacher:
            self._distillation = Distillation(teacher)
        return self._distillation.compute_update(updates, round, self.configure_train(round))


def average_by_coverage(
    updates: Sequence[ClientUpdate], metadata: ModelMetadata, distilled: ClientUpdate | None = None
) -> Array:
    """Return Σ w_c · Δ_c / Σ w_c for each weight, with w_c the coverage of its parameter group.

    Where `updates` together cover only a fraction of a group's support, the result is scaled by
    the square of that fraction. Scaling by the fraction alone is FedAvg with a zero update from
    the absent devices. Their real updates would oppose the change, and without the extra factor a
    few fixed devices slowly bias the whole site.
    """
    support = _compute_effective_support(metadata)
    total_weights = np.zeros(len(support))
    weighted_sum = np.zeros(metadata.network.size)
    full_weight_point_count = min(_FULL_WEIGHT_POINT_COUNT, support[0] / 10) + 1e-9
    for update in updates:
        group_weights = update.group_weights
        total_weights += group_weights
        # Training on one or two reference points only learns to always predict them.
        output_scale = min(1, update.weight / full_weight_point_count) ** 1.5
        group_weights[metadata.group_offsets[BUILDING_TABLE] :] *= output_scale
        weighted_sum[update.index] += (
            group_weights[metadata.weight_groups[update.index]] * update.values
        )
    covered_fractions = np.minimum((total_weights + 1e-9) / (support + 1e-9), 1)
    weighted_sum *= metadata.expand_to_weights(covered_fractions)
    if distilled:  # it only has to offset the devices' change, so it is scaled as theirs is
        total_weights += distilled.coverage
        distilled_weights = covered_fractions[0] * metadata.expand_to_weights(distilled.coverage)
        weighted_sum += distilled_weights * distilled.values
    divisors = metadata.expand_to_weights(np.maximum(total_weights, support) + 1e-12)
    return np.asarray(weighted_sum / divisors)


def _compute_effective_support(metadata: ModelMetadata) -> Array:
    """Return the (groups,) support, with a lower bound for each AP.

    Otherwise one fixed device could train a new AP as detectable only at that device's location.
    """
    support = metadata.support.copy()
    ap_support = support[metadata.get_group_slice(AP_TABLE)]
    if ap_support.any():
        min_support = _NEW_AP_SUPPORT_FRACTION * np.median(ap_support[ap_support > 0])
        ap_support[:] = np.maximum(ap_support, min_support)
    return support
