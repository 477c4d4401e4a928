"""`coordinator train --flash-kb`: narrowing a network until it fits a board."""

import bisect
import math
from dataclasses import replace

import numpy as np

from fedloc.errors import FedlocError
from fedloc.model.features import count_detections
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.surveys.survey import Survey
from fedloc.training.presets import PRESETS
from fedloc_export.blob import build_blob

_MAX_STEP_FACTOR = 4
_MAX_STEPS = 20_000
_MIN_WIDTH = 8
_MIN_SCALE_PERCENT = 5


def fit_to_flash(metadata: ModelMetadata, survey: Survey, flash_bytes: int) -> ModelMetadata:
    """Return the widest network whose board export fits. Narrow ones also drop their rarest APs.

    The location branch shrinks fastest: each of its units costs a byte for every grid cell.
    """
    detection_counts = dict(zip(survey.aps, count_detections(survey).tolist(), strict=True))
    aps_by_frequency = sorted(metadata.schema.aps, key=lambda ap: -detection_counts[ap.name])
    full = metadata.architecture

    def scale_network(scale: float) -> ModelMetadata:
        def scale_width(units: int, power: float = 1.0) -> int:
            return min(units, max(_MIN_WIDTH, 2 * round(units * scale**power / 2)))

        architecture = replace(
            full,
            trunk=(scale_width(full.trunk[0]), scale_width(full.trunk[1], 0.8)),
            floor_width=scale_width(full.floor_width, 1.3),
            location_width=scale_width(full.location_width, 1.3),
            trunk_dropout=tuple(rate * scale**2 for rate in full.trunk_dropout),
        )
        aps = tuple(
            sorted(aps_by_frequency[: math.ceil(len(aps_by_frequency) * min(1, 0.7 + scale / 2))])
        )
        return replace(
            metadata, architecture=architecture, schema=replace(metadata.schema, aps=aps)
        )

    def exceeds_flash(percent: int) -> bool:
        candidate = scale_network(percent / 100)
        untrained = Model(candidate, candidate.network.initialize_weights(np.random.default_rng(0)))
        return build_blob(untrained)[1].flash_bytes > flash_bytes

    percent = bisect.bisect_left(range(1, 101), True, key=exceeds_flash)
    if percent < _MIN_SCALE_PERCENT:
        raise FedlocError(
            f"No useful model of this site fits {flash_bytes // 1000} kB. "
            "Allow more, or set a larger cell_m."
        )
    return scale_network(percent / 100)


def scale_epochs(narrow: ModelMetadata, full: ModelMetadata, survey: Survey) -> int | None:
    """Return the number of epochs for `narrow`, or None for the preset's default.

    A narrow network converges more slowly, and its steps are cheaper, so it gets more of them.
    """
    scans = survey.take(survey.is_labelled)
    schedule = PRESETS[narrow.preset].build_schedule(scans, None)
    step_factor = min(full.network.size / narrow.network.size, _MAX_STEP_FACTOR)
    steps = min(schedule.steps * step_factor, _MAX_STEPS)
    if steps <= schedule.steps:
        return None
    return math.ceil(steps / math.ceil(len(scans) / schedule.batch_size))
