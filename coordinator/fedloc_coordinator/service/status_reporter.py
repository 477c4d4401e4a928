"""Maintaining the ServiceStatus of a running service, and its file."""

import time
from dataclasses import replace
from pathlib import Path

from fedloc.errors import DiskError
from fedloc.federation.uplink import HEARTBEAT_S
from fedloc.mqtt.connection import MqttConnection
from fedloc_coordinator.service.broker_supervisor import BrokerSupervisor
from fedloc_coordinator.service.site_source import SiteSource
from fedloc_coordinator.storage.service_status import Forgery, ServiceStatus
from fedloc_coordinator.tracking.recorder import Recorder

HANG_TIMEOUT_S = 60.0
"""The event loop is reported as hung if it has not called `refresh` for this long."""
FORGERY_TIMEOUT_S = 1.5 * HEARTBEAT_S
"""A forgery is reported for this long, so a device whose heartbeats fail stays reported."""
_BROKER_DOWN_TIMEOUT_S = 5.0
_FORGERY_TIME_RESOLUTION_S = 60
"""Times are rounded down to this, so that repeated forgeries do not rewrite the file."""


class StatusReporter:
    def __init__(
        self,
        state_directory: Path,
        connection: MqttConnection,
        recorder: Recorder,
        supervisor: BrokerSupervisor | None,
        site_source: SiteSource,
    ) -> None:
        self._state_directory = state_directory
        self._connection = connection
        self._recorder = recorder
        self._supervisor = supervisor
        self._site_source = site_source
        external_site_path = str(site_source.path.absolute()) if site_source.is_external else ""
        self._status = ServiceStatus(external_site_path=external_site_path)
        self._forgery_expiry_s: dict[str, float] = {}
        self._last_refresh_s = time.monotonic()
        self._save_error_message = ""
        self.disk_error_message = ""
        """Set by the event loop while it cannot write its state."""
        self._saved_status: ServiceStatus | None = None
        self._last_connected_s = time.monotonic()

    def get_status(self) -> ServiceStatus:
        """Return the current status. Any thread may call this."""
        return replace(
            self._status,
            disk_error_message=self.disk_error_message or self._save_error_message,
            is_hung=time.monotonic() - self._last_refresh_s > HANG_TIMEOUT_S,
        )

    def set_console_address(self, host: str, port: int) -> None:
        self._status = replace(self._status, console=f"{host}:{port}")

    def record_forgery(self, device_id: str, reason: str) -> None:
        time_s = time.time() // _FORGERY_TIME_RESOLUTION_S * _FORGERY_TIME_RESOLUTION_S
        forgeries = {**self._status.forgeries, device_id: Forgery(time_s, reason)}
        self._status = replace(self._status, forgeries=forgeries)
        self._forgery_expiry_s[device_id] = time.monotonic() + FORGERY_TIMEOUT_S

    def refresh(self) -> None:
        """Collect the current errors, and write the file if the status has changed."""
        now_s = time.monotonic()
        self._last_refresh_s = now_s
        if self._connection.is_connected:
            self._last_connected_s = now_s
        forgeries = {
            device_id: forgery
            for device_id, forgery in self._status.forgeries.items()
            if now_s < self._forgery_expiry_s[device_id]
        }
        self._status = replace(
            self._status,
            broker_error_message=self._get_broker_error_message(),
            history_error_message=self._recorder.error_message,
            site_error_message=self._site_source.error_message,
            forgeries=forgeries,
        )
        if self._status != self._saved_status:
            self._save_status()

    def _save_status(self) -> None:
        """A failure becomes part of the status, and the next `refresh` tries again."""
        try:
            self._status.save(self._state_directory)
        except DiskError as error:
            self._save_error_message = str(error)
            self._saved_status = None
        else:
            self._save_error_message = ""
            self._saved_status = self._status

    def _get_broker_error_message(self) -> str:
        if time.monotonic() <= self._last_connected_s + _BROKER_DOWN_TIMEOUT_S:
            return ""
        if self._supervisor and self._supervisor.error_message:
            return self._supervisor.error_message
        return self._connection.error_message
