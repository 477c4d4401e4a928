"""The enrolment file: a device's credential, and the keys that authenticate its coordinator."""

import re
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from fedloc.clock import EXPIRY_WARNING, get_plausible_now
from fedloc.errors import FedlocError, InvalidDataError
from fedloc.federation.downlink import Renewal, Verify
from fedloc.storage.files import read_file
from fedloc.storage.formats import Document, Format
from fedloc.storage.serialization import Key, from_json
from fedloc.surveys.site import is_id

ENROLMENT_FORMAT = Format[Document]("enrolment")
_MAX_FILE_BYTES = 100_000


@dataclass(frozen=True, kw_only=True)
class Enrolment:
    format: Annotated[int, Key("format")] = ENROLMENT_FORMAT.version
    site_id: Annotated[str, Key("site_id")]
    device: Annotated[str, Key("device")]
    broker: Annotated[str, Key("broker")]
    authority: Annotated[str, Key("authority")]
    """The fleet's CA certificate, as PEM."""
    credential: Annotated[str, Key("credential")] = field(repr=False)
    """The device's private key and certificate, as PEM."""
    signing_key: Annotated[str, Key("signing_key")]
    """The coordinator's Ed25519 public key, in hex."""
    publish_fixes: Annotated[bool, Key("publish_fixes")] = False

    @classmethod
    def load(cls, path: Path) -> "Enrolment":
        """Raises FedlocError unless `path` is a valid enrolment file."""
        try:
            content = read_file(path, "enrolment", _MAX_FILE_BYTES)
            enrolment = from_json(cls, content, ENROLMENT_FORMAT)
            enrolment._validate()
        except InvalidDataError:
            # The cause could quote the private key.
            raise FedlocError(
                f"{path} is not a valid enrolment file. Join with one from 'coordinator enroll'."
            ) from None
        return enrolment

    def _validate(self) -> None:
        if not (is_id(self.site_id) and is_id(self.device)):
            raise InvalidDataError("site_id or device is not an id")
        if not re.fullmatch("[0-9a-fA-F]{64}", self.signing_key):
            raise InvalidDataError("signing_key is not 32 bytes in hex")
        if not (self.credential + self.authority).isascii():
            raise InvalidDataError("credential or authority is not PEM")
        self._get_expiry()  # verifies the key and the certificate chain

    def _get_expiry(self) -> datetime:
        return get_expiry(self.credential.encode(), self.authority.encode())

    def is_expired(self) -> bool:
        """Whether the device's certificate or the CA certificate has expired."""
        return self._get_expiry() < get_plausible_now()

    def get_expiry_warning(self) -> str:
        """Return a warning with its remedy, or "" if expiry is over `EXPIRY_WARNING` away."""
        expiry = self._get_expiry()
        if expiry > get_plausible_now() + EXPIRY_WARNING:
            return ""
        verb = "expired" if self.is_expired() else "expires"
        return (
            f"This device's certificate {verb} on {expiry.date()}, and has not been renewed. "
            "Start the coordinator. "
            f"Or run 'coordinator enroll {self.device} --renew', and join again."
        )

    def with_renewal(self, renewal: Renewal) -> "Enrolment":
        """Return a copy with the certificates of `renewal` if they expire later, or else `self`.

        Raises InvalidDataError if the certificate is not for this device's key.
        """
        private_key = self.credential.partition("-----BEGIN CERTIFICATE")[0]
        renewed = replace(
            self, credential=private_key + renewal.certificate, authority=renewal.authority
        )
        return renewed if self._get_expiry() < renewed._get_expiry() else self

    def build_verifier(self) -> Verify:
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.signing_key))

        def verify(content: bytes, signature: bytes) -> bool:
            try:
                key.verify(signature, content)
            except InvalidSignature:
                return False
            return True

        return verify


def get_expiry(credential: bytes, authority: bytes) -> datetime:
    """Return the earlier expiry of the certificates in `credential` and `authority`, both PEM.

    Raises InvalidDataError unless the key and the certificate in `credential` belong together and
    `authority` issued the certificate.
    """
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        key: Any = load_pem_private_key(credential, None)
        certificate: Any = x509.load_pem_x509_certificate(credential)
        ca_certificate: Any = x509.load_pem_x509_certificate(authority)
        algorithm = ec.ECDSA(hashes.SHA256())
        certificate.public_key().verify(key.sign(b"", algorithm), b"", algorithm)
        for issued in (certificate, ca_certificate):
            ca_certificate.public_key().verify(
                issued.signature, issued.tbs_certificate_bytes, algorithm
            )
    except Exception as error:  # cryptography raises a dozen types, with no common base
        raise InvalidDataError("it is not a valid key with its certificate") from error
    return min(_get_not_valid_after(certificate), _get_not_valid_after(ca_certificate))


def _get_not_valid_after(certificate: Any) -> datetime:
    # Pi OS Bookworm's cryptography has only `not_valid_after`.
    expiry: datetime = (
        getattr(certificate, "not_valid_after_utc", None) or certificate.not_valid_after
    )
    return expiry.replace(tzinfo=UTC)
