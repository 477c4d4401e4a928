"""Storing and reading fixes: duplicates, gaps, limits and wrong clocks."""

from dataclasses import replace

import pytest

from fedloc.model.fix import Fix
from fedloc_coordinator.config import HistorySettings
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.clock import ClockReading
from fedloc_coordinator.tracking.history import FixHistory, FixRecord, Gap
from fedloc_coordinator.tracking.insertion import MAX_FIXES_PER_MINUTE

LAB = Fix("ok", room="Lab")
WARD = Fix("ok", room="Ward")
LOST = Fix("unknown", reason="outside")
START_S = 1_830_000_000
HOUR_S = 3600
DAY_S = 86_400
YEAR_S = 365 * DAY_S


class Server:
    """A history on a machine with a fake clock, which is `error_s` ahead of `true_time_s`."""

    def __init__(self, state_directory):
        CoordinatorStore(state_directory, create=True)
        self.state_directory = state_directory
        self.true_time_s = START_S
        self.error_s = 0
        self._booted_at_s = START_S
        self.restart()

    def _read_clock(self):
        uptime_s = self.true_time_s - self._booted_at_s
        return ClockReading(str(self._booted_at_s), uptime_s, self.true_time_s + self.error_s)

    def restart(self, **settings):
        settings = HistorySettings(**settings)
        self.history = FixHistory(self.state_directory, settings, self._read_clock)

    def reboot(self, downtime_s):
        self.true_time_s += downtime_s
        self._booted_at_s = self.true_time_s
        self.restart()

    def record_for(self, duration_s, fix=LAB, fix_count=10):
        """Store evenly spaced fixes of "cart". Return their true times."""
        true_times_s = []
        for _ in range(fix_count):
            self.true_time_s += duration_s / fix_count
            self.history.add([FixRecord("cart", self.history.get_time_s(), fix)])
            self.history.run_maintenance()
            true_times_s.append(self.true_time_s)
        return true_times_s

    def add_series(self, device_id, times_s, fix=LAB):
        self.history.add([FixRecord(device_id, time_s, fix) for time_s in times_s])

    def load_times_s(self, device_id="cart"):
        return [fix["timestamp"] for fix in self.history.iterate_fixes(device_id)]


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    with server.history.keep_open():  # avoids a checkpoint for each transaction
        yield server


@pytest.fixture
def history(server):
    return server.history


def build_stream(sequences, stream_id="a"):
    return [FixRecord("cart", START_S - 1000 + n, LAB, stream_id, n) for n in sequences]


def assert_times_equal(actual_s, expected_s):
    assert actual_s == pytest.approx(list(expected_s), abs=0.01, rel=0)


def test_fix_round_trips(history):
    fix = Fix("ok", "7a", -1, 4864920.123, -0.5, '{"é": "\\"}\n', 4.0, None, 3, 51.12345678, 0.1)
    history.add([FixRecord("cart", 10.5, fix)])
    assert history.load_latest_fixes() == [fix.as_dict() | {"device": "cart", "timestamp": 10.5}]


def test_backlog_of_a_day_is_stored_in_order(server):
    times_s = range(START_S - DAY_S, START_S)
    server.add_series("cart", reversed(times_s))
    assert server.load_times_s() == list(times_s)


def test_fixes_in_same_millisecond_are_both_stored(server):
    server.add_series("cart", [START_S], LAB)
    server.add_series("cart", [START_S], WARD)
    assert [fix["room"] for fix in server.history.iterate_fixes("cart")] == ["Lab", "Ward"]


def test_duplicates_are_ignored_in_any_order(server):
    for sequences in ([7, 8], [0, 1, 1], [4], [8, 9], range(10), range(10)):
        server.restart()
        server.history.add(build_stream(sequences))
    assert server.load_times_s() == [record.time_s for record in build_stream(range(10))]


def test_duplicate_with_other_time_is_ignored(server):
    (record,) = build_stream([0])
    server.history.add([record])
    server.history.add([replace(record, time_s=START_S)])
    assert server.load_times_s() == [record.time_s]


def test_streams_are_independent(server):
    server.history.add(build_stream([0], "a") + build_stream([0], "b"))
    assert len(server.load_times_s()) == 2


def test_erased_fixes_are_not_stored_again(history):
    history.add(build_stream(range(5)))
    history.erase("cart")
    history.add(build_stream(range(5)))
    assert history.list_device_ids() == []


def test_erase_affects_one_device(server):
    for device_id in ("cart", "pump"):
        server.add_series(device_id, range(START_S - 5000, START_S))
    assert server.history.erase("cart") == 5000
    assert len(server.load_times_s("pump")) == 5000


@pytest.mark.parametrize(("at_s", "expected_s"), [(35, 20), (None, 40)])
def test_unknown_fix_has_last_known(history, at_s, expected_s):
    fixes = {50: LOST, 40: WARD, 10: WARD, 20: LAB, 25: LOST, 30: LOST}
    history.add([FixRecord("cart", time_s, fix) for time_s, fix in fixes.items()])
    (fix,) = history.load_latest_fixes("cart", at_s)
    assert fix["last_known"]["timestamp"] == expected_s


def test_last_known_is_never_later(history):
    history.add([FixRecord("cart", 10, LOST), FixRecord("cart", 20, LAB)])
    assert "last_known" not in history.load_latest_fixes("cart", 15)[0]


@pytest.mark.parametrize(
    ("start_s", "end_s", "expected"),
    [
        (None, None, [Gap(170, 500), Gap(510, None)]),
        (200, 300, [Gap(170, 500)]),
        (0, 170, []),
        (500, 510, []),
        (600, None, [Gap(510, None)]),
    ],
)
def test_gaps_overlapping_period_are_found(server, start_s, end_s, expected):
    server.add_series("cart", [100, 105, 110, 170, 500, 510])
    assert server.history.find_gaps("cart", start_s, end_s) == expected


