"""`coordinator export --target board`: the model as a blob and as C, with the code that runs it."""

from dataclasses import dataclass
from pathlib import Path

from fedloc.federation.enrolment import Enrolment
from fedloc.model.model import Model
from fedloc.storage.files import write_atomically
from fedloc_export.blob import FORMAT_VERSION, ModelBlob, build_blob
from fedloc_export.boards import (
    DEFAULT_BOARD,
    Board,
    BoardRequirements,
    drop_other_band_aps,
    list_other_band_aps,
)
from fedloc_export.c_source import format_c_bytes, format_c_string
from fedloc_export.export_directory import write_export_directory
from fedloc_export.narrowing import narrow_model

_BANNER = "/* Written by 'coordinator export'. Export again rather than editing. */\n"


@dataclass(frozen=True)
class BoardExport:
    requirements: BoardRequirements
    dropped_ap_count: int
    """The number of APs that were dropped because they are on 5 or 6 GHz."""
    dropped_unit_count: int
    """The number of location-branch units that were dropped to make the model fit."""


def fit_to_board(model: Model, board: Board, both_bands: bool = False) -> Model:
    """Drop the APs outside 2.4 GHz unless `both_bands`, and narrow `model` if it then fits."""
    if not both_bands:
        model = drop_other_band_aps(model)
    excess_bytes = build_blob(model).requirements.flash_bytes - board.flash_bytes
    return narrow_model(model, excess_bytes)


def export_board(
    model: Model, directory: Path, board: Board | None, both_bands: bool = False
) -> BoardExport:
    """Write the board export of `model` to `directory`.

    Raises FedlocError if the model does not fit `board`. If `board` is None, the model is
    narrowed for the default board, and is written even if it fits no board.
    """
    fitted = fit_to_board(model, board or DEFAULT_BOARD, both_bands)
    blob = build_blob(fitted)
    if board:
        blob.requirements.check_fits(board)
    other_band_aps = [] if both_bands else list_other_band_aps(model)
    generated_files = {
        "model.bin": blob.content,
        "fedloc_model.h": _format_model_header(blob, fitted.metadata.site_id, both_bands).encode(),
        "fedloc_model.c": _format_model_source(blob).encode(),
        "board.tflite": blob.tflite,
        "other_band.txt": "".join(f"{name}\n" for name in other_band_aps).encode(),
    }
    write_export_directory(directory, "board", fitted, generated_files)
    original_width = model.metadata.architecture.location_width
    return BoardExport(
        blob.requirements,
        dropped_ap_count=len(model.metadata.schema.aps) - len(fitted.metadata.schema.aps),
        dropped_unit_count=original_width - fitted.metadata.architecture.location_width,
    )


def write_secrets_header(directory: Path, enrolment: Enrolment) -> None:
    """Write fedloc_secrets.h, with which the example sketch joins the fleet of `enrolment`."""
    private_key, marker, certificate = enrolment.credential.partition("-----BEGIN CERTIFICATE")
    macros = {
        "SITE": format_c_string(enrolment.site_id),
        "DEVICE": format_c_string(enrolment.device),
        "BROKER": format_c_string(enrolment.broker),
        "AUTHORITY": format_c_string(enrolment.authority),
        "CERTIFICATE": format_c_string(marker + certificate),
        "KEY": format_c_string(private_key),
        "PUBLISH_FIXES": str(int(enrolment.publish_fixes)),
    }
    definitions = "".join(f"#define FEDLOC_{name} {value}\n" for name, value in macros.items())
    write_atomically(directory / "fedloc_secrets.h", (_BANNER + definitions).encode(), 0o600)


def _format_model_header(blob: ModelBlob, site_id: str, both_bands: bool) -> str:
    return f"""{_BANNER}\
#ifndef FEDLOC_MODEL_H
#define FEDLOC_MODEL_H
#include "fedloc.h"
#define FEDLOC_EXPORT_FORMAT {FORMAT_VERSION}
#define FEDLOC_MODEL_SITE {format_c_string(site_id)}
#define FEDLOC_BOTH_BANDS {int(both_bands)}
#define FEDLOC_BUILT_IN_BYTES {len(blob.content)}
#define FEDLOC_ARENA_BYTES {blob.requirements.arena_bytes}
#ifdef __cplusplus
extern "C"
#else
extern
#endif
const uint8_t fedloc_built_in[FEDLOC_BUILT_IN_BYTES]; /* model.bin */
#endif
"""


def _format_model_source(blob: ModelBlob) -> str:
    return f"""{_BANNER}\
#include "fedloc_model.h"
const uint8_t fedloc_built_in[FEDLOC_BUILT_IN_BYTES] FEDLOC_ALIGNED = {{
{format_c_bytes(blob.content)}
}};
"""
