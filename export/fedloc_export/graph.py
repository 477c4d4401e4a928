"""A TFLite graph as plain data, and an implementation of `decoding.Ops` that records into one."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedloc.arrays import Array
from fedloc.model.decoding import Value
from fedloc.model.network import INPUT, Network

_TENSOR_TYPE_INT32 = 2
_INT8_OPERATOR_VERSIONS = {"CONCATENATION": 2, "FULLY_CONNECTED": 4, "SOFTMAX": 2}
"""The version that introduced each operator's int8 kernel. Everything else uses version 1."""


@dataclass(eq=False)
class Tensor:
    graph: "Graph"
    index: int
    name: str
    shape: tuple[int, ...]
    dtype: str
    data: Array | None = None
    """The value of a constant."""
    scales: Array | None = None
    """The quantization scales: one for the tensor, or one for each output unit."""
    zero_point: int = 0

    def __add__(self, other: Value) -> "Tensor":
        return self.graph.add_binary_operator("ADD", self, other)

    def __sub__(self, other: Value) -> "Tensor":
        return self.graph.add_binary_operator("SUB", self, other)

    def __mul__(self, other: Value) -> "Tensor":
        return self.graph.add_binary_operator("MUL", self, other)

    def __truediv__(self, other: Value) -> "Tensor":
        return self.graph.add_binary_operator("DIV", self, other)


@dataclass(frozen=True)
class Operator:
    code: str
    """A name from `tflite.BuiltinOperator`."""
    inputs: tuple[Tensor, ...]
    output: Tensor
    options: dict[str, Any]
    version: int


