"""Home Assistant's own broker, as stored in a state directory."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from fedloc.errors import CorruptionError, FedlocError, InvalidDataError
from fedloc.federation.topics import DEFAULT_DISCOVERY_PREFIX
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.connection import MqttConnection
from fedloc.mqtt.failures import ConnectionFailure
from fedloc.storage.files import read_file, write_atomically
from fedloc.storage.formats import Document, Format
from fedloc.storage.serialization import Key, from_json, to_json

FILE_NAME = "home-assistant.json"
_FORMAT = Format[Document]("Home Assistant setting")
_MAX_PREFIX_LENGTH = 200
_LOGIN_REMEDY = "Pass --username, with an account on that broker."


@dataclass(frozen=True, kw_only=True)
class HomeAssistantSettings:
    format: Annotated[int, Key("format")] = _FORMAT.version
    url: Annotated[str, Key("url")]
    allow_plain: Annotated[bool, Key("allow_plain")] = False
    username: Annotated[str, Key("username")] = ""
    password: Annotated[str, Key("password")] = field(default="", repr=False)
    discovery_prefix: Annotated[str, Key("discovery_prefix")] = DEFAULT_DISCOVERY_PREFIX

    def __post_init__(self) -> None:
        """Home Assistant accepts any topic name as its prefix, so it may have several levels."""
        prefix = self.discovery_prefix
        has_valid_length = 0 < len(prefix) <= _MAX_PREFIX_LENGTH
        has_wildcard = "+" in prefix or "#" in prefix
        if (
            has_wildcard
            or prefix.startswith("$")
            or not (has_valid_length and prefix.isprintable())
        ):
            raise InvalidDataError(
                f"{prefix[:40]!r} should be 1 to {_MAX_PREFIX_LENGTH} printable characters, "
                "with no '+', '#' or leading '$'"
            )

    @classmethod
    def load(cls, path: Path) -> "HomeAssistantSettings | None":
        try:
            return (
                from_json(cls, read_file(path, "setting", 100_000), _FORMAT)
                if path.exists()
                else None
            )
        except InvalidDataError:  # the cause could quote the password
            raise CorruptionError(
                f"{path} is corrupt. Run the 'home-assistant' command again."
            ) from None

    def get_broker(self) -> Broker:
        login = (self.username, self.password) if self.username else ()
        return replace(Broker.parse(self.url, self.allow_plain), login=login)

    def verify_and_save(self, directory: Path) -> None:
        with MqttConnection(self.get_broker(), [], quiet=True) as connection:
            while not connection.has_connected:
                if connection.failure is ConnectionFailure.NOT_AUTHORIZED:
                    remedy = "Check the user name and password." if self.username else _LOGIN_REMEDY
                    raise FedlocError(f"{connection.broker} rejected the login. {remedy}")
                connection.check_first_connection()
                connection.receive(0.05)
        write_atomically(directory / FILE_NAME, to_json(self), 0o600)
