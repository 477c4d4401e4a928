"""The TensorFlow Lite Micro (TFLM) interpreter, with the interface that the C code needs."""

import ctypes
import re
import tempfile

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import FedlocError, import_extra
from fedloc.terminal import redirect_native_stderr
from fedloc_firmware.c_library import CModel


class Interpreter:
    """Runs `model` in an arena of `model.arena_bytes`. Raises FedlocError if it does not load."""

    def __init__(self, model: CModel) -> None:
        runtime = import_extra("tflite_micro.python.tflite_micro.runtime", "firmware")
        content = ctypes.string_at(model.tflite, model.tflite_bytes)
        with tempfile.NamedTemporaryFile() as log_file, redirect_native_stderr(log_file.name):
            try:
                self._interpreter = runtime.Interpreter.from_bytes(
                    content, arena_size=model.arena_bytes
                )
            except (RuntimeError, ValueError) as error:
                raise FedlocError(
                    f"TFLM cannot load the model: {error}. Export it again."
                ) from error
            self._interpreter.print_allocations()
            match = re.search(rb"allocation total (\d+) bytes", log_file.read())
        self.arena_used_bytes = int(match[1]) if match else model.arena_bytes
        self.input = np.zeros((1, model.ap_count), np.int8)
        self._output_count = model.output_count
        self._outputs: list[Array] = []

    def invoke(self) -> list[int]:
        """Run the model on `input`. Return the outputs' addresses, valid until the next call."""
        self._interpreter.set_input(self.input, 0)
        self._interpreter.invoke()
        self._outputs = [self._interpreter.get_output(index) for index in range(self._output_count)]
        return [output.ctypes.data for output in self._outputs]
