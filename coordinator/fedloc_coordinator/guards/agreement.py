"""Quarantines a device whose updates keep opposing the others', such as one with flipped signs.

Early in training, devices move the shared weights in the same direction, even if they cover
different areas. Near convergence their updates cancel, and are no evidence about any device.
"""

from collections.abc import Sequence

import numpy as np

from fedloc.arrays import Array
from fedloc.federation.downlink import TrainConfig
from fedloc.model.metadata import ModelMetadata
from fedloc.model.schema import CELL_TABLE, FLOOR_TABLE, ROOM_TABLE
from fedloc_coordinator.guards.base import Guard
from fedloc_coordinator.strategy.base import ClientUpdate, Round

_AGREEMENT_NOISE = 0.1
"""The scatter of honest devices' agreement. A smaller value is no evidence either way."""
_QUARANTINE_THRESHOLD = 0.6
"""For opposition summed over rounds. Flipped signs reach it in two or three."""
_DECAY_PER_ROUND = 0.01
"""With no new evidence, a quarantine ends after about one training run."""
_MIN_DEVICE_COUNT = 3
"""Of two devices that disagree, either could be right."""
_MIN_EXCLUSIVE_FRACTION = 0.25


class AgreementGuard(Guard):
    """A quarantined device still sends updates, and is released once they agree again."""

    state_key = "AgreementGuard"

    def screen_updates(
        self, updates: Sequence[ClientUpdate], round: Round, config: TrainConfig
    ) -> dict[str, str]:
        updates = [update for update in updates if update.weight]
        if len(updates) < _MIN_DEVICE_COUNT:
            return {}
        opposition = self._accumulate_opposition(updates, round)
        self.state["opposition"] = {
            device: value for device, value in opposition.items() if value > _AGREEMENT_NOISE
        }
        return {
            update.device: "its updates keep opposing those of the other devices"
            for update in updates
            if opposition.get(update.device, 0) >= _QUARANTINE_THRESHOLD
        }

    def _accumulate_opposition(
        self, updates: Sequence[ClientUpdate], round: Round
    ) -> dict[str, float]:
        """Return each device's decayed opposition, plus the evidence of this round."""
        metadata = round.model.metadata
        previous = self.state.get("opposition", {})
        voters = [
            update for update in updates if previous.get(update.device, 0) < _QUARANTINE_THRESHOLD
        ]
        agreements = _compute_agreements(updates, voters, metadata)
        opposition = {device: value * (1 - _DECAY_PER_ROUND) for device, value in previous.items()}
        if np.median(list(agreements.values())) <= _AGREEMENT_NOISE:
            return opposition
        # The only device on a floor must oppose the others, whose training lowers its probability.
        for device in agreements.keys() - _find_exclusive_devices(updates, metadata):
            agreement = agreements[device]
            if -_AGREEMENT_NOISE < agreement < 0:
                continue
            # Honest devices also diverge late in a run, so disagreement then counts for less.
            increment = -agreement * (round.decay if agreement < 0 else 1)
            total = opposition.get(device, 0) + increment
            opposition[device] = min(total, 2 * _QUARANTINE_THRESHOLD)
        return opposition


def _compute_agreements(
    updates: Sequence[ClientUpdate], voters: Sequence[ClientUpdate], metadata: ModelMetadata
) -> dict[str, float]:
    """Return each device's sign agreement with the sum of the other `voters`, from -1 to 1."""
    weighted_changes = {
        update.device: np.sqrt(update.coverage)[metadata.weight_groups[update.index]]
        * update.values
        for update in updates
    }
    total_change = np.zeros(metadata.network.size)
    for update in voters:
        total_change[update.index] += weighted_changes[update.device]
    voting_devices = {update.device for update in voters}
    agreements = {}
    for update in updates:
        change = weighted_changes[update.device]
        others_change = total_change[update.index]
        if update.device in voting_devices:
            others_change = others_change - change
        products = others_change * change
        agreements[update.device] = float(products.sum() / (np.abs(products).sum() + 1e-30))
    return agreements


def _find_exclusive_devices(updates: Sequence[ClientUpdate], metadata: ModelMetadata) -> set[str]:
    """Return the devices with much of their coverage on floors or in rooms that no other covers."""
    counts = np.array([_sum_coverage_by_area(update.coverage, metadata) for update in updates])
    exclusive_mask = (counts > 0).sum(axis=0) == 1
    return {
        update.device
        for update, device_counts in zip(updates, counts, strict=True)
        if device_counts[exclusive_mask].sum() > _MIN_EXCLUSIVE_FRACTION * device_counts.sum()
    }


def _sum_coverage_by_area(coverage: Array, metadata: ModelMetadata) -> Array:
    """Return the coverage of each floor of each building, then of each floor and room label."""
    schema = metadata.schema
    floor_ids = schema.cell_buildings * (len(schema.floors) + 1) + schema.cell_floors + 1
    floor_counts = np.bincount(floor_ids, coverage[metadata.get_group_slice(CELL_TABLE)])
    label_counts = (
        coverage[metadata.get_group_slice(table)] for table in (FLOOR_TABLE, ROOM_TABLE)
    )
    return np.concatenate([floor_counts, *label_counts])
