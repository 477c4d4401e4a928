"""A board export's C code, compiled with the host's compiler and called through ctypes."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from ctypes import c_uint32
from pathlib import Path

import numpy as np

from fedloc.arrays import Array, allocate_aligned
from fedloc.errors import FedlocError
from fedloc.storage.files import read_file
from fedloc_export.blob import FORMAT_VERSION

_REMEDY = "Export it again: coordinator export MODEL --target board -o BOARD_DIR"
_MAX_HEADER_BYTES = 1_000_000
_MAX_ERROR_LENGTH = 300
_COMPILER_FLAGS = ("-std=c99", "-O1", "-shared", "-fPIC")
_SOURCE_NAMES = ("fedloc.c", "fedloc_track.c", "fedloc_tag.c", "fedloc_model.c")
_SHIM_SOURCE = """
#include "fedloc_tag.h"
#include "fedloc_model.h"
const size_t sim_tag_bytes = sizeof(fedloc_tag), sim_built_in_bytes = FEDLOC_BUILT_IN_BYTES;
const char *const sim_site = FEDLOC_MODEL_SITE;
const int sim_both_bands = FEDLOC_BOTH_BANDS;
uint32_t sim_get_rejected_serial(const fedloc_tag *tag) { return tag->refused_serial; }
"""
"""Exposes the macros and struct fields that ctypes cannot access."""


class CModel(ctypes.Structure):
    """`fedloc_model` of fedloc.h. Only the fields that the simulation reads are named."""

    _fields_ = (
        ("preamble", c_uint32 * 4),
        ("model_version", c_uint32),
        ("arena_bytes", c_uint32),
        ("multiply_adds", c_uint32),
        ("ap_count", c_uint32),
        ("rest_of_header", c_uint32 * 46),
        ("tables", ctypes.c_void_p * 13),
        ("tflite", ctypes.c_void_p),
        ("tflite_bytes", c_uint32),
        ("output_count", c_uint32),
        ("output_sizes", c_uint32 * 5),
    )


class CFix(ctypes.Structure):
    """`fedloc_fix` of fedloc.h."""

    _fields_ = (
        ("status", ctypes.c_int),
        ("has_position", ctypes.c_int),
        ("building", ctypes.c_char_p),
        ("floor", ctypes.c_char_p),
        ("room", ctypes.c_char_p),
        ("x_m", ctypes.c_double),
        ("y_m", ctypes.c_double),
        ("radius_m", ctypes.c_float),
        ("model", ctypes.c_void_p),
    )


def allocate_aligned_bytes(size_bytes: int) -> Array:
    """Return a uint8 array with the alignment that the C code requires of a blob."""
    return allocate_aligned(size_bytes // 4 + 1).view(np.uint8)[:size_bytes]


def read_built_in_blob(library: ctypes.CDLL) -> bytes:
    size_bytes = ctypes.c_size_t.in_dll(library, "sim_built_in_bytes").value
    return bytes((ctypes.c_uint8 * size_bytes).in_dll(library, "fedloc_built_in"))


def compile_library(directory: Path) -> ctypes.CDLL:
    """Compile and load the board export in `directory`. Raises FedlocError."""
    _check_export_format(directory)
    compiler = _find_compiler()
    with tempfile.TemporaryDirectory() as build_directory:
        library_path = Path(build_directory) / "fedloc.so"
        shim_path = Path(build_directory) / "shim.c"
        shim_path.write_text(_SHIM_SOURCE)
        sources = [shim_path, *(directory.absolute() / name for name in _SOURCE_NAMES)]
        options = [*_COMPILER_FLAGS, "-o", str(library_path), f"-I{directory.absolute()}"]
        command = [*compiler, *options, *map(str, sources), "-lm"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            error_lines = (line for line in result.stderr.splitlines() if "error" in line)
            first_error = next(error_lines, result.stderr)[:_MAX_ERROR_LENGTH]
            raise FedlocError(f"The C in {directory} does not compile: {first_error}. {_REMEDY}")
        return ctypes.CDLL(str(library_path))


def _check_export_format(directory: Path) -> None:
    header = read_file(directory / "fedloc_model.h", "board export's header", _MAX_HEADER_BYTES)
    if not re.search(rb"^#define FEDLOC_EXPORT_FORMAT %d\b" % FORMAT_VERSION, header, re.MULTILINE):
        raise FedlocError(
            f"{directory} was exported by another version of fedloc, or is corrupt: "
            f"expected export format {FORMAT_VERSION}. {_REMEDY}"
        )


def _find_compiler() -> list[str]:
    """Return the command in CC, or else the first installed of cc, clang and gcc."""
    command = shlex.split(os.environ.get("CC", ""))
    if not command:
        command = [shutil.which("cc") or shutil.which("clang") or "gcc"]
    if not shutil.which(command[0]):
        raise FedlocError(
            "No C compiler found. Install one (sudo apt install gcc), or name it in CC."
        )
    return command
