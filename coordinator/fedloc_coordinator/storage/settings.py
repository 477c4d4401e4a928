"""The settings of `serve`, stored in the state directory so that they outlast `--config`."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import tomlkit

from fedloc.errors import DiskError, FedlocError
from fedloc.storage.files import write_if_changed
from fedloc.storage.settings import merge_settings, read_toml
from fedloc_coordinator.config import CoordinatorConfig, HistorySettings, load_config
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.tracking.history import FixHistory
from fedloc_export.metadata_file import read_metadata

log = logging.getLogger(__name__)

_DAY_S = 86_400
_MAX_RETENTION_DAYS = 3660
_EXPIRY_LAG_DAYS = 1
"""Fixes may exceed their retention period by this, as expiry is periodic and services restart."""
_HEADER = "# Used by 'coordinator serve' without --config. A start with --config overwrites it.\n"


@dataclass(frozen=True)
class ResolvedSettings:
    config: CoordinatorConfig
    content: bytes
    """The TOML to store. It has only the keys that were set, and the retention period."""


def resolve_settings(
    state_directory: Path, config_path: Path | None, model_path: Path | None, **flags: int | None
) -> ResolvedSettings:
    """Return the settings in `config_path`, or else the stored ones. Writes no settings.

    The defaults are those of the preset of `model_path`, or else of the fleet's model. Stored
    `[history]` keys that `config_path` omits remain, because their defaults could delete fixes.
    """
    paths = CoordinatorDirectory(state_directory)
    stored_path = paths.settings if paths.settings.exists() else None
    source_path = config_path or stored_path
    model_path = model_path or paths.model
    preset = read_metadata(model_path)[0].preset if model_path.exists() else "default"
    config = load_config(source_path, preset, **flags)

    table = read_toml(source_path, "config file") if source_path else {}
    stored_table = read_toml(stored_path, "config file") if stored_path else {}
    stored_history = stored_table.get("history", {})
    merge_settings(CoordinatorConfig(), {"history": stored_history}, str(stored_path))
    history_table = stored_history | table.get("history", {})
    history = merge_settings(HistorySettings(), history_table, str(stored_path))
    if "days" in history_table or not _may_have_longer_retention(paths, history.days):
        history_table["days"] = history.days
    else:
        log.warning(
            "No retention period is stored, and %s may have fixes older than the default of %g "
            "days. None expire until you set 'days' under [history] in the file for --config.",
            paths.fix_database,
            history.days,
        )
        history = replace(history, days=_MAX_RETENTION_DAYS)
    content = _HEADER + tomlkit.dumps(table | {"history": history_table})
    return ResolvedSettings(replace(config, history=history), content.encode())


def save_settings(state_directory: Path, content: bytes) -> None:
    """Store `content`. A full disk is only logged, since a shorter retention must still apply."""
    try:
        write_if_changed(CoordinatorDirectory(state_directory).settings, content)
    except DiskError as error:
        log.warning("The settings apply to this start only. %s", error)


def _may_have_longer_retention(paths: CoordinatorDirectory, default_days: float) -> bool:
    """Return whether the history is unreadable, or has fixes that `default_days` would not."""
    if not paths.fix_database.exists():
        return False
    cutoff_s = time.time() - _DAY_S * (default_days + _EXPIRY_LAG_DAYS)
    try:
        return bool(FixHistory(paths.path).load_latest_fixes(at_s=cutoff_s))
    except FedlocError:
        return True
