import json

from fedloc.federation.topics import Topics
from fedloc.home_assistant.entities import EntityPublisher
from fedloc.model.fix import Fix
from fedloc.mqtt.message import Publish

DEVICE_TOPIC, SENDER_TOPIC = "fedloc/s/devices/pi", "fedloc/s/availability"
KITCHEN = Fix("ok", x=1.0, y=2.0, room="Kitchen")


def index_by_topic(messages):
    return {message.topic: message.payload for message in messages}


def test_publishes_only_changes():
    entities = EntityPublisher(Topics("s"), "")
    assert entities.handle_connect() == []  # it is not available until it has a place
    assert list(index_by_topic(entities.handle_fix("pi", KITCHEN, 0))) == [
        "homeassistant/device_tracker/fedloc-s-pi/zone/config",
        "homeassistant/sensor/fedloc-s-pi/room/config",
        f"{DEVICE_TOPIC}/place",
        f"{DEVICE_TOPIC}/availability",
    ]
    assert not any(entities.handle_fix("pi", KITCHEN._replace(x=n / 10), n) for n in range(100))
    discovery, location = entities.handle_fix("pi", KITCHEN._replace(floor=0, room="{{ 1 }}"), 100)
    assert discovery.topic.endswith("/floor/config")
    assert b"{{ 1 }}" not in discovery.payload
    assert json.loads(location.payload) == {
        "room": "{{ 1 }}",
        "floor": 0,
        "building": None,
        "zone": "home",
    }
    (location,) = entities.handle_fix("pi", Fix("unknown", reason="elsewhere"), 101)
    assert json.loads(location.payload)["zone"] == "not_home"


def test_offline_device_location_is_cleared():
    entities = EntityPublisher(Topics("s"), SENDER_TOPIC)
    entities.handle_fix("pi", KITCHEN, 5)
    assert entities.expire_devices(5) == []
    assert index_by_topic(entities.expire_devices(6)) == {
        f"{DEVICE_TOPIC}/availability": b"offline",
        f"{DEVICE_TOPIC}/place": b"{}",
    }
    assert entities.expire_devices(7) == []
    assert index_by_topic(entities.handle_fix("pi", KITCHEN, 8)).keys() == {
        f"{DEVICE_TOPIC}/place",
        f"{DEVICE_TOPIC}/availability",
    }


def test_late_will_is_corrected_once():
    entities = EntityPublisher(Topics("s"), SENDER_TOPIC)
    entities.handle_fix("pi", KITCHEN, 0)
    for topic in (SENDER_TOPIC, f"{DEVICE_TOPIC}/availability"):
        assert (
            index_by_topic(entities.correct_availability(Publish(topic, b"offline")))[topic]
            == b"online"
        )
        assert entities.correct_availability(Publish(topic, b"online")) == []
    entities.expire_devices(1)
    for name in ("pi", "stranger"):
        assert not entities.correct_availability(
            Publish(f"fedloc/s/devices/{name}/availability", b"offline")
        )


def test_failed_radio_makes_device_unavailable():
    entities = EntityPublisher(Topics("s"), "")
    entities.handle_fix("pi", KITCHEN, 5)
    messages = entities.expire_devices(0, has_working_radio=lambda device_id: False)
    assert index_by_topic(messages)[f"{DEVICE_TOPIC}/availability"] == b"offline"


def test_reconnect_announces_available_device():
    entities = EntityPublisher(Topics("s"), "")
    expected = entities.handle_fix("pi", KITCHEN, 5)
    assert entities.handle_connect() == expected


def test_reconnect_skips_expired_device():
    entities = EntityPublisher(Topics("s"), "")
    entities.handle_fix("pi", KITCHEN, 5)
    entities.expire_devices(6)
    assert entities.handle_connect() == []


def test_cleared_device_is_not_republished():
    entities = EntityPublisher(Topics("s"), "")
    entities.handle_fix("pi", KITCHEN, 5)
    entities.correct_availability(Publish(f"{DEVICE_TOPIC}/availability", b""))
    assert entities.expire_devices(6) + entities.handle_connect() == []
