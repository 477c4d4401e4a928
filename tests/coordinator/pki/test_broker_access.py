"""Authentication and the ACL, on a real Mosquitto."""

from dataclasses import replace

import pytest

from fedloc.federation.topics import FIX_KINDS, LOCATION_KINDS
from fedloc.mqtt.message import Publish
from fedloc_coordinator.pki import mosquitto
from fedloc_coordinator.pki.fleet_pki import FleetPki
from secured_fleet import TOPICS, SecuredFleet, can_connect
from support import drain_messages, run_cli, subscribe_to


@pytest.fixture
def fleet(processes, tmp_path):
    return SecuredFleet(processes, tmp_path)


def test_only_fleet_credentials_connect(fleet, tmp_path):
    broker = fleet.join_device("a")
    run_cli("coordinator", "init", "--state", tmp_path / "other")
    other_authority = (tmp_path / "other/broker/ca.crt").read_text()
    assert can_connect(broker)
    assert not can_connect(replace(broker, credential=tmp_path / "other/keys/coordinator.pem"))
    assert not can_connect(replace(broker, credential=None))
    assert not can_connect(replace(broker, authority=other_authority))


def test_acl_limits_each_role_to_its_topics(fleet, tmp_path):
    broker_a = fleet.join_device("a", "--publish-fixes")
    broker_b = fleet.join_device("b", "--publish-fixes")
    fleet.run_and_wait_for_reload("enroll", "hass", "--reader", "-o", tmp_path / "hass.pem")
    update_topic = TOPICS.get_device_topic("a", "update")
    fix_topic = TOPICS.get_device_topic("a", "fix")
    discovery_topic = TOPICS.get_discovery_topic("a", "room")
    inbox_topic = TOPICS.get_inbox_topic("a")
    topics_of_a = [update_topic, fix_topic, discovery_topic]
    reader_topic = TOPICS.get_device_topic("hass", "update")
    with (
        subscribe_to(broker_a, "#") as device_a,
        subscribe_to(broker_b, "#") as device_b,
        subscribe_to(replace(broker_a, credential=tmp_path / "hass.pem"), "#") as reader,
        subscribe_to(fleet.get_coordinator_broker(), "#") as coordinator,
    ):
        for topic in (*topics_of_a, TOPICS.round, inbox_topic, reader_topic):
            device_b.publish(Publish(topic, b"forbidden"))
            reader.publish(Publish(topic, b"forbidden"))
        for topic in topics_of_a:
            device_a.publish(Publish(topic, b"allowed"))
        coordinator.publish(Publish(inbox_topic, b"allowed"))
        connections = (device_a, device_b, reader, coordinator)
        received = [drain_messages(connection, 1) for connection in connections]
    assert {message.payload for messages in received for message in messages} == {b"allowed"}
    assert [{message.topic for message in messages} for messages in received] == [
        {update_topic, fix_topic, inbox_topic},
        set(),
        {fix_topic, discovery_topic},
        {update_topic, fix_topic, discovery_topic},
    ]


def test_acl_drops_fixes_without_publish_fixes(fleet):
    broker = fleet.join_device("a")
    location_topics = [TOPICS.get_device_topic("a", kind) for kind in (*FIX_KINDS, *LOCATION_KINDS)]
    hello_topic = TOPICS.get_device_topic("a", "hello")
    with (
        subscribe_to(broker) as device,
        subscribe_to(fleet.get_coordinator_broker(), "#") as coordinator,
    ):
        for topic in (*location_topics, TOPICS.get_discovery_topic("a", "room"), hello_topic):
            device.publish(Publish(topic, b"x"))
        assert coordinator.receive(30).topic == hello_topic


def test_revocation_blocks_open_connection_after_name_reuse(fleet):
    old_broker = fleet.join_device("a")
    update = Publish(TOPICS.get_device_topic("a", "update"), b"x")
    with (
        subscribe_to(old_broker, "#") as device,
        subscribe_to(fleet.get_coordinator_broker(), update.topic) as coordinator,
    ):
        device.publish(update)
        assert coordinator.receive(30) == update
        drain_messages(device)
        fleet.run_and_wait_for_reload("revoke", "a")
        new_broker = fleet.join_device("a", directory_name="replacement")
        device.publish(update)
        coordinator.publish(Publish(TOPICS.round, b"announcement"))
        assert drain_messages(coordinator, 1) == []
        assert drain_messages(device, 1) == []
    assert not can_connect(old_broker)
    assert can_connect(new_broker)


def test_revoke_older_keeps_newest_enrolment(fleet):
    old_broker = fleet.join_device("b")
    renewed_broker = fleet.join_device("b", "--renew", directory_name="renewed")
    fleet.run_and_wait_for_reload("revoke", "b", "--older")
    assert not can_connect(old_broker)
    assert can_connect(renewed_broker)


def generate_config(prefix, monkeypatch):
    """Return the configuration for a Mosquitto that is installed under `prefix`."""
    monkeypatch.setattr(mosquitto, "find_executable", lambda: str(prefix / "sbin/mosquitto"))
    FleetPki(prefix).initialize((), None, None, None)
    return (prefix / "broker/mosquitto.conf").read_text()


def test_config_uses_acl_file_without_plugin(tmp_path, monkeypatch):
    assert f"\nacl_file {tmp_path}/broker/acl\n" in generate_config(tmp_path, monkeypatch)


def test_config_uses_acl_plugin_if_installed(tmp_path, monkeypatch):
    plugin_path = tmp_path / "lib/aarch64-linux-gnu/mosquitto_acl_file.so"
    plugin_path.parent.mkdir(parents=True)
    plugin_path.touch()
    config = generate_config(tmp_path, monkeypatch)
    assert f"\nglobal_plugin {plugin_path}\nplugin_opt_acl_file {tmp_path}/broker/acl\n" in config
    assert "\nacl_file" not in config