def test_live_device_has_no_gap(server):
    server.record_for(100)
    assert server.history.find_gaps("cart") == []


def test_old_fixes_expire(server):
    server.restart(days=2)
    server.add_series("gone", [START_S - 3 * DAY_S])
    server.add_series("cart", [START_S - 3 * DAY_S, START_S - DAY_S])
    server.history.run_maintenance()
    assert server.history.list_device_ids() == ["cart"]
    assert server.load_times_s() == [START_S - DAY_S]


def flood_minute(server, device_id, start_s):
    server.add_series(device_id, [start_s + index / 100 for index in range(6000)])


def test_flood_is_thinned_to_a_fix_a_second(server):
    flood_minute(server, "cart", START_S - 60)
    assert len(server.load_times_s()) == MAX_FIXES_PER_MINUTE + 48


def test_rate_alert_ends_with_flood(server):
    flood_minute(server, "cart", START_S - 60)
    assert "come from cart" in server.history.error_message
    server.record_for(100)
    assert server.history.error_message == ""


@pytest.fixture
def full_server(server):
    """A server at its size limit, to which "noisy" has sent twice as much as "cart"."""
    server.restart(max_megabytes=1)
    server.add_series("cart", range(START_S - 20_000, START_S))
    server.add_series("noisy", [START_S - index / 10 for index in range(40_000, 0, -1)])
    return server


def test_size_is_limited(full_server):
    copy_path = full_server.state_directory / "copy.db"  # includes what is still in the WAL
    full_server.history.copy_to(copy_path)
    assert copy_path.stat().st_size <= 10**6
    assert "size limit" in full_server.history.error_message


def test_noisy_device_evicts_only_itself(full_server):
    assert len(full_server.load_times_s()) == 20_000


def test_largest_device_loses_its_oldest_fixes(server):
    server.restart(max_megabytes=1)
    server.add_series("pump", range(1000))
    server.add_series("cart", range(1000, 50_000))
    cart_times_s = server.load_times_s()
    assert len(server.load_times_s("pump")) == 1000
    assert cart_times_s == list(range(50_000 - len(cart_times_s), 50_000))


@pytest.mark.parametrize("error_s", [YEAR_S, HOUR_S, -DAY_S, -YEAR_S, -START_S])
@pytest.mark.parametrize("duration_s", [5, 3 * HOUR_S])
@pytest.mark.parametrize("uptime_s", [30, 20 * DAY_S])
def test_wrong_clock_leaves_true_times(server, error_s, duration_s, uptime_s):
    expected_s = server.record_for(uptime_s)
    server.error_s = error_s
    server.restart()
    expected_s += server.record_for(duration_s)
    server.error_s = 0
    server.restart()
    expected_s += server.record_for(duration_s)
    assert_times_equal(server.load_times_s(), expected_s)


@pytest.mark.parametrize("error_s", [YEAR_S, -DAY_S, -START_S])
def test_wrong_clock_at_boot_is_corrected(server, error_s):
    expected_s = server.record_for(20 * DAY_S)
    server.error_s = error_s
    server.reboot(downtime_s=HOUR_S)
    expected_s += server.record_for(30)
    server.error_s = 0
    expected_s += server.record_for(300)
    assert_times_equal(server.load_times_s(), expected_s)


def test_wrong_clock_at_first_start_is_corrected(server):
    server.error_s = YEAR_S
    expected_s = server.record_for(30)
    server.error_s = 0
    expected_s += server.record_for(30)
    assert_times_equal(server.load_times_s(), expected_s)


def test_newest_fix_stays_latest_after_reboot_with_earlier_clock(server):
    server.record_for(DAY_S)
    server.error_s = -HOUR_S
    server.reboot(downtime_s=60)
    server.record_for(1, WARD, fix_count=1)
    server.true_time_s += 20
    (fix,) = server.history.load_latest_fixes()
    assert fix["room"] == "Ward"
    assert server.history.get_time_s() - fix["timestamp"] == pytest.approx(20, abs=0.01)


def test_small_step_back_is_slewed(server):
    expected_s = server.record_for(DAY_S)
    server.error_s = -180
    server.record_for(1000, fix_count=50)
    assert_times_equal(server.load_times_s()[:10], expected_s)
    assert server.history.get_time_s() == server.true_time_s - 180


def test_clock_behind_history_raises_alert(server):
    server.record_for(DAY_S)
    server.error_s = -START_S
    server.record_for(300)
    assert "system clock is behind" in server.history.error_message


def test_expiry_catches_up_after_downtime(server):
    server.record_for(10)
    server.reboot(downtime_s=31 * DAY_S)
    expected_s = server.record_for(10 * DAY_S)
    assert_times_equal(server.load_times_s(), expected_s)


def test_backlog_received_before_clock_is_set_is_corrected(server):
    expected_s = server.record_for(DAY_S)
    server.error_s = -2 * HOUR_S
    server.reboot(downtime_s=2 * HOUR_S)
    ages_s = [HOUR_S, 60]
    server.add_series("cart", [server.history.get_time_s() - age_s for age_s in ages_s])
    expected_s += [server.true_time_s - age_s for age_s in ages_s]
    server.error_s = 0
    expected_s += server.record_for(300)
    assert_times_equal(server.load_times_s(), expected_s)


def test_reader_corrects_clock_of_stopped_recorder(server):
    expected_s = server.record_for(DAY_S)
    server.error_s = YEAR_S
    server.reboot(downtime_s=60)
    expected_s += server.record_for(5)
    server.error_s = 0
    server.true_time_s += HOUR_S
    server.restart()
    assert_times_equal(server.load_times_s(), expected_s)
