"""Distillation, which preserves the areas and APs that no device in the round covers.

Every area depends on the shared layers, so training on one building degrades the others. The
coordinator therefore adds an update for the absent devices. It trains the model to match the
teacher, the model at the start of the training run, on synthetic scans. That needs no uplink bits
and no survey.
"""

from collections.abc import Sequence

import numpy as np

from fedloc.arrays import Array
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.schema import AP_TABLE, CELL_TABLE, ROOM_TABLE
from fedloc.radio_map.synthetic_scans import SyntheticScans
from fedloc.training.adam import AdamConfig
from fedloc.training.batches import Batch, compute_head_weights
from fedloc.training.trainer import Trainer
from fedloc_coordinator.strategy.base import ClientUpdate, Round

_STEP_COUNT = 24
"""Twice a device's steps, because this one update represents every uncovered area."""
_BATCH_SIZE = 64
_SCAN_COUNT = _STEP_COUNT * _BATCH_SIZE
_MIN_DETECTED_FRACTION = 0.8
"""Devices that detect less of a scan's signal, such as only one band, do not cover it."""
_MIN_COVERAGE = 0.15
"""One scan of a reference point, less the quantization error of counts on the wire."""


class Distillation:
    def __init__(self, teacher: Model) -> None:
        self.teacher = teacher
        metadata = teacher.metadata
        area_heads = [head for head in (CELL_TABLE, ROOM_TABLE) if head in metadata.network.widths]
        self._area_head = area_heads[0] if area_heads else ""
        is_trained = area_heads and metadata.schema.aps and metadata.support.any()
        self._synthetic_scans = SyntheticScans(teacher) if is_trained else None
        self.detected_fraction = 1.0
        """The fraction of the signal in their own areas that the last round's devices detect."""

    def compute_update(
        self, updates: Sequence[ClientUpdate], round: Round, adam: AdamConfig
    ) -> ClientUpdate | None:
        """Return a dense update for the areas that `updates` omit, or None if they omit too few."""
        if self._synthetic_scans is None:
            return None
        teacher = self.teacher.metadata
        model = round.model
        rng = np.random.default_rng([round.seed, round.number])
        features = teacher.features.transform(self._synthetic_scans.generate(rng, _SCAN_COUNT))
        features[:, teacher.schema.build_ap_mask(model.metadata.trained_on.missing_aps)] = 0
        outputs = teacher.network.forward(self.teacher.weights, features)
        uncovered_indexes = self._find_uncovered_scans(features, outputs, updates, model.metadata)
        if len(uncovered_indexes) < _BATCH_SIZE:
            return None

        def remap_outputs(table: str) -> Array:
            columns = model.metadata.schema.map_indexes_to(teacher.schema, table)
            return np.asarray(outputs[table][uncovered_indexes][:, columns] * (columns >= 0))

        features = remap_outputs(AP_TABLE)
        targets = {head.name: remap_outputs(head.name) for head in teacher.network.heads}
        change = _train_on_targets(model, features, targets, adam, rng)
        coverage = self._compute_coverage(model, features, targets)
        return ClientUpdate("", coverage, np.arange(len(model.weights)), change)

    def _find_uncovered_scans(
        self,
        features: Array,
        outputs: dict[str, Array],
        updates: Sequence[ClientUpdate],
        metadata: ModelMetadata,
    ) -> Array:
        """Return the indexes of the scans that `updates` do not cover. Sets `detected_fraction`."""
        teacher = self.teacher.metadata
        group_mask = np.any([update.coverage > _MIN_COVERAGE for update in updates], axis=0)

        def sum_covered_outputs(table: str) -> Array:
            indexes = teacher.schema.map_indexes_to(metadata.schema, table)
            covered_mask = group_mask[metadata.group_offsets[table] + indexes] & (indexes >= 0)
            return np.asarray(outputs[table] @ covered_mask)

        non_empty_mask = features.any(axis=1)
        in_covered_area = (sum_covered_outputs(self._area_head) >= 0.5) & non_empty_mask
        detected_fractions = sum_covered_outputs(AP_TABLE) / (outputs[AP_TABLE].sum(axis=1) + 1e-9)
        self.detected_fraction = 1.0
        if in_covered_area.any():
            # If devices detect as many APs as before, but other ones, the APs are new: no band is
            # missing.
            total_coverage = np.sum([update.coverage for update in updates], axis=0)
            ap_count = _count_aps_per_point(total_coverage, metadata)
            baseline_ap_count = _count_aps_per_point(teacher.support, teacher)
            ap_count_ratio = min(ap_count / (baseline_ap_count + 1e-9), 1.0)
            mean_fraction = float(detected_fractions[in_covered_area].mean())
            self.detected_fraction = max(mean_fraction, ap_count_ratio)
        covered_mask = in_covered_area & (detected_fractions >= _MIN_DETECTED_FRACTION)
        return np.flatnonzero(~covered_mask & non_empty_mask)

    def _compute_coverage(self, model: Model, features: Array, targets: dict[str, Array]) -> Array:
        """Return the (groups,) reference points that the uncovered scans represent."""
        metadata = model.metadata
        coverage = np.zeros(metadata.group_count)
        coverage[0] = 1
        for table, values in {AP_TABLE: features > 0, **targets}.items():
            coverage[metadata.get_group_slice(table)] = values.mean(axis=0)
        # Also correct any grid cell or room that the model has begun to predict for these scans.
        predicted = metadata.network.forward(model.weights, features)[self._area_head].mean(axis=0)
        area_coverage = coverage[metadata.get_group_slice(self._area_head)]
        np.maximum(area_coverage, predicted, out=area_coverage)
        coverage *= len(features) / _SCAN_COUNT * self.teacher.metadata.support[0]
        return coverage


def _train_on_targets(
    model: Model,
    features: Array,
    targets: dict[str, Array],
    adam: AdamConfig,
    rng: np.random.Generator,
) -> Array:
    """Return the (weights,) change from training `model` to map `features` to `targets`."""
    head_weights = {
        head: np.full((1, 1), weight if head in targets else 0, np.float32)
        for head, weight in compute_head_weights(model.metadata).items()
    }

    def build_batch(indexes: Array) -> Batch:
        # A head that the teacher lacks has weight 0, which also serves as its placeholder target.
        batch_targets = head_weights | {head: values[indexes] for head, values in targets.items()}
        return Batch(features[indexes], batch_targets, head_weights)

    batch_indexes = rng.integers(len(features), size=(_STEP_COUNT, _BATCH_SIZE))
    trainer = Trainer(model.metadata.network, model.weights, _BATCH_SIZE, None)
    trainer.fit(map(build_batch, batch_indexes), adam)
    return np.asarray(trainer.weights - model.weights)


def _count_aps_per_point(coverage: Array, metadata: ModelMetadata) -> float:
    return float(coverage[metadata.get_group_slice(AP_TABLE)].sum() / (coverage[0] + 1e-9))
