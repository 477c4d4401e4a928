"""What training optimises, how it perturbs scans, and for how long it runs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedloc.arrays import Array

TARGET_WIDTH_CELLS = 0.7
"""σ of the Gaussian that spreads a scan's target over the surrounding grid cells."""
_WARMUP_FRACTION = 0.1
_FINAL_RATE_FRACTION = 0.003


@dataclass(frozen=True)
class Augmentation:
    """Perturbations that model changes of position, device and time after the survey."""

    blend_fraction: float = 0.5
    """The fraction of scans blended with one from a neighbouring reference point."""
    max_drop: float = 0.25
    """The maximum fraction of readings to drop. It is up to 3 times this for large scans."""
    band_loss_fraction: float = 0.12
    """The fraction of scans that lose about half of their APs, as on a single-band radio."""
    offset_db: float = 4.0
    """σ of the offset of a whole scan."""
    gain: float = 0.06
    """σ of the relative gain error of a whole scan."""
    noise_db: float = 3.0
    """σ of the noise of each reading."""


NO_AUGMENTATION = Augmentation(0, 0, 0, 0, 0, 0)


@dataclass(frozen=True)
class Recipe:
    loss_weights: Mapping[str, float]
    """The α of eq. 5, by head."""
    label_smoothing: float
    """Applies to floors and rooms. An unsaturated softmax is easier to correct later."""
    augmentation: Augmentation
    is_balanced: bool
    """Whether batches draw evenly from the site. If not, they run through shuffled epochs."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Central training has two stages. The first leaves out the scans that measure the model, and
    the second, if it has any steps, trains on everything."""

    steps: int
    first_stage_fraction: float
    holdout_interval: int
    """One block of scans in this many is held out."""
    batch_size: int
    learning_rate: float
    one_cycle: bool
    """Whether the rate rises for a tenth of each stage, and then falls to near zero."""
    beta2: float
    weight_decay: float
    batch_norm: bool
    dropout_scale: float = 1.0
    """The factor on `Architecture.trunk_dropout`."""

    def compute_learning_rates(self, steps: int) -> Array:
        """Return (steps,): the learning rate for each step of a stage."""
        progress = np.arange(1, steps + 1) / max(steps, 1)
        cycle = np.minimum(
            progress / _WARMUP_FRACTION,
            (1 - progress) / (1 - _WARMUP_FRACTION) + _FINAL_RATE_FRACTION,
        )
        return self.learning_rate * (cycle if self.one_cycle else np.ones(steps))
