"""The largest change to one weight that an update may carry. The coordinator rejects any more."""

import math

import numpy as np

from fedloc.arrays import Array
from fedloc.federation.downlink import TrainConfig
from fedloc.federation.local.error_feedback import RESIDUAL_DECAY

_MAX_STEPS_PER_EPOCH = 32
"""The coordinator cannot verify a scan count, so a longer epoch does not raise the limit."""
_CLIP_FRACTION = 0.5
"""Quantization can round a value up, but never doubles it."""


def compute_max_change(config: TrainConfig, scan_count: float = math.inf) -> float:
    """Return the limit for training on `scan_count` scans, with the residual of earlier rounds.

    One Adam step moves a weight by about the learning rate at most.
    """
    step_count = config.count_steps(min(scan_count, _MAX_STEPS_PER_EPOCH * config.batch_size))
    return config.learning_rate * step_count / (1 - RESIDUAL_DECAY)


def clip_change(change: Array, config: TrainConfig) -> Array:
    """Return the (weights,) `change` within the limit, which only `local_epochs` can exceed."""
    if not config.local_epochs:
        return change
    limit = np.float32(_CLIP_FRACTION * compute_max_change(config))
    return np.asarray(np.clip(change, -limit, limit))
