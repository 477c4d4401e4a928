"""An MQTT 3.1.1 connection that reconnects automatically.

A network thread runs paho and only enqueues events, so a busy caller misses no keepalive.
Each attempt uses a new paho client, which discards the previous one's unsent messages.
"""

import logging
import queue
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, cast

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import MQTTErrorCode, MQTTProtocolVersion

from fedloc.errors import FedlocError
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.clients import ClientFactory, ErrorRecordingSocket
from fedloc.mqtt.failures import (
    CONNECTION_CLOSED,
    NO_FAILURE,
    TLS_FAILURES,
    ConnectionFailure,
    Diagnosis,
    diagnose_connack,
    diagnose_socket_error,
)
from fedloc.mqtt.message import MAX_PAYLOAD_BYTES, Publish
from fedloc.mqtt.packet_size import PUBLISH_OVERHEAD_BYTES, query_max_packet_bytes

log = logging.getLogger(__name__)

FIRST_CONNECTION_TIMEOUT_S = 10.0
_KEEPALIVE_S = 30
_CLOSE_TIMEOUT_S = 3.0
_MIN_RECONNECT_DELAY_S = 1.0
_MAX_RECONNECT_DELAY_S = 8.0
_MAX_QUEUED_MESSAGES = 20_000
_MAX_QUEUED_BYTES = 100_000_000
_MAX_RECEIVED_PAYLOAD_BYTES = MAX_PAYLOAD_BYTES + 100
"""Longer payloads are truncated to this size, which parsers still reject as too large."""
_MIN_PAYLOAD_LIMIT_BYTES = 1000
"""Every broker is assumed to accept a payload of this size."""


class Connected:
    """Event: connected and subscribed. Messages published earlier may have been lost."""


@dataclass(frozen=True)
class _SentMessage:
    payload_bytes: int
    info: MQTTMessageInfo

    @property
    def is_acknowledged(self) -> bool:
        return self.info.rc == MQTTErrorCode.MQTT_ERR_SUCCESS and self.info.is_published()


