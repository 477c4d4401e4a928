"""Serializing a `Graph` as a .tflite file, and reading its constants back."""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
import tflite

from fedloc.arrays import Array
from fedloc_export.graph import Graph, Operator, Tensor

SIGNATURE_KEY = "locate"
_SCHEMA_VERSION = 3
_INITIAL_BUILDER_BYTES = 1 << 20
_OFFSET_BYTES = 4
_BUFFER_ALIGNMENT_BYTES = 16
"""Kernels read constants in place, this many bytes at a time."""
_OPTIONS_TABLES = {
    "ADD": "AddOptions",
    "SUB": "SubOptions",
    "MUL": "MulOptions",
    "DIV": "DivOptions",
    "ARG_MAX": "ArgMaxOptions",
    "CONCATENATION": "ConcatenationOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "GATHER": "GatherOptions",
    "REDUCE_MAX": "ReducerOptions",
    "SOFTMAX": "SoftmaxOptions",
}


def serialize_graph(graph: Graph, metadata_entries: Mapping[str, bytes]) -> bytes:
    writer = _TfliteWriter()
    opcodes = list(dict.fromkeys((operator.code, operator.version) for operator in graph.operators))
    subgraph = writer.write_table(
        "SubGraph",
        Tensors=writer.write_offsets([writer.write_tensor(tensor) for tensor in graph.tensors]),
        Inputs=writer.write_tensor_indexes(graph.inputs),
        Outputs=writer.write_tensor_indexes(graph.outputs),
        Operators=writer.write_offsets(
            [writer.write_operator(operator, opcodes) for operator in graph.operators]
        ),
    )
    signature = writer.write_table(
        "SignatureDef",
        Inputs=writer.write_tensor_maps(graph.inputs),
        Outputs=writer.write_tensor_maps(graph.outputs),
        SignatureKey=writer.write_string(SIGNATURE_KEY),
    )
    entries = [
        writer.write_table(
            "Metadata", Name=writer.write_string(name), Buffer=writer.write_buffer(content)
        )
        for name, content in metadata_entries.items()
    ]
    model = writer.write_table(
        "Model",
        Version=_SCHEMA_VERSION,
        OperatorCodes=writer.write_offsets([writer.write_opcode(*opcode) for opcode in opcodes]),
        Subgraphs=writer.write_offsets([subgraph]),
        Buffers=writer.write_offsets(writer.buffer_offsets),
        Metadata=writer.write_offsets(entries),
        SignatureDefs=writer.write_offsets([signature]),
    )
    return writer.finish_file(model)


def read_named_constants(content: bytes) -> dict[str, Array]:
    """Return the named float32 constants of a .tflite file as flat arrays, by name."""
    model = tflite.Model.GetRootAs(content, 0)
    subgraph = model.Subgraphs(0)
    tensors = map(subgraph.Tensors, range(subgraph.TensorsLength()))
    return {
        tensor.Name().decode(): model.Buffers(tensor.Buffer()).DataAsNumpy().view("<f4")
        for tensor in tensors
        if tensor.Buffer() and tensor.Name()
    }


class _TfliteWriter:
    """Writes the objects of TFLite's schema.fbs. A `write_` method returns the object's offset."""

    def __init__(self) -> None:
        self._builder = flatbuffers.Builder(_INITIAL_BUILDER_BYTES)
        self.buffer_offsets = [self.write_table("Buffer")]  # the schema keeps buffer 0 empty

    def finish_file(self, root_offset: int) -> bytes:
        self._builder.Finish(root_offset, b"TFL3")
        return bytes(self._builder.Output())

    def write_table(self, table_type: str, **fields: Any) -> int:
        getattr(tflite, f"{table_type}Start")(self._builder)
        for name, value in fields.items():
            getattr(tflite, f"{table_type}Add{name}")(self._builder, value)
        return int(getattr(tflite, f"{table_type}End")(self._builder))

    def write_string(self, text: str) -> int:
        return int(self._builder.CreateString(text))

    def write_offsets(self, offsets: Sequence[int]) -> int:
        self._builder.StartVector(_OFFSET_BYTES, len(offsets), _OFFSET_BYTES)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())

    def write_numbers(self, values: Any, dtype: str) -> int:
        return int(self._builder.CreateNumpyVector(np.asarray(values, dtype)))

    def write_tensor_indexes(self, tensors: Sequence[Tensor]) -> int:
        return self.write_numbers([tensor.index for tensor in tensors], "int32")

    def write_buffer(self, content: bytes) -> int:
        """Return the buffer's index, not its offset: tensors and metadata refer to it by index."""
        self._builder.Prep(_BUFFER_ALIGNMENT_BYTES, len(content))
        data_offset = self._builder.CreateByteVector(content)
        self.buffer_offsets.append(self.write_table("Buffer", Data=data_offset))
        return len(self.buffer_offsets) - 1

    def write_tensor(self, tensor: Tensor) -> int:
        fields = {
            "Shape": self.write_numbers(tensor.shape, "int32"),
            "Type": getattr(tflite.TensorType, tensor.dtype.upper()),
            "Buffer": 0 if tensor.data is None else self.write_buffer(tensor.data.tobytes()),
            "Name": self.write_string(tensor.name),
        }
        if tensor.scales is not None:
            fields["Quantization"] = self.write_table(
                "QuantizationParameters",
                Scale=self.write_numbers(tensor.scales, "float32"),
                ZeroPoint=self.write_numbers([tensor.zero_point] * len(tensor.scales), "int64"),
            )
        return self.write_table("Tensor", **fields)

    def write_operator(self, operator: Operator, opcodes: list[tuple[str, int]]) -> int:
        fields = {
            "OpcodeIndex": opcodes.index((operator.code, operator.version)),
            "Inputs": self.write_tensor_indexes(operator.inputs),
            "Outputs": self.write_tensor_indexes([operator.output]),
        }
        if options_table := _OPTIONS_TABLES.get(operator.code):
            fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, options_table)
            fields["BuiltinOptions"] = self.write_table(options_table, **operator.options)
        return self.write_table("Operator", **fields)

    def write_opcode(self, code: str, version: int) -> int:
        builtin_code = getattr(tflite.BuiltinOperator, code)
        return self.write_table(
            "OperatorCode",
            DeprecatedBuiltinCode=builtin_code,
            BuiltinCode=builtin_code,
            Version=version,
        )

    def write_tensor_maps(self, tensors: Sequence[Tensor]) -> int:
        offsets = [
            self.write_table(
                "TensorMap", Name=self.write_string(tensor.name), TensorIndex=tensor.index
            )
            for tensor in tensors
        ]
        return self.write_offsets(offsets)
