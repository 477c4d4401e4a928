"""The parameter groups of a large model that a few batches from one area need."""

import numpy as np

from fedloc.arrays import Array

_SAMPLED_CELL_COUNT = 200
_MIN_TARGET_PROBABILITY = 0.003


class LocalGroups:
    """The APs that the batches detect, their target cells, and a sample of the other cells."""

    def __init__(
        self,
        ap_indexes: Array,
        target_cells: Array,
        probabilities: Array,
        cell_count: int,
        rng: np.random.Generator,
    ) -> None:
        """`ap_indexes` is (readings,). The two targets are from `compute_cell_targets`."""
        significant_cells = target_cells[probabilities > _MIN_TARGET_PROBABILITY]
        target_mask = np.bincount(significant_cells, minlength=cell_count) > 0
        other_cells = np.flatnonzero(~target_mask)
        sample_size = min(_SAMPLED_CELL_COUNT, len(other_cells))
        sampled_cells = rng.choice(other_cells, sample_size, replace=False, shuffle=False)
        detected_mask = np.bincount(ap_indexes) > 0
        self.aps = np.flatnonzero(detected_mask)
        self.grid_cells = np.concatenate([np.flatnonzero(target_mask), sampled_cells])
        log_ratio = np.log(max(len(other_cells) / _SAMPLED_CELL_COUNT, 1))
        self.logit_corrections = np.where(target_mask[self.grid_cells], 0.0, log_ratio)
        """For each of `grid_cells`, the logarithm of the number of cells that it represents."""
        self._ap_columns = np.cumsum(detected_mask) - 1
        self._cell_columns = np.full(cell_count, len(self.grid_cells))
        self._cell_columns[target_mask] = np.arange(target_mask.sum())

    def get_ap_columns(self, ap_indexes: Array) -> Array:
        """Map the schema's `ap_indexes` to indexes in `aps`."""
        return np.asarray(self._ap_columns[ap_indexes])

    def remap_targets(self, target_cells: Array, probabilities: Array) -> tuple[Array, Array]:
        """Return indexes in `grid_cells`, and renormalized probabilities.

        An omitted cell gets the index `len(grid_cells)` and probability 0.
        """
        columns = self._cell_columns[target_cells]
        retained = probabilities * (columns < len(self.grid_cells))
        return columns, retained / retained.sum(axis=1, keepdims=True)