@dataclass(eq=False)
class Graph:
    """A graph of built-in operators, with a batch size of 1.

    Array operations have NumPy's names. Each appends operators and returns their output tensor.
    """

    tensors: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    _clamped_indexes: dict[tuple[Tensor, int], Tensor] = field(default_factory=dict)
    """By index tensor and table length, so that lookups share their clamping operators."""

    def add_input(self, name: str, width: int, dtype: str = "float32") -> Tensor:
        tensor = self._add_tensor((1, width), dtype, name)
        self.inputs.append(tensor)
        return tensor

    def add_output(self, name: str, tensor: Tensor) -> None:
        tensor.name = name
        self.outputs.append(tensor)

    def add_constant(self, value: Value, dtype: str = "float32", name: str = "") -> Tensor:
        data = np.ascontiguousarray(value, dtype)
        tensor = self._add_tensor(data.shape, dtype, name)
        tensor.data = data
        return tensor

    def add_operator(
        self,
        code: str,
        inputs: tuple[Tensor, ...],
        shape: tuple[int, ...],
        dtype: str = "float32",
        **options: Any,
    ) -> Tensor:
        """Append an operator, and return its output, which has `shape` and `dtype`."""
        output = self._add_tensor(shape, dtype)
        version = _INT8_OPERATOR_VERSIONS.get(code, 1) if dtype == "int8" else 1
        self.operators.append(Operator(code, inputs, output, options, version))
        return output

    def add_binary_operator(self, code: str, a: Value, b: Value, dtype: str = "float32") -> Tensor:
        left = self._convert_to_tensor(a)
        right = self._convert_to_tensor(b)
        shape = np.broadcast_shapes(left.shape, right.shape)
        return self.add_operator(code, (left, right), shape, dtype)

    def add_dense_layer(
        self, inputs: Tensor, kernel: Tensor, bias: Tensor, relu: bool = False
    ) -> Tensor:
        """Append a fully connected layer. `kernel` has the shape (units, inputs)."""
        return self.add_operator(
            "FULLY_CONNECTED",
            (inputs, kernel, bias),
            (inputs.shape[0], kernel.shape[0]),
            inputs.dtype,
            FusedActivationFunction=int(relu),
        )

    def add_network(self, network: Network, weights: Array, features: Tensor) -> dict[str, Tensor]:
        """Append the float network, and return each layer's output by name.

        The constants are named `<layer>/kernel` and `<layer>/bias`, for `read_model`.
        """
        activations = {INPUT: features}
        matrices = network.get_matrices(weights)
        for layer in network.layers:
            matrix = matrices[layer.name]
            output = self.add_dense_layer(
                self.concatenate([activations[name] for name in layer.inputs]),
                self.add_constant(matrix[:-1].T, name=f"{layer.name}/kernel"),
                self.add_constant(matrix[-1], name=f"{layer.name}/bias"),
                relu=layer.activation == "relu",
            )
            if layer.activation == "softmax":
                output = self.softmax(output)
            activations[layer.name] = output
        return activations

    def cast(self, a: Tensor, dtype: str) -> Tensor:
        return self.add_operator("CAST", (a,), a.shape, dtype)

    def reshape(self, a: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.add_operator("RESHAPE", (a, self.add_constant(shape, "int32")), shape, a.dtype)

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = (1, sum(part.shape[1] for part in parts))
        return self.add_operator("CONCATENATION", tuple(parts), shape, parts[0].dtype, Axis=1)

    def softmax(self, a: Tensor) -> Tensor:
        return self.add_operator("SOFTMAX", (a,), a.shape, a.dtype, Beta=1.0)

    # The `Ops` protocol

    def greater(self, a: Value, b: Value) -> Tensor:
        return self.cast(self.add_binary_operator("GREATER", a, b, "bool"), "float32")

    def minimum(self, a: Value, b: Value) -> Tensor:
        return self.add_binary_operator("MINIMUM", a, b)

    def maximum(self, a: Value, b: Value) -> Tensor:
        return self.add_binary_operator("MAXIMUM", a, b)

    def sqrt(self, a: Value) -> Tensor:
        return self.add_operator("SQRT", (a,), a.shape)

    def sharpen(self, probabilities: Value, exponent: float) -> Tensor:
        """Compute the softmax of the logits times `exponent`, which is much faster than POW."""
        softmax = next(operator for operator in self.operators if operator.output is probabilities)
        return self.softmax(softmax.inputs[0] * exponent)

    def sum(self, a: Value, groups: int = 1) -> Tensor:
        """Multiply by ones: every interpreter has a fast FULLY_CONNECTED, but not a fast SUM."""
        group_width = a.shape[1] // groups
        rows = a if groups == 1 else self.reshape(a, (groups, group_width))
        ones = self.add_constant(np.ones((1, group_width)))
        sums = self.add_dense_layer(rows, ones, self.add_constant([0]))
        return sums if groups == 1 else self.reshape(sums, (1, groups))

    def gather(self, a: Value, columns: Array) -> Tensor:
        column_indexes = self.add_constant(columns, "int32")
        return self.add_operator("GATHER", (a, column_indexes), (1, len(columns)), Axis=1)

    def max(self, a: Value, groups: int = 1) -> Tensor:
        rows = a if groups == 1 else self.reshape(a, (groups, a.shape[1] // groups))
        axis = self.add_constant([1], "int32")
        maxima = self.add_operator("REDUCE_MAX", (rows, axis), (groups, 1), KeepDims=True)
        return maxima if groups == 1 else self.reshape(maxima, (1, groups))

    def argmax(self, a: Value) -> Tensor:
        axis = self.add_constant([1], "int32")
        index = self.add_operator(
            "ARG_MAX", (a, axis), (1,), "int32", OutputType=_TENSOR_TYPE_INT32
        )
        return self.reshape(self.cast(index, "float32"), (1, 1))

    def lookup(self, table: Array, index: Value) -> Tensor:
        """Gather from `table`. `index` is clamped as an integer, so even NaN stays in bounds."""
        key = (index, len(table))
        if key not in self._clamped_indexes:
            clamped = self.cast(index, "int32")
            for code, limit in (("MAXIMUM", 0), ("MINIMUM", len(table) - 1)):
                bound = self.add_constant([[limit]], "int32")
                clamped = self.add_binary_operator(code, clamped, bound, "int32")
            self._clamped_indexes[key] = clamped
        inputs = (self.add_constant(table), self._clamped_indexes[key])
        return self.add_operator("GATHER", inputs, index.shape)

    def _add_tensor(self, shape: tuple[int, ...], dtype: str, name: str = "") -> Tensor:
        # A reference cycle would keep each model version's weights until a full garbage collection.
        tensor = Tensor(weakref.proxy(self), len(self.tensors), name, shape, dtype)
        self.tensors.append(tensor)
        return tensor

    def _convert_to_tensor(self, value: Value) -> Tensor:
        return value if isinstance(value, Tensor) else self.add_constant(np.reshape(value, (1, -1)))
