"""Running the demo's devices as subprocesses."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedloc.errors import FedlocError

_COMMAND_TIMEOUT_S = 120


def run_module(module: str, *arguments: object) -> str:
    """Run `python -m module` and return its stdout. Raises FedlocError if it fails."""
    result = subprocess.run(
        _build_command(module, *arguments),
        capture_output=True,
        text=True,
        timeout=_COMMAND_TIMEOUT_S,
    )
    if result.returncode:
        raise FedlocError(result.stderr.strip().removeprefix("Error: "))
    return result.stdout.strip()


@contextmanager
def run_device(state_directory: Path, broker_url: str, *options: object) -> Iterator[None]:
    """Run `edge-client run` while the context is open. The directory's name is the device ID."""
    arguments = ("--state", state_directory, "--id", state_directory.name, "--broker", broker_url)
    command = _build_command("fedloc_edge", "run", *arguments, *options)
    with open(state_directory / "log.txt", "a") as log_file:
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def _build_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]
