"""`model.bin`: the int8 model and its tables, as fedloc.c loads them. The layout is in fedloc.h."""

import hashlib
import math
import struct
import zlib
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fedloc.model import decoding
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.schema import BUILDING_TABLE, CELL_TABLE, FLOOR_TABLE, ROOM_TABLE
from fedloc.surveys.bssids import is_bssid
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc_export.boards import BoardRequirements
from fedloc_export.flatbuffer import serialize_graph
from fedloc_export.graph import Graph, Tensor
from fedloc_export.quantization import quantize_model

FORMAT_VERSION = 2
RUNTIME_CODE_BYTES = 2300
"""An upper bound on the size of fedloc.c, compiled with -Os for a Cortex-M4."""
AP_KEY_BYTES = 6

_MAGIC = b"FLOC"
_HEAD_NAMES = (BUILDING_TABLE, FLOOR_TABLE, ROOM_TABLE, CELL_TABLE, "xy")
_PREAMBLE = struct.Struct("<4sIII")  # magic, format, size, checksum of the rest
_HEADER = struct.Struct("<8I5I3i6f28I")  # the rest of `fedloc_header`
_ALIGNMENT_BYTES = 16
_MAX_ANCHOR_STEPS = 32_000
"""Anchor coordinates are stored as int16 multiples of a step."""
_ARENA_BASE_BYTES = 2048
_ARENA_BYTES_PER_TENSOR = 48
_ARENA_BYTES_PER_OPERATOR = 160


class ModelBlob(NamedTuple):
    content: bytes
    requirements: BoardRequirements
    tflite: bytes
    """The int8 TFLite model, which is the last section of `content`."""


def encode_ap_key(name: str) -> bytes:
    """Return an AP's 6-byte key on a board: its BSSID, or a hash if `name` is not a BSSID."""
    if is_bssid(name):
        return bytes.fromhex(name.replace(":", ""))
    return hashlib.sha256(name.lower().encode()).digest()[:AP_KEY_BYTES]


def build_blob(model: Model) -> ModelBlob:
    """Quantize `model`, and pack it with the tables that fedloc.c needs to decode a fix."""
    metadata = model.metadata
    network = metadata.network
    quantized = quantize_model(model)
    heads = {tensor.name: tensor for tensor in quantized.graph.outputs}
    tflite = serialize_graph(quantized.graph, {})
    arena_bytes = _estimate_arena_bytes(quantized.graph)
    multiply_adds = sum(network.get_fan_in(layer) * layer.units for layer in network.layers)
    sections = [
        *_pack_input_tables(metadata),
        _pack_array("i1", quantized.input_table),
        _pack_array("<f4", decoding.EVIDENCE),
        *_pack_output_tables(metadata, has_grid_cells=CELL_TABLE in heads),
        tflite,
    ]

    blob = bytearray(_PREAMBLE.size + _HEADER.size)
    section_table = []
    for section in sections:
        blob += bytes(-len(blob) % _ALIGNMENT_BYTES)
        section_table += [len(blob), len(section)]
        blob += section
    _HEADER.pack_into(
        blob,
        _PREAMBLE.size,
        metadata.version,
        arena_bytes,
        multiply_adds,
        *_list_decoding_fields(metadata, heads),
        *section_table,
    )
    checksum = zlib.crc32(blob[_PREAMBLE.size :])
    _PREAMBLE.pack_into(blob, 0, _MAGIC, FORMAT_VERSION, len(blob), checksum)
    requirements = BoardRequirements(len(blob) + RUNTIME_CODE_BYTES, arena_bytes, multiply_adds)
    return ModelBlob(bytes(blob), requirements, tflite)


