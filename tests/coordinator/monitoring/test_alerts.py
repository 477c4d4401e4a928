"""Each alert is raised by its cause, and ends with it."""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np

from browser import send_request
from fake_radio import FakeRadio
from fedloc.upkeep.health import Area
from fedloc_coordinator.monitoring.alerts import collect_area_alerts, collect_certificate_alerts
from fedloc_coordinator.monitoring.status import read_status
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.storage.service_status import ServiceStatus
from fedloc_edge.storage.surveys import DeviceStore
from support import run_cli, run_json, wait_until


def attenuate_aps(scan, aps, loss_db):
    wifi = {ap: rssi_dbm - loss_db if ap in aps else rssi_dbm for ap, rssi_dbm in scan.wifi.items()}
    return replace(scan, wifi=wifi)


def test_fixed_device_and_service_alerts(processes, files, tmp_path, synthetic_site):
    state_directory = tmp_path / "c"
    device_directory = tmp_path / "pi"
    port = find_free_port()
    mosquitto = processes.start_mosquitto(port)
    broker_option = ("--broker", f"mqtt://127.0.0.1:{port}")
    service = processes.start(
        *(
            "coordinator",
            "serve",
            files / "model.tflite",
            "--state",
            state_directory,
            *broker_option,
        ),
        *("--console", 0, "--min-clients", 2),
    )
    local_scans = list(
        synthetic_site.generate_survey(np.random.default_rng(0), 1, 40, levels=[(0, 0)])
    )
    remote_scans = list(
        synthetic_site.generate_survey(np.random.default_rng(0), 1, 40, levels=[(1, 1)])
    )
    radio = FakeRadio(tmp_path / "radio", local_scans)

    def read_alert_keys():
        return {(alert.kind, alert.device) for alert in read_status(state_directory).alerts}

    def add_fixed_survey(scan):
        reference_point = replace(scan, wifi={})
        return DeviceStore(device_directory).add_survey("wall", "fixed", reference_point)[0]

    add_fixed_survey(remote_scans[0])
    options = ("--state", device_directory, "--id", "pi", "--scanner", "termux", "--interval", 0.1)
    processes.start("edge-client", "run", *options, *broker_option, env=radio.env)
    console_port = int(
        wait_until(lambda: ServiceStatus.load(state_directory).console).split(":")[1]
    )
    wait_until(lambda: ("fixed_off_spot", "pi") in read_alert_keys())
    survey_id = add_fixed_survey(local_scans[0])
    wait_until(lambda: DeviceStore(device_directory).find_survey(str(survey_id)).scan_count >= 30)
    wait_until(lambda: not read_alert_keys())
    run_cli("coordinator", "status", "--state", state_directory, "--check")

    radio.set_scans(remote_scans)
    wait_until(lambda: read_alert_keys() == {("fixed_paused", "pi")})
    (status,) = run_json("coordinator", "status", "--state", state_directory, "--check", ok=False)
    token = run_json("coordinator", "console", "--state", state_directory)[0]["token"]
    assert (
        send_request(console_port, f"/api/status?token={token}").json["alerts"] == status["alerts"]
    )
    assert "Put it back" in run_cli("coordinator", "status", "--state", state_directory).stdout

    moved_aps = sorted(local_scans[0].wifi, key=local_scans[0].wifi.get)[-3:]
    radio.set_scans([attenuate_aps(scan, moved_aps, 18) for scan in local_scans])
    wait_until(lambda: read_alert_keys() == {("ap_moved", "pi")})
    wait_until(
        lambda: all(ap in "".join(read_status(state_directory).alert_messages) for ap in moved_aps)
    )
    radio.set_scans(local_scans)
    wait_until(lambda: not read_alert_keys())

    mosquitto.kill()
    wait_until(lambda: read_alert_keys() == {("broker_down", None)})
    service.kill()
    assert read_alert_keys() == {("coordinator_down", None)}


def test_status_shows_current_device_versions(processes, broker, files, tmp_path):
    run_cli("edge-client", "survey", "import", files / "pi-0.csv")
    for name, options in (("trains", ()), ("listens", ("--state", tmp_path / "pi"))):
        processes.start(
            "edge-client", "run", "--no-scan", "--broker", broker, "--id", name, *options
        )
    serve = ("coordinator", "serve", files / "seed.tflite", "--state", tmp_path / "c")
    run_cli(*serve, "--broker", broker, "--rounds", 1)
    service = processes.start(*serve, "--broker", broker, "--min-clients", 3)
    wait_until(lambda: len(read_status(tmp_path / "c").devices) == 2)
    service.kill()
    run_cli(*serve, "--broker", broker, "--rounds", 3)
    status = read_status(tmp_path / "c")
    assert [device.model_version for device in status.devices] == [status.model_version] * 2
    brief = read_status(tmp_path / "c", brief=True)
    assert len(brief.message_log) < len(status.message_log)
    used_bits = [device.used_bits for device in status.devices]
    assert used_bits != [None] * 2
    assert [device.used_bits for device in brief.devices] == used_bits


def test_certificate_alert_lasts_until_revocation(tmp_path):
    pki = FleetPki(tmp_path)
    pki.initialize((), None, None, "site")
    pki.enroll("pi", "device", lambda content: None)
    expiry = date.fromisoformat(pki.load_registry().members[-1].expires)

    def list_messages(today):
        alerts = collect_certificate_alerts(pki.load_registry(), today)
        return [alert.message for alert in alerts if alert.device == "pi"]

    assert not list_messages(date.today())
    assert "coordinator enroll pi --renew" in list_messages(expiry - timedelta(7))[0]
    assert "expired" in list_messages(expiry + timedelta(1))[0]
    pki.revoke("pi", only_older=False)
    assert not list_messages(expiry)


def test_area_alert_keeps_label_case():
    area = Area("East", "B1", "", 12.0, 6.0, 0.2, 0.0, 0.8, "survey_again")
    (alert,) = collect_area_alerts([area, replace(area, floor="2", state="thin")])
    assert "Building East, floor B1: near x 12, y 6." in alert.message
