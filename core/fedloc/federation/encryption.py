"""Encrypts a device's messages to the coordinator, so that the broker cannot read or forge them.

The key is agreed by ECDH between the device's certificate and the fleet's authority, whose private
key only the coordinator has. HKDF-SHA256 turns that into an AES-256-GCM key.
"""

import secrets
import struct
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedloc.errors import ProtocolError
from fedloc.federation.downlink import PROTOCOL_VERSION
from fedloc.federation.enrolment import Enrolment
from fedloc.federation.uplink import ENCRYPTION_OVERHEAD_BYTES

ENCRYPTED_MARKER = 0x80 | PROTOCOL_VERSION
_HEADER = struct.Struct("<B4s8sI")  # marker, boot prefix, run, counter
_NONCE = slice(5, _HEADER.size)


class DecryptedMessage(NamedTuple):
    boot_prefix: bytes
    """A prefix of the coordinator's boot id, so that a replay fails after a restart."""
    run_id: bytes
    """Random for each start of the device."""
    counter: int
    """Increases within a `run`. Together they are the AES-GCM nonce."""
    payload: bytes


def get_boot_prefix(boot: str) -> bytes:
    return bytes.fromhex(boot)[:4].ljust(4, b"\0")


class SharedKey:
    """The symmetric key of one device, from one side's private key and the other's public key."""

    def __init__(self, private_key: Any, peer_public_key: Any, site_id: str, device: str) -> None:
        context = f"fedloc uplink\0{site_id}\0{device}".encode()
        secret = private_key.exchange(ec.ECDH(), peer_public_key)
        self._cipher = AESGCM(HKDF(hashes.SHA256(), 32, None, context).derive(secret))

    def encrypt(self, topic: str, message: DecryptedMessage) -> bytes:
        header = _HEADER.pack(
            ENCRYPTED_MARKER, message.boot_prefix, message.run_id, message.counter
        )
        ciphertext = self._cipher.encrypt(header[_NONCE], message.payload, header + topic.encode())
        return header + ciphertext

    def decrypt(self, topic: str, encrypted: bytes) -> DecryptedMessage:
        """Raises ProtocolError unless `encrypted` was encrypted with this key for `topic`."""
        if len(encrypted) < ENCRYPTION_OVERHEAD_BYTES or encrypted[0] != ENCRYPTED_MARKER:
            raise ProtocolError(
                f"it is not encrypted: it has {len(encrypted):,} bytes and starts with "
                f"{encrypted[:1].hex()!r}, expected {ENCRYPTION_OVERHEAD_BYTES} or more "
                f"and '{ENCRYPTED_MARKER:02x}'"
            )
        header = encrypted[: _HEADER.size]
        ciphertext = encrypted[_HEADER.size :]
        try:
            payload = self._cipher.decrypt(header[_NONCE], ciphertext, header + topic.encode())
        except InvalidTag:
            raise ProtocolError("it is forged or altered") from None
        _, boot, run, counter = _HEADER.unpack(header)
        return DecryptedMessage(boot, run, counter, payload)


class MessageEncryptor:
    """Encrypts one device's messages, each with a new nonce."""

    def __init__(self, enrolment: Enrolment) -> None:
        credential = enrolment.credential.encode()
        authority = x509.load_pem_x509_certificate(enrolment.authority.encode())
        private_key = serialization.load_pem_private_key(credential, None)
        self.key = SharedKey(
            private_key, authority.public_key(), enrolment.site_id, enrolment.device
        )
        self.certificate = x509.load_pem_x509_certificate(credential).public_bytes(
            serialization.Encoding.DER
        )
        self._run_id = secrets.token_bytes(8)
        self._counter = 0

    def encrypt(self, topic: str, payload: bytes, boot: str) -> bytes:
        self._counter += 1
        message = DecryptedMessage(get_boot_prefix(boot), self._run_id, self._counter, payload)
        return self.key.encrypt(topic, message)
