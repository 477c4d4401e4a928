"""A simulated board: the C code of a board export, with its model in the real TFLM interpreter."""

import ctypes
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedloc.errors import FedlocError
from fedloc.model.decoding import FixStatus
from fedloc.model.fix import REASONS, Fix
from fedloc.storage.files import read_file
from fedloc.surveys.scan import Scan, to_json_label
from fedloc_export.blob import AP_KEY_BYTES, RUNTIME_CODE_BYTES, encode_ap_key
from fedloc_export.boards import BAND_2_4_GHZ, Board, BoardRequirements
from fedloc_firmware.c_library import (
    CFix,
    CModel,
    allocate_aligned_bytes,
    compile_library,
    read_built_in_blob,
)
from fedloc_firmware.interpreter import Interpreter

READING_BYTES = AP_KEY_BYTES + 1
"""The size of a `fedloc_reading`: an AP key, and the RSSI as int8."""
_MAX_FILE_BYTES = 10**8
_LOAD_ERROR_MESSAGES = {
    1: "is not a model.bin",  # FEDLOC_NOT_A_MODEL
    2: "is from another version of fedloc",  # FEDLOC_OTHER_FORMAT
    3: "is cut short or corrupt",  # FEDLOC_DAMAGED
}
_encode_ap_key_cached = lru_cache(maxsize=100_000)(encode_ap_key)


class VirtualBoard:
    """Runs the export in `directory`, with the blob at `model_path` or else the built-in one.

    Raises FedlocError if the export or the blob is invalid, or if the model does not fit `profile`.
    """

    def __init__(self, directory: Path, profile: Board, model_path: Path | None = None) -> None:
        self.library = compile_library(directory)
        self.profile = profile
        if model_path:
            content = read_file(model_path, "model", _MAX_FILE_BYTES)
        else:
            content = read_built_in_blob(self.library)
        self.blob = allocate_aligned_bytes(len(content))
        self.blob[:] = np.frombuffer(content, np.uint8)
        self.model = CModel()
        error_code = self.library.fedloc_load(
            ctypes.byref(self.model),
            ctypes.c_void_p(self.blob.ctypes.data),
            ctypes.c_size_t(len(content)),
        )
        if error_code:
            problem = _LOAD_ERROR_MESSAGES[error_code]
            raise FedlocError(f"{model_path or directory} {problem}. Export it again.")
        self.requirements = BoardRequirements(
            len(content) + RUNTIME_CODE_BYTES, self.model.arena_bytes, self.model.multiply_adds
        )
        self.requirements.check_fits(profile)
        self.interpreter = Interpreter(self.model)
        self.site_id = (ctypes.c_char_p.in_dll(self.library, "sim_site").value or b"").decode()
        self._has_both_bands = bool(ctypes.c_int.in_dll(self.library, "sim_both_bands").value)
        search_directories = [model_path.parent, directory] if model_path else [directory]
        self._other_band_aps = _read_other_band_aps(search_directories)

    def pack_readings(self, scan: Scan) -> bytes:
        """Return the APs that the board would detect as `fedloc_reading`s, strongest first."""
        return b"".join(
            _encode_ap_key_cached(name) + bytes([rssi_dbm & 0xFF])
            for name, rssi_dbm in sorted(scan.wifi.items(), key=lambda reading: -reading[1])
            if self._is_detectable(name, scan)
        )

    def locate(self, scan: Scan) -> Fix:
        readings = self.pack_readings(scan)
        model_pointer = ctypes.byref(self.model)
        status = self.library.fedloc_prepare(
            model_pointer,
            readings,
            ctypes.c_size_t(len(readings) // READING_BYTES),
            ctypes.c_void_p(self.interpreter.input.ctypes.data),
        )
        addresses = self.interpreter.invoke()
        outputs = (ctypes.c_void_p * len(addresses))(*addresses)
        c_fix = CFix()
        self.library.fedloc_decode(model_pointer, status, outputs, ctypes.byref(c_fix))
        return _convert_fix(c_fix, self.model.model_version)

    def _is_detectable(self, ap_name: str, scan: Scan) -> bool:
        if self._has_both_bands:
            return True
        if ap_name.lower() in self._other_band_aps:
            return False
        return scan.bands.get(ap_name, BAND_2_4_GHZ) <= BAND_2_4_GHZ


def _read_other_band_aps(directories: list[Path]) -> set[str]:
    """Return the APs on 5 and 6 GHz, from the first of `directories` that has other_band.txt."""
    for directory in directories:
        path = directory / "other_band.txt"
        if path.is_file():
            content = read_file(path, "list of APs", _MAX_FILE_BYTES)
            return set(content.decode(errors="replace").lower().splitlines())
    return set()


def _convert_fix(c_fix: CFix, model_version: int) -> Fix:
    if c_fix.status:
        return Fix("unknown", reason=REASONS[FixStatus(c_fix.status)], model_version=model_version)
    return Fix(
        "ok",
        building=to_json_label(_decode_label(c_fix.building)),
        floor=to_json_label(_decode_label(c_fix.floor)),
        x=round(c_fix.x_m, 3) if c_fix.has_position else None,
        y=round(c_fix.y_m, 3) if c_fix.has_position else None,
        room=_decode_label(c_fix.room) or None,
        radius_m=round(c_fix.radius_m, 3) if c_fix.has_position else None,
        model_version=model_version,
    )


def _decode_label(label: bytes | None) -> str:
    return (label or b"").decode(errors="replace")
