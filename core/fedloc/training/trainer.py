"""Backpropagation in NumPy: ClientLocalTraining of the paper's Algorithm 1."""

from collections.abc import Iterable

import numpy as np

from fedloc.arrays import Array, allocate_aligned
from fedloc.model.network import INPUT, ForwardPass, Layer, Network
from fedloc.training.adam import AdamConfig, AdamOptimizer
from fedloc.training.batches import Batch


class Trainer:
    """Holds a copy of the weights and changes it in place. Values are (units, scans)."""

    def __init__(
        self, network: Network, weights: Array, batch_size: int, rng: np.random.Generator | None
    ) -> None:
        """`rng` drives dropout; without one there is none."""
        self.weights = allocate_aligned(len(weights))
        self.gradient = allocate_aligned(len(weights))
        self.weights[:] = weights
        self._network = network
        self._rng = rng
        self._forward = ForwardPass(network, self.weights, batch_size)
        self._matrices = network.get_matrices(self.weights)
        self._gradients = network.get_matrices(self.gradient)
        self._input_gradients = {
            layer.name: allocate_aligned(network.get_fan_in(layer), batch_size)
            for layer in network.layers
            if layer.inputs != (INPUT,)
        }
        self._slopes: dict[str, Array] = {}

    def fit(
        self, batches: Iterable[Batch], adam: AdamConfig, trainable_mask: Array | None = None
    ) -> None:
        """`trainable_mask` is 1 for each weight that may change, and 0 for the others."""
        moments = AdamOptimizer(adam, len(self.weights))
        for batch in batches:
            self.backpropagate(batch)
            if trainable_mask is not None:
                self.gradient *= trainable_mask
            moments.step(adam.learning_rate, self.weights, self.gradient)

    def fit_last_inputs(self, batches: Iterable[Batch], adam: AdamConfig, ap_count: int) -> None:
        """Train only the input weights of the last `ap_count` APs."""
        weights = self._network.get_input_weights(self.weights)[-ap_count:].ravel()
        gradient = self._network.get_input_weights(self.gradient)[-ap_count:].ravel()
        moments = AdamOptimizer(adam, len(weights))
        for batch in batches:
            self.backpropagate(batch, inputs_only=True)
            moments.step(adam.learning_rate, weights, gradient)

    def backpropagate(self, batch: Batch, inputs_only: bool = False) -> None:
        """Set `gradient` to that of eq. 5: cross-entropy for classes, squared error for x and y.

        With `inputs_only`, only the first layer's gradient is valid.
        """
        values = self._forward.run(batch.features, self._apply_dropout)
        output_gradients: dict[str, Array] = {}
        for layer in reversed(self._network.layers):
            name = layer.name
            gradient = self._gradients[name]
            if layer.activation == "relu" and name in output_gradients:
                delta = output_gradients[name]
                delta *= self._slopes[name]
            elif layer.activation != "relu" and layer.units > 1:
                delta = _compute_head_delta(name, values[name], batch, output_gradients.get(name))
            else:  # a head with one class, or a branch with no head, has no gradient
                gradient[:] = 0
                continue
            if layer.inputs == (INPUT,):
                np.matmul(self._forward.inputs[name], delta.T, out=gradient)
                continue
            if not inputs_only:
                np.matmul(delta, self._forward.inputs[name].T, out=gradient.T)
            input_gradient = np.matmul(
                self._matrices[name][:-1], delta, out=self._input_gradients[name]
            )
            for source in layer.inputs:
                width = len(values[source])
                part = input_gradient[:width]
                input_gradient = input_gradient[width:]
                if source in output_gradients:
                    output_gradients[source] += part
                else:
                    output_gradients[source] = part

    def _apply_dropout(self, layer: Layer, output: Array) -> None:
        """Apply dropout to `output`, and record the derivative of ReLU and dropout together."""
        slope: Array = output > 0
        if self._rng and layer.dropout:
            draws = np.frombuffer(self._rng.bytes(output.size), np.uint8).reshape(output.shape)
            threshold = round(256 * layer.dropout)
            slope = (slope & (draws >= threshold)) * np.float32(256 / (256 - threshold))
            output *= slope
        self._slopes[layer.name] = slope


def _compute_head_delta(
    name: str, output: Array, batch: Batch, output_gradient: Array | None
) -> Array:
    """Return (units, scans): the gradient of eq. 5 with respect to a head's pre-activation.

    The formula is the same for softmax cross-entropy and for the mean square of two errors.
    `output_gradient` comes from the layers that consume the head, and is overwritten.
    """
    delta: Array = np.subtract(output, batch.targets[name].T, order="C")
    delta *= batch.weights[name].T / np.float32(output.shape[1])
    if output_gradient is not None:
        output_gradient *= output
        delta += output_gradient
        delta -= output * np.add.reduce(output_gradient)
    return delta
