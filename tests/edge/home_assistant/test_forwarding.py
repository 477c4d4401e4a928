"""To a real Mosquitto that requires a password, as Home Assistant's does."""

import getpass
import json
import os
import shutil
import subprocess
import sys

import pytest

from fake_radio import FakeRadio
from fedloc.model.fix import Fix
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.message import Publish
from fedloc_coordinator.monitoring.status import read_status
from fedloc_coordinator.service.embedded_broker import find_free_port
from support import drain_messages, run_cli, run_failing, subscribe_to, wait_until

PASSWORD = 'p@ss "word"'
RUN_WITH_SHORT_SCAN_TIMEOUT = """
from fedloc_edge.__main__ import main
from fedloc_edge.service import radio_monitor

radio_monitor.SCAN_TIMEOUT_S = 0.2
main()
"""


@pytest.fixture
def home_broker(processes, tmp_path):
    if not shutil.which("mosquitto_passwd"):
        pytest.skip("mosquitto is not installed")
    subprocess.run(["mosquitto_passwd", "-c", "-b", tmp_path / "users", "me", PASSWORD], check=True)
    (tmp_path / "theirs.conf").write_text(
        f"user {getpass.getuser()}\nlistener {(port := find_free_port())} 127.0.0.1\n"
        f"password_file {tmp_path}/users\n"
    )
    processes.start_mosquitto(port, tmp_path / "theirs.conf")
    return Broker("127.0.0.1", port, tls=False, login=("me", PASSWORD))


def configure_forwarding(program, state, broker, password=PASSWORD, call=run_cli):
    environment = os.environ | {"FEDLOC_MQTT_PASSWORD": password}
    arguments = ("home-assistant", broker, "--username", "me", "--state", state)
    return call(program, *arguments, env=environment)


def read_retained(broker, topic):
    with subscribe_to(broker, topic) as subscriber:
        return [message.payload for message in drain_messages(subscriber, 0.1) if message.retain]


def test_device_forwards_availability(processes, home_broker, files, tmp_path):
    (state := tmp_path / "pi").mkdir()
    shutil.copy(files / "model.tflite", state)
    unused_url = f"mqtt://127.0.0.1:{find_free_port()}"
    options = (
        "--from",
        files / "survey.csv",
        "--interval",
        0.3,
        "--broker",
        unused_url,
        "--id",
        "pi",
    )
    device = processes.start("edge-client", "run", "--state", state, *options)
    assert "user name and password" in configure_forwarding(
        "edge-client", state, home_broker, "wrong", run_failing
    )
    assert "--username" in run_failing(
        "edge-client", "home-assistant", home_broker, "--state", state
    )
    assert "--allow-plain" in configure_forwarding(
        "edge-client", state, "mqtt://ha.invalid", call=run_failing
    )
    assert not (state / "home-assistant.json").exists()
    configure_forwarding("edge-client", state, home_broker)
    assert (state / "home-assistant.json").stat().st_mode & 0o777 == 0o600
    device_topic = "fedloc/synthetic/devices/pi"
    wait_until(lambda: read_retained(home_broker, f"{device_topic}/availability") == [b"online"])
    assert len(read_retained(home_broker, "homeassistant/#")) == 4
    run_cli("edge-client", "home-assistant", "--off", "--state", state)
    wait_until(
        lambda: sorted(read_retained(home_broker, f"{device_topic}/+")) == [b"offline", b"{}"]
    )
    configure_forwarding("edge-client", state, home_broker)
    wait_until(lambda: read_retained(home_broker, f"{device_topic}/availability") == [b"online"])
    device.kill()
    wait_until(lambda: read_retained(home_broker, f"{device_topic}/availability") == [b"offline"])
    assert PASSWORD not in device.output


def test_coordinator_clears_stale_state_after_crash(
    processes, broker, home_broker, files, tmp_path
):
    (state := tmp_path / "c").mkdir()
    configure_forwarding("coordinator", state, home_broker)
    options = (files / "model.tflite", "--state", state, "--broker", broker)
    server = processes.start("coordinator", "serve", *options)
    device_topic = "fedloc/synthetic/devices/pi"
    fix = Publish(f"{device_topic}/fix", Fix("ok", room="Kitchen").as_json().encode())
    with subscribe_to(broker) as pi:
        (position,) = wait_until(
            lambda: pi.publish(fix) or read_retained(home_broker, f"{device_topic}/place")
        )
    assert json.loads(position)["room"] == "Kitchen"
    server.kill()
    wait_until(lambda: read_retained(home_broker, "fedloc/synthetic/availability") == [b"offline"])
    server.start()
    wait_until(
        lambda: sorted(read_retained(home_broker, f"{device_topic}/+")) == [b"offline", b"{}"]
    )
    assert read_retained(home_broker, "fedloc/synthetic/availability") == [b"online"]


def test_discovery_uses_configured_prefix(processes, broker, files, tmp_path):
    state_option = ("--state", tmp_path)
    run_cli("coordinator", "home-assistant", broker, "--discovery-prefix", "ha/east", *state_option)
    processes.start(
        "coordinator", "serve", files / "model.tflite", *state_option, "--broker", broker
    )
    fix = Publish("fedloc/synthetic/devices/pi/fix", Fix("ok", room="Kitchen").as_json().encode())
    with subscribe_to(broker) as pi:
        wait_until(lambda: pi.publish(fix) or read_retained(broker, "ha/east/sensor/+/room/config"))
    assert not read_retained(broker, "homeassistant/#")


def test_failed_radio_is_reported_and_unavailable(
    processes, broker, home_broker, files, tmp_path, survey
):
    """The device forwards to `broker`, and the coordinator to `home_broker`."""
    state_directory = tmp_path / "c"
    state_directory.mkdir()
    configure_forwarding("coordinator", state_directory, home_broker)
    options = (files / "model.tflite", "--state", state_directory, "--broker", broker)
    processes.start("coordinator", "serve", *options)
    scans = list(survey)[:5]
    radio = FakeRadio(tmp_path / "radio", scans)
    arguments = ("run", "--id", "pi", "--broker", broker, "--publish-fixes", *radio.arguments)
    processes.spawn(
        [sys.executable, "-c", RUN_WITH_SHORT_SCAN_TIMEOUT, *map(str, arguments)], env=radio.env
    )

    def wait_for_state(availability, alert_kinds):
        topic = "fedloc/synthetic/devices/pi/availability"
        wait_until(lambda: read_retained(broker, topic) == [availability])
        wait_until(lambda: read_retained(home_broker, topic) == [availability])
        wait_until(
            lambda: [alert.kind for alert in read_status(state_directory).alerts] == alert_kinds
        )

    wait_for_state(b"online", [])
    for break_radio in (radio.fail, lambda: radio.set_scans(scans[:1])):
        break_radio()
        wait_for_state(b"offline", ["radio_failed"])
        radio.set_scans(scans)
        wait_for_state(b"online", [])
