"""Installing and removing a systemd unit."""

import json
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.storage.files import write_atomically

UNIT_DIRECTORY = Path("/etc/systemd/system")
_START_TIMEOUT_S = 60


def quote_word(word: object) -> str:
    """Quote `word` for a unit file, so that systemd expands no specifier in it."""
    return json.dumps(str(word), ensure_ascii=False).replace("%", "%%")


def format_command_line(module: str, *arguments: object) -> str:
    words = (
        quote_word(word).replace("$", "$$") for word in (sys.executable, "-m", module, *arguments)
    )
    return " ".join(words)


def get_user_name(uid: int) -> str:
    """Return the name of `uid`, or the number as text if it has none."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def require_systemd() -> None:
    if not (shutil.which("systemctl") and UNIT_DIRECTORY.is_dir()):
        raise FedlocError(
            "This needs Linux with systemd. Elsewhere, have your own service manager start "
            "'edge-client run' or 'coordinator serve --run-broker'."
        )


def require_root() -> None:
    if os.geteuid():
        raise FedlocError(f"This needs root. Run: sudo {shlex.join(sys.argv)}")


def run_system_command(*words: str) -> None:
    try:
        process = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise FedlocError(f"There is no {words[0]} here. This needs Linux with systemd.") from None
    if process.returncode:
        raise FedlocError(f"'{shlex.join(words)}' failed: {process.stderr.strip()[:300]}")


def install_unit(name: str, unit: str, has_started: Callable[[], bool]) -> None:
    """Write, enable and restart the unit `name`, then wait until `has_started()`."""
    write_atomically(UNIT_DIRECTORY / name, unit.encode())
    (UNIT_DIRECTORY / name).chmod(0o644)
    for action in (["daemon-reload"], ["enable", name], ["restart", name]):
        run_system_command("systemctl", *action)
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    while not has_started():
        if time.monotonic() > deadline_s:
            raise FedlocError(f"The service has not started. See why with: journalctl -u {name}")
        time.sleep(0.1)


def stop_unit(name: str) -> bool:
    """Stop the unit `name`. Returns whether it is installed."""
    if is_installed := (UNIT_DIRECTORY / name).exists():
        run_system_command("systemctl", "stop", name)
    return is_installed


def uninstall_unit(name: str) -> None:
    if (UNIT_DIRECTORY / name).exists():
        run_system_command("systemctl", "disable", "--now", name)
        (UNIT_DIRECTORY / name).unlink()
        run_system_command("systemctl", "daemon-reload")
