"""Finding the device that a command or a request names."""

import re
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc_coordinator.pki.registry import MemberRegistry
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.history import FixHistory

_MAX_QUOTED_LENGTH = 80


class NoFixesError(FedlocError):
    """The name does not identify one device, or that device has no fixes."""


def find_device_id(state_directory: Path, history: FixHistory, name: str) -> str:
    """Return the ID of the device with fixes that `name` identifies, or raise NoFixesError.

    Case and punctuation are ignored if only one known device then matches.
    """
    ids_with_fixes = set(history.list_device_ids())
    if name in ids_with_fixes:
        return name
    matches = _match_loosely(name, ids_with_fixes | _load_known_ids(state_directory))
    if len(matches) == 1 and matches[0] in ids_with_fixes:
        return matches[0]
    raise _build_error(name, matches)


def check_exact_device_id(state_directory: Path, history: FixHistory, name: str) -> None:
    """Raise NoFixesError unless `name` is the ID of a known device, with or without fixes."""
    ids_with_fixes = set(history.list_device_ids())
    if name not in ids_with_fixes:
        matches = _match_loosely(name, ids_with_fixes | _load_known_ids(state_directory))
        if name not in matches:
            raise _build_error(name, matches)


def _match_loosely(name: str, device_ids: set[str]) -> list[str]:
    key = _normalize(name)
    return sorted(device_id for device_id in device_ids if _normalize(device_id) == key)


def _build_error(name: str, matches: list[str]) -> NoFixesError:
    quoted_name = repr(name[:_MAX_QUOTED_LENGTH])
    if matches and name not in matches:
        return NoFixesError(
            f"No device has the ID {quoted_name}. Give the exact ID: {' or '.join(matches)}."
        )
    return NoFixesError(
        f"There are no fixes from {quoted_name}. 'coordinator where' lists the devices "
        "that have published any; others need 'coordinator enroll NAME --publish-fixes'."
    )


def _load_known_ids(state_directory: Path) -> set[str]:
    """Return the devices that have been enrolled, even if revoked, or that rounds have seen."""
    registry = MemberRegistry.load(state_directory)
    members = registry.members if registry else ()
    enrolled_ids = {member.name for member in members if member.role == "device"}
    return enrolled_ids | CoordinatorStore(state_directory).load_presence().keys()


def _normalize(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
