"""Random, augmented batches. Only detected readings are processed, never the zeros."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedloc.arrays import Array
from fedloc.model.metadata import ModelMetadata
from fedloc.model.network import XY_HEAD
from fedloc.model.schema import BUILDING_TABLE, CELL_TABLE
from fedloc.training.augmentation import AugmentedScans, augment_scans
from fedloc.training.examples import Examples, compute_cell_targets
from fedloc.training.local_groups import LocalGroups
from fedloc.training.presets import PRESETS
from fedloc.training.sampling import sample_balanced, sample_by_area, sample_epochs

_CHUNK_SCANS = 2048
"""Scans are sampled and augmented in chunks of about this size, and then cut into batches."""
_OTHER_FLOOR_WEIGHT = 0.25
"""In a sparse survey, the relative target weight of the cells above and below a scan."""
_CELLS_PER_AREA = 500
_BATCHES_PER_AREA = 4
"""Consecutive batches from one area share their parameter groups, which are gathered once."""


@dataclass(frozen=True, eq=False)
class Batch:
    features: Array
    """(scans, APs)."""
    targets: dict[str, Array]
    """(scans, units) by head."""
    weights: dict[str, Array]
    """(scans, 1) by head: α_u / Σα of eq. 5, or 0 for a scan without that label."""
    local_groups: LocalGroups | None = None
    """If given, `features` and the cell targets have columns for these groups only."""


def compute_head_weights(metadata: ModelMetadata) -> dict[str, float]:
    """Return α_u / Σα of eq. 5 for each head of the network."""
    alphas = PRESETS[metadata.preset].recipe.loss_weights
    names = [head.name for head in metadata.network.heads]
    alpha_sum = sum(alphas[name] for name in names)
    return {name: alphas[name] / alpha_sum for name in names}


def generate_batches(
    examples: Examples, rng: np.random.Generator, size: int, count: int, local: bool = False
) -> Iterator[Batch]:
    """Yield `count` batches of `size` scans.

    If `local` and the site is large, each batch comes from one area and has `local_groups`.
    """
    recipe = PRESETS[examples.metadata.preset].recipe
    cell_count = examples.metadata.network.widths.get(CELL_TABLE, 0)
    batches_per_chunk = max(1, _CHUNK_SCANS // size)
    chunk_size = size * batches_per_chunk
    is_local = local and cell_count > 2 * _CELLS_PER_AREA
    if is_local:
        area_indexes = np.arange(chunk_size) // (size * _BATCHES_PER_AREA)
        samples = sample_by_area(examples, rng, area_indexes, _CELLS_PER_AREA / cell_count)
    else:
        sample = sample_balanced if recipe.is_balanced else sample_epochs
        samples = sample(examples, rng, chunk_size, size * count)
    for first_batch, scan_indexes in zip(range(0, count, batches_per_chunk), samples, strict=False):
        scans = augment_scans(examples, recipe.augmentation, rng, scan_indexes)
        chunk = _Chunk(examples, scans, size, batches_per_chunk)
        local_groups = None
        for index in range(min(batches_per_chunk, count - first_batch)):
            if is_local and index % _BATCHES_PER_AREA == 0:
                end_index = min(index + _BATCHES_PER_AREA, batches_per_chunk)
                local_groups = chunk.select_local_groups(index, end_index, rng)
            yield chunk.build_batch(index, local_groups)


class _Chunk:
    """The sparse features and the targets of `batch_count` consecutive batches."""

    def __init__(
        self, examples: Examples, scans: AugmentedScans, batch_size: int, batch_count: int
    ) -> None:
        metadata = examples.metadata
        self._scans = scans
        self._batch_size = batch_size
        self._batch_rows = np.arange(batch_size)[:, None]
        self._ap_count = metadata.network.input_count
        self._cell_count = metadata.network.widths.get(CELL_TABLE, 0)
        self._features = metadata.features.table[scans.rssi_indexes]  # eq. 4
        first_scans = np.arange(batch_count + 1) * batch_size
        self._reading_starts = np.searchsorted(scans.scan_indexes, first_scans).tolist()
        self._loss_weights: dict[str, Array] = {}
        self._dense_targets: dict[str, Array] = {}
        label_smoothing = PRESETS[metadata.preset].recipe.label_smoothing
        for name, head_weight in compute_head_weights(metadata).items():
            labels = examples.labels[CELL_TABLE if name == XY_HEAD else name][scans.label_sources]
            self._loss_weights[name] = (labels >= 0)[:, None] * np.float32(head_weight)
            if name == CELL_TABLE:
                self._target_cells, self._cell_probabilities = compute_cell_targets(
                    metadata.schema, scans.xy_m, labels, _OTHER_FLOOR_WEIGHT * examples.sparsity
                )
            elif name == XY_HEAD:
                self._dense_targets[name] = scans.xy_m / np.float32(metadata.schema.extent_m)
            else:
                smoothing = np.float32(0 if name == BUILDING_TABLE else label_smoothing)
                class_count = metadata.network.widths[name]
                self._dense_targets[name] = _encode_one_hot(labels, class_count, smoothing)

    def select_local_groups(self, start: int, end: int, rng: np.random.Generator) -> LocalGroups:
        """Return the parameter groups that the batches from `start` to before `end` need."""
        rows = slice(start * self._batch_size, end * self._batch_size)
        readings = slice(self._reading_starts[start], self._reading_starts[end])
        return LocalGroups(
            self._scans.ap_indexes[readings],
            self._target_cells[rows],
            self._cell_probabilities[rows],
            self._cell_count,
            rng,
        )

    def build_batch(self, index: int, groups: LocalGroups | None) -> Batch:
        size = self._batch_size
        rows = slice(index * size, (index + 1) * size)
        readings = slice(self._reading_starts[index], self._reading_starts[index + 1])
        targets = {name: target[rows] for name, target in self._dense_targets.items()}
        if self._cell_count:
            targets[CELL_TABLE] = self._build_cell_targets(rows, groups)
        ap_count = self._ap_count
        ap_columns = self._scans.ap_indexes[readings]
        if groups:
            ap_count = len(groups.aps)
            ap_columns = groups.get_ap_columns(ap_columns)
        scan_rows = self._scans.scan_indexes[readings] - index * size
        features = _to_dense(size, ap_count, scan_rows, ap_columns, self._features[readings])
        weights = {name: weight[rows] for name, weight in self._loss_weights.items()}
        return Batch(features, targets, weights, groups)

    def _build_cell_targets(self, rows: slice, groups: LocalGroups | None) -> Array:
        size = self._batch_size
        cells = self._target_cells[rows]
        probabilities = self._cell_probabilities[rows]
        if not groups:
            return _to_dense(size, self._cell_count, self._batch_rows, cells, probabilities)
        columns, probabilities = groups.remap_targets(cells, probabilities)
        column_count = len(groups.grid_cells) + 1  # the last column collects the omitted cells
        return _to_dense(size, column_count, self._batch_rows, columns, probabilities)[:, :-1]


def _encode_one_hot(labels: Array, class_count: int, smoothing: np.float32) -> Array:
    targets = np.full((len(labels), class_count), smoothing / class_count, np.float32)
    targets[np.arange(len(labels)), labels] += 1 - smoothing
    return targets


def _to_dense(
    row_count: int, column_count: int, rows: Array, columns: Array, values: Array
) -> Array:
    """Scatter `values` into a zero matrix. It is column-major, which is the trainer's layout."""
    flat = np.zeros(row_count * column_count, np.float32)
    flat[columns * row_count + rows] = values
    return flat.reshape(column_count, row_count).T
