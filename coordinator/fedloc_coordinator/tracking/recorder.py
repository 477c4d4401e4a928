"""Storing published fixes. A thread and a connection of its own keep it from delaying rounds."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from fedloc.errors import DiskError, FedlocError
from fedloc.federation.topics import Topics
from fedloc.home_assistant.forwarder import Forwarder
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.connection import MqttConnection
from fedloc.mqtt.message import Publish
from fedloc_coordinator.config import HistorySettings
from fedloc_coordinator.pki.retained import save_last_broker
from fedloc_coordinator.rounds.device_registry import MAX_DEVICE_COUNT
from fedloc_coordinator.tracking.history import FixHistory
from fedloc_coordinator.tracking.intake import FixIntake, FixMessage, Receipt

log = logging.getLogger(__name__)

_WRITE_INTERVAL_S = 0.25
_REOPEN_INTERVAL_S = 10.0
_DEVICE_LIST_INTERVAL_S = 3600.0
_CLOSE_TIMEOUT_S = 5.0
_MAX_REPORTED_DEVICES = 5


class Recorder:
    """A context manager. It acknowledges a batch only after the history has stored it."""

    def __init__(
        self,
        state_directory: Path,
        broker: Broker,
        site_id: str,
        settings: HistorySettings,
        may_publish_fixes: Callable[[str], bool],
        has_working_radio: Callable[[str], bool] = lambda device_id: True,
    ) -> None:
        self._state_directory = state_directory
        self._settings = settings
        self._may_publish_fixes = may_publish_fixes
        self._topics = Topics(site_id)
        self._connection = MqttConnection(broker, self._topics.fix_subscriptions, quiet=True)
        self._forwarder = Forwarder(
            state_directory, lambda: site_id, has_working_radio=has_working_radio
        )
        self._intake = FixIntake()
        self._known_devices: set[str] = set()
        self._write_error_message = ""
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_thread, name="recorder", daemon=True)
        self.error_message = ""
        """Why fixes are not being stored. Empty if they are."""

    def __enter__(self) -> Self:
        save_last_broker(self._state_directory, self._connection.broker, self._topics.site_id)
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_requested.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run_thread(self) -> None:
        with self._connection, self._forwarder:
            while not self._stop_requested.is_set():
                try:
                    self._record_fixes(FixHistory(self._state_directory, self._settings))
                except FedlocError as error:
                    self._report_error(str(error))
                    self._stop_requested.wait(_REOPEN_INTERVAL_S)

    def _record_fixes(self, history: FixHistory) -> None:
        device_list_due_s = 0.0
        with history.keep_open():
            while not self._stop_requested.is_set():
                if time.monotonic() >= device_list_due_s:
                    device_list_due_s = time.monotonic() + _DEVICE_LIST_INTERVAL_S
                    self._known_devices = set(history.list_device_ids())
                self._store_messages(self._receive_messages(), history)
                history.run_maintenance()
                self._report_error(
                    self._write_error_message
                    or history.error_message
                    or self._format_delivery_error()
                )

    def _receive_messages(self) -> list[FixMessage]:
        messages = []
        deadline_s = time.monotonic() + _WRITE_INTERVAL_S
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            event = self._connection.receive(remaining_s)
            if not isinstance(event, Publish) or event.retain:
                continue
            source = self._topics.parse_fix_topic(event.topic)
            if source and self._admit_device(source[0]):
                messages.append(FixMessage(*source, event.payload, event.received_s))
        return messages

    def _admit_device(self, device: str) -> bool:
        """Return whether to record `device`. If so, it counts against MAX_DEVICE_COUNT."""
        if not self._may_publish_fixes(device):
            return False
        if len(self._known_devices) < MAX_DEVICE_COUNT:
            self._known_devices.add(device)
        return device in self._known_devices

    def _store_messages(self, messages: list[FixMessage], history: FixHistory) -> None:
        write = self._intake.build_write(messages, history.get_time_s() - time.monotonic())
        for device, fix in write.live_fixes:
            self._forwarder.forward_fix(device, fix)
        if write.records:
            try:
                history.add(write.records)
            except DiskError as error:  # maintenance may free some space
                self._write_error_message = str(error)
                return
            self._write_error_message = ""
        for receipt in write.receipts:
            self._send_acknowledgement(receipt, history)

    def _send_acknowledgement(self, receipt: Receipt, history: FixHistory) -> None:
        acknowledgement = receipt.build_acknowledgement(history.get_time_s(), time.monotonic())
        topic = self._topics.get_acknowledgement_topic(receipt.device)
        self._connection.publish(Publish(topic, acknowledgement.encode()), qos=0)

    def _format_delivery_error(self) -> str:
        devices = self._intake.find_undelivered_devices(time.monotonic())
        if not devices:
            return ""
        return (
            f"The fixes of {', '.join(devices[:_MAX_REPORTED_DEVICES])} stay in their queues, "
            "because batches or acknowledgements do not arrive in time. Check that the broker has "
            "the current ACL, and check the latency of those links."
        )

    def _report_error(self, error_message: str) -> None:
        if error_message and not self.error_message:
            log.warning("%s", error_message)
        self.error_message = error_message
