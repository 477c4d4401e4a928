"""The H-MLP in Keras. This is the only module that imports TensorFlow."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedloc.arrays import Array
from fedloc.model.network import INPUT, XY_HEAD, Network
from fedloc.terminal import redirect_native_stderr
from fedloc.training.batches import Batch
from fedloc.training.recipe import Schedule

_FLOATS_PER_CALL = 8_000_000
_MAX_STEPS_PER_CALL = 32
_NORM_EPSILON = 1e-3


def build_model(network: Network, batch_norm: bool, seed: int) -> Any:
    """Return a `keras.Model` from (scans, APs) features to each head's output.

    A hidden layer is Dense, batch normalization if `batch_norm`, ReLU and dropout.
    """
    keras.utils.set_random_seed(seed)
    values = {INPUT: keras.Input((network.input_count,), name=INPUT)}
    for layer in network.layers:
        parts = [values[name] for name in layer.inputs]
        value = parts[0] if len(parts) == 1 else keras.layers.Concatenate()(parts)
        value = keras.layers.Dense(layer.units, name=layer.name)(value)
        if layer.activation == "relu":
            if batch_norm:
                value = keras.layers.BatchNormalization(
                    epsilon=_NORM_EPSILON, name=f"{layer.name}_norm"
                )(value)
            value = keras.layers.ReLU()(value)
            value = keras.layers.Dropout(layer.dropout)(value) if layer.dropout else value
        elif layer.activation == "softmax":
            value = keras.layers.Lambda(tf.nn.softmax, output_shape=(layer.units,))(value)
        values[layer.name] = value
    return keras.Model(values[INPUT], {head.name: values[head.name] for head in network.heads})


def set_weights(model: Any, network: Network, weights: Array) -> None:
    matrices = network.get_matrices(weights)
    for layer in model.layers:
        if layer.name in matrices and layer.weights:
            layer.set_weights([matrices[layer.name][:-1], matrices[layer.name][-1]])


def export_weights(model: Any, network: Network) -> Array:
    """Return the flat weights, with each batch normalization folded into its dense layer."""
    # Keras drops the floor branch of a site without floors. Federation may yet need it.
    weights = network.initialize_weights(np.random.default_rng(0))
    layers = {layer.name: layer for layer in model.layers}
    for name, matrix in network.get_matrices(weights).items():
        if name in layers:
            kernel, bias = layers[name].get_weights()
            matrix[:-1] = kernel
            matrix[-1] = bias
        if norm := layers.get(f"{name}_norm"):
            gamma, beta, mean, variance = norm.get_weights()
            matrix[-1] -= mean
            matrix *= gamma / np.sqrt(variance + _NORM_EPSILON)
            matrix[-1] += beta
    return weights


def build_logits_model(model: Any, network: Network) -> Any:
    """Return a model that shares the layers of `model`, and outputs the heads' logits."""
    return keras.Model(
        model.input, {head.name: model.get_layer(head.name).output for head in network.heads}
    )


def compute_loss(logits: dict[str, Any], targets: dict[str, Any], weights: dict[str, Any]) -> Any:
    """Return the loss of eq. 5. `weights` already hold α_u / Σα."""
    total = 0.0
    for name, output in logits.items():
        if name == XY_HEAD:
            scan_losses = tf.reduce_mean(tf.square(output - targets[name]), axis=1)
        else:
            scan_losses = -tf.reduce_sum(targets[name] * tf.nn.log_softmax(output), axis=1)
        total += tf.reduce_mean(weights[name][:, 0] * scan_losses)
    return total


def _stack_batches(*parts: Array) -> Any:
    """Stack column-major batches as (steps, scans, n). NumPy would transpose more slowly."""
    return tf.transpose(np.stack([part.T for part in parts]), (0, 2, 1))


class KerasBackend:
    """Runs many Adam steps in each call to one XLA program, while NumPy makes the next batches."""

    takes_local_batches = False  # XLA needs the same shapes at every step

    def __init__(self, network: Network, schedule: Schedule, seed: int) -> None:
        self.model = build_model(network, schedule.batch_norm, seed)
        if not schedule.batch_norm:
            set_weights(
                self.model, network, network.initialize_weights(np.random.default_rng([seed, 1]))
            )
        self._network = network
        self._logits = build_logits_model(self.model, network)
        self._rate = schedule.learning_rate
        self._adam = keras.optimizers.Adam(
            lambda: self._rate, beta_2=schedule.beta2, weight_decay=schedule.weight_decay or None
        )
        self._adam.build(self.model.trainable_variables)
        floats_per_step = schedule.batch_size * (
            network.input_count + sum(head.units for head in network.heads)
        )
        self._steps_per_call = int(
            np.clip(_FLOATS_PER_CALL // floats_per_step, 1, _MAX_STEPS_PER_CALL)
        )
        self._run_compiled = tf.function(self._run_steps, jit_compile=True, autograph=False)

    def _run_steps(self, features: Any, targets: Any, weights: Any, rates: Any, count: Any) -> Any:
        variables = self.model.trainable_variables

        def run_step(step_index: Any) -> tuple[Any]:
            step_targets, step_weights = tf.nest.map_structure(
                lambda tensor: tensor[step_index], (targets, weights)
            )
            with tf.GradientTape() as tape:
                loss = compute_loss(
                    self._logits(features[step_index], training=True), step_targets, step_weights
                )
            self._rate = rates[step_index]
            gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
            self._adam.apply(gradients, variables)
            return (step_index + 1,)

        return tf.while_loop(lambda step_index: step_index < count, run_step, (0,))

    def fit(self, batches: Iterator[Batch], rates: Array, on_steps: Callable[[int], None]) -> None:
        size = self._steps_per_call

        def load_next_chunk() -> list[Any]:
            # Padding keeps the shapes, so XLA compiles once. The padding is never run.
            chunk = [
                (batch.features, batch.targets, batch.weights) for batch in islice(batches, size)
            ]
            chunk += chunk[-1:] * (size - len(chunk))
            return list(tf.nest.map_structure(_stack_batches, *chunk)) if chunk else []

        with redirect_native_stderr(), ThreadPoolExecutor(1) as pool:
            next_chunk = pool.submit(load_next_chunk)
            for start in range(0, len(rates), size):
                inputs = next_chunk.result()
                next_chunk = pool.submit(load_next_chunk)
                count = min(size, len(rates) - start)
                chunk_rates = np.resize(rates[start : start + count], size).astype(np.float32)
                self._run_compiled(*inputs, chunk_rates, tf.constant(count))
                on_steps(count)

    def get_weights(self) -> Array:
        return export_weights(self.model, self._network)
