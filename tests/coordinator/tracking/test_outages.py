"""A short version of benchmarks/forwarding.py: real processes through cuts, stalls and kills."""

import time

import pytest

from fix_fleet import FixFleet
from support import wait_until


@pytest.fixture(scope="module")
def comparisons(tmp_path_factory, files):
    """The Comparison of each device, after all faults. Both devices have a wrong clock."""
    with FixFleet(tmp_path_factory.mktemp("outages"), files / "model.tflite") as fleet:
        options = ("--from", files / "survey.csv", "--interval", 0.2)
        stopped = fleet.add_device("stopped", *options, clock_error_s=-1.7e9, flush_interval_s=2)
        killed = fleet.add_device("killed", *options, clock_error_s=3600, flush_interval_s=0.5)
        fleet.start_servers()
        for device in fleet.devices:
            device.start()
        wait_until(lambda: all(map(fleet.read_stored_fixes, fleet.devices)))

        killed.link.cut_link()
        killed.wait_for_fixes(2)
        flushed_s = time.time()
        stopped.link.stall_link()
        stopped.wait_for_fixes(10)
        stopped.link.restore_link()
        stopped.wait_for_fixes(2)
        fleet.coordinator.kill()
        stopped.wait_for_fixes(2)
        fleet.broker.kill()
        stopped.stop(is_graceful=True)
        stopped.start()
        wait_until(lambda: killed.count_queued_fixes() >= 10)
        killed.stop()
        fleet.broker.start()
        fleet.coordinator.start()
        killed.link.restore_link()
        killed.start()
        stopped.wait_for_fixes(2)

        ended_s = time.time()
        wait_until(lambda: all(fleet.is_drained(device, ended_s) for device in fleet.devices))
        return [fleet.compare_fixes(stopped, ended_s), fleet.compare_fixes(killed, flushed_s)]


def test_no_fix_is_lost(comparisons):
    assert [comparison.lost_times_s for comparison in comparisons] == [[], []]


def test_no_fix_is_duplicated(comparisons):
    assert [comparison.extra_count for comparison in comparisons] == [0, 0]


def test_times_are_true(comparisons):
    assert max(comparison.max_time_error_s for comparison in comparisons) < 1
