"""A web server's self-signed certificate, which users verify by its fingerprint."""

import ipaddress
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedloc.clock import get_plausible_now
from fedloc.errors import CorruptionError
from fedloc.storage.files import read_file, write_atomically

EARLIEST_VALIDITY = datetime(1960, 1, 1, tzinfo=UTC)
"""A Pi has no clock battery, and may boot believing that it is 1970."""


def ensure_certificate(path: Path, host: str) -> Path:
    """Create a key and certificate as PEM at `path`, unless it exists. Users may replace it."""
    if not path.exists():
        key = ec.generate_private_key(ec.SECP256R1())
        hostname = socket.gethostname()
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"fedloc on {hostname}"[:64])])
        hosts = dict.fromkeys([host, hostname, f"{hostname}.local", "localhost", "127.0.0.1"])
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
            .not_valid_before(EARLIEST_VALIDITY)
            .not_valid_after(get_plausible_now() + timedelta(days=40 * 365))
            .add_extension(x509.SubjectAlternativeName(map(to_general_name, hosts)), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(key, hashes.SHA256())
        )
        write_atomically(path, to_pem(key, certificate), 0o600, replace=False)
    read_fingerprint(path)
    return path


def read_fingerprint(path: Path) -> str:
    """Return the SHA-256 fingerprint as browsers show it. Raises CorruptionError."""
    content = read_file(path, "certificate", 100_000)
    try:
        serialization.load_pem_private_key(content, None)
        return x509.load_pem_x509_certificate(content).fingerprint(hashes.SHA256()).hex(":").upper()
    except (ValueError, TypeError):
        raise CorruptionError(
            f"{path} is not a key and a certificate in PEM. Delete it to get a new one."
        ) from None


def explain_browser_warning(path: Path) -> str:
    return (
        "The browser will warn once that it does not know who issued the certificate. "
        "Go on only if "
        f"the SHA-256 fingerprint that it shows is\n{read_fingerprint(path)}"
    )


def to_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def to_pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    encoding = serialization.Encoding.PEM
    private = key.private_bytes(
        encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.public_bytes(encoding)
