"""Detecting a radio that has stopped producing fresh scans."""

import time
from collections.abc import Callable

from fedloc.federation.uplink import DeviceAlert
from fedloc.surveys.scanner_output.readings import ScanResult
from fedloc_edge.scanning.errors import ScanError
from fedloc_edge.scanning.source import Radio
from fedloc_edge.surveying.live import is_fresh

SCAN_TIMEOUT_S = 60.0
"""How long scans may fail or come from a cache before the alert is raised."""
_ANDROID_TOOL_PREFIX = "termux"
_ANDROID_TIMEOUT_FACTOR = 2.5
"""Android limits the scan rate, and returns a cached scan for up to two minutes in normal use."""
_MAX_CAUSE_LENGTH = 300


class RadioMonitor:
    """The timeout starts at the first bad scan, so a long scan interval raises no alert."""

    def __init__(self, get_time_s: Callable[[], float] = time.monotonic) -> None:
        self._get_time_s = get_time_s
        self._first_bad_scan_s: float | None = None
        self.alerts: tuple[DeviceAlert, ...] = ()

    def wrap_radio(self, radio: Radio) -> Radio:
        """Return a radio that scans with `radio`, and reports each result to this monitor."""
        return _MonitoredRadio(radio, self)

    def record_result(self, result: ScanResult, tool: str | None) -> None:
        if is_fresh(result):
            self._first_bad_scan_s = None
            self.alerts = ()
            return
        is_android = (tool or "").startswith(_ANDROID_TOOL_PREFIX)
        timeout_s = SCAN_TIMEOUT_S * _ANDROID_TIMEOUT_FACTOR if is_android else SCAN_TIMEOUT_S
        self._record_bad_scan("The radio keeps returning a cached scan.", timeout_s)

    def record_failure(self, error: ScanError) -> None:
        self._record_bad_scan(f"Scans fail: {error}"[:_MAX_CAUSE_LENGTH], SCAN_TIMEOUT_S)

    def _record_bad_scan(self, cause: str, timeout_s: float) -> None:
        now_s = self._get_time_s()
        if self._first_bad_scan_s is None:
            self._first_bad_scan_s = now_s
        if now_s - self._first_bad_scan_s >= timeout_s and not self.alerts:
            message = f"It cannot locate itself. Run 'edge-client doctor' on it. {cause}"
            self.alerts = (DeviceAlert("radio_failed", message),)


class _MonitoredRadio:
    def __init__(self, radio: Radio, monitor: RadioMonitor) -> None:
        self._radio = radio
        self._monitor = monitor
        self.tool = radio.tool

    def scan(self) -> ScanResult:
        try:
            result = self._radio.scan()
        except ScanError as error:
            self._monitor.record_failure(error)
            raise
        finally:
            self.tool = self._radio.tool
        self._monitor.record_result(result, self.tool)
        return result
