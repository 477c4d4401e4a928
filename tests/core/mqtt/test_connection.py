import socket

import pytest

from fedloc.mqtt.broker import Broker
from fedloc.mqtt.clients import ClientFactory
from fedloc.mqtt.connection import Connected, MqttConnection
from fedloc.mqtt.failures import ConnectionFailure
from fedloc.mqtt.message import Publish
from fedloc.mqtt.packet_size import query_max_packet_bytes
from fedloc_coordinator.service.embedded_broker import find_free_port, run_embedded_broker
from support import wait_until

CONNACK = b"\x20\x02\x00\x00"
SUBACK_HEADER = b"\x90\x03"


@pytest.fixture
def start_broker(processes, tmp_path):
    def start_mosquitto(settings):
        port = find_free_port()
        path = tmp_path / "mosquitto.conf"
        path.write_text(f"listener {port} 127.0.0.1\n{settings}\n")
        processes.start_mosquitto(port, path)
        return Broker("127.0.0.1", port, tls=False)

    return start_mosquitto


def test_ready_only_after_connected_event(broker):
    with MqttConnection(broker, ["news"]) as connection:
        for _ in range(2):
            wait_until(lambda: connection.is_connected)
            assert not connection.is_ready
            assert isinstance(connection.receive(30), Connected)
            assert connection.is_ready
            connection.reconnect()
            wait_until(lambda: not connection.is_ready)


def test_closed_port_is_unreachable():
    with MqttConnection(Broker("127.0.0.1", find_free_port(), tls=False), []) as connection:
        assert wait_until(lambda: connection.failure) is ConnectionFailure.UNREACHABLE


def test_missing_login_is_not_authorized(start_broker):
    with MqttConnection(start_broker("allow_anonymous false"), []) as connection:
        assert wait_until(lambda: connection.failure) is ConnectionFailure.NOT_AUTHORIZED


def test_missing_login_names_remedy(start_broker):
    with MqttConnection(start_broker("allow_anonymous false"), []) as connection:
        wait_until(lambda: connection.failure)
        assert "password" in connection.error_message


@pytest.fixture
def fake_session():
    """A connection that has requested a subscription, the server's socket, and the packet id."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        broker = Broker("127.0.0.1", listener.getsockname()[1], tls=False)
        with MqttConnection(broker, ["news"]) as connection, listener.accept()[0] as server:
            server.recv(1000)
            server.sendall(CONNACK)
            yield connection, server, server.recv(1000)[2:4]


def test_rejected_subscription_is_logged(fake_session, caplog):
    connection, server, packet_id = fake_session
    server.sendall(SUBACK_HEADER + packet_id + b"\x80")
    connection.receive(30)
    assert "rejected the subscription to news" in caplog.text


def test_malformed_packet_is_a_failure(fake_session):
    connection, server, packet_id = fake_session
    server.sendall(SUBACK_HEADER + packet_id + b"\x7f")
    assert wait_until(lambda: connection.failure, 30) is ConnectionFailure.CLOSED


def test_oversized_message_reduces_payload_limit(start_broker):
    broker = start_broker("allow_anonymous true\nmax_packet_size 5000")
    with MqttConnection(broker, ["news"]) as connection:
        assert isinstance(connection.receive(30), Connected)
        connection.publish(Publish("news", bytes(6000)))
        assert isinstance(connection.receive(30), Connected)
        assert 4000 < connection.max_payload_bytes < 5000
        message = Publish("news", bytes(connection.max_payload_bytes))
        connection.publish(message)
        assert connection.receive(30) == message


def test_unstated_packet_limit_logs_warning(start_broker, monkeypatch, caplog):
    monkeypatch.setattr("fedloc.mqtt.connection.query_max_packet_bytes", lambda *_: None)
    broker = start_broker("allow_anonymous true\nmax_packet_size 5000")
    with MqttConnection(broker, []) as connection:
        assert isinstance(connection.receive(30), Connected)
        connection.publish(Publish("news", bytes(6000)))
        assert isinstance(connection.receive(30), Connected)
    assert "6,000 bytes" in caplog.text
    assert "--uplink-bits" in caplog.text


def test_mqtt311_broker_states_no_packet_limit():
    pytest.importorskip("amqtt")
    with run_embedded_broker(find_free_port()) as broker:
        assert query_max_packet_bytes(broker, ClientFactory(broker)) is None
