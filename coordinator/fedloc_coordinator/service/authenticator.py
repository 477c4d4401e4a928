"""Authenticating an enrolled fleet's messages, and renewing its certificates before they expire."""

import logging
import time
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding

from fedloc.clock import RENEWAL_MARGIN, get_plausible_now
from fedloc.errors import DiskError, FedlocError
from fedloc.federation.downlink import Renewal, pack_signed
from fedloc.federation.topics import Topics
from fedloc.mqtt.message import Publish
from fedloc.storage.files import FileWatcher
from fedloc_coordinator.pki.decryption import MessageDecryptor
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.state_directory import CoordinatorDirectory

log = logging.getLogger(__name__)

_RENEWAL_CHECK_INTERVAL_S = 86_400.0


class DeviceAuthenticator:
    """Filters the messages between the broker and the round logic."""

    def __init__(self, state_directory: Path) -> None:
        self._pki = FleetPki(state_directory)
        self._registry_watcher = FileWatcher(CoordinatorDirectory(state_directory).registry)
        self._refresh_server_credentials()
        registry = self._pki.load_registry()
        self._decryptor = MessageDecryptor(self._authority, registry)
        self._topics = Topics(registry.site_id)
        self._enrolled_ids = registry.device_ids
        self._fix_publisher_ids = registry.fix_publisher_ids
        self._renewal_check_due_s: dict[str, float] = {}

    def is_enrolled(self, device_id: str) -> bool:
        return device_id in self._enrolled_ids

    def may_publish_fixes(self, device_id: str) -> bool:
        return device_id in self._fix_publisher_ids

    def refresh(self) -> None:
        """Reload the registry if it has changed, and check the server's certificates once a day."""
        if time.monotonic() >= self._refresh_due_s:
            self._refresh_server_credentials()
        if self._registry_watcher.has_changed():
            registry = self._pki.load_registry()
            self._enrolled_ids = registry.device_ids
            self._fix_publisher_ids = registry.fix_publisher_ids
            self._decryptor.set_registry(registry)

    def authenticate_message(
        self, device_id: str, kind: str, message: Publish, boot_id: str
    ) -> bytes | None:
        """Return the plaintext for the round logic, or None if `message` has none.

        Raises ProtocolError if `message` is forged or replayed.
        """
        if kind == "key" or not self.is_enrolled(device_id):
            self.refresh()  # the device may have been enrolled since the last refresh
        if not self.is_enrolled(device_id) or not message.payload:
            return None
        if kind == "key":
            self._add_certificate(device_id, message.payload)
            return None
        return self._decryptor.decrypt(device_id, message.topic, message.payload, boot_id)

    def build_renewal_messages(self, device_id: str) -> list[Publish]:
        """Return a new certificate for `device_id` if its own expires soon, at most once a day."""
        current = self._decryptor.certificates.get(device_id)
        if current is None or time.monotonic() < self._renewal_check_due_s.get(device_id, 0):
            return []
        self._renewal_check_due_s[device_id] = time.monotonic() + _RENEWAL_CHECK_INTERVAL_S
        if current.certificate.not_valid_after_utc > get_plausible_now() + RENEWAL_MARGIN:
            return []
        certificate = self._authority.issue_certificate(
            current.member.username, current.certificate.public_key()
        )
        certificate_pem = certificate.public_bytes(Encoding.PEM)
        renewal = Renewal(certificate_pem.decode(), self._authority.certificate_pem.decode())
        topic = self._topics.get_inbox_topic(device_id)
        payload = pack_signed(topic, renewal, b"", self._pki.load_signing_key().sign)
        return [Publish(topic, payload)]

    def _add_certificate(self, device_id: str, der: bytes) -> None:
        if not self._decryptor.add_certificate(device_id, der):
            return
        current = self._decryptor.certificates[device_id]
        if current.certificate.serial_number != current.member.serial:
            try:
                self._pki.record_renewal(current.member, current.certificate)
            except DiskError as error:  # the device publishes its certificate on each connect
                log.warning("Cannot record the renewed certificate of %s. %s", device_id, error)

    def _refresh_server_credentials(self) -> None:
        self._refresh_due_s = time.monotonic() + _RENEWAL_CHECK_INTERVAL_S
        try:
            self._pki.refresh_credentials()
        except FedlocError as error:
            log.warning("Cannot renew the certificates. %s", error)
        self._authority = self._pki.load_authority()
