"""The kernel's boot id and time since boot, which no change of the wall clock affects.

On a system without /proc, each process counts as a boot of its own.
"""

import secrets
import time
from functools import cache
from pathlib import Path

UPTIME_RESOLUTION_S = 0.01
_UPTIME_PATH = Path("/proc/uptime")
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
_PROCESS_ID = secrets.token_hex(16)


@cache
def read_boot_id() -> str:
    try:
        _UPTIME_PATH.read_bytes()
        return _BOOT_ID_PATH.read_text().strip()
    except OSError:
        return _PROCESS_ID


def read_uptime_s() -> float:
    """Return CLOCK_BOOTTIME, which includes any time in suspend."""
    if read_boot_id() == _PROCESS_ID:
        return time.monotonic()
    return float(_UPTIME_PATH.read_bytes().split()[0])
