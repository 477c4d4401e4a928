"""The kinds of failure that are not bugs."""

import importlib
from types import ModuleType


class FedlocError(Exception):
    """An error that the user can fix. The message gives the cause and the remedy."""


class DiskError(FedlocError):
    """A write failed, most likely on a full disk. Previously stored data is intact."""


class CorruptionError(FedlocError):
    """Stored data differs from what was written."""


class InvalidDataError(ValueError):
    """Data from a file, a peer or a request failed validation. The message gives only the cause:
    the caller that knows the data's source catches this and adds the remedy.

    Catch this, never ValueError, which a bug raises too.
    """


class ProtocolError(Exception):
    """A peer's message breaks the protocol. It is rejected and changes nothing."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FedlocError(
            f"This needs the '{extra}' extra ({error}). "
            f"In the fedloc checkout, run: pip install '.[{extra}]'"
        ) from error
