"""The network, described once as data, and its forward pass in NumPy.

Keras training, the device's trainer and the TFLite writer all walk `Network.layers`. Weights are
one flat float32 vector, in which everything that belongs to one AP or one class is contiguous.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np

from fedloc.arrays import Array, allocate_aligned
from fedloc.errors import InvalidDataError
from fedloc.model.schema import (
    AP_TABLE,
    BUILDING_TABLE,
    CELL_TABLE,
    FLOOR_TABLE,
    ROOM_TABLE,
    Schema,
)
from fedloc.storage.serialization import Key, Range

INPUT = AP_TABLE
TABLES = (AP_TABLE, BUILDING_TABLE, FLOOR_TABLE, ROOM_TABLE, CELL_TABLE)
"""The input and the softmax heads are named for these tables, and have a unit for each entry."""
XY_HEAD = "xy"
"""The paper's linear location head, which replaces the cell head."""
_FLOOR_BRANCH = "floor_branch"
_LOCATION_BRANCH = "location_branch"

Activation = Literal["relu", "softmax", "linear"]
_MAX_TRUNK_DEPTH = 8
_MAX_WIDTH = 4096
_MAX_DROPOUT = 0.9
_FIRST_LAYER_BIAS = 0.02
_MIN_LOGIT = np.float32(-30)
_MAX_LOGIT = np.float32(0)


@dataclass(frozen=True)
class Architecture:
    trunk: Annotated[tuple[int, ...], Key("trunk")] = (256, 128)
    floor_width: Annotated[int, Key("floor_width"), Range(1, _MAX_WIDTH)] = 64
    location_width: Annotated[int, Key("location_width"), Range(1, _MAX_WIDTH)] = 128
    hierarchical: Annotated[bool, Key("hierarchical")] = True
    """Fig. 1(a). If not, Fig. 1(b): the same layers in one stack, with every output at its end."""
    location: Annotated[Literal["places", "linear"], Key("location")] = "places"
    trunk_dropout: Annotated[tuple[float, ...], Key("trunk_dropout")] = (0.1, 0.0)
    branch_dropout: Annotated[float, Key("branch_dropout"), Range(0, _MAX_DROPOUT)] = 0.0

    def __post_init__(self) -> None:
        depth = len(self.trunk)
        if not 1 <= depth <= _MAX_TRUNK_DEPTH:
            raise InvalidDataError(f"trunk has {depth} layers, expected 1 to {_MAX_TRUNK_DEPTH}")
        if not all(1 <= width <= _MAX_WIDTH for width in self.trunk):
            raise InvalidDataError(f"trunk is {self.trunk}, expected widths of 1 to {_MAX_WIDTH}")
        rates = self.trunk_dropout
        if len(rates) != depth:
            raise InvalidDataError(f"trunk_dropout has {len(rates)} rates, expected {depth}")
        if not all(0 <= rate <= _MAX_DROPOUT for rate in rates):
            raise InvalidDataError(f"trunk_dropout is {rates}, expected 0 to {_MAX_DROPOUT}")

    def get_digest_fields(self) -> dict[str, Any]:
        """Return the values that a model's digest covers. A new field must not change them."""
        return {
            "trunk": self.trunk,
            "floor_width": self.floor_width,
            "location_width": self.location_width,
            "hierarchical": self.hierarchical,
            "location": self.location,
            "trunk_dropout": self.trunk_dropout,
            "branch_dropout": self.branch_dropout,
        }


@dataclass(frozen=True)
class Layer:
    """A dense layer on the concatenation of `inputs`."""

    name: str
    inputs: tuple[str, ...]
    units: int
    activation: Activation
    dropout: float = 0.0


@dataclass(frozen=True, eq=False)
class Network:
    """The layers in evaluation order. `inputs` is the number of APs."""

    input_count: int
    layers: tuple[Layer, ...]

    @classmethod
    def from_schema(cls, architecture: Architecture, schema: Schema) -> "Network":
        return cls(len(schema.aps), tuple(_build_layers(architecture, schema)))

    @cached_property
    def widths(self) -> dict[str, int]:
        return {INPUT: self.input_count} | {layer.name: layer.units for layer in self.layers}

    @cached_property
    def heads(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.activation != "relu")

    def get_fan_in(self, layer: Layer) -> int:
        return sum(self.widths[name] for name in layer.inputs)

    @cached_property
    def size(self) -> int:
        """The number of weights, including biases."""
        return sum((self.get_fan_in(layer) + 1) * layer.units for layer in self.layers)

    def get_matrices(self, weights: Array) -> dict[str, Array]:
        """Return a (fan-in + 1, units) view of `weights` by layer. The last row is the bias."""
        matrices = {}
        start = 0
        for layer in self.layers:
            row_count = self.get_fan_in(layer) + 1
            layer_weights = weights[start : start + row_count * layer.units]
            if layer.inputs == (INPUT,):
                matrices[layer.name] = layer_weights.reshape(row_count, layer.units)
            else:
                matrices[layer.name] = layer_weights.reshape(layer.units, row_count).T
            start += len(layer_weights)
        return matrices

    def get_input_weights(self, weights: Array) -> Array:
        """Return an (APs, units) view of the first layer's weights."""
        input_weights = weights[: self.input_count * self.layers[0].units]
        return input_weights.reshape(self.input_count, -1 if self.input_count else 0)

    def initialize_weights(self, rng: "np.random.Generator") -> Array:  # quoted: a slow import
        weights = np.zeros(self.size, np.float32)
        for layer, matrix in zip(self.layers, self.get_matrices(weights).values(), strict=True):
            # He initialization for ReLU, and LeCun otherwise.
            gain = 2 if layer.activation == "relu" else 1
            deviation = (gain / max(len(matrix) - 1, 1)) ** 0.5
            matrix[:-1] = rng.normal(0, deviation, matrix[:-1].shape)
        # APs that join later start at zero, and a unit stuck at exactly zero never learns.
        self.get_matrices(weights)[self.layers[0].name][-1] = _FIRST_LAYER_BIAS
        return weights

    def forward(self, weights: Array, features: Array) -> dict[str, Array]:
        """Return each layer's (scans, units) output for `features` of shape (scans, APs)."""
        values = ForwardPass(self, weights, len(features)).run(features)
        return {name: value.T for name, value in values.items()}