def _pack_input_tables(metadata: ModelMetadata) -> list[bytes]:
    """Return the sections from `bssids` to `radios` of `fedloc_model`."""
    schema = metadata.schema
    ap_keys = [encode_ap_key(name) for name in schema.names]
    key_order = sorted(range(len(ap_keys)), key=ap_keys.__getitem__)
    return [
        b"".join(sorted(ap_keys)),
        _pack_array("<u2", schema.column_ap_indexes[key_order]),
        _pack_array("u1", [ap.peak_dbm - UNDETECTED_DBM for ap in schema.aps]),
        _pack_array("<u2", schema.radio_numbers),
    ]


def _pack_output_tables(metadata: ModelMetadata, has_grid_cells: bool) -> list[bytes]:
    """Return the sections from `anchors` to `names` of `fedloc_model`."""
    schema = metadata.schema
    anchors = b""
    cell_buildings = b""
    if has_grid_cells:
        anchors = _pack_array("<i2", np.rint(schema.anchors_m / _compute_anchor_step_m(metadata)))
        cell_buildings = _pack_array("u1", schema.cell_buildings)
    outlines = decoding.locate_outlines(metadata)
    outline_table = [
        (outline.building, outline.floor, len(outline.corners_m)) for outline in outlines
    ]
    labels = decoding.FixLabels.from_metadata(metadata)
    names = [name.encode() + b"\0" for name in (*labels.buildings, *labels.floors, *labels.rooms)]
    name_offsets = list(accumulate(map(len, names), initial=0))[:-1]
    return [
        anchors,
        cell_buildings,
        _pack_array("<i2", decoding.build_room_table(schema)),
        _pack_array("<i2", outline_table),
        _pack_array("<f4", [corner for outline in outlines for corner in outline.corners_m]),
        _pack_array("<u4", name_offsets),
        b"".join(names),
    ]


def _list_decoding_fields(metadata: ModelMetadata, heads: dict[str, Tensor]) -> list[float]:
    """Return the fields from `aps` to `min_radius_m` of `fedloc_header`."""
    schema = metadata.schema
    outlines = decoding.locate_outlines(metadata)
    min_radio_count = 2 if decoding.needs_two_radios(schema.radio_numbers) else 1
    position_step = 0.0
    position_zero_point = 0
    position_head = heads.get(CELL_TABLE) or heads.get("xy")
    if position_head and position_head.scales is not None:
        factor = decoding.SHARPNESS if CELL_TABLE in heads else schema.extent_m
        position_step = float(position_head.scales[0]) * factor
        position_zero_point = position_head.zero_point
    return [
        len(schema.aps),
        len(schema.names),
        min_radio_count,
        len(outlines),
        sum(len(outline.corners_m) for outline in outlines),
        *(heads[name].shape[1] if name in heads else 0 for name in _HEAD_NAMES),
        *schema.origin_m,
        position_zero_point,
        position_step,
        _compute_anchor_step_m(metadata),
        schema.cell_m,
        decoding.UNEXPLAINED_EVIDENCE_RATIO,
        metadata.calibration.radius_factor,
        metadata.calibration.min_radius_m,
    ]


def _compute_anchor_step_m(metadata: ModelMetadata) -> float:
    max_coordinate_m = float(np.abs(metadata.schema.anchors_m).max(initial=0))
    return max(max_coordinate_m, 1.0) / _MAX_ANCHOR_STEPS


def _pack_array(dtype: str, values: object) -> bytes:
    return np.asarray(values, dtype).tobytes()


def _estimate_arena_bytes(graph: Graph) -> int:
    """Return an upper bound on TFLM's arena: all activations, and the interpreter's own records.

    `firmware-sim` measures the actual use.
    """
    activation_bytes = sum(
        math.prod(tensor.shape) + _ALIGNMENT_BYTES
        for tensor in graph.tensors
        if tensor.data is None
    )
    total_bytes = (
        _ARENA_BASE_BYTES
        + activation_bytes
        + _ARENA_BYTES_PER_TENSOR * len(graph.tensors)
        + _ARENA_BYTES_PER_OPERATOR * len(graph.operators)
    )
    return math.ceil(total_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
