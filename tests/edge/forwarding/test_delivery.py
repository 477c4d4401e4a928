"""A device's queue and sender against the coordinator's intake, on simulated clocks."""

import pytest

from fedloc.model.fix import Fix
from fedloc_coordinator.tracking.intake import FixIntake, FixMessage
from fedloc_edge.forwarding.backlog_store import BacklogStore
from fedloc_edge.forwarding.fix_queue import MAX_BACKLOG_BYTES, FixQueue
from fedloc_edge.forwarding.sender import REQUEST_TIMEOUT_S, FixSender

DAY_S = 86_400


class Simulation:
    """`time_s` is the coordinator's time. Each fix has its index in `true_times_s` as its x."""

    def __init__(self, path):
        self.path = path
        self.time_s = 1.8e9
        self.uptime_s = 100.0
        self.drift = 0.0
        self.true_times_s = []
        self.records = []
        self.intake = FixIntake()
        self.start_device("boot-1")

    def start_device(self, boot_id, max_bytes=MAX_BACKLOG_BYTES):
        self.store = BacklogStore(self.path)
        self.queue = FixQueue(boot_id, self.store.load(), max_bytes)
        self.sender = FixSender(self.queue)

    def reboot_device(self):
        self.advance_time(600)
        self.uptime_s = 20.0
        self.start_device("boot-2")

    def advance_time(self, duration_s):
        self.time_s += duration_s
        self.uptime_s += duration_s * (1 + self.drift)

    def take_fixes(self, fix_count, interval_s=5):
        for _ in range(fix_count):
            fix = Fix("ok", x=float(len(self.true_times_s)), y=0.0, radius_m=1.0)
            self.queue.add_fix(fix, self.uptime_s)
            self.true_times_s.append(self.time_s)
            self.advance_time(interval_s)

    def flush_queue(self):
        self.queue.move_to_backlog(self.queue.recent_sequences)
        self.store.save(self.queue.get_backlog())

    def exchange_messages(self, uplink_s=0.01, processing_s=0.2, is_acknowledged=True):
        batches = self.sender.build_batches(self.uptime_s)
        self.advance_time(uplink_s)
        messages = [FixMessage("pi", kind, batch.encode(), self.time_s) for kind, batch in batches]
        write = self.intake.build_write(messages, clock_offset_s=0)
        self.records += write.records
        self.advance_time(processing_s)
        for receipt in write.receipts if is_acknowledged else ():
            acknowledgement = receipt.build_acknowledgement(self.time_s, self.time_s)
            self.sender.handle_acknowledgement(acknowledgement, self.uptime_s)

    def drain_queue(self):
        self.advance_time(REQUEST_TIMEOUT_S + 1)
        self.sender.handle_connect()
        for _ in range(10):
            self.exchange_messages()

    def get_indexes(self):
        return [int(record.fix.x) for record in self.records]

    def measure_time_error_s(self):
        return max(abs(row.time_s - self.true_times_s[int(row.fix.x)]) for row in self.records)


@pytest.fixture
def simulation(tmp_path):
    """A device that has not yet reached the coordinator."""
    return Simulation(tmp_path / "fix-queue.db")


@pytest.fixture
def synchronized(simulation):
    simulation.exchange_messages()
    return simulation


def test_backlog_is_delivered_once(synchronized):
    synchronized.take_fixes(1200)
    synchronized.flush_queue()
    synchronized.drain_queue()
    assert synchronized.get_indexes() == list(range(1200))


def test_live_fix_precedes_backlog(synchronized):
    synchronized.take_fixes(1200)
    synchronized.flush_queue()
    synchronized.take_fixes(1)
    synchronized.exchange_messages()
    assert synchronized.get_indexes()[:2] == [1200, 0]


def test_lost_acknowledgement_resends_same_key(synchronized):
    synchronized.take_fixes(1)
    synchronized.exchange_messages(is_acknowledged=False)
    synchronized.drain_queue()
    first, second = synchronized.records
    assert (first.stream_id, first.sequence) == (second.stream_id, second.sequence)


def test_timeout_resends_without_reconnect(synchronized):
    synchronized.take_fixes(1)
    synchronized.sender.build_batches(synchronized.uptime_s)
    synchronized.advance_time(REQUEST_TIMEOUT_S + 1)
    synchronized.exchange_messages()
    synchronized.exchange_messages()
    assert synchronized.get_indexes() == [0]


