"""`serve --run-broker`: the fleet's Mosquitto as a child process of the coordinator."""

import logging
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from fedloc.errors import DiskError
from fedloc.storage.files import FileWatcher
from fedloc_coordinator.pki import apparmor, mosquitto
from fedloc_coordinator.pki.fleet_pki import FleetPki

log = logging.getLogger(__name__)

_RESTART_INTERVAL_S = 2.0
_POLL_INTERVAL_S = 0.1
_REPORTED_LINE_COUNT = 5


class BrokerSupervisor:
    """Runs Mosquitto while the context is open, and restarts it when it exits.

    A Mosquitto that already runs on the same configuration is left running.
    """

    def __init__(self, state_directory: Path) -> None:
        self._pki = FleetPki(state_directory)
        self._directory = self._pki.broker_directory
        self._executable = mosquitto.require_executable()
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self.error_message = ""
        """The exit status and last output of Mosquitto, until a restart succeeds."""

    def __enter__(self) -> "BrokerSupervisor":
        # The directory may have moved, or Mosquitto been upgraded, since `init`.
        try:
            mosquitto.write_config(self._directory, self._pki.load_registry())
        except DiskError as error:
            log.warning("Starting Mosquitto with its existing configuration. %s", error)
        self._thread.start()
        # Without this wait, each start would log a failed connection.
        deadline_s = time.monotonic() + _RESTART_INTERVAL_S
        while time.monotonic() < deadline_s:
            if self.error_message or mosquitto.find_running_pid(self._directory):
                break
            time.sleep(_POLL_INTERVAL_S)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_requested.set()
        self._thread.join()

    def _supervise(self) -> None:
        acl_watcher = FileWatcher(self._directory.acl)
        while not self._stop_requested.is_set():
            acl_changed = acl_watcher.has_changed()
            if not mosquitto.find_running_pid(self._directory):
                self._run_broker(acl_watcher)
            elif acl_changed:
                mosquitto.reload_config(self._directory)
            self._stop_requested.wait(_RESTART_INTERVAL_S)

    def _run_broker(self, acl_watcher: FileWatcher) -> None:
        """Run Mosquitto until it exits or a stop is requested."""
        last_lines: deque[str] = deque(maxlen=_REPORTED_LINE_COUNT)
        command = [self._executable, "-c", str(self._directory.config)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process:
            reader = threading.Thread(target=self._read_output, args=(process.stdout, last_lines))
            reader.start()
            stable_at_s = time.monotonic() + _RESTART_INTERVAL_S
            while process.poll() is None and not self._stop_requested.wait(_POLL_INTERVAL_S):
                if time.monotonic() >= stable_at_s:
                    self.error_message = ""
                    # `revoke` in another container cannot send SIGHUP.
                    if acl_watcher.has_changed():
                        mosquitto.reload_config(self._directory)
            process.terminate()
            reader.join()
        if not self._stop_requested.is_set():
            self._report_exit(process.returncode, last_lines)

    def _read_output(self, output: Iterable[str], last_lines: deque[str]) -> None:
        for line in output:
            last_lines.append(line.strip())
            if not self.error_message:  # a broker that keeps failing would fill the log
                log.info("mosquitto: %s", line.strip())

    def _report_exit(self, return_code: int, last_lines: Iterable[str]) -> None:
        cause = f"signal {-return_code}" if return_code < 0 else f"status {return_code}"
        message = f"Mosquitto exited with {cause}. Its last output: {' / '.join(last_lines)}"
        if apparmor.is_rule_missing(self._directory):
            message += (
                f" AppArmor's profile {apparmor.PROFILE_PATH} does not let it read "
                f"{self._directory.path}. 'sudo coordinator unit --install' adds the rule."
            )
        if not self.error_message:
            log.warning("%s", message)
        self.error_message = message
