"""The page's Train button. A subprocess trains, so that its memory is freed afterwards."""

import re
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_edge.storage.survey_info import compute_revision

_KILLED_MESSAGE = "Training ended early. The device may lack the memory."
_OUTDATED_MESSAGE = "The surveys have changed. Train again to update the model."


class TrainingProcess:
    def __init__(self, state: StateDirectory, site_path: Path | None) -> None:
        self._store = state.store
        self._command = [
            sys.executable,
            "-m",
            "fedloc_edge",
            "train",
            "--progress",
            "--state",
            str(state.path),
        ]
        self._command += ["--site", str(site_path)] if site_path else []
        self._running_lock = threading.Lock()
        self._percent = 0
        self._message = ""
        self._has_failed = False
        self._surveys_revision = 0
        """The revision of the surveys that `_message` is about."""

    def start(self) -> None:
        surveys_revision = compute_revision(self._store.list_surveys())
        if self._running_lock.acquire(blocking=False):
            self._surveys_revision = surveys_revision
            self._percent = 0
            self._message = ""
            self._has_failed = False
            threading.Thread(target=self._run_process, daemon=True).start()

    def as_dict(self) -> dict[str, Any]:
        message = self._message
        if message and compute_revision(self._store.list_surveys()) != self._surveys_revision:
            message = "" if self._has_failed else _OUTDATED_MESSAGE
        return {
            "percent": self._percent if self._running_lock.locked() else None,
            "said": message,
            "failed": self._has_failed and bool(message),
        }

    def _run_process(self) -> None:
        last_line = _KILLED_MESSAGE
        try:
            with subprocess.Popen(
                self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            ) as process:
                for line in process.stdout or ():
                    if re.fullmatch(r"\d+%\n", line):
                        self._percent = int(line[:-2])
                    else:
                        last_line = line.strip().removeprefix("Error: ")
            if process.returncode < 0:  # killed by a signal, so `last_line` is not the cause
                last_line = _KILLED_MESSAGE
            self._has_failed = process.returncode != 0
            self._message = last_line if self._has_failed else f"Trained. {last_line}"
        finally:
            self._running_lock.release()
