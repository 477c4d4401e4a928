"""Certificate expiry and renewal, and wrong clocks."""

import json
import shutil
import socket
import ssl
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from fedloc_coordinator.pki import certificates
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.service.embedded_broker import find_free_port
from secured_fleet import SecuredFleet
from support import build_command, run_cli, wait_until

UNSET_CLOCK = "1970-01-01 00:01"
YEAR_S = 365 * 86_400


def build_faketime_command(date, program, *arguments):
    """Return the command that runs `program` with the clock set to `date`."""
    if not shutil.which("faketime"):
        pytest.skip("faketime is not installed")
    return ["faketime", "--exclude-monotonic", date, *build_command(program, *arguments)]


def set_remaining_validity(monkeypatch, day_count):
    """Backdate the ten-year certificates issued in this process, to expire in `day_count` days."""
    offset = timedelta(day_count - 3650)
    monkeypatch.setattr(certificates, "get_plausible_now", lambda: datetime.now(UTC) + offset)


def fetch_broker_expiry_s(pki):
    registry = pki.load_registry()
    context = pki.get_broker(registry.url, False).create_tls_context()
    with context.wrap_socket(socket.socket(), server_hostname="localhost") as connection:
        connection.connect(("127.0.0.1", registry.port))
        return ssl.cert_time_to_seconds(connection.getpeercert()["notAfter"])


def test_tls_works_with_unset_clocks(processes, tmp_path):
    init_command = ("coordinator", "init", "--state", tmp_path / "c", "--site-id", "clinic")
    subprocess.run(build_faketime_command(UNSET_CLOCK, *init_command), check=True)
    SecuredFleet(processes, tmp_path).join_device("a")
    options = ("--json", "--state", tmp_path / "a", "--scanner", "termux")
    doctor_command = build_faketime_command(UNSET_CLOCK, "edge-client", "doctor", *options)
    findings = json.loads(subprocess.run(doctor_command, capture_output=True).stdout)
    broker_finding = next(finding for finding in findings if finding["check"] == "broker")
    assert "answers" in broker_finding["detail"]


def test_expired_authority_is_renewed_with_same_key(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "get_plausible_now", lambda: datetime(1970, 1, 1, tzinfo=UTC))
        FleetPki(tmp_path).initialize((), None, None, None)
    authority_path = tmp_path / "keys/authority.pem"
    key_pem = authority_path.read_bytes().partition(b"-----BEGIN CERT")[0]
    assert "--renew" in run_cli("coordinator", "init", "--state", tmp_path).stderr
    renewed_pem = authority_path.read_bytes()
    assert renewed_pem.startswith(key_pem)
    assert certificates.Authority(renewed_pem).expires.year > 2060


def test_device_reports_certificate_state(processes, files, tmp_path, monkeypatch):
    fleet = SecuredFleet(processes, tmp_path)
    for name, day_count in (("expiring", 10), ("expired", -10)):
        set_remaining_validity(monkeypatch, day_count)
        FleetPki(fleet.state_directory).enroll(name, "device", (tmp_path / "file").write_bytes)
        run_cli("edge-client", "join", tmp_path / "file", "--state", tmp_path / name)
    fleet.join_device("a")
    devices = {name: fleet.start_device(name) for name in ("a", "expiring", "expired")}
    wait_until(lambda: "certificate expires on" in devices["expiring"].output)
    wait_until(lambda: "our certificate has expired" in devices["expired"].output)

    devices["expiring"].kill()
    processes.start("coordinator", "serve", files / "seed.tflite", *fleet.state_option)
    wait_until(lambda: "Now on model" in devices["a"].output)
    status = run_cli("coordinator", "status", *fleet.state_option, "--check", ok=False)
    assert "enroll expiring --renew" in status.stdout

    fleet.run_and_wait_for_reload("revoke", "a")
    # A new survey makes the device send a hello.
    run_cli("edge-client", "survey", "import", files / "pi-0.csv", "--state", tmp_path / "a")
    wait_until(lambda: "our certificate is revoked" in devices["a"].output)


def test_certificates_renew_in_last_year(processes, files, tmp_path, monkeypatch):
    set_remaining_validity(monkeypatch, 200)
    fleet_option = ("--state", tmp_path / "c")
    device_option = ("--state", tmp_path / "a")
    pki = FleetPki(tmp_path / "c")
    port = pki.initialize((), find_free_port(), None, None).port
    for name in "ab":
        pki.enroll(name, "device", (tmp_path / f"{name}.fedloc").write_bytes)
    processes.start_mosquitto(port, pki.broker_directory.config)
    old_expiry_s = fetch_broker_expiry_s(pki)
    run_cli("edge-client", "join", tmp_path / "a.fedloc", *device_option)
    service = processes.start("coordinator", "serve", files / "seed.tflite", *fleet_option)
    device = processes.start("edge-client", "run", "--no-scan", *device_option)
    wait_until(lambda: "certificate is renewed" in device.output)
    wait_until(lambda: [member.name for member in pki.load_registry().members].count("a") == 2)
    assert fetch_broker_expiry_s(pki) > old_expiry_s + 9 * YEAR_S
    run_cli("edge-client", "survey", "import", files / "pi-0.csv", *device_option)
    wait_until(lambda: "published" in service.output)

    future_date = str(datetime.now(UTC).date() + timedelta(400))
    command = build_faketime_command(future_date, "coordinator", "status", *fleet_option, "--json")
    alerts = json.loads(subprocess.check_output(command))["alerts"]
    expired_ids = [alert["device"] for alert in alerts if alert["kind"] == "certificate_expiry"]
    assert expired_ids == ["b"]  # it never connected
