"""Rejects updates that no honest device could produce.

The checks compare no devices with each other, so they hold in a fleet of any size.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedloc.federation.downlink import TrainConfig
from fedloc.federation.local.change_limit import compute_max_change
from fedloc.federation.local.error_feedback import RESIDUAL_DECAY
from fedloc.model.metadata import ModelMetadata
from fedloc.model.schema import CELL_TABLE, ROOM_TABLE
from fedloc.surveys.survey import MAX_SCANS
from fedloc_coordinator.guards.base import Guard
from fedloc_coordinator.strategy.base import ClientUpdate, Round

_COUNT_SLACK = 4
"""Counts are rounded on the wire, and spread over neighbouring grid cells."""


class PlausibilityGuard(Guard):
    state_key = "PlausibilityGuard"

    def screen_updates(
        self, updates: Sequence[ClientUpdate], round: Round, config: TrainConfig
    ) -> dict[str, str]:
        # An update includes the residual of earlier rounds, whose learning rates were higher.
        learning_rate = max(config.learning_rate, RESIDUAL_DECAY * self.state.get("rate", 0.0))
        self.state["rate"] = learning_rate
        rejections = {}
        for update in updates:
            scan_count = update.weight if config.weighting == "samples" else MAX_SCANS
            max_change = compute_max_change(
                replace(config, learning_rate=learning_rate), scan_count
            )
            max_weight = _compute_max_weight(update, round.model.metadata, config)
            largest_change = _find_largest_change(update)
            if update.weight > max_weight:
                rejections[update.device] = (
                    f"it claims {update.weight:,.0f} scans or reference points, "
                    f"but can have at most {max_weight:,.0f}"
                )
            elif largest_change > max_change:
                rejections[update.device] = (
                    f"it changes a weight by {largest_change:.3g}, "
                    f"but training can change one by at most {max_change:.3g}"
                )
        return rejections


def _find_largest_change(update: ClientUpdate) -> float:
    parts = (update, update.adaptation or update)
    return float(max(np.abs(part.values).max(initial=0) for part in parts))


def _compute_max_weight(
    update: ClientUpdate, metadata: ModelMetadata, config: TrainConfig
) -> float:
    """Return an upper bound on `update.weight`.

    A device has at most one reference point for each grid cell and room that it covers. Its scans
    in grid cells that the model lacks add one for each floor and room.
    """
    if config.weighting == "samples":
        return MAX_SCANS
    floor_count = len(metadata.schema.floors) + 1
    cell_count = np.count_nonzero(update.coverage[metadata.get_group_slice(CELL_TABLE)])
    room_count = np.count_nonzero(update.coverage[metadata.get_group_slice(ROOM_TABLE)])
    return float(_COUNT_SLACK * (cell_count + floor_count * (room_count + 1)))
