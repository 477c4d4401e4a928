"""Reading and writing the files in a device's state directory."""

import hashlib
import logging
import re
import secrets
import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from fedloc.errors import DiskError, FedlocError
from fedloc.federation.downlink import Renewal
from fedloc.federation.enrolment import Enrolment
from fedloc.model.model import Model
from fedloc.mqtt.broker import LOCAL_BROKER, Broker
from fedloc.storage.files import read_file, write_atomically
from fedloc.storage.serialization import Key, from_json, to_json
from fedloc.surveys.site import MAX_SITE_BYTES, Site, validate_id
from fedloc_edge.client.actions import ClientState
from fedloc_edge.storage.locations import StateLayout
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_export.model_file import read_model, write_model

log = logging.getLogger(__name__)

_IDENTITY_KEY = "identity"
_CLIENT_STATE_KEY = "client"
_PENDING_JOIN_KEY = "pending_join"
"""Separate from the client state, which a running service overwrites from memory."""
_PRIVATE_MODE = 0o600
_MAX_CREDENTIAL_BYTES = 10**6
_MAX_HOSTNAME_LENGTH = 40


@dataclass(frozen=True)
class _Identity:
    device: Annotated[str, Key("device")] = ""
    site_id: Annotated[str, Key("site_id")] = ""


class StateDirectory(StateLayout):
    """An open state directory. No other class writes the device's model, site or enrolment."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.store = DeviceStore(path)

    def load_enrolment(self) -> Enrolment | None:
        return Enrolment.load(self.enrolment_path) if self.enrolment_path.exists() else None

    def join_fleet(self, enrolment: Enrolment) -> None:
        """Store `enrolment`. The device then accepts whatever model that fleet has."""
        self._save_enrolment(enrolment)
        self._save_identity(_Identity(enrolment.device, enrolment.site_id))
        self.store.key_values.put(_PENDING_JOIN_KEY, b"1")

    def apply_pending_join(self) -> None:
        """Move the effect of `join_fleet` into the client state. A service calls this on start."""
        try:
            if self.store.key_values.get(_PENDING_JOIN_KEY):
                self.save_client_state(self.load_client_state())
                self.store.key_values.put(_PENDING_JOIN_KEY, b"")
        except DiskError as error:
            log.warning("%s", error)

    def _load_identity(self) -> _Identity:
        return from_json(_Identity, self.store.key_values.get(_IDENTITY_KEY) or b"{}")

    def _save_identity(self, identity: _Identity) -> None:
        """Also delete the queued fixes of a previous identity, which are not the new one's."""
        previous = self._load_identity()
        if previous.site_id and previous != identity:
            self.fix_queue_path.unlink(missing_ok=True)
        self.store.key_values.put(_IDENTITY_KEY, to_json(identity))

    def renew_enrolment(self, renewal: Renewal) -> Enrolment | None:
        """Store and return the renewed enrolment. Return None unless `renewal` is newer."""
        enrolment = self.load_enrolment()
        if enrolment is None:
            return None
        renewed = enrolment.with_renewal(renewal)
        if renewed is enrolment:
            return None
        self._save_enrolment(renewed)
        return renewed

    def _save_enrolment(self, enrolment: Enrolment) -> None:
        write_atomically(self.enrolment_path, to_json(enrolment), _PRIVATE_MODE)
        write_atomically(self.credential_path, enrolment.credential.encode(), _PRIVATE_MODE)

    def get_broker(self, url: str | None, allow_plain: bool) -> Broker:
        """Return the broker at `url`; by default the enrolment's, or else the local one."""
        enrolment = self.load_enrolment()
        if enrolment is None:
            return Broker.parse(url or LOCAL_BROKER, allow_plain)
        # TLS needs the credential as a file. If that is missing or corrupt, restore it.
        path = self.credential_path
        credential = enrolment.credential.encode()
        if not path.exists() or read_file(path, "key", _MAX_CREDENTIAL_BYTES) != credential:
            write_atomically(path, credential, _PRIVATE_MODE)
        return Broker.parse(url or enrolment.broker, allow_plain, path, enrolment.authority)

    def resolve_identity(self, device: str | None, site_id: str | None) -> tuple[str, str]:
        """Resolve, store and return the device id and the site id, which is "" until known.

        `device` and `site_id` override the stored ids. Raises FedlocError if they differ from the
        enrolment's.
        """
        if enrolment := self.load_enrolment():
            if device not in (None, enrolment.device) or site_id not in (None, enrolment.site_id):
                raise FedlocError(
                    f"This device is enrolled as {enrolment.device} at {enrolment.site_id}. "
                    "Leave out --id and --site-id, or join again."
                )
            return enrolment.device, enrolment.site_id
        stored = self._load_identity()
        resolved = _Identity(
            validate_id(device or stored.device or _generate_device_id(), "device id"),
            validate_id(site_id, "site id") if site_id else stored.site_id,
        )
        try:
            if resolved.site_id != stored.site_id:
                self.save_client_state(replace(self.load_client_state(), fleet=""))
            if resolved != stored:
                self._save_identity(resolved)
        except DiskError as error:
            log.warning("%s", error)
        return resolved.device, resolved.site_id

    def check_readable(self) -> None:
        """Raise DiskError or CorruptionError unless the stored records can be read.

        Opening the database reads only its header.
        """
        self.load_client_state()
        self.store.key_values.get(_IDENTITY_KEY)

    def is_in_fleet(self) -> bool:
        """Whether a coordinator decides this device's model."""
        return self.enrolment_path.exists() or bool(self.load_client_state().fleet)

    def load_client_state(self) -> ClientState:
        state = from_json(ClientState, self.store.key_values.get(_CLIENT_STATE_KEY) or b"{}")
        has_pending_join = bool(self.store.key_values.get(_PENDING_JOIN_KEY))
        return replace(state, is_joining=state.is_joining or has_pending_join)

    def save_client_state(self, state: ClientState) -> None:
        self.store.key_values.put(_CLIENT_STATE_KEY, to_json(state))

    def load_model(self) -> Model | None:
        """Return None if the model is missing or corrupt. A coordinator can send it again."""
        try:
            return read_model(self.model_path) if self.model_path.exists() else None
        except FedlocError as error:
            log.warning("%s", error)
            return None

    def save_model(self, model: Model) -> None:
        write_model(self.model_path, model)

    def load_site(self) -> Site | None:
        """Return the coordinator's site with its floor plans, or None if missing or corrupt."""
        if not self.site_path.exists():
            return None
        site_json = read_file(self.site_path, "site", MAX_SITE_BYTES)
        if hashlib.sha256(site_json).hexdigest() != self.load_client_state().site_digest:
            return None
        return from_json(Site, site_json)

    def save_site(self, site_json: bytes) -> None:
        write_atomically(self.site_path, site_json)


def _generate_device_id() -> str:
    hostname = re.sub(r"[^A-Za-z0-9-]", "-", socket.gethostname()).strip("-")
    return f"{hostname[:_MAX_HOSTNAME_LENGTH] or 'device'}-{secrets.token_hex(3)}"
