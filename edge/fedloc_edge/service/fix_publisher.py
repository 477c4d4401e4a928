"""Publishing a device's fixes. A thread and a connection of its own keep it apart from rounds."""

import math
import queue
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from fedloc.clock import is_clock_unset
from fedloc.errors import InvalidDataError
from fedloc.federation.fix_messages import Acknowledgement, encode_queued_fix
from fedloc.federation.topics import Topics
from fedloc.model.fix import Fix
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.connection import Connected, MqttConnection
from fedloc.mqtt.message import Publish
from fedloc.uptime import read_boot_id, read_uptime_s
from fedloc_edge.forwarding.backlog_store import BacklogStore
from fedloc_edge.forwarding.fix_queue import FixQueue
from fedloc_edge.forwarding.sender import FixSender

FLUSH_INTERVAL_S = 30.0
FLUSH_MIN_AGE_S = 5.0
"""A younger fix is not written, because its acknowledgement is probably in transit."""
_POLL_INTERVAL_S = 0.05
_CLOSE_TIMEOUT_S = 10.0


class _Report(NamedTuple):
    fix: Fix
    age_s: float
    uptime_s: float


class FixPublisher:
    """A context manager. It queues fixes from the start, and sends them after `set_site_id`.

    Each fix is published as plain JSON for readers, and in a batch until that is acknowledged.
    Neither is retained, so that a position does not outlive its device.
    """

    def __init__(self, queue_path: Path, broker: Broker, device: str) -> None:
        self._broker = broker
        self._device = device
        self._topics: Topics | None = None
        self._store = BacklogStore(queue_path)
        self._queue = FixQueue(read_boot_id(), self._store.load())
        self._sender = FixSender(self._queue)
        self._reports: queue.SimpleQueue[_Report] = queue.SimpleQueue()
        self._last_report: _Report | None = None
        self._flush_due_s = read_uptime_s() + FLUSH_INTERVAL_S
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_thread, name="fixes", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_requested.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def set_site_id(self, site_id: str) -> None:
        self._topics = Topics(site_id)

    def publish_fix(self, fix: Fix, age_s: float) -> None:
        """Queue `fix`, whose scan is `age_s` old. Does not block."""
        self._reports.put(_Report(fix, age_s, read_uptime_s()))

    def _run_thread(self) -> None:
        while not self._topics and not self._stop_requested.wait(_POLL_INTERVAL_S):
            self._enqueue_reports()
            self._flush_if_due()
        if self._topics:
            subscriptions = [self._topics.get_acknowledgement_topic(self._device)]
            with MqttConnection(self._broker, subscriptions, quiet=True) as connection:
                while not self._stop_requested.is_set():
                    self._exchange_messages(connection, self._topics)
                    self._flush_if_due()
                self._flush_queue(math.inf)  # before the connection closes, which can be slow
        else:
            self._flush_queue(math.inf)

    def _exchange_messages(self, connection: MqttConnection, topics: Topics) -> None:
        event = connection.receive(_POLL_INTERVAL_S)
        if isinstance(event, Connected):
            self._sender.handle_connect()
        elif event:
            with suppress(InvalidDataError):
                acknowledgement = Acknowledgement.decode(event.payload)
                self._sender.handle_acknowledgement(acknowledgement, read_uptime_s())
        for report in self._enqueue_reports():
            age_s = report.age_s + read_uptime_s() - report.uptime_s
            timestamp = None if is_clock_unset() else round(time.time() - age_s, 1)
            payload = encode_queued_fix(report.fix, age_s, timestamp)
            connection.publish(Publish(topics.get_device_topic(self._device, "fix"), payload), 0)
        if connection.is_ready:
            for kind, batch in self._sender.build_batches(read_uptime_s()):
                topic = topics.get_device_topic(self._device, kind)
                connection.publish(Publish(topic, batch.encode()), qos=0)

    def _enqueue_reports(self) -> list[_Report]:
        """Move the new reports to the queue, except those of a cached scan. Return them all."""
        reports = [self._reports.get() for _ in range(self._reports.qsize())]
        for report in reports:
            scanned_s = report.uptime_s - report.age_s
            last = self._last_report
            is_repeat = last and report.fix == last.fix and scanned_s < last.uptime_s
            if not is_repeat:
                self._queue.add_fix(report.fix, scanned_s)
            self._last_report = report
        return reports

    def _flush_if_due(self) -> None:
        uptime_s = read_uptime_s()
        if uptime_s >= self._flush_due_s:
            self._flush_due_s = uptime_s + FLUSH_INTERVAL_S
            self._flush_queue(uptime_s - FLUSH_MIN_AGE_S)

    def _flush_queue(self, before_uptime_s: float) -> None:
        self._enqueue_reports()
        self._queue.move_to_backlog(self._queue.find_recent_before(before_uptime_s))
        self._store.save(self._queue.get_backlog())
