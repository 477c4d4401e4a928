"""Compresses the aggregated change into a patch that fits the downlink budget."""

from dataclasses import dataclass

import numpy as np

from fedloc.arrays import Array
from fedloc.federation.patch import apply_patch, build_patch
from fedloc.federation.truncation import truncate_delta
from fedloc.model.model import Model
from fedloc.model.schema_delta import SchemaDelta, remap_weights
from fedloc.mqtt.message import MAX_PAYLOAD_BYTES
from fedloc_coordinator.rounds.selection import Cohort, compute_announcement_bytes
from fedloc_coordinator.strategy.base import State

_RESIDUAL_DECAY = np.float32(0.9)
"""Unsent changes decay, because they were computed for an older model."""
_DEFAULT_WEIGHT_COUNT = 200_000
"""Sizes the broadcast for an empty model, whose first schema delta is large."""
_MAX_ANNOUNCEMENT_BYTES = 200_000
_PATCH_RESERVE_BYTES = 8


@dataclass(frozen=True, eq=False)
class Candidate:
    model: Model
    patch: bytes
    delta: SchemaDelta


class PatchBuilder:
    """Builds patches with error feedback: what does not fit is added in the next round.

    `size_fraction` is the target size of a broadcast, relative to the model's float32 weights.
    """

    state_key = "Broadcast"

    def __init__(self, size_fraction: float) -> None:
        self.state: State = {}
        self._size_fraction = size_fraction

    def compute_target_bits(self, model: Model) -> int:
        weight_count = len(model.weights) if model.metadata.schema.aps else _DEFAULT_WEIGHT_COUNT
        max_bits = 8 * (MAX_PAYLOAD_BYTES - _MAX_ANNOUNCEMENT_BYTES)
        return min(int(self._size_fraction * 32 * weight_count), max_bits)

    def build_candidate(
        self,
        model: Model,
        change: Array,
        delta: SchemaDelta,
        cohort: Cohort,
        rng: np.random.Generator,
    ) -> Candidate:
        """Apply to `model` as much of `change` and `delta` as the downlink of `cohort` carries."""
        change = change.astype(np.float32)
        patch_bytes = self._compute_patch_bytes(model, cohort)
        delta_bytes = patch_bytes // 2 if change.any() else patch_bytes - _PATCH_RESERVE_BYTES
        delta = truncate_delta(delta, delta_bytes, rng)
        if residual := self.state.get("residual"):
            remapped = remap_weights(residual.weights, residual.metadata, model.metadata)
            change += _RESIDUAL_DECAY * remapped
        patch, sent_change = build_patch(change, delta, patch_bytes)
        self.state["residual"] = Model(model.metadata, change - sent_change)
        return Candidate(apply_patch(model, patch), patch, delta)

    def discard_residual(self) -> None:
        self.state.pop("residual", None)

    def _compute_patch_bytes(self, model: Model, cohort: Cohort) -> int:
        """Return the bytes left for the patch after the round's two announcements.

        This uses an upper bound on their size. Their true size depends on the random ids and the
        device names in them, and the model must not.
        """
        target_bytes = self.compute_target_bits(model) // 8
        overhead_bytes = 2 * compute_announcement_bytes(len(cohort.budgets))
        name_bytes = 2 * sum(map(len, cohort.budgets))
        capacity_bytes = cohort.downlink_bits // 8 - overhead_bytes - name_bytes
        return min(max(target_bytes - overhead_bytes, target_bytes // 2), capacity_bytes)
