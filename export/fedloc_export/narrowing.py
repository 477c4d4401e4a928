"""Pruning a model that is slightly too large for a board, without scans and without training.

The weights from the location branch to the grid cells are about half of a large site's model, and
that branch has more units than it needs. Narrowing selects the units that best predict the others
on synthetic scans. The heads then use a least-squares estimate of each dropped unit, computed from
the selected units. The other layers lose far more accuracy from this, and are not changed.
"""

import math
from dataclasses import replace

import numpy as np

from fedloc.arrays import Array
from fedloc.model.model import Model
from fedloc.radio_map.synthetic_scans import SyntheticScans

_BRANCH_NAME = "location_branch"
_MIN_UNIT_FRACTION = 0.5
"""With a smaller fraction of the branch's units, the error rises steeply."""
_MAX_PADDING_BYTES = 96
"""How much of the saving alignment can cancel."""
_BIAS_BYTES = 4
_SYNTHETIC_SCAN_COUNT = 4000
_RIDGE_FRACTION = 1e-3
"""The ridge penalty, relative to the units' mean variance. It bounds estimates on real scans."""


def narrow_model(model: Model, excess_bytes: int) -> Model:
    """Return a model whose int8 blob is at least `excess_bytes` smaller.

    Returns `model` itself if `excess_bytes` is not positive, or if fewer than
    `_MIN_UNIT_FRACTION` of the branch's units would remain.
    """
    network = model.metadata.network
    branch = next(layer for layer in network.layers if layer.name == _BRANCH_NAME)
    heads = [layer for layer in network.layers if layer.inputs == (_BRANCH_NAME,)]
    unit_bytes = network.get_fan_in(branch) + _BIAS_BYTES + sum(head.units for head in heads)
    unit_count = branch.units - math.ceil((excess_bytes + _MAX_PADDING_BYTES) / unit_bytes)
    if excess_bytes <= 0 or unit_count < _MIN_UNIT_FRACTION * branch.units:
        return model

    means, covariance = _measure_branch_activations(model)
    selected = _select_units(covariance, unit_count)
    coefficients = np.linalg.solve(covariance[np.ix_(selected, selected)], covariance[selected])
    intercepts = means - means[selected] @ coefficients

    matrices = network.get_matrices(model.weights)
    matrices[_BRANCH_NAME] = matrices[_BRANCH_NAME][:, selected]
    for head in heads:
        kernel = matrices[head.name][:-1]
        bias = matrices[head.name][-1]
        matrices[head.name] = np.vstack([coefficients @ kernel, bias + intercepts @ kernel])
    architecture = replace(model.metadata.architecture, location_width=unit_count)
    metadata = replace(model.metadata, architecture=architecture)
    weights = np.empty(metadata.network.size, np.float32)
    for name, matrix in metadata.network.get_matrices(weights).items():
        matrix[:] = matrices[name]
    return Model(metadata, weights)


def _measure_branch_activations(model: Model) -> tuple[Array, Array]:
    """Return the means (units,) and the regularized covariance (units, units) of the branch."""
    dbm = SyntheticScans(model).generate(np.random.default_rng(0), _SYNTHETIC_SCAN_COUNT)
    features = model.metadata.features.transform(dbm)
    activations = model.metadata.network.forward(model.weights, features)[_BRANCH_NAME]
    activations = activations.astype(float)
    covariance = np.cov(activations.T)
    ridge = _RIDGE_FRACTION * covariance.diagonal().mean() + 1e-12
    covariance += ridge * np.eye(len(covariance))
    return activations.mean(axis=0), covariance


def _select_units(covariance: Array, unit_count: int) -> list[int]:
    """Select `unit_count` units greedily: each explains the most of the residual variance."""
    residual = covariance.copy()
    selected: list[int] = []
    for _ in range(unit_count):
        explained = np.square(residual).sum(axis=0) / np.maximum(residual.diagonal(), 1e-30)
        explained[selected] = -1
        unit = int(explained.argmax())
        selected.append(unit)
        residual -= np.outer(residual[unit], residual[unit]) / residual[unit, unit]
    return selected
