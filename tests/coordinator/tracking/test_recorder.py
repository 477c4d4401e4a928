"""The recorder on a real broker."""

import time

import pytest

from fedloc.errors import DiskError
from fedloc.federation.fix_messages import Acknowledgement, BatchEntry, FixBatch
from fedloc.federation.topics import Topics
from fedloc.model.fix import Fix
from fedloc.mqtt.message import Publish
from fedloc_coordinator.config import HistorySettings
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.history import FixHistory, FixRecord
from fedloc_coordinator.tracking.recorder import Recorder
from support import drain_messages, subscribe_to, wait_until

TOPICS = Topics("site")
FIX = Fix("ok", room="Lab")


@pytest.fixture
def history(tmp_path):
    CoordinatorStore(tmp_path, create=True)
    return FixHistory(tmp_path)


@pytest.fixture
def recorder(history, broker, tmp_path):
    with Recorder(tmp_path, broker, "site", HistorySettings(2), {"pi"}.__contains__) as recorder:
        yield recorder


@pytest.fixture
def connection(recorder, broker):
    """A device's connection, after the recorder has subscribed."""
    with subscribe_to(broker, TOPICS.get_acknowledgement_topic("+")) as connection:
        wait_until(lambda: publish_batch(connection, "probe", []) or connection.receive(0.3))
        yield connection


def publish_batch(connection, request_id, entries, device="pi"):
    batch = FixBatch(request_id=request_id, sent_s=time.time(), entries=tuple(entries))
    connection.publish(Publish(TOPICS.get_device_topic(device, "live"), batch.encode()))


def build_entries():
    return [BatchEntry("stream", 0, time.time() - 60, FIX.as_dict())]


def wait_for_acknowledgement(connection, request_id):
    while Acknowledgement.decode(connection.receive(30).payload).request_id != request_id:
        pass


def test_resent_batch_is_stored_once(connection, history):
    for request_id in ("first", "second"):
        publish_batch(connection, request_id, build_entries())
        wait_for_acknowledgement(connection, request_id)
    assert len(list(history.iterate_fixes("pi"))) == 1


def test_only_permitted_devices_are_recorded(connection, history):
    publish_batch(connection, "first", build_entries(), device="private")
    for device in ("private", "pi"):
        connection.publish(Publish(TOPICS.get_device_topic(device, "fix"), FIX.as_json().encode()))
    assert wait_until(history.list_device_ids) == ["pi"]


def test_failed_write_is_not_acknowledged(connection, recorder, monkeypatch):
    def raise_disk_error(history, records):
        raise DiskError("The disk is full.")

    monkeypatch.setattr(FixHistory, "add", raise_disk_error)
    publish_batch(connection, "lost", build_entries())
    assert wait_until(lambda: recorder.error_message) == "The disk is full."
    payloads = [message.payload for message in drain_messages(connection, 0.2)]
    assert "lost" not in [Acknowledgement.decode(payload).request_id for payload in payloads]


def test_old_fixes_expire(history, broker, tmp_path):
    now_s = time.time()
    history.add([FixRecord("gone", now_s - 3 * 86_400, FIX), FixRecord("pi", now_s - 60, FIX)])
    with Recorder(tmp_path, broker, "site", HistorySettings(2), bool):
        wait_until(lambda: "gone" not in history.list_device_ids())
    assert history.list_device_ids() == ["pi"]
