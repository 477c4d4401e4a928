"""Removal of a device's retained messages from the brokers, after `revoke` or an erase."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fedloc.addresses import is_loopback
from fedloc.errors import DiskError, FedlocError, InvalidDataError
from fedloc.federation.topics import Topics
from fedloc.home_assistant.settings import HomeAssistantSettings
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.connection import Connected, MqttConnection
from fedloc.mqtt.failures import ConnectionFailure
from fedloc.mqtt.message import Publish
from fedloc.storage.files import read_file, write_atomically
from fedloc.storage.serialization import Key, from_json, to_json
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.pki.registry import MemberRegistry
from fedloc_coordinator.state_directory import CoordinatorDirectory

_CONNECT_TIMEOUT_S = 10.0
ECHO_TIMEOUT_S = 5.0
_POLL_INTERVAL_S = 0.1
_RETRY_INTERVAL_S = 0.5
_MAX_FILE_BYTES = 10_000


@dataclass(frozen=True)
class _LastBroker:
    url: Annotated[str, Key("url")]
    site_id: Annotated[str, Key("site_id")]


def save_last_broker(state_directory: Path, broker: Broker, site_id: str) -> None:
    """Store the broker that `serve` uses, which may come from its command line."""
    with suppress(DiskError):
        path = CoordinatorDirectory(state_directory).last_broker
        write_atomically(path, to_json(_LastBroker(str(broker), site_id)))


def clear_retained_messages(state_directory: Path, device: str) -> list[str]:
    """Clear those of `device` on the fleet's broker and on Home Assistant's.

    Returns a warning for each broker that may still hold some.
    """
    paths = CoordinatorDirectory(state_directory)
    registry = MemberRegistry.load(state_directory)
    last_broker = _load_last_broker(paths.last_broker)
    if last_broker is None and registry:
        last_broker = _LastBroker(registry.local_url, registry.site_id)
    if last_broker is None:
        return []
    topics = Topics(registry.site_id if registry else last_broker.site_id)
    marker_topic = topics.get_device_topic(device, "availability")
    causes = []
    try:
        if registry:
            fleet_broker = FleetPki(state_directory).get_broker(last_broker.url, allow_plain=True)
        else:
            fleet_broker = Broker.parse(last_broker.url, allow_plain=True)
        topic_filters = topics.list_location_topics(device)
        _clear_broker(fleet_broker, topic_filters, marker_topic, is_loopback(fleet_broker.host))
    except FedlocError as error:
        causes.append(error)
    try:
        if settings := HomeAssistantSettings.load(paths.home_assistant_settings):
            topic_filters = topics.list_location_topics(device, settings.discovery_prefix)
            _clear_broker(settings.get_broker(), topic_filters, marker_topic, is_volatile=False)
    except FedlocError as error:
        causes.append(error)
    return [
        f"A broker may still hold the last location of {device}. {cause} Then repeat this command."
        for cause in causes
    ]


def _load_last_broker(path: Path) -> _LastBroker | None:
    """Return None if `path` is missing or corrupt."""
    try:
        return from_json(_LastBroker, read_file(path, "broker address", _MAX_FILE_BYTES))
    except (FedlocError, InvalidDataError):
        return None


def _clear_broker(
    broker: Broker, topic_filters: list[str], marker_topic: str, is_volatile: bool
) -> None:
    """Delete what `topic_filters` match. Raises FedlocError unless `broker` echoes each deletion.

    A broker that `is_volatile` loses its retained messages on exit, so it need not be running.
    """
    with MqttConnection(broker, topic_filters, quiet=True) as connection:
        deadline_s = time.monotonic() + _CONNECT_TIMEOUT_S
        while not isinstance(connection.receive(_POLL_INTERVAL_S), Connected):
            if is_volatile and connection.failure is ConnectionFailure.UNREACHABLE:
                return
            if connection.failure or time.monotonic() > deadline_s:
                raise FedlocError(connection.error_message)
        # The echo on `marker_topic` follows all retained messages, and so ends their list.
        pending_topics = {marker_topic}
        deadline_s = time.monotonic() + ECHO_TIMEOUT_S
        while pending_topics := _delete_topics(connection, pending_topics):
            if time.monotonic() > deadline_s:
                raise FedlocError(
                    f"{broker} did not accept the deletion. Check that it has the current ACL."
                )


def _delete_topics(connection: MqttConnection, topics: set[str]) -> set[str]:
    """Delete the retained messages of `topics`. Return the topics that still have one."""
    for topic in topics:
        connection.publish(Publish(topic, b"", retain=True))  # MQTT 3.1.1, section 3.3.1.3
    pending_topics = set(topics)
    deadline_s = time.monotonic() + _RETRY_INTERVAL_S
    while pending_topics & topics and time.monotonic() < deadline_s:
        message = connection.receive(_POLL_INTERVAL_S)
        if isinstance(message, Publish) and not message.payload:
            pending_topics.discard(message.topic)
        elif isinstance(message, Publish) and message.retain:
            pending_topics.add(message.topic)
    return pending_topics
