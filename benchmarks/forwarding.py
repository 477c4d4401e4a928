"""Store-and-forward of fixes, with real `edge-client run` processes on Mosquitto over TLS."""

import random
import re
import statistics
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from common import print_table, run_parts

# isort: split
from fedloc.model.fix import Fix
from fedloc.surveys.files.write import write_survey
from fedloc.uptime import read_boot_id, read_uptime_s
from fedloc_coordinator.demo.synthetic import SyntheticSite
from fedloc_edge.forwarding.backlog_store import BacklogStore
from fedloc_edge.forwarding.fix_queue import Backlog, FixQueue
from fedloc_edge.storage.locations import StateLayout
from fedloc_export.model_file import write_model
from fix_fleet import FixFleet
from support import run_cli, train_small_model, wait_until

DEVICE_COUNT = 20
FAULT_PERIOD_S = 180
CUT_S = 40
STALL_S = 25
KILL_CUT_S = 90
DAY_S = 86_400
CLOCK_ERRORS_S = (0, -3 * DAY_S, 3600, -1.7e9)
FLUSH_SETTLE_S = 35
PHASE_FIXES = 3
ENDLESS_CONFIG = "[federation]\nmax_rounds = 100000\npatience_rounds = 100000\nsafeguards = false\n"
SITE = SyntheticSite(buildings=1, floors=2, rooms=(4, 2), aps_per_floor=6)


@contextmanager
def create_fleet(rng):
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.tflite")
        write_model(model_path, train_small_model(SITE.generate_survey(rng, 60, 3)))
        with FixFleet(Path(directory), model_path) as fleet:
            yield fleet


def add_cart(fleet, name, rng, clock_error_s=0):
    """Add a device that replays a walk at one scan a second, five times the default rate."""
    walk_path = fleet.directory / f"{name}.jsonl"
    write_survey(walk_path, SITE.generate_walk(rng, 900, levels=[(0, 0)]).without_labels())
    return fleet.add_device(name, "--from", walk_path, "--interval", 1, clock_error_s=clock_error_s)


def read_written_bytes(device):
    """Return the bytes that the process has sent to the block layer, as Linux counts them."""
    counters = Path(f"/proc/{device.popen.pid}/io").read_text()
    return int(re.search(r"^write_bytes: (\d+)", counters, re.MULTILINE)[1])


def restart_device(device, kill_times_s, is_graceful):
    device.stop(is_graceful)
    if not is_graceful:
        kill_times_s[device.name] = time.time()
    device.start()


def build_fault_schedule(fleet, seed, kill_times_s):
    """Return sorted (time_s, action) pairs. Eight devices restart while their links are cut."""
    rng = random.Random(seed)
    events = []
    for index, device in enumerate(fleet.devices):
        link = device.link
        start_s = rng.uniform(0, 25)
        events += [(start_s, link.stall_link), (start_s + STALL_S, link.restore_link)]
        start_s += STALL_S + rng.uniform(5, 35)
        cut_s = KILL_CUT_S if index < 8 else CUT_S
        events += [(start_s, link.cut_link), (start_s + cut_s, link.restore_link)]
        if index < 8:
            restart = partial(restart_device, device, kill_times_s, is_graceful=index % 2 == 0)
            events.append((start_s + rng.uniform(60, 85), restart))
    for server in (fleet.broker, fleet.coordinator):
        for period_start_s in (0, FAULT_PERIOD_S / 2):
            start_s = period_start_s + rng.uniform(5, 65)
            events += [(start_s, server.kill), (start_s + rng.uniform(1, 20), server.start)]
    return sorted(events, key=lambda event: event[0])


def report_faults(seed=0):
    rng = np.random.default_rng(seed)
    kill_times_s = {}
    with create_fleet(rng) as fleet:
        for index in range(DEVICE_COUNT):
            add_cart(fleet, f"cart-{index}", rng, CLOCK_ERRORS_S[index % len(CLOCK_ERRORS_S)])
        fleet.start_servers()
        for device in fleet.devices:
            device.start()
            device.wait_for_fixes(1)
        started_s = time.monotonic()
        for time_s, action in build_fault_schedule(fleet, seed, kill_times_s):
            time.sleep(max(started_s + time_s - time.monotonic(), 0))
            action()
        ended_s = time.time()
        for device in fleet.devices:
            wait_until(partial(fleet.is_drained, device, ended_s), 300)
        results = {device.name: fleet.compare_fixes(device, ended_s) for device in fleet.devices}
    other_losses = [
        time_s
        for name, result in results.items()
        for time_s in result.lost_times_s
        if time_s > kill_times_s.get(name, 0)
    ]
    kill_losses_s = [
        kill_time_s - min([kill_time_s, *results[name].lost_times_s])
        for name, kill_time_s in kill_times_s.items()
    ]
    max_error_s = max(result.max_time_error_s for result in results.values())
    rows = [
        ("Fixes taken", f"{sum(result.fix_count for result in results.values()):,}"),
        ("Lost, other than before a kill", len(other_losses)),
        ("Duplicated or invented", sum(result.extra_count for result in results.values())),
        ("Largest time error", f"{max_error_s:.2f} s"),
        ("Lost before each kill", ", ".join(f"{loss_s:.0f} s" for loss_s in kill_losses_s)),
    ]
    print_table([f"{DEVICE_COUNT} devices, seed {seed}", "Measured"], rows)


