"""The alert for a radio that fails or returns a cached scan."""

from contextlib import suppress

import pytest

from fedloc.surveys.scan import Scan
from fedloc.surveys.scanner_output.readings import ScanResult
from fedloc_edge.scanning.errors import ScanError
from fedloc_edge.service.radio_monitor import RadioMonitor

FRESH = ScanResult(Scan({"aa:bb:cc:dd:ee:01": -50}))
REPEATED = ScanResult(FRESH.scan, is_repeated=True)
OLD = ScanResult(FRESH.scan, age_s=600)
FAILURE = ScanError("No such device.")


class StubRadio:
    def __init__(self, tool):
        self.tool = tool
        self.time_s = 0
        self.result = FRESH

    def scan(self):
        if isinstance(self.result, ScanError):
            raise self.result
        return self.result


def collect_alerts(results_by_time_s, tool="iw"):
    radio = StubRadio(tool)
    monitor = RadioMonitor(lambda: radio.time_s)
    monitored_radio = monitor.wrap_radio(radio)
    for time_s, result in results_by_time_s.items():
        radio.time_s = time_s
        radio.result = result
        with suppress(ScanError):
            monitored_radio.scan()
    return monitor.alerts


@pytest.mark.parametrize(
    ("result", "expected_cause"),
    [(FAILURE, "No such device"), (REPEATED, "cached"), (OLD, "cached")],
    ids=["failed", "repeated", "old"],
)
def test_persistent_fault_raises_alert(result, expected_cause):
    (alert,) = collect_alerts({0: FRESH, 5: result, 65: result})
    assert expected_cause in alert.message


def test_fresh_scan_ends_alert():
    assert not collect_alerts({0: FAILURE, 60: FAILURE, 65: FRESH})


def test_fresh_scan_restarts_timeout():
    assert not collect_alerts({0: FAILURE, 30: FRESH, 60: FAILURE, 90: FAILURE})


def test_long_interval_tolerates_one_failure():
    assert not collect_alerts({0: FRESH, 3600: FAILURE})


@pytest.mark.parametrize(("duration_s", "expected_count"), [(120, 0), (150, 1)])
def test_android_rate_limit_is_tolerated(duration_s, expected_count):
    alerts = collect_alerts({0: REPEATED, duration_s: REPEATED}, tool="termux-wifi-scaninfo")
    assert len(alerts) == expected_count
