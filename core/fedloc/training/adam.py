"""Adam, in place, in as few passes over the weights as NumPy allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from fedloc.arrays import Array, allocate_aligned
from fedloc.storage.serialization import Key, Range

_CHUNK_SIZE = 50_000  # whole cache lines, and four arrays of this many stay in the cache
_SUBNORMAL_GUARD_STEPS = 16


@dataclass(frozen=True)
class AdamConfig:
    learning_rate: Annotated[float, Key("learning_rate"), Range(0, 1)] = 0.008
    beta1: Annotated[float, Key("beta1"), Range(0, 0.9999)] = 0.5
    beta2: Annotated[float, Key("beta2"), Range(0.01, 0.9999)] = 0.99
    epsilon: Annotated[float, Key("epsilon"), Range(1e-12, 1)] = 1e-3


class AdamOptimizer:
    """Adam's two moments, as plain decayed sums. Their (1 - β) factors are folded into the scalars
    of each step."""

    def __init__(self, adam: AdamConfig, size: int) -> None:
        self._adam = adam
        self._step_count = 0
        self._first_moment = allocate_aligned(size)
        self.second_moment = allocate_aligned(size)

    def step(self, learning_rate: float, weights: Array, gradient: Array) -> None:
        """Update `weights` in place. This overwrites `gradient`."""
        rate = self._advance_step(learning_rate, self._adam.beta1)
        chunks = _split_chunks(weights, gradient, self._first_moment, self.second_moment)
        for weight_chunk, gradient_chunk, first, second in chunks:
            self._avoid_subnormals(gradient_chunk)
            first *= np.float32(self._adam.beta1)
            first += gradient_chunk
            gradient_chunk *= gradient_chunk
            self._apply_update(weight_chunk, rate, first, gradient_chunk, second)

    def step_subset(
        self, learning_rate: float, weights: Array, gradient: Array, second_moment: Array
    ) -> None:
        """Take a step without momentum (RMSprop) on a subset, given with its `second_moment`."""
        rate = self._advance_step(learning_rate, 0)
        for weight_chunk, gradient_chunk, second in _split_chunks(weights, gradient, second_moment):
            self._avoid_subnormals(gradient_chunk)
            squares = np.square(gradient_chunk, out=self._scratch[: len(gradient_chunk)])
            self._apply_update(weight_chunk, rate, gradient_chunk, squares, second)

    @cached_property
    def _scratch(self) -> Array:
        return allocate_aligned(_CHUNK_SIZE)

    @property
    def _second_moment_scale(self) -> float:
        return float(((1 - self._adam.beta2) / (1 - self._adam.beta2**self._step_count)) ** 0.5)

    def _advance_step(self, learning_rate: float, beta1: float) -> np.float32:
        """Count one step, and return its bias-corrected learning rate."""
        self._step_count += 1
        return np.float32(
            learning_rate * (1 - beta1) / (1 - beta1**self._step_count) / self._second_moment_scale
        )

    def _avoid_subnormals(self, gradient: Array) -> None:
        """Keep the moments of unused weights from decaying to subnormal numbers, which are slow."""
        if self._step_count % _SUBNORMAL_GUARD_STEPS == 0:
            gradient += np.float32(1e-12)

    def _apply_update(
        self, weights: Array, rate: np.float32, direction: Array, squares: Array, second: Array
    ) -> None:
        """Update `second` and `weights` in place, using `squares` as scratch space."""
        second *= np.float32(self._adam.beta2)
        second += squares
        np.sqrt(second, out=squares)
        squares += np.float32(self._adam.epsilon / self._second_moment_scale)
        np.divide(direction, squares, out=squares)
        squares *= rate
        weights -= squares


def _split_chunks(*arrays: Array) -> Iterator[list[Array]]:
    for start in range(0, len(arrays[0]), _CHUNK_SIZE):
        yield [array[start : start + _CHUNK_SIZE] for array in arrays]
