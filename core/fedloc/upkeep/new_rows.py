"""Training the rows of new APs on pseudo-labels. No other weight changes, so what was surveyed
cannot be damaged."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from fedloc.arrays import Array
from fedloc.model.inference import get_ap_indexes
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.survey import Survey
from fedloc.training.adam import AdamConfig
from fedloc.training.batches import Batch, compute_head_weights
from fedloc.training.recipe import Augmentation
from fedloc.training.trainer import Trainer
from fedloc.upkeep.pseudo_labels import level_table
from fedloc.upkeep.review import Review, Sighting

_MOST_NEW_DROPPED = 0.5
_RATE_SHARE = 0.6
"""Pseudo-labels lean away from where APs are missing, so they are followed less closely."""


class NewRows:
    """The usable scans that hear any of a schema's last `new_aps`."""

    def __init__(self, scans: Survey, found: Review, metadata: ModelMetadata, new_aps: int) -> None:
        schema = metadata.schema
        self.key, self._labels = (schema, new_aps), found.labels
        levels = level_table(scans, get_ap_indexes(scans, schema), len(schema.aps))
        is_new = np.arange(len(schema.aps)) >= len(schema.aps) - new_aps
        levels[:, (found.sightings_in(schema) == Sighting.MOVED) & ~is_new] = 0
        self._scans = np.flatnonzero(found.usable & levels[:, is_new].any(axis=1))
        counts = np.count_nonzero(levels[self._scans], axis=0)
        self.counts = counts * is_new
        """For each AP, the scans that its row is trained on."""
        self._heard = counts > 0
        self._levels, self._is_new = levels[self._scans][:, self._heard], is_new[self._heard]
        self._metadata = replace(
            metadata, schema=replace(schema, aps=tuple(compress(schema.aps, self._heard)))
        )

    def change(
        self, model: Model, adam: AdamConfig, steps: int, batch_size: int, rng: np.random.Generator
    ) -> Array:
        """What training does to the model's weights."""
        change, metadata = np.zeros_like(model.weights), model.metadata
        if len(self._scans):
            in_use = np.ones(metadata.group_offsets["end"], bool)
            in_use[metadata.get_group_slice("aps")] = self._heard
            before, network = (
                model.weights[metadata.expand_to_weights(in_use)],
                self._metadata.network,
            )
            trainer = Trainer(network, before, batch_size, None)
            batches = self._batches(rng, batch_size, steps)
            adam = replace(adam, learning_rate=_RATE_SHARE * adam.learning_rate)
            trainer.fit_last_inputs(batches, adam, int(self._is_new.sum()))
            moves = network.get_input_weights(trainer.weights - before)[self._is_new]
            metadata.network.get_input_weights(change)[self.counts > 0] = moves
        return change

    def _batches(self, rng: np.random.Generator, size: int, count: int) -> Iterator[Batch]:
        """Most of the old APs are hidden, so that the new ones must place the scan by
        themselves."""
        metadata, noise = self._metadata, Augmentation()
        heads = {head.name: head.units for head in metadata.network.heads}
        weights = {
            name: np.full((1, 1), alpha * (name in self._labels.classes), np.float32)
            for name, alpha in compute_head_weights(metadata).items()
        }
        for rows in rng.integers(len(self._scans), size=(count, size)):
            scan, ap = np.nonzero(levels := self._levels[rows])
            old, new = np.sqrt(rng.random(size)), _MOST_NEW_DROPPED * rng.random(size)
            kept = rng.random(len(ap)) >= np.where(self._is_new[ap], new[scan], old[scan])
            scan, ap = scan[kept], ap[kept]
            level = levels[scan, ap] + rng.normal(0.5, noise.offset_db, size)[scan]
            level = np.clip(level + rng.normal(0, noise.noise_db, len(ap)), 0, -1 - UNDETECTED_DBM)
            features = np.zeros(levels.shape, np.float32)
            features[scan, ap] = metadata.features.table[level.astype(np.intp)]
            targets = {
                name: self._labels.dense(name, self._scans[rows], units)
                for name, units in heads.items()
                if name in self._labels.classes
            }
            yield Batch(features, weights | targets, weights)
