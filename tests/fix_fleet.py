"""An enrolled fleet whose devices publish fixes through proxies, for tests and benchmarks."""

import json
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from fedloc.federation.enrolment import Enrolment
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.tracking.history import FixHistory
from fedloc_edge.forwarding.backlog_store import BacklogStore
from fedloc_edge.service.fix_publisher import FLUSH_INTERVAL_S
from fedloc_edge.storage.locations import StateLayout
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_export.metadata_file import read_metadata
from support import Processes, wait_until
from tcp_proxy import TcpProxy

_DEVICE_MAIN = """
import time
from fedloc_edge.__main__ import main
from fedloc_edge.service import fix_publisher

fix_publisher.FLUSH_INTERVAL_S = {flush_interval_s}
fix_publisher.FLUSH_MIN_AGE_S = {flush_interval_s} / 6
read_time = time.time
time.time = lambda: read_time() + {clock_error_s}
main()
"""
"""`edge-client` with a wrong wall clock."""


@dataclass(frozen=True)
class Comparison:
    """One device's printed fixes against its stored fixes."""

    fix_count: int
    lost_times_s: list[float]
    extra_count: int
    """Stored fixes that are duplicates or were never printed."""
    max_time_error_s: float


def _get_location(fix):
    return fix["status"], fix["floor"], fix["x"], fix["y"]


class Device:
    """An `edge-client run` process. A fix's true time is when its line arrives on stdout."""

    def __init__(self, name, directory, link, options, flush_interval_s, clock_error_s):
        self.name = name
        self.directory = directory
        self.link = link
        self.printed_fixes = []
        self._log_path = directory.with_suffix(".log")
        script = _DEVICE_MAIN.format(flush_interval_s=flush_interval_s, clock_error_s=clock_error_s)
        broker_url = f"mqtts://127.0.0.1:{link.port}"
        arguments = ("run", "--state", directory, "--broker", broker_url, "--json", *options)
        self._command = [sys.executable, "-c", script, *map(str, arguments)]
        self.popen = None

    def start(self):
        with open(self._log_path, "a") as log_file:
            self.popen = subprocess.Popen(self._command, stdout=subprocess.PIPE, stderr=log_file)
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def stop(self, is_graceful=False):
        if self.popen:
            (self.popen.terminate if is_graceful else self.popen.kill)()
            self.popen.wait()
            self._reader.join()
            assert "Traceback" not in self._log_path.read_text(), self._log_path.read_text()

    def wait_for_fixes(self, fix_count):
        target_count = len(self.printed_fixes) + fix_count
        wait_until(lambda: len(self.printed_fixes) >= target_count)

    def count_queued_fixes(self):
        """Return the number of fixes in the queue's file."""
        backlog = BacklogStore(StateLayout(self.directory).fix_queue_path).load()
        return sum(segment.fix_count for segment in backlog.segments.values())

    def _read_output(self):
        with self.popen.stdout as lines:
            for line in lines:
                if line.endswith(b"\n"):  # a kill can truncate the last line
                    self.printed_fixes.append(json.loads(line) | {"timestamp": time.time()})


class FixFleet(ExitStack):
    """A context manager. It starts the broker; the caller starts the coordinator and devices."""

    def __init__(self, directory, model_path):
        super().__init__()
        self.directory = directory
        self.state_directory = directory / "coordinator"
        self.devices = []
        self._model_path = model_path
        self._port = find_free_port()
        self._pki = FleetPki(self.state_directory)
        self._pki.initialize((), self._port, None, read_metadata(model_path)[0].site_id)
        self.processes = self.enter_context(Processes(directory))

    def add_device(self, name, *options, flush_interval_s=FLUSH_INTERVAL_S, clock_error_s=0):
        """Enrol `name`. Call this before `start_servers`."""
        enrolment_path = self.directory / f"{name}.fedloc"
        self._pki.enroll(name, "device", enrolment_path.write_bytes, publish_fixes=True)
        state = StateDirectory(self.directory / name)
        state.join_fleet(Enrolment.load(enrolment_path))
        shutil.copy(self._model_path, state.model_path)
        link = self.enter_context(TcpProxy(self._port))
        device = Device(name, state.path, link, options, flush_interval_s, clock_error_s)
        self.callback(device.stop)
        self.devices.append(device)
        return device

    def start_servers(self, *serve_options):
        self.broker = self.processes.start_mosquitto(self._port, self._pki.broker_directory.config)
        self.coordinator = self.processes.start(
            "coordinator",
            "serve",
            self._model_path,
            "--state",
            self.state_directory,
            *serve_options,
        )
        wait_until((self.state_directory / "fixes.db").exists)

    def read_stored_fixes(self, device, from_s=None):
        return list(FixHistory(self.state_directory).iterate_fixes(device.name, from_s))

    def is_drained(self, device, until_s):
        """Return whether `device` has delivered a fix from after `until_s`, and has no backlog."""
        return bool(self.read_stored_fixes(device, until_s)) and not device.count_queued_fixes()

    def compare_fixes(self, device, until_s):
        """Compare the fixes that `device` printed before `until_s` with the history.

        A stored fix is matched with the printed fix of the same location that is nearest in time.
        """
        stored_fixes = self.read_stored_fixes(device)
        printed_times_s = {}
        for fix in list(device.printed_fixes):
            printed_times_s.setdefault(_get_location(fix), []).append(fix["timestamp"])
        match_counts = Counter()
        errors_s = [0.0]
        for fix in stored_fixes:
            distances = [
                (abs(time_s - fix["timestamp"]), time_s)
                for time_s in printed_times_s.get(_get_location(fix), ())
            ]
            if distances:
                error_s, time_s = min(distances)
                errors_s.append(error_s)
                match_counts[time_s] += 1
        times_s = [fix["timestamp"] for fix in device.printed_fixes if fix["timestamp"] < until_s]
        return Comparison(
            fix_count=len(times_s),
            lost_times_s=[time_s for time_s in times_s if time_s not in match_counts],
            extra_count=len(stored_fixes) - len(match_counts),
            max_time_error_s=max(errors_s),
        )
