"""The survey page and the console on a network address. `test_page.py` runs this file inside a
network namespace, whose loopback interface has that address."""

import base64
import hashlib
import http.client
import shutil
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from browser import PHONE, launch_chromium
from support import run_cli, wait_until

HOST = "192.0.2.1"


def fetch_verified_key(port, result):
    """What a person checks before going on past the browser's warning."""
    served = ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate((HOST, port)))
    assert hashlib.sha256(served).digest().hex(":").upper() in result.stderr
    key = x509.load_der_x509_certificate(served).public_key()
    digest = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
    return base64.b64encode(digest.digest()).decode()


def test_pages_require_tls_and_token(processes, broker, files, tmp_path):
    (pi := tmp_path / "pi").mkdir()
    shutil.copy(files / "model.tflite", pi)
    state = ("--state", tmp_path / "c")
    service = processes.start(
        *("coordinator", "serve", files / "model.tflite", *state, "--broker", broker),
        *("--console", f"{HOST}:8443"),
    )
    page = ("--state", pi, "--page", f"{HOST}:8080")
    device = processes.start(
        *("edge-client", "run", *page, "--id", "cart", "--broker", broker),
        *("--from", files / "survey.csv", "--interval", 0.5, "--publish-fixes"),
    )
    wait_until(lambda: "page --link" in device.output and "coordinator console" in service.output)
    wait_until(lambda: (tmp_path / "c/service.json").exists())
    results = {
        8080: run_cli("edge-client", "page", *page, "--link"),
        8443: run_cli("coordinator", "console", *state),
    }
    keys = ",".join(fetch_verified_key(*item) for item in results.items())
    for port, result in results.items():
        assert result.stdout.startswith(f"https://{HOST}:{port}/?token=")
        assert result.stdout.strip().rpartition("=")[2] not in device.output + service.output
        plain = http.client.HTTPConnection(HOST, port, timeout=30)
        with pytest.raises(OSError):
            plain.request("GET", "/?" + result.stdout.strip().partition("?")[2])
            if plain.getresponse().status == 400:
                raise ConnectionError
    assert {(pi / name).stat().st_mode & 0o777 for name in ("page-token", "page.pem")} == {0o600}

    flags = f"ignore-certificate-errors-spki-list={keys}", f"user-data-dir={tmp_path}/profile"
    expected = {8080: ("#where", "Floor 0"), 8443: ("#devices", "cart")}
    with launch_chromium(*flags, host=HOST) as phone:
        for port, result in results.items():
            phone.open(f"https://{HOST}:{port}/", PHONE)
            phone.wait_for_text("body", "Open the link that")
            phone.open(result.stdout.strip(), PHONE)
            phone.wait_for_text(*expected[port])
            assert "token" not in phone.driver.current_url
            assert phone.get_console_errors() == []
    with launch_chromium(*flags, host=HOST) as phone:
        for port in (8443, 8080):
            phone.open(f"https://{HOST}:{port}/", PHONE)
            phone.wait_for_text(*expected[port])
        (pi / "page-token").unlink()
        phone.wait_for_text("#message", "This link is no longer valid")
