"""Loading a TOML file of settings into a typed record."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.storage.files import read_file
from fedloc.storage.serialization import from_plain, to_json

T = TypeVar("T")


def read_toml(path: Path, description: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_file(path, description, 4_000_000).decode("utf-8-sig"))
        repr(table)  # raises ValueError for an integer too long to format in an error message
    except (ValueError, RecursionError) as error:
        raise FedlocError(f"The {description} {path} is not TOML in UTF-8: {error}.") from error
    return table


def load_settings(defaults: T, path: Path | None) -> T:
    """Return `defaults` overridden by the TOML file at `path`, if given."""
    return merge_settings(defaults, read_toml(path, "config file"), str(path)) if path else defaults


def merge_settings(base: T, changes: Mapping[str, Any], source: str) -> T:
    """Return `base` with `changes` merged in recursively. Error messages name `source`."""

    def merge(old: Any, new: Any) -> Any:
        if isinstance(old, dict) and isinstance(new, dict):
            return old | {key: merge(old.get(key), value) for key, value in new.items()}
        return new

    try:
        return from_plain(type(base), merge(json.loads(to_json(base)), changes))
    except InvalidDataError as error:
        raise FedlocError(f"{source}: {error}. See docs/reference/settings.md.") from error