class MqttConnection:
    """A context manager. Messages that are published while disconnected are dropped."""

    def __init__(
        self,
        broker: Broker,
        subscriptions: Sequence[str],
        quiet: bool = False,
        will: Publish | None = None,
    ) -> None:
        """Subscribe to `subscriptions` at QoS 1 on every connection.

        `quiet` disables warnings before the first connection, for callers that report them.
        The broker publishes `will` if the connection is lost.
        """
        self.broker = broker
        self.is_connected = False
        self.has_connected = False
        self.max_payload_bytes = MAX_PAYLOAD_BYTES
        """Reduced to the broker's stated limit after it disconnects on a larger message."""
        self._subscriptions = subscriptions
        self._quiet = quiet
        self._will = will
        self._created_s = time.monotonic()
        self._client_factory = ClientFactory(broker)
        self._client: Client | None = None
        self._thread = threading.Thread(target=self._run_network_loop, name="mqtt", daemon=True)
        self._closing = threading.Event()
        self._reconnect_delay_s = _MIN_RECONNECT_DELAY_S
        self._diagnosis = NO_FAILURE
        self._logged_diagnosis: Diagnosis | None = None
        self._connack_diagnosis: Diagnosis | None = None
        self._publish_lock = threading.Lock()
        self._last_sent: MQTTMessageInfo | None = None
        self._largest_sent: _SentMessage | None = None
        # Each counter is written by one thread only.
        self._events: queue.SimpleQueue[Connected | Publish] = queue.SimpleQueue()
        self._enqueued_bytes = 0
        self._dequeued_bytes = 0
        self._enqueued_connection_count = 0
        self._dequeued_connection_count = 0

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._closing.set()
        if self.is_connected and self._last_sent:
            with suppress(RuntimeError, ValueError):  # paho's errors for an unsent message
                self._last_sent.wait_for_publish(_CLOSE_TIMEOUT_S)
        if client := self._client:
            client.disconnect()
        self._thread.join(_CLOSE_TIMEOUT_S)

    @property
    def is_ready(self) -> bool:
        """Whether it is connected and `receive` has returned this connection's `Connected`."""
        return (
            self.is_connected and self._enqueued_connection_count == self._dequeued_connection_count
        )

    @property
    def failure(self) -> ConnectionFailure | None:
        """The latest failure. None while connected, and until the first attempt ends."""
        return self._diagnosis.failure

    @property
    def error_message(self) -> str:
        """The cause and the remedy. Meaningful only while disconnected."""
        return self._diagnosis.format_message(self.broker)

    def publish(self, message: Publish, qos: int = 1) -> None:
        with self._publish_lock:
            if not (self.is_connected and self._client):
                return
            info = self._client.publish(message.topic, message.payload, qos, message.retain)
            self._last_sent = info
            payload_bytes = len(message.payload)
            if qos > 0 and payload_bytes > self._get_unacknowledged_bytes():
                self._largest_sent = _SentMessage(payload_bytes, info)

    def subscribe(self, topic: str, enabled: bool = True) -> None:
        """Subscribe to `topic` until the next disconnection, or unsubscribe if not `enabled`."""
        client = self._client
        if client is None:
            return
        if enabled:
            client.subscribe(topic)
        else:
            client.unsubscribe(topic)

    def receive(self, timeout_s: float) -> Connected | Publish | None:
        """Return the next event, or None after `timeout_s`."""
        try:
            event = self._events.get(timeout=timeout_s)
        except queue.Empty:
            return None
        if isinstance(event, Publish):
            self._dequeued_bytes += len(event.payload)
        else:
            self._dequeued_connection_count += 1
        return event

    def reconnect(self) -> None:
        """Force a new TLS handshake, in which the broker checks the current certificate."""
        client = self._client
        if client and (client_socket := client.socket()):
            with suppress(OSError):
                # SSLSocket.shutdown would discard TLS state that the network thread is using.
                socket.socket.shutdown(cast(socket.socket, client_socket), socket.SHUT_RDWR)

    def check_first_connection(self) -> None:
        """Raise FedlocError if no attempt has succeeded within FIRST_CONNECTION_TIMEOUT_S."""
        elapsed_s = time.monotonic() - self._created_s
        if not self.has_connected and elapsed_s > FIRST_CONNECTION_TIMEOUT_S:
            raise FedlocError(self.error_message)

    def _run_network_loop(self) -> None:
        while not self._closing.is_set():
            try:
                self._diagnosis = self._run_client()
            except OSError as error:
                self._diagnosis = diagnose_socket_error(error)
            except Exception as error:  # paho raises several types for a malformed packet
                log.debug("The MQTT client failed.", exc_info=True)
                self._diagnosis = Diagnosis(ConnectionFailure.CLOSED, repr(error))
            with self._publish_lock:
                self.is_connected = False
                self._client = None
                unacknowledged_bytes = self._get_unacknowledged_bytes()
                self._largest_sent = None
            if self._closing.is_set():
                return
            if unacknowledged_bytes > _MIN_PAYLOAD_LIMIT_BYTES:
                self._update_payload_limit(unacknowledged_bytes)
            else:
                self._log_failure()
            self._closing.wait(self._reconnect_delay_s)
            self._reconnect_delay_s = min(2 * self._reconnect_delay_s, _MAX_RECONNECT_DELAY_S)

    def _run_client(self) -> Diagnosis:
        """Connect, process packets until the connection ends, and return the cause."""
        client = self._client_factory.create_client(MQTTProtocolVersion.MQTTv311)
        if self._will:
            client.will_set(self._will.topic, self._will.payload, 1, self._will.retain)
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message
        self._connack_diagnosis = None
        client.connect(self.broker.host, self.broker.port, _KEEPALIVE_S)
        client_socket = client.socket()
        self._client = client
        if self._closing.is_set():
            client.disconnect()
        while client.loop() == MQTTErrorCode.MQTT_ERR_SUCCESS:
            pass
        if isinstance(client_socket, ErrorRecordingSocket) and client_socket.tls_error:
            return self._connack_diagnosis or diagnose_socket_error(client_socket.tls_error)
        return self._connack_diagnosis or CONNECTION_CLOSED

    def _get_unacknowledged_bytes(self) -> int:
        """Return the payload size of the largest QoS 1 message that has no PUBACK, or 0."""
        message = self._largest_sent
        return 0 if message is None or message.is_acknowledged else message.payload_bytes

    def _update_payload_limit(self, unacknowledged_bytes: int) -> None:
        """Check whether a payload of `unacknowledged_bytes` caused the disconnection."""
        try:
            max_packet_bytes = query_max_packet_bytes(self.broker, self._client_factory)
        except OSError:
            self._log_failure()
            return
        if max_packet_bytes is None:
            log.warning(
                "The broker closed the connection before acknowledging a message of %s bytes. "
                "If this repeats, raise its packet size limit (max_packet_size) to 2000000, "
                "or serve with --uplink-bits.",
                f"{unacknowledged_bytes:,}",
            )
            return
        payload_limit = max(max_packet_bytes - PUBLISH_OVERHEAD_BYTES, _MIN_PAYLOAD_LIMIT_BYTES)
        self.max_payload_bytes = min(payload_limit, MAX_PAYLOAD_BYTES)
        if unacknowledged_bytes <= payload_limit:
            self._log_failure()
            return
        log.warning(
            "A message of %s bytes exceeds the broker's packet size limit of %s bytes. Devices "
            "compress their updates to fit. To avoid this, raise its max_packet_size to 2000000.",
            f"{unacknowledged_bytes:,}",
            f"{max_packet_bytes:,}",
        )

    def _log_failure(self) -> None:
        """Log the first failure of an outage, and each different TLS failure after it."""
        if self._quiet and not self.has_connected:
            return
        is_new_tls_failure = (
            self.failure in TLS_FAILURES and self._diagnosis != self._logged_diagnosis
        )
        if self._logged_diagnosis is None or is_new_tls_failure:
            self._logged_diagnosis = self._diagnosis
            log.warning("%s Still trying.", self.error_message)

    def _on_connect(
        self, client: Client, userdata: Any, flags: Any, reason_code: Any, properties: Any
    ) -> None:
        if reason_code.is_failure:
            self._connack_diagnosis = diagnose_connack(reason_code)
        elif self._subscriptions:
            client.subscribe([(topic, 1) for topic in self._subscriptions])
        else:
            self._mark_connected()

    def _on_subscribe(
        self, client: Client, userdata: Any, packet_id: int, reason_codes: Any, properties: Any
    ) -> None:
        """A rejected subscription is only logged, because publishing may still be allowed."""
        if self.is_connected:
            return
        for topic, reason_code in zip(self._subscriptions, reason_codes, strict=False):
            if reason_code.is_failure and not self.has_connected:
                log.warning(
                    "%s rejected the subscription to %s. Check its ACL.", self.broker, topic
                )
        self._mark_connected()

    def _mark_connected(self) -> None:
        if self._logged_diagnosis:
            log.info("Connected to %s.", self.broker)
        self._logged_diagnosis = None
        self._diagnosis = NO_FAILURE
        self._reconnect_delay_s = _MIN_RECONNECT_DELAY_S
        self._enqueued_connection_count += 1
        self.is_connected = True
        self.has_connected = True
        self._events.put(Connected())

    def _on_message(self, client: Client, userdata: Any, message: MQTTMessage) -> None:
        """Enqueue `message`. Drop it if the queue is full or its topic is not UTF-8."""
        queued_bytes = self._enqueued_bytes - self._dequeued_bytes
        if queued_bytes >= _MAX_QUEUED_BYTES or self._events.qsize() >= _MAX_QUEUED_MESSAGES:
            return
        payload = bytes(message.payload[:_MAX_RECEIVED_PAYLOAD_BYTES])
        with suppress(UnicodeDecodeError):
            self._events.put(Publish(message.topic, payload, message.retain, time.monotonic()))
            self._enqueued_bytes += len(payload)
