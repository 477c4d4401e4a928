"""The NumPy backend of central training. On a large site, a step updates one area only."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from fedloc.arrays import Array
from fedloc.model.network import Network
from fedloc.model.schema import CELL_TABLE
from fedloc.training.adam import AdamConfig, AdamOptimizer
from fedloc.training.batches import Batch
from fedloc.training.local_groups import LocalGroups
from fedloc.training.recipe import Schedule
from fedloc.training.trainer import Trainer

_STEPS_PER_CHUNK = 16
"""Weight decay and progress reports happen once in this many steps."""
_LOCAL_RATE_FACTOR = 1.5
"""Compensates for each parameter group taking part in only some of the steps."""


class NumpyBackend:
    """A `central.Backend` without batch normalization."""

    takes_local_batches = True

    def __init__(self, network: Network, schedule: Schedule, seed: int) -> None:
        self._network = network
        self._schedule = schedule
        self._rng = np.random.default_rng([seed, 1])
        weights = network.initialize_weights(self._rng)
        self._trainer = Trainer(network, weights, schedule.batch_size, self._rng)
        self._moments = AdamOptimizer(
            AdamConfig(beta1=0.9, beta2=schedule.beta2, epsilon=1e-7), network.size
        )

    def fit(self, batches: Iterator[Batch], rates: Array, on_steps: Callable[[int], None]) -> None:
        for start in range(0, len(rates), _STEPS_PER_CHUNK):
            chunk_rates = rates[start : start + _STEPS_PER_CHUNK]
            self._trainer.weights *= np.float32(1 - self._schedule.weight_decay * chunk_rates.sum())
            steps = zip(chunk_rates.tolist(), batches, strict=False)
            for groups, area_steps in groupby(steps, lambda step: step[1].local_groups):
                if groups:
                    self._fit_subnetwork(groups, area_steps)
                else:
                    self._fit_network(area_steps)
            on_steps(len(chunk_rates))

    def get_weights(self) -> Array:
        return self._trainer.weights.copy()

    def _fit_network(self, steps: Iterable[tuple[float, Batch]]) -> None:
        for rate, batch in steps:
            self._trainer.backpropagate(batch)
            self._moments.step(rate, self._trainer.weights, self._trainer.gradient)

    def _fit_subnetwork(self, groups: LocalGroups, steps: Iterable[tuple[float, Batch]]) -> None:
        """Train the shared weights and `groups`. The others keep their weights and second moment.

        There is no momentum, which would carry one area's gradient into the next.
        """
        subnetwork = _Subnetwork(self._network, groups)
        weights = subnetwork.gather_values(self._trainer.weights)
        second_moment = subnetwork.gather_values(self._moments.second_moment)
        trainer = Trainer(subnetwork.network, weights, self._schedule.batch_size, self._rng)
        biases = subnetwork.network.get_matrices(trainer.weights)[CELL_TABLE][-1]
        biases += groups.logit_corrections  # sampled softmax
        for rate, batch in steps:
            trainer.backpropagate(batch)
            self._moments.step_subset(
                _LOCAL_RATE_FACTOR * rate, trainer.weights, trainer.gradient, second_moment
            )
        biases -= groups.logit_corrections
        subnetwork.scatter_values(self._trainer.weights, trainer.weights)
        subnetwork.scatter_values(self._moments.second_moment, second_moment)


class _Subnetwork:
    """`full_network` restricted to the APs and grid cells of `groups`."""

    def __init__(self, full_network: Network, groups: LocalGroups) -> None:
        *other_layers, cell_head = full_network.layers
        local_head = replace(cell_head, units=len(groups.grid_cells))
        self.network = Network(len(groups.aps), (*other_layers, local_head))
        self._groups = groups
        self._full_network = full_network

    def gather_values(self, full_values: Array) -> Array:
        """Return the subnetwork's part of `full_values`, which has one value for each weight."""
        values = np.empty(self.network.size, np.float32)
        full_aps, full_shared, full_cells = _split_sections(self._full_network, full_values)
        aps, shared, cells = _split_sections(self.network, values)
        full_aps.take(self._groups.aps, 0, aps, "clip")  # without "clip", NumPy copies twice
        shared[:] = full_shared
        full_cells.take(self._groups.grid_cells, 0, cells, "clip")
        return values

    def scatter_values(self, full_values: Array, values: Array) -> None:
        """Write `values` back into `full_values`."""
        full_aps, full_shared, full_cells = _split_sections(self._full_network, full_values)
        aps, shared, cells = _split_sections(self.network, values)
        full_aps[self._groups.aps] = aps
        full_shared[:] = shared
        full_cells[self._groups.grid_cells] = cells


def _split_sections(network: Network, values: Array) -> tuple[Array, Array, Array]:
    """Return views of `values`: (APs, units), the weights in between, and (cells, fan-in + 1)."""
    aps = network.get_input_weights(values)
    cell_head = network.layers[-1]
    cell_start = len(values) - cell_head.units * (network.get_fan_in(cell_head) + 1)
    return aps, values[aps.size : cell_start], values[cell_start:].reshape(cell_head.units, -1)
