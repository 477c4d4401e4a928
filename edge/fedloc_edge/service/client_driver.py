"""The I/O of a `Client`: its broker connection, its clock and its state directory."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.federation.downlink import Renewal
from fedloc.federation.enrolment import Enrolment
from fedloc.federation.uplink import DeviceAlert
from fedloc.mqtt.connection import Connected, MqttConnection
from fedloc.mqtt.message import Publish
from fedloc_edge.client.actions import Action
from fedloc_edge.client.client import Client
from fedloc_edge.service.data_loader import DataLoader
from fedloc_edge.service.state_writer import StateWriter
from fedloc_edge.storage.state_directory import StateDirectory

if TYPE_CHECKING:
    from fedloc.federation.encryption import MessageEncryptor

log = logging.getLogger(__name__)

_ECHO_TIMEOUT_S = 10.0
"""The broker echoes a device's own hellos, unless the device is revoked."""
_EXPIRY_CHECK_INTERVAL_S = 86_400.0


def load_client(state: StateDirectory, site_id: str, device: str) -> Client:
    enrolment = state.load_enrolment()
    client_state = state.load_client_state()
    if not state.load_site():
        client_state = replace(client_state, site_digest="")
    verify = enrolment.build_verifier() if enrolment else None
    encryptor = _build_encryptor(enrolment) if enrolment else None
    return Client(site_id, device, state.load_model(), client_state, verify, encryptor)


def _build_encryptor(enrolment: Enrolment) -> "MessageEncryptor":
    # Imported here, so that a device without an enrolment saves the memory.
    from fedloc.federation.encryption import MessageEncryptor

    return MessageEncryptor(enrolment)


class ClientDriver:
    def __init__(
        self, client: Client, connection: MqttConnection, state: StateDirectory, writer: StateWriter
    ) -> None:
        self._client = client
        self._connection = connection
        self._state = state
        self._writer = writer
        self._loader = DataLoader(state.store)
        self._expiry_check_due_s = 0.0
        self._echo_deadline_s = math.inf

    def handle_event(self, event: Connected | Publish | None, now_s: float) -> None:
        """Pass `event` to the client. None means that the wait for one timed out."""
        if event:
            self._echo_deadline_s = math.inf
        elif now_s > self._echo_deadline_s:
            self._echo_deadline_s = math.inf
            self._connection.reconnect()
        if isinstance(event, Connected):
            self._perform_actions(self._client.handle_connect(now_s))
        elif event:
            self._perform_actions(self._client.receive(event.topic, event.payload, now_s))
        else:
            self._tick(now_s)

    def poll_state(self, link_dbm: int, alerts: Sequence[DeviceAlert], now_s: float) -> None:
        """Retry pending writes, and update the client's scans, link and alerts."""
        self._client.link_dbm = link_dbm
        self._writer.flush()
        self._perform_actions(self._loader.load_changes(self._client, now_s))
        self._client.max_update_bytes = self._connection.max_payload_bytes
        if now_s > self._expiry_check_due_s and (enrolment := self._state.load_enrolment()):
            self._expiry_check_due_s = now_s + _EXPIRY_CHECK_INTERVAL_S
            if warning := enrolment.get_expiry_warning():
                log.warning("%s", warning)
        self._client.set_alerts([*self._writer.alerts, *self._loader.alerts, *alerts], now_s)
        self._tick(now_s)

    def _tick(self, now_s: float) -> None:
        if self._connection.is_ready:  # a hello must not precede the certificate that verifies it
            self._perform_actions(self._client.tick(now_s))

    def _perform_actions(self, actions: Sequence[Action]) -> None:
        """Keep their order, so that what a message depends on is on disk before it is sent."""
        for action in actions:
            if isinstance(action, Publish):
                self._publish(action)
            elif isinstance(action, Renewal):
                self._renew_certificate(action)
            else:
                self._writer.perform_action(action)

    def _publish(self, message: Publish) -> None:
        connection = self._connection
        connection.publish(message)
        is_hello = message.topic.endswith("/hello")
        if is_hello and connection.is_connected and connection.broker.credential:
            self._echo_deadline_s = min(self._echo_deadline_s, time.monotonic() + _ECHO_TIMEOUT_S)

    def _renew_certificate(self, renewal: Renewal) -> None:
        try:
            if enrolment := self._state.renew_enrolment(renewal):
                self._client.set_encryptor(_build_encryptor(enrolment))
                log.info("This device's certificate is renewed.")
                self._connection.reconnect()
        except (FedlocError, InvalidDataError) as error:
            log.warning("Cannot renew this device's certificate: %s", error)
