"""The model as one self-describing .tflite file, which maps RSSI in dBm to a fix."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedloc.errors import FedlocError
from fedloc.model.decoding import UNKNOWN_AP_SLOTS, DecodedFix, decode
from fedloc.model.model import Model
from fedloc.storage.files import write_atomically
from fedloc.storage.serialization import to_json
from fedloc_export.flatbuffer import read_named_constants, serialize_graph
from fedloc_export.graph import Graph, Tensor
from fedloc_export.metadata_file import (
    CHECKSUM_BYTES,
    CHECKSUM_ENTRY,
    METADATA_ENTRY,
    insert_checksum,
    read_model_file,
)


@dataclass(frozen=True)
class FixGraph:
    graph: Graph
    """Has its inputs. The caller adds the outputs."""
    fix: DecodedFix
    layer_outputs: dict[str, Tensor]


def build_fix_graph(model: Model) -> FixGraph:
    """Record the feature transform, the network and the decoding of `model` in a new graph."""
    metadata = model.metadata
    graph = Graph()
    layer_outputs: dict[str, Tensor] = {}

    def add_network(features: Tensor) -> dict[str, Tensor]:
        layer_outputs.update(graph.add_network(metadata.network, model.weights, features))
        return layer_outputs

    dbm = graph.add_input("dbm", len(metadata.schema.names))
    other_dbm = graph.add_input("other_dbm", UNKNOWN_AP_SLOTS)
    fix = decode(graph, metadata, add_network, dbm, other_dbm)
    return FixGraph(graph, fix, layer_outputs)


def serialize_model(model: Model) -> bytes:
    """Return the content of the model file. Raises FedlocError if `model` has no AP."""
    if not model.metadata.schema.aps:
        raise FedlocError(
            "The model knows no AP yet, so there is nothing to write. Run more rounds."
        )
    fix_graph = build_fix_graph(model)
    graph = fix_graph.graph
    graph.add_output("fix", graph.concatenate(list(fix_graph.fix)))
    for head in model.metadata.network.heads:
        graph.add_output(head.name, fix_graph.layer_outputs[head.name])
    entries = {METADATA_ENTRY: to_json(model.metadata), CHECKSUM_ENTRY: bytes(CHECKSUM_BYTES)}
    return insert_checksum(serialize_graph(graph, entries))


def write_model(path: Path, model: Model) -> None:
    write_atomically(path, serialize_model(model))


def read_model(path: Path) -> Model:
    """Read a model file of any released format. Raises FedlocError if it is not valid."""
    metadata, content = read_model_file(path)
    constants = read_named_constants(content)
    network = metadata.stored.network
    weights = np.empty(network.size, np.float32)
    for name, matrix in network.get_matrices(weights).items():
        matrix[:-1] = constants[f"{name}/kernel"].reshape(matrix.shape[1], -1).T
        matrix[-1] = constants[f"{name}/bias"]
    return Model.from_stored(metadata, weights)
