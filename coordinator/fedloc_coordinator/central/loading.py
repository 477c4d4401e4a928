"""Importing TensorFlow quietly, and only when it is needed."""

import importlib
import os
import platform
from typing import Any

from fedloc.errors import FedlocError
from fedloc.terminal import redirect_native_stderr

_REMEDY = (
    "In a clone of fedloc, 'make install' puts versions that work together into .venv. "
    "Or, on Python 3.14, run: pip install '.[train]'. 'edge-client train' needs no TensorFlow."
)


def import_keras_model() -> Any:
    """Raises FedlocError if TensorFlow or Keras is missing or fails to import."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    with redirect_native_stderr():
        for package in ("tensorflow", "keras"):
            _import_package(package)
        return importlib.import_module("fedloc_coordinator.central.keras_model")


def _import_package(package: str) -> None:
    try:
        importlib.import_module(package)
    except Exception as error:  # a version conflict can raise any exception type
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            cause = f"which is not installed in this Python {platform.python_version()}"
        else:
            cause = f"which fails to import ({type(error).__name__}: {str(error).strip()[:300]})"
        raise FedlocError(f"Keras training needs {package}, {cause}. {_REMEDY}") from error
