"""The MQTT messages that create and update a device's entities. This module does no I/O."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from fedloc.federation.topics import DEFAULT_DISCOVERY_PREFIX, Topics
from fedloc.model.fix import Fix
from fedloc.mqtt.message import Publish

_SENSORS = ("room", "floor", "building")
_TRACKER = "zone"
OFFLINE_TIMEOUT_S = 300.0

_States = dict[str, int | str | None]
"""The state of each entity, by its key in `_SENSORS` or `_TRACKER`."""


@dataclass
class _Device:
    """What has been published for a device on the current connection."""

    discovered_keys: set[str] = field(default_factory=set)
    states: _States = field(default_factory=dict)
    """Empty while the device is unavailable."""


@dataclass(frozen=True)
class _TimedFix:
    fix: Fix
    time_s: float


class EntityPublisher:
    """Publishes a location only when it changes, since Home Assistant records every change.

    A sensor is announced with its first value. The tracker's state is "home" or "not_home", because
    a person whose tracker names a room does not count as at home.
    """

    def __init__(
        self, topics: Topics, sender_topic: str, discovery_prefix: str = DEFAULT_DISCOVERY_PREFIX
    ) -> None:
        """`sender_topic` is a coordinator's availability topic, and empty on a device."""
        self._topics = topics
        self._sender_topic = sender_topic
        self._discovery_prefix = discovery_prefix
        self._latest_fixes: dict[str, _TimedFix] = {}
        """The last fix of each available device."""
        self._devices: dict[str, _Device] = {}

    def build_availability(self, is_online: bool, topic: str = "") -> Publish:
        payload = b"online" if is_online else b"offline"
        return Publish(topic or self._sender_topic, payload, retain=True)

    def handle_connect(self) -> list[Publish]:
        """Announce each available device again, as the broker may have lost its messages."""
        self._devices = {}
        messages = [self.build_availability(True)] if self._sender_topic else []
        for device_id, latest in list(self._latest_fixes.items()):
            messages += self.handle_fix(device_id, latest.fix, latest.time_s)
        return messages

    def correct_availability(self, received: Publish) -> list[Publish]:
        """Return the messages that correct `received`, if its availability is wrong.

        A crash can leave an absent device "online", and the will of a broken connection can say
        "offline" long after a reconnect. An empty payload means that `revoke` or `--erase` has
        cleared the device's topics, so nothing is published for it until its next fix.
        """
        is_offline = received.payload == b"offline"
        if received.topic == self._sender_topic:
            return [self.build_availability(True)] if is_offline else []
        device_id = received.topic.split("/")[-2]
        if not received.payload:
            self._devices.pop(device_id, None)
            self._latest_fixes.pop(device_id, None)
            return []
        device = self._devices.get(device_id)
        if device is None:
            return self._build_offline_messages(device_id) if received.retain else []
        if is_offline and device.states and not received.retain:
            return [
                self._build_location(device_id, device.states),
                self.build_availability(True, received.topic),
            ]
        return []

    def handle_fix(self, device_id: str, fix: Fix, now_s: float) -> list[Publish]:
        self._latest_fixes[device_id] = _TimedFix(fix, now_s)
        device = self._devices.setdefault(device_id, _Device())
        states: _States = {sensor: getattr(fix, sensor) for sensor in _SENSORS}
        states[_TRACKER] = "home" if fix.status == "ok" else "not_home"
        messages = []
        for key in (_TRACKER, *_SENSORS):
            if states[key] is not None and key not in device.discovered_keys:
                device.discovered_keys.add(key)
                messages.append(self._build_discovery(device_id, key))
        if states != device.states:
            messages.append(self._build_location(device_id, states))
        if not device.states:
            messages.append(self.build_availability(True, self._get_availability_topic(device_id)))
        device.states = states
        return messages

    def expire_devices(
        self, before_s: float, has_working_radio: Callable[[str], bool] = lambda device_id: True
    ) -> list[Publish]:
        """Mark devices with no fix since `before_s`, or with a failed radio, as offline.

        This also clears their retained location.
        """
        expired_ids = [
            device_id
            for device_id, latest in self._latest_fixes.items()
            if latest.time_s < before_s or not has_working_radio(device_id)
        ]
        messages = []
        for device_id in expired_ids:
            del self._latest_fixes[device_id]
            self._devices[device_id].states = {}
            messages += self._build_offline_messages(device_id)
        return messages

    def _build_offline_messages(self, device_id: str) -> list[Publish]:
        return [
            self.build_availability(False, self._get_availability_topic(device_id)),
            self._build_location(device_id, {}),
        ]

    def _build_location(self, device_id: str, states: _States) -> Publish:
        topic = self._topics.get_device_topic(device_id, "place")
        return Publish(topic, json.dumps(states).encode(), retain=True)

    def _get_availability_topic(self, device_id: str) -> str:
        return self._topics.get_device_topic(device_id, "availability")

    def _build_discovery(self, device_id: str, key: str) -> Publish:
        is_tracker = key == _TRACKER
        identifier = f"fedloc/{self._topics.site_id}/{device_id}"
        topics = filter(None, [self._sender_topic, self._get_availability_topic(device_id)])
        configuration = {
            "name": None if is_tracker else key.capitalize(),
            "unique_id": f"{identifier}/{key}",
            "state_topic": self._topics.get_device_topic(device_id, "place"),
            "value_template": f"{{{{ value_json.get('{key}') }}}}",
            "availability": [{"topic": topic} for topic in topics],
            "availability_mode": "all",
            "device": {"identifiers": [identifier], "name": device_id, "model": "fedloc"},
        }
        if is_tracker:
            configuration["source_type"] = "router"
        component = "device_tracker" if is_tracker else "sensor"
        topic = self._topics.get_discovery_topic(device_id, key, component, self._discovery_prefix)
        return Publish(topic, json.dumps(configuration).encode(), retain=True)
