"""The clock that times a walk. It is monotonic, and continues across restarts until a reboot."""

import secrets
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

from fedloc.storage.serialization import Key, Range

MAX_TIME_S = 1e10
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Timestamp:
    """Two values of `time_s` are comparable only if they have the same `clock_id`."""

    clock_id: Annotated[str, Key("clock_id")]
    time_s: Annotated[float, Key("time_s"), Range(-MAX_TIME_S, MAX_TIME_S)]


def read_clock() -> Timestamp:
    return Timestamp(_read_clock_id(), time.monotonic())


@cache
def _read_clock_id() -> str:
    """Return the kernel's boot id. Without one, every process counts as a reboot."""
    try:
        return _BOOT_ID_PATH.read_text().strip()
    except OSError:
        return secrets.token_hex(16)
