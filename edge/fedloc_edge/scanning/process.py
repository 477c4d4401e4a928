"""Running a tool that may hang or print without end. It needs no disk space."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

_MAX_OUTPUT_BYTES = 16_000_000


class OutputLimitError(Exception):
    """The tool printed more than `_MAX_OUTPUT_BYTES`."""


def run_tool(command: Sequence[str], timeout_s: float) -> tuple[int, str, str]:
    """Return the exit code, stdout and stderr. Raises TimeoutError or OutputLimitError."""
    deadline_s = time.monotonic() + timeout_s
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "LC_ALL": "C"},
        start_new_session=True,
    )
    assert process.stdout and process.stderr
    stdout = bytearray()
    stderr = bytearray()
    with process.stdout, process.stderr, selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ, stdout)
        selector.register(process.stderr, selectors.EVENT_READ, stderr)
        try:
            # Do not wait for EOF: a child that the tool left running may hold the pipes open.
            while True:
                has_exited = process.poll() is not None
                events = selector.select(0 if has_exited else 0.02)
                if has_exited and not events:
                    break
                if time.monotonic() > deadline_s:
                    raise TimeoutError
                if len(stdout) + len(stderr) > _MAX_OUTPUT_BYTES:
                    raise OutputLimitError(f"printed over {_MAX_OUTPUT_BYTES:,} bytes")
                for key, _ in events:
                    chunk = os.read(key.fd, 1 << 16)
                    key.data.extend(chunk)
                    if not chunk:
                        selector.unregister(key.fileobj)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
                    process.wait(5)
    return process.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace")
