"""A private certificate authority."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedloc.clock import get_plausible_now
from fedloc.errors import InvalidDataError
from fedloc.federation.enrolment import get_expiry
from fedloc.web.certificate import EARLIEST_VALIDITY, to_general_name, to_pem

_AUTHORITY_VALIDITY = timedelta(days=40 * 365)
_CERTIFICATE_VALIDITY = timedelta(days=10 * 365)
_MAX_COMMON_NAME_LENGTH = 64
_AUTHORITY_KEY_USAGE = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


def create_authority_pem(name: str, key: ec.EllipticCurvePrivateKey | None = None) -> bytes:
    """Return `key`, or a new key, and a self-signed CA certificate for it, as PEM."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    builder = (
        _create_builder(name, _to_x509_name(name), key.public_key(), key, _AUTHORITY_VALIDITY)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_AUTHORITY_KEY_USAGE, critical=True)
    )
    return to_pem(key, builder.sign(key, hashes.SHA256()))


class Authority:
    def __init__(self, pem: bytes) -> None:
        """Parse the output of `create_authority_pem`. Raises InvalidDataError if it is invalid."""
        self.expires = get_expiry(pem, pem)
        key = load_pem_private_key(pem, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise InvalidDataError("the authority's key is not an elliptic-curve key")
        self.key = key
        self._certificate = x509.load_pem_x509_certificate(pem)
        self.certificate_pem = self._certificate.public_bytes(Encoding.PEM)

    def create_renewed_pem(self) -> bytes:
        """Return a new authority with the same key and name, so issued certificates stay valid."""
        name = self._certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value
        return create_authority_pem(str(name), self.key)

    def issue_credential(
        self, name: str, hosts: Sequence[str] = ()
    ) -> tuple[bytes, x509.Certificate]:
        """Generate and certify a key. Return both as PEM, and the parsed certificate."""
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = self.issue_certificate(name, key.public_key(), hosts)
        return to_pem(key, certificate), certificate

    def issue_certificate(
        self, name: str, public_key: Any, hosts: Sequence[str] = ()
    ) -> x509.Certificate:
        """Return a server certificate for `hosts`, or a client certificate if there are none."""
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        issuer = self._certificate.subject
        builder = (
            _create_builder(name, issuer, public_key, self.key, _CERTIFICATE_VALIDITY)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        )
        if hosts:
            alternative_names = x509.SubjectAlternativeName(map(to_general_name, hosts))
            builder = builder.add_extension(alternative_names, critical=False)
        return builder.sign(self.key, hashes.SHA256())

    def sign(self, content: bytes) -> bytes:
        """Sign with ECDSA, which the crypto libraries of boards and phones have, unlike Ed25519."""
        return self.key.sign(content, ec.ECDSA(hashes.SHA256()))

    def has_issued(self, certificate: x509.Certificate) -> bool:
        try:
            certificate.verify_directly_issued_by(self._certificate)
        except (InvalidSignature, ValueError, TypeError):
            return False
        return True

    def build_revocation_list(self, serials: Iterable[int]) -> bytes:
        """Return a PEM CRL that expires with the authority: an expired CRL rejects every client."""
        builder = (
            x509.CertificateRevocationListBuilder()
            .issuer_name(self._certificate.subject)
            .last_update(EARLIEST_VALIDITY)
            .next_update(self._certificate.not_valid_after_utc)
        )
        for serial in serials:
            entry = (
                x509.RevokedCertificateBuilder()
                .serial_number(serial)
                .revocation_date(EARLIEST_VALIDITY)
            )
            builder = builder.add_revoked_certificate(entry.build())
        return builder.sign(self.key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _create_builder(
    subject_name: str,
    issuer: x509.Name,
    public_key: ec.EllipticCurvePublicKey,
    issuer_key: ec.EllipticCurvePrivateKey,
    validity: timedelta,
) -> x509.CertificateBuilder:
    issuer_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(_to_x509_name(subject_name))
        .issuer_name(issuer)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(EARLIEST_VALIDITY)
        .not_valid_after(get_plausible_now() + validity)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        .add_extension(issuer_key_id, critical=False)
    )


def _to_x509_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name[-_MAX_COMMON_NAME_LENGTH:])])
