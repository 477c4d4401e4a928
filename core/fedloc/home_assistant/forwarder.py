"""Sending fixes on to the broker that Home Assistant listens to."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.federation.topics import DEFAULT_DISCOVERY_PREFIX, Topics
from fedloc.home_assistant.entities import OFFLINE_TIMEOUT_S, EntityPublisher
from fedloc.home_assistant.settings import FILE_NAME, HomeAssistantSettings
from fedloc.model.fix import Fix
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.connection import Connected, MqttConnection
from fedloc.mqtt.message import Publish
from fedloc.storage.files import FileWatcher

log = logging.getLogger(__name__)

_POLL_S = 0.5


class Forwarder(threading.Thread):
    """Publishes fixes to the broker set in `directory`, or else to `default_broker`."""

    def __init__(
        self,
        directory: Path,
        get_site_id: Callable[[], str],
        device: str = "",
        default_broker: Broker | None = None,
        has_working_radio: Callable[[str], bool] = lambda device_id: True,
    ) -> None:
        """`device` is empty for a coordinator, which publishes for many devices.

        `get_site_id` returns "" until the ID is known. A device is shown as unavailable while
        `has_working_radio` returns False for it.
        """
        super().__init__(daemon=True)
        self._settings_watcher = FileWatcher(directory / FILE_NAME)
        self._default_broker = default_broker
        self._get_site_id = get_site_id
        self._device = device
        self._has_working_radio = has_working_radio
        self._fixes: queue.Queue[tuple[str, Fix]] = queue.Queue(10_000)
        self._stopping = threading.Event()
        self._is_active = False

    def __enter__(self) -> "Forwarder":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self.join(5)

    def forward_fix(self, device: str, fix: Fix) -> None:
        if self._is_active and self._has_working_radio(device):
            with suppress(queue.Full):
                self._fixes.put_nowait((device, fix))

    def run(self) -> None:
        while not self._stopping.is_set():
            self._settings_watcher.has_changed()
            broker = None
            settings = None
            site_id = self._get_site_id()
            try:
                settings = HomeAssistantSettings.load(self._settings_watcher.path)
                broker = settings.get_broker() if settings else self._default_broker
            except FedlocError as error:
                log.warning("%s", error)
            if broker and site_id:
                prefix = settings.discovery_prefix if settings else DEFAULT_DISCOVERY_PREFIX
                self._forward_fixes(broker, Topics(site_id), prefix)
            else:
                while self._is_config_current(site_id):
                    self._stopping.wait(_POLL_S)

    def _is_config_current(self, site_id: str) -> bool:
        return (
            not (self._stopping.is_set() or self._settings_watcher.has_changed())
            and site_id == self._get_site_id()
        )

    def _forward_fixes(self, broker: Broker, topics: Topics, discovery_prefix: str) -> None:
        availability_topic = topics.get_device_topic(self._device or "+", "availability")
        sender_topic = "" if self._device else f"fedloc/{topics.site_id}/availability"
        entities = EntityPublisher(topics, sender_topic, discovery_prefix)
        will = entities.build_availability(False, sender_topic or availability_topic)
        subscriptions = list({availability_topic, will.topic})
        is_quiet = broker is self._default_broker  # its other connection logs the failures
        with MqttConnection(broker, subscriptions, is_quiet, will) as connection:
            self._is_active = True
            while self._is_config_current(topics.site_id):
                for message in self._collect_messages(connection, entities):
                    connection.publish(message)
            self._is_active = False
            for message in (*entities.expire_devices(math.inf), will):
                connection.publish(message)

    def _collect_messages(
        self, connection: MqttConnection, entities: EntityPublisher
    ) -> list[Publish]:
        """Process broker events and fixes until there is a message, or `_POLL_S` has passed."""
        deadline_s = time.monotonic() + _POLL_S
        expiry_s = time.monotonic() - OFFLINE_TIMEOUT_S
        messages = entities.expire_devices(expiry_s, self._has_working_radio)
        while event := connection.receive(0):
            if isinstance(event, Connected):
                messages += entities.handle_connect()
            else:
                messages += entities.correct_availability(event)
        with suppress(queue.Empty):
            while not messages and (remaining_s := deadline_s - time.monotonic()) > 0:
                name, fix = self._fixes.get(timeout=remaining_s)
                messages = entities.handle_fix(name, fix, time.monotonic())
        return messages
