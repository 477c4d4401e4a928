"""Loads the class that `--strategy` names."""

import importlib
import inspect
import runpy
from pathlib import Path
from typing import Any

from fedloc.errors import FedlocError
from fedloc_coordinator.strategy.base import Strategy
from fedloc_coordinator.strategy.coverage import CoverageFedAvg


def load_strategy(name: str | None) -> type[Strategy]:
    """Load `FILE.py:Class` or `module:Class`, or the default for None. Raises FedlocError."""
    if name is None:
        return CoverageFedAvg
    source, _, class_name = name.rpartition(":")
    if not (source and class_name):
        raise FedlocError(f"{name!r} is not a strategy. Write FILE.py:Class or module:Class.")
    strategies = {
        key: value
        for key, value in _load_namespace(source).items()
        if isinstance(value, type) and issubclass(value, Strategy) and not inspect.isabstract(value)
    }
    if class_name not in strategies:
        raise FedlocError(
            f"{source} has no strategy called {class_name}; "
            f"it has {', '.join(strategies) or 'none'}. "
            "A strategy is a subclass of fedloc_coordinator.strategy.FedAvg."
        )
    return strategies[class_name]


def _load_namespace(source: str) -> dict[str, Any]:
    """Execute the file or module `source`, and return its globals."""
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise FedlocError(f"There is no strategy file {source}. Check the path.")
    try:
        return runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except Exception as error:  # a user's code can raise anything
        raise FedlocError(f"Cannot load {source}: {type(error).__name__}: {error}.") from error
