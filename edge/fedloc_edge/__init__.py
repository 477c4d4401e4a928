"""The device side of fedloc. `Localizer` and `Tracker` are its Python interface."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedloc.errors import FedlocError
    from fedloc.model.fix import Fix
    from fedloc_edge.locating.localizer import Localizer
    from fedloc_edge.locating.tracker import Tracker

__all__ = ["FedlocError", "Fix", "Localizer", "Tracker"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `edge-client --help` does not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(name)
    import importlib

    module = "tracker" if name == "Tracker" else "localizer"
    return getattr(importlib.import_module(f"fedloc_edge.locating.{module}"), name)
