"""Error feedback: the change that compression dropped from one update is added to the next."""

from dataclasses import dataclass

import numpy as np

from fedloc.arrays import Array
from fedloc.federation.uplink import RoundId, Update
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.schema_delta import remap_weights

RESIDUAL_DECAY = 0.9
"""The factor applied to unsent changes in each round. Training reproduces those that matter."""
_MAX_DECAY_ROUNDS = 100


@dataclass(frozen=True, eq=False)
class ErrorFeedback:
    payload: bytes
    """The payload of the last update."""
    uncompressed_change: Model
    """That update's change to the weights before compression, with its round's metadata."""

    def compute_residual(
        self, metadata: ModelMetadata, round_id: RoundId, last_accepted_round: int
    ) -> Array | None:
        """Return the decayed unsent change, in the weight layout of `metadata`.

        The whole change is unsent unless the update is from `last_accepted_round`. Returns None
        unless the update is from an earlier round of the epoch of `round_id`.
        """
        update = Update.unpack(self.payload)
        age_rounds = round_id.round - update.round_id.round
        if update.round_id.epoch != round_id.epoch or age_rounds <= 0:
            return None
        old_metadata = self.uncompressed_change.metadata
        residual = self.uncompressed_change.weights
        if last_accepted_round == update.round_id.round:
            indexes, values = update.decode_changes(old_metadata)
            residual = residual.copy()
            residual[indexes] -= values
        decay = np.float32(RESIDUAL_DECAY ** min(age_rounds, _MAX_DECAY_ROUNDS))
        return remap_weights(residual, old_metadata, metadata) * decay