@pytest.mark.parametrize("stall_s", [5, 25])
def test_stalled_batch_keeps_its_time(synchronized, stall_s):
    synchronized.take_fixes(3)
    synchronized.exchange_messages(uplink_s=stall_s)
    synchronized.take_fixes(3)
    synchronized.drain_queue()
    assert synchronized.get_indexes() == list(range(6))
    assert synchronized.measure_time_error_s() < 0.02


def test_stalled_probe_sets_no_clock(simulation):
    simulation.exchange_messages(uplink_s=5)
    assert simulation.queue.clock is None


def test_slow_write_does_not_bias_clock(simulation):
    simulation.take_fixes(1)
    simulation.exchange_messages(processing_s=8)
    simulation.exchange_messages()
    assert simulation.measure_time_error_s() < 0.02


def test_drift_during_outage_is_cancelled(synchronized):
    synchronized.drift = 100e-6
    synchronized.take_fixes(24, interval_s=DAY_S / 24)
    synchronized.flush_queue()
    synchronized.drain_queue()
    assert synchronized.measure_time_error_s() < 0.02


@pytest.mark.parametrize("step_s", [-3600, 365 * DAY_S])
def test_corrected_coordinator_clock_is_followed(synchronized, step_s):
    synchronized.time_s += step_s
    synchronized.take_fixes(1)
    synchronized.exchange_messages()
    synchronized.exchange_messages()
    assert synchronized.measure_time_error_s() < 0.02


def test_restart_keeps_fixes_from_before_first_contact(simulation):
    simulation.take_fixes(5)
    simulation.flush_queue()
    simulation.start_device("boot-1")
    simulation.drain_queue()
    assert simulation.get_indexes() == list(range(5))
    assert simulation.measure_time_error_s() < 0.02


def test_reboot_keeps_true_times(synchronized):
    synchronized.take_fixes(5)
    synchronized.flush_queue()
    synchronized.reboot_device()
    synchronized.take_fixes(5)
    synchronized.drain_queue()
    assert sorted(synchronized.get_indexes()) == list(range(10))
    assert synchronized.measure_time_error_s() < 0.02


def test_boot_without_contact_is_discarded(simulation, caplog):
    simulation.take_fixes(5)
    simulation.flush_queue()
    simulation.reboot_device()
    simulation.take_fixes(1)
    simulation.drain_queue()
    assert simulation.get_indexes() == [5]
    assert "Discarded 5 queued fixes" in caplog.text


def test_full_queue_drops_oldest(simulation, caplog):
    simulation.start_device("boot-1", max_bytes=3000)
    simulation.take_fixes(1000)
    simulation.flush_queue()
    simulation.drain_queue()
    first_index = simulation.get_indexes()[0]
    assert first_index > 0
    assert simulation.get_indexes() == list(range(first_index, 1000))
    assert "oldest are dropped" in caplog.text


def test_healthy_link_writes_nothing(synchronized):
    synchronized.flush_queue()
    content = synchronized.path.read_bytes()
    for _ in range(20):
        synchronized.take_fixes(6)
        synchronized.exchange_messages()
        synchronized.flush_queue()
    assert synchronized.path.read_bytes() == content


def test_acknowledged_backlog_leaves_file(synchronized):
    synchronized.take_fixes(5)
    synchronized.flush_queue()
    synchronized.drain_queue()
    synchronized.flush_queue()
    assert not BacklogStore(synchronized.path).load().segments


def test_corrupt_segment_loses_only_itself(synchronized):
    synchronized.take_fixes(200)
    synchronized.flush_queue()
    content = synchronized.queue.get_backlog().segments[1].content
    corrupt_file = synchronized.path.read_bytes().replace(content[:20], bytes(20))
    synchronized.path.write_bytes(corrupt_file)
    synchronized.start_device("boot-1")
    synchronized.drain_queue()
    assert synchronized.get_indexes() == list(range(100, 200))


@pytest.mark.parametrize("content", [b"", b"not a database" * 100])
def test_corrupt_file_is_replaced(simulation, content):
    simulation.path.write_bytes(content)
    simulation.start_device("boot-1")
    simulation.take_fixes(1)
    simulation.flush_queue()
    assert len(BacklogStore(simulation.path).load().segments) == 1


def test_unwritable_file_loses_nothing(synchronized):
    synchronized.path.mkdir()
    synchronized.take_fixes(5)
    synchronized.flush_queue()
    synchronized.path.rmdir()
    synchronized.flush_queue()
    synchronized.start_device("boot-1")
    synchronized.drain_queue()
    assert synchronized.get_indexes() == list(range(5))