class ForwardPass:
    """Buffers for batches of one size, each (units, scans).

    In that layout, a layer's inputs and a last row of ones are contiguous, so that one matrix
    product applies the weights and the bias together.
    """

    def __init__(self, network: Network, weights: Array, batch_size: int) -> None:
        def allocate_with_bias(units: int) -> Array:
            buffer = allocate_aligned(units + 1, batch_size)
            buffer[-1] = 1
            return buffer

        self._layers = network.layers
        self._matrices = {name: matrix.T for name, matrix in network.get_matrices(weights).items()}
        buffers = {name: allocate_with_bias(units) for name, units in network.widths.items()}
        self.values = {name: buffer[:-1] for name, buffer in buffers.items()}
        self.inputs = {
            layer.name: allocate_with_bias(network.get_fan_in(layer))
            if len(layer.inputs) > 1
            else buffers[layer.inputs[0]]
            for layer in network.layers
        }
        # NumPy compares with an array six times as fast as with a scalar.
        self._zeros = allocate_aligned(max(layer.units for layer in network.layers), batch_size)

    def run(
        self, features: Array, after_relu: Callable[[Layer, Array], None] | None = None
    ) -> dict[str, Array]:
        """Return each layer's (units, scans) output for `features` of shape (scans, APs).

        The next call overwrites the result. `after_relu` may modify a hidden layer's output.
        """
        values = self.values
        values[INPUT][:] = features.T
        for layer in self._layers:
            inputs = self.inputs[layer.name]
            output = values[layer.name]
            if len(layer.inputs) > 1:
                np.concatenate([values[name] for name in layer.inputs], out=inputs[:-1])
            np.matmul(self._matrices[layer.name], inputs, out=output)
            if layer.activation == "relu":
                np.maximum(output, self._zeros[: layer.units], out=output)
                if after_relu:
                    after_relu(layer, output)
            elif layer.activation == "softmax":
                _apply_softmax(output)
        return values


def _build_layers(architecture: Architecture, schema: Schema) -> Iterator[Layer]:
    """Yield the layers of Fig. 1(a) or Fig. 1(b), in evaluation order."""
    trunk_output = INPUT
    for depth, width in enumerate(architecture.trunk):
        name = f"trunk{depth}"
        yield Layer(name, (trunk_output,), width, "relu", architecture.trunk_dropout[depth])
        trunk_output = name

    def build_branch(name: str, inputs: tuple[str, ...], width: int) -> Layer:
        return Layer(name, inputs, width, "relu", architecture.branch_dropout)

    def build_heads(source: str, *tables: str) -> Iterator[Layer]:
        """Yield a head on the layer `source` for each of `tables` that has entries."""
        for table in tables:
            class_count = len(schema.get_table(table))
            if not class_count:
                continue
            if table == CELL_TABLE and architecture.location == "linear":
                yield Layer(XY_HEAD, (source,), 2, "linear")
            else:
                yield Layer(table, (source,), class_count, "softmax")

    if architecture.hierarchical:
        branch_inputs: tuple[str, ...] = (trunk_output,)
        for head in build_heads(trunk_output, BUILDING_TABLE):
            yield head
            branch_inputs += (head.name,)
        yield build_branch(_FLOOR_BRANCH, branch_inputs, architecture.floor_width)
        for head in build_heads(_FLOOR_BRANCH, FLOOR_TABLE):
            yield head
            branch_inputs += (head.name,)
        yield build_branch(_LOCATION_BRANCH, branch_inputs, architecture.location_width)
    else:
        yield build_branch(_FLOOR_BRANCH, (trunk_output,), architecture.floor_width)
        yield build_branch(_LOCATION_BRANCH, (_FLOOR_BRANCH,), architecture.location_width)
        yield from build_heads(_LOCATION_BRANCH, BUILDING_TABLE, FLOOR_TABLE)
    yield from build_heads(_LOCATION_BRANCH, ROOM_TABLE, CELL_TABLE)


def _apply_softmax(logits: Array) -> None:
    """Apply softmax to (units, scans) in place. Clipping avoids subnormals, which are very slow."""
    logits -= np.maximum.reduce(logits)
    logits.clip(_MIN_LOGIT, _MAX_LOGIT, out=logits)
    np.exp(logits, out=logits)
    logits /= np.ones(len(logits), np.float32) @ logits
