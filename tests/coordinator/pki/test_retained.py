"""Deletion of a device's retained messages, on a real Mosquitto."""

import getpass
from dataclasses import replace

import pytest

from fedloc.home_assistant.settings import HomeAssistantSettings
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.connection import MqttConnection
from fedloc.mqtt.message import Publish
from fedloc_coordinator.pki import retained
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.pki.retained import clear_retained_messages, save_last_broker
from fedloc_coordinator.service.embedded_broker import find_free_port
from secured_fleet import TOPICS, SecuredFleet
from support import drain_messages, subscribe_to, wait_until


def publish_retained(broker, device):
    """Publish what a running device leaves on `broker`. Return the topics."""
    topics = {
        TOPICS.get_device_topic(device, "place"),
        TOPICS.get_device_topic(device, "availability"),
        TOPICS.get_discovery_topic(device, "room"),
        TOPICS.get_discovery_topic(device, "zone", "device_tracker"),
    }
    with subscribe_to(broker) as connection:
        for topic in topics:
            connection.publish(Publish(topic, b"online", retain=True))
    return topics


def read_retained_topics(broker):
    with subscribe_to(broker, "#") as connection:
        return {message.topic for message in drain_messages(connection, 0.2)}


def test_revoke_clears_only_that_device(processes, tmp_path):
    fleet = SecuredFleet(processes, tmp_path)
    broker = fleet.join_device("a", "--publish-fixes")
    publish_retained(broker, "a")
    other_topics = publish_retained(fleet.join_device("b", "--publish-fixes"), "b")
    fleet.run_and_wait_for_reload("enroll", "hass", "--reader", "-o", tmp_path / "hass.pem")
    will = Publish(TOPICS.get_device_topic("a", "availability"), b"offline", retain=True)
    with MqttConnection(broker, [], will=will) as device:
        wait_until(lambda: device.is_connected)
        fleet.run_and_wait_for_reload("revoke", "a")
        device.reconnect()
        wait_until(lambda: device.failure)
    assert read_retained_topics(replace(broker, credential=tmp_path / "hass.pem")) == other_topics


def test_fleet_without_keys_uses_last_broker(broker, tmp_path):
    save_last_broker(tmp_path, broker, TOPICS.site_id)
    publish_retained(broker, "a")
    assert clear_retained_messages(tmp_path, "a") == []
    assert read_retained_topics(broker) == set()


def test_home_assistant_broker_is_cleared(broker, tmp_path):
    FleetPki(tmp_path).initialize((), find_free_port(), None, TOPICS.site_id)
    HomeAssistantSettings(url=str(broker)).verify_and_save(tmp_path)
    publish_retained(broker, "a")
    assert clear_retained_messages(tmp_path, "a") == []
    assert read_retained_topics(broker) == set()


def test_unreachable_home_assistant_gives_warning(processes, broker, tmp_path):
    save_last_broker(tmp_path, broker, TOPICS.site_id)
    port = find_free_port()
    home_mosquitto = processes.start_mosquitto(port)
    HomeAssistantSettings(url=f"mqtt://127.0.0.1:{port}").verify_and_save(tmp_path)
    home_mosquitto.kill()
    (warning,) = clear_retained_messages(tmp_path, "a")
    assert str(port) in warning


@pytest.fixture
def read_only_broker(processes, tmp_path):
    port = find_free_port()
    (tmp_path / "acl").write_text("topic read #\n")
    config_path = tmp_path / "read-only.conf"
    config_path.write_text(
        f"user {getpass.getuser()}\nlistener {port} 127.0.0.1\nallow_anonymous true\n"
        f"acl_file {tmp_path}/acl\n"
    )
    processes.start_mosquitto(port, config_path)
    return Broker("127.0.0.1", port, tls=False)


def test_denied_deletion_gives_warning(read_only_broker, tmp_path, monkeypatch):
    monkeypatch.setattr(retained, "ECHO_TIMEOUT_S", 0.1)
    save_last_broker(tmp_path, read_only_broker, TOPICS.site_id)
    (warning,) = clear_retained_messages(tmp_path, "a")
    assert "ACL" in warning
