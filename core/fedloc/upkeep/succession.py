"""Letting a new AP inherit the weights of the AP that it has replaced.

A new AP usually hangs where an old one did. The old one's row was learned from true labels, also
in places that no device has visited since. Inheriting it keeps errors in the pseudo-labels from
adding up over the years. The heir is recognised by its own row, which has begun to look alike.
"""

import numpy as np

from fedloc.arrays import Array
from fedloc.model.model import Model
from fedloc.upkeep.pseudo_labels import homes_of, place_points

_NO_MATCH, _TEMPERATURE = 0.3, 0.03
"""The cosine between two rows at which they are as likely unrelated, and how fast odds rise."""
_SAME_SPOT_M, _SAME_SPOT_LIKENESS = 10, 0.12
"""What it adds to be loudest at the same spot. In a small model, the rows alone say too little."""
_ITERATIONS = 50


def inherit(model: Model, new: Array, unheard: Array) -> tuple[Array, Array]:
    """The change to the weights, and a mask of the APs that have found heirs. Both arguments are
    masks of APs."""
    network, bands = model.metadata.network, model.metadata.schema.bands
    rows, change = network.get_input_weights(model.weights), np.zeros_like(model.weights)
    unit = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9)
    likeness = unit[new] @ unit[unheard].T
    if (schema := model.metadata.schema).grid_cells:
        homes = place_points(schema)[homes_of(model)]
        apart = np.abs(homes[new, None] - homes[unheard]) / _SAME_SPOT_M
        likeness += _SAME_SPOT_LIKENESS * (np.exp(-0.5 * apart * apart) - 1 / 3)
    odds = np.exp((likeness - _NO_MATCH) / _TEMPERATURE)
    odds *= (bands[new, None] == bands[unheard]) | (bands[new, None] * bands[unheard] == 0)
    chance = _one_to_one(odds)
    network.get_input_weights(change)[new] = (
        chance @ rows[unheard] - chance.sum(axis=1)[:, None] * rows[new]
    )
    replaced = np.zeros(len(rows), bool)
    replaced[unheard] = chance.sum(axis=0) >= 0.5
    return change, replaced


def _one_to_one(odds: Array) -> Array:
    """Sinkhorn's scaling, so that no row and no column sums to over 1. The rest is "no match"."""
    by_row = np.ones(len(odds))
    for _ in range(_ITERATIONS):
        by_column = 1 / (by_row @ odds + 1)
        by_row = 1 / (odds @ by_column + 1)
    return np.asarray(by_row[:, None] * odds * by_column)
