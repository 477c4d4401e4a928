"""`coordinator export --target phone`: a model that decodes its own fix, and its labels."""

import json
from pathlib import Path

import numpy as np

from fedloc.model.decoding import UNKNOWN_AP_SLOTS, FixLabels, locate_outlines
from fedloc.model.fix import REASONS
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.storage.serialization import to_dict
from fedloc.surveys.scan import to_json_label
from fedloc.surveys.site import Site
from fedloc_export.export_directory import write_export_directory
from fedloc_export.flatbuffer import SIGNATURE_KEY, serialize_graph
from fedloc_export.model_file import build_fix_graph

FORMAT_VERSION = 1


def export_phone(model: Model, directory: Path) -> int:
    """Write the phone export to `directory`, and return the size of phone.tflite in bytes."""
    tflite = _serialize_phone_model(model)
    generated_files = {"phone.tflite": tflite, "labels.json": _serialize_labels(model.metadata)}
    write_export_directory(directory, "phone", model, generated_files)
    return len(tflite)


def build_phone_bundle(model: Model) -> bytes:
    """Return one download: the length of labels.json as uint32, labels.json, and phone.tflite."""
    labels = _serialize_labels(model.metadata)
    return len(labels).to_bytes(4, "little") + labels + _serialize_phone_model(model)


def _serialize_phone_model(model: Model) -> bytes:
    fix_graph = build_fix_graph(model)
    graph = fix_graph.graph
    fix = fix_graph.fix
    for name in ("status", "building", "floor", "room"):
        graph.add_output(name, graph.cast(getattr(fix, name), "int32"))
    graph.add_output("has_position", graph.cast(fix.has_coordinates, "int32"))
    # float32 resolves only 0.5 m at 5,000,000 m, so the origin is a separate integer output.
    graph.add_output("offset_m", graph.concatenate([fix.x_m, fix.y_m]))
    axis_indexes = graph.cast(fix.status * 0 + np.arange(2), "int32")
    origin_m = graph.add_constant(model.metadata.schema.origin_m, "int32")
    graph.add_output(
        "origin_m", graph.add_operator("GATHER", (origin_m, axis_indexes), (1, 2), "int32")
    )
    graph.add_output("radius_m", fix.radius_m)
    return serialize_graph(graph, {})


def _serialize_labels(metadata: ModelMetadata) -> bytes:
    labels = FixLabels.from_metadata(metadata)
    site = metadata.site
    document = {
        "format": FORMAT_VERSION,
        "site_id": metadata.site_id,
        "model_version": metadata.version,
        "signature": SIGNATURE_KEY,
        "other_slots": UNKNOWN_AP_SLOTS,
        "origin_m": metadata.schema.origin_m,
        "origin_degrees": to_dict(site.origin) if site.origin else None,
        "statuses": ["ok", *REASONS.values()],
        "buildings": list(map(to_json_label, labels.buildings)),
        "floors": list(map(to_json_label, labels.floors)),
        "rooms": [name or None for name in labels.rooms],
        "floor_names": [
            [_find_floor_name(site, building, floor) for floor in labels.floors]
            for building in labels.buildings or [""]
        ],
        "aps": metadata.schema.names,
        "outlines": [
            {
                "name": outline.name,
                "building": outline.building,
                "floor": outline.floor,
                "polygon": (outline.corners_m + metadata.schema.origin_m).round(3).tolist(),
            }
            for outline in locate_outlines(metadata)
        ],
    }
    return json.dumps(document, indent=1).encode()


def _find_floor_name(site: Site, building: str, floor: str) -> str | None:
    for site_floor in site.floors:
        if site_floor.matches_floor(building, floor):
            return site_floor.name or None
    return None