def write_day_backlog(device, rng):
    """Store the queue that a day offline leaves, at one fix a second. Return its size in bytes."""
    queue = FixQueue(read_boot_id(), Backlog())
    start_s = read_uptime_s() - DAY_S
    for index, (x_m, y_m, radius_m) in enumerate(rng.uniform(1, 40, (DAY_S, 3)).round(3).tolist()):
        queue.add_fix(Fix("ok", "A", 0, x_m, y_m, "Ward 3", radius_m, None, 1), start_s + index)
    for start in range(0, DAY_S, 30):
        queue.move_to_backlog(list(range(start, start + 30)))
    path = StateLayout(device.directory).fix_queue_path
    BacklogStore(path).save(queue.get_backlog())
    return path.stat().st_size


@dataclass
class Condition:
    """The measurements of all phases in which the backlog is draining, or is paused."""

    duration_s: float = 0.0
    round_count: int = 0
    delays_s: list[float] = field(default_factory=list)

    def measure_phase(self, fleet, device):
        """Count the rounds, and time PHASE_FIXES live fixes of `device` until they are stored."""
        started_s = time.monotonic()
        initial_round_count = fleet.coordinator.output.count("updates,")
        for _ in range(PHASE_FIXES):
            device.wait_for_fixes(1)
            taken_s = device.printed_fixes[-1]["timestamp"]
            wait_until(partial(fleet.read_stored_fixes, device, taken_s - 0.5))
            self.delays_s.append(time.time() - taken_s)
        self.duration_s += time.monotonic() - started_s
        self.round_count += fleet.coordinator.output.count("updates,") - initial_round_count

    def format_cells(self):
        return (
            f"{self.duration_s:.0f} s",
            f"median {statistics.median(self.delays_s):.2f} s, worst {max(self.delays_s):.2f} s",
            f"{1000 * self.duration_s / self.round_count:.0f} ms",
        )


def report_backlog():
    """Draining and paused phases alternate, so that other load affects both equally.

    Exactly one cart is connected in each, because a cart also follows the rounds.
    """
    rng = np.random.default_rng(0)
    with create_fleet(rng) as fleet:
        cart = add_cart(fleet, "cart", rng)
        reference_cart = add_cart(fleet, "reference", rng)
        trainer = fleet.add_device("trainer", "--no-scan")
        survey_path = fleet.directory / "survey.jsonl"
        write_survey(survey_path, SITE.generate_survey(rng, 40, 2))
        run_cli("edge-client", "survey", "import", survey_path, "--state", trainer.directory)
        backlog_end_s = time.time() + 1  # the cart starts much later
        file_bytes = write_day_backlog(cart, rng)
        config_path = fleet.directory / "config.toml"
        config_path.write_text(ENDLESS_CONFIG)
        fleet.start_servers("--config", config_path)
        trainer.start()
        reference_cart.start()
        wait_until(lambda: "Round 3:" in fleet.coordinator.output)
        cart.start()
        wait_until(lambda: fleet.read_stored_fixes(cart, backlog_end_s))
        draining = Condition()
        paused = Condition()
        while fleet.read_stored_fixes(cart, backlog_end_s - 4)[0]["timestamp"] > backlog_end_s:
            cart.link.stall_link()
            reference_cart.link.restore_link()
            paused.measure_phase(fleet, reference_cart)
            reference_cart.link.stall_link()
            cart.link.restore_link()
            draining.measure_phase(fleet, cart)
        rows = [("Draining", *draining.format_cells()), ("Paused", *paused.format_cells())]
        wait_until(partial(fleet.is_drained, cart, backlog_end_s))
        written_bytes = read_written_bytes(cart)
        times_s = [fix["timestamp"] for fix in fleet.read_stored_fixes(cart)]
    print_table(["Backlog", "Duration", "Until a live fix is stored", "A round"], rows)
    stored_count = sum(time_s < backlog_end_s for time_s in times_s)
    print(f"\nStored {stored_count:,} of {DAY_S:,} fixes from a {file_bytes / 1e6:.1f} MB queue.")
    print(f"The device wrote {written_bytes / 1e6:.1f} MB from its start until that was empty.")


def report_writes():
    """Measure a whole process, over four flush intervals after the first."""
    rng = np.random.default_rng(0)
    with create_fleet(rng) as fleet:
        titles = ("Connected", "Offline", "Offline, with a day queued")
        devices = {title: add_cart(fleet, f"cart-{n}", rng) for n, title in enumerate(titles)}
        write_day_backlog(devices[titles[2]], rng)
        fleet.start_servers()
        for title, device in devices.items():
            if title != "Connected":
                device.link.cut_link()
            device.start()
            device.wait_for_fixes(1)
        time.sleep(FLUSH_SETTLE_S)
        initial_bytes = {title: read_written_bytes(device) for title, device in devices.items()}
        time.sleep(120)
        rows = [
            (title, f"{(read_written_bytes(device) - initial_bytes[title]) * 30 / 1e6:.1f} MB")
            for title, device in devices.items()
        ]
    print_table(["Device", "Written in an hour"], rows)


if __name__ == "__main__":
    run_parts(faults=report_faults, backlog=report_backlog, writes=report_writes)
