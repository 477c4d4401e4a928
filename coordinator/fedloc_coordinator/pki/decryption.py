"""Decrypting and authenticating the messages of enrolled devices, with replay protection."""

from dataclasses import dataclass

from cryptography import x509

from fedloc.errors import ProtocolError
from fedloc.federation.downlink import PROTOCOL_VERSION
from fedloc.federation.encryption import (
    ENCRYPTED_MARKER,
    DecryptedMessage,
    SharedKey,
    get_boot_prefix,
)
from fedloc_coordinator.pki.certificates import Authority
from fedloc_coordinator.pki.registry import Member, MemberRegistry


@dataclass(frozen=True)
class DeviceCertificate:
    certificate: x509.Certificate
    member: Member


class MessageDecryptor:
    """Derives a device's key from the certificate that it publishes, retained, on each connect."""

    def __init__(self, authority: Authority, registry: MemberRegistry) -> None:
        self._authority = authority
        self._site_id = registry.site_id
        self._keys: dict[str, dict[str, SharedKey]] = {}
        """By device ID, then by the username of the enrolment."""
        self._boot_id = ""
        self._counters: dict[str, dict[tuple[str, bytes], int]] = {}
        """The last counter accepted since `_boot_id` began: by device ID, then (topic, run)."""
        self.certificates: dict[str, DeviceCertificate] = {}
        """The last valid certificate that each device has published."""
        self.set_registry(registry)

    def set_registry(self, registry: MemberRegistry) -> None:
        self._members_by_username = {
            member.username: member for member in registry.active_members if member.role == "device"
        }
        self._revoked_serials = set(registry.revoked_serials)

    def add_certificate(self, device_id: str, der: bytes) -> bool:
        """Derive a key from the certificate `der`, and return whether it was accepted.

        A revoked certificate returns False, as a broker may still retain one. Raises ProtocolError
        if the certificate is malformed, or belongs to another fleet or device.
        """
        try:
            certificate = x509.load_der_x509_certificate(der)
        except ValueError:
            certificate = None
        if certificate is None or not self._authority.has_issued(certificate):
            raise ProtocolError("its certificate is not from this fleet")
        username = str(next(iter(certificate.subject)).value)
        member = self._members_by_username.get(username)
        if member is None or certificate.serial_number in self._revoked_serials:
            return False
        if member.name != device_id:
            raise ProtocolError("its certificate is another device's")
        key = SharedKey(self._authority.key, certificate.public_key(), self._site_id, device_id)
        self._keys.setdefault(device_id, {})[username] = key
        self.certificates[device_id] = DeviceCertificate(certificate, member)
        return True

    def decrypt(self, device_id: str, topic: str, payload: bytes, boot_id: str) -> bytes | None:
        """Return the plaintext, or None if the device has not yet received `boot_id`.

        Raises ProtocolError if `payload` is not from `device_id`, or is a replay.
        """
        is_outdated_hello = (
            topic.endswith("/hello") and payload and 0 < payload[0] < PROTOCOL_VERSION
        )
        has_authenticated = bool(self._counters.get(device_id))
        if is_outdated_hello and not has_authenticated:
            return payload[:1]  # the version byte lets `status` report an outdated device
        for username, key in reversed(self._keys.get(device_id, {}).items()):
            if username not in self._members_by_username:
                continue
            try:
                message = key.decrypt(topic, payload)
            except ProtocolError:
                continue
            return self._check_replay(device_id, topic, message, boot_id)
        is_encrypted = payload[:1] == bytes([ENCRYPTED_MARKER])
        raise ProtocolError("it is forged or altered" if is_encrypted else "it is not encrypted")

    def _check_replay(
        self, device_id: str, topic: str, message: DecryptedMessage, boot_id: str
    ) -> bytes | None:
        """Return the payload of a new message, and None for a late one. Raise for a replay."""
        if boot_id != self._boot_id:
            self._boot_id = boot_id
            self._counters = {}
        counters = self._counters.setdefault(device_id, {})
        if message.boot_prefix != get_boot_prefix(boot_id):
            # It is only late if it is the first hello of a run, or the run's newest message.
            run_counters = [
                counter for (_, run), counter in counters.items() if run == message.run_id
            ]
            is_newest = 0 < max(run_counters, default=0) < message.counter
            if topic.endswith("/hello") or not counters or is_newest:
                return None
            raise ProtocolError("it is a replay from before the coordinator last started")
        if message.counter <= counters.get((topic, message.run_id), 0):
            raise ProtocolError("it is a replay")
        counters[topic, message.run_id] = message.counter
        return message.payload
