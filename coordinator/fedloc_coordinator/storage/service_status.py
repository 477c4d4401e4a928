"""What the running service reports to other commands. A corrupt file reads as the defaults."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

from fedloc.errors import InvalidDataError
from fedloc.storage.files import write_atomically
from fedloc.storage.serialization import Key, from_json, to_json
from fedloc_coordinator.state_directory import CoordinatorDirectory


class Forgery(NamedTuple):
    """A message that failed authentication. It is stored as a JSON array."""

    time_s: float
    reason: str


@dataclass(frozen=True)
class ServiceStatus:
    console: Annotated[str, Key("console")] = ""
    """HOST:PORT of the console, or empty if none is served."""
    broker_error_message: Annotated[str, Key("broker_trouble")] = ""
    history_error_message: Annotated[str, Key("history_trouble")] = ""
    disk_error_message: Annotated[str, Key("disk_error")] = ""
    site_error_message: Annotated[str, Key("site_error")] = ""
    external_site_path: Annotated[str, Key("external_site_path")] = ""
    """The absolute path of --site, or empty if the state directory's site file is used."""
    is_hung: Annotated[bool, Key("hung")] = False
    forgeries: Annotated[Mapping[str, Forgery], Key("forgeries")] = field(default_factory=dict)
    """The latest forgery for each device ID that has had one recently."""

    @classmethod
    def load(cls, state_directory: Path) -> "ServiceStatus":
        path = CoordinatorDirectory(state_directory).service_status
        with suppress(OSError, InvalidDataError):
            return from_json(cls, path.read_bytes())
        return cls()

    def save(self, state_directory: Path) -> None:
        write_atomically(CoordinatorDirectory(state_directory).service_status, to_json(self))
