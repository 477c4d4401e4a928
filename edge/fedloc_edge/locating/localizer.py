"""Offline fixes from a model file, on whichever TFLite interpreter is installed."""

import importlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import FedlocError
from fedloc.model.decoding import UNKNOWN_AP_SLOTS
from fedloc.model.fix import Fix, FixBuilder
from fedloc.model.metadata import ModelMetadata
from fedloc.surveys.bssids import extract_bssid
from fedloc.surveys.scan import UNDETECTED_DBM, normalize_ap_name, parse_dbm
from fedloc.terminal import redirect_native_stderr
from fedloc_export.metadata_file import read_metadata

INTERPRETERS = ("tflite_runtime.interpreter", "ai_edge_litert.interpreter")
_MAX_CACHED_NAMES = 4096
InferenceFunction = Callable[[Array, Array], list[float]]


class Localizer:
    """`Localizer.load(path).locate({"aa:bb:cc:dd:ee:ff": -61, ...})`. Threads may share one."""

    def __init__(self, metadata: ModelMetadata, run: InferenceFunction, backend: str) -> None:
        self.metadata = metadata
        self.backend = backend
        """The interpreter's package, or "numpy" where there is none."""
        self._run = run
        self._fix_builder = FixBuilder(metadata)
        self._columns = _ColumnCache(metadata)
        self._lock = threading.Lock()
        ap_count = len(metadata.schema.names)
        self._empty_input = bytes(4 * (ap_count + UNKNOWN_AP_SLOTS))
        self._input_bytes = memoryview(bytearray(self._empty_input))
        self._input_values = self._input_bytes.cast("f")
        inputs = np.frombuffer(self._input_bytes, np.float32)[None]
        self._dbm = inputs[:, :ap_count]
        self._other_dbm = inputs[:, ap_count:]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Localizer":
        """Raises FedlocError if the file is missing, corrupt or not a fedloc model."""
        metadata, content = read_metadata(Path(path))
        for module in INTERPRETERS:
            with suppress(ImportError):
                interpreter_class = importlib.import_module(module).Interpreter
                return cls(
                    metadata,
                    _build_interpreter_runner(interpreter_class, content),
                    module.partition(".")[0],
                )
        return cls(metadata, _build_numpy_runner(Path(path)), "numpy")

    def locate(self, wifi: Mapping[str, float]) -> Fix:
        """Return the fix for one scan, given as dBm by BSSID or AP label."""
        return self.estimate_fix(wifi).hide_if_unknown()

    def estimate_fix(self, wifi: Mapping[str, float]) -> Fix:
        """Like `locate`, but return the most likely position even if the status is "unknown"."""
        columns = self._columns
        input_values = self._input_values
        unknown_rssi = []
        with self._lock:
            self._input_bytes[:] = self._empty_input
            try:
                for name, rssi_dbm in wifi.items():
                    if UNDETECTED_DBM < rssi_dbm < 0:
                        if (column := columns[name]) >= 0:
                            input_values[column] = rssi_dbm
                        else:
                            unknown_rssi.append(rssi_dbm)
                    else:
                        parse_dbm(rssi_dbm)
            except (TypeError, ValueError, AttributeError) as error:
                invalid_value = {name: rssi_dbm} if isinstance(wifi, Mapping) else wifi
                raise FedlocError(
                    f"A scan maps AP names to dBm, such as -67. Got {repr(invalid_value)[:80]}."
                ) from error
            if unknown_rssi:
                unknown_rssi.sort(reverse=True)
                for slot, rssi_dbm in enumerate(unknown_rssi[:UNKNOWN_AP_SLOTS], -UNKNOWN_AP_SLOTS):
                    input_values[slot] = rssi_dbm
            return self._fix_builder.estimate_fix(self._run(self._dbm, self._other_dbm))

    def locate_many(self, scans: Iterable[Mapping[str, float]]) -> list[Fix]:
        return [self.locate(wifi) for wifi in scans]


class _ColumnCache(dict[str, int]):
    """Maps any spelling of an AP's name to its input column, or to -1 if it is unknown."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self._schema = metadata.schema

    def __missing__(self, name: str) -> int:
        if len(self) > len(self._schema.names) + _MAX_CACHED_NAMES:
            self.clear()
        column = self._schema.find_column(normalize_ap_name(name))
        if column < 0 and (bssid := extract_bssid(name)):
            column = self._schema.find_column(bssid)
        self[name] = column
        return column


def _build_interpreter_runner(interpreter_class: Any, content: bytes) -> InferenceFunction:
    with redirect_native_stderr():
        interpreter = interpreter_class(model_content=content, num_threads=1)
        interpreter.allocate_tensors()
    details = interpreter.get_input_details() + interpreter.get_output_details()
    tensor_indexes = {detail["name"]: int(detail["index"]) for detail in details}
    dbm_index = tensor_indexes["dbm"]
    other_index = tensor_indexes["other_dbm"]
    fix_index = tensor_indexes["fix"]

    def run(dbm: Array, other_dbm: Array) -> list[float]:
        interpreter.set_tensor(dbm_index, dbm)
        interpreter.set_tensor(other_index, other_dbm)
        interpreter.invoke()
        output: list[float] = interpreter.get_tensor(fix_index).tolist()[0]
        return output

    return run


def _build_numpy_runner(path: Path) -> InferenceFunction:
    from fedloc.model.inference import run_inference
    from fedloc_export.model_file import read_model

    model = read_model(path)
    return lambda dbm, other_dbm: list(run_inference(model, dbm, other_dbm)[0].tolist())
