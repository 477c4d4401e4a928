"""Shared helpers of the speed benchmarks: their sites, and time and memory measurement."""

import json
import os
import re
import subprocess
import sys
import time
import timeit
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import (
    ensure_file,
    get_site_paths,
)

# isort: split
from fedloc.surveys.files.write import write_survey
from fedloc_coordinator.demo.synthetic import Radio, SyntheticSite

PEERS_COMMAND = [sys.executable, str(Path(__file__).with_name("peers.py"))]
TRAIN_PATH, TEST_PATH = get_site_paths("UJIIndoorLoc")
HEADINGS = ["Work", "fedloc", "Peer", "Ratio"]


@dataclass(frozen=True)
class Measurement:
    duration_s: float
    peak_mb: float
    output: str

    @property
    def value(self):
        """The JSON value on the last line of `output`."""
        return json.loads(self.output.splitlines()[-1])


def generate_site(name, point_count, repeat_count, **site_shape):
    """Return the paths of a training survey and a test survey of a synthetic site."""

    def write_scans(path, seed, *counts):
        radio = Radio(sensitivity_dbm=-85)
        rng = np.random.default_rng(seed)
        write_survey(path, SyntheticSite(**site_shape).generate_survey(rng, *counts, radio))

    return (
        ensure_file(f"{name}.jsonl", lambda path: write_scans(path, 0, point_count, repeat_count)),
        ensure_file(f"{name}-test.jsonl", lambda path: write_scans(path, 1, 20, 1)),
    )


def iter_sites():
    """Yield (name, training path, test path) for each site, the smallest first."""
    yield (
        "tiny",
        *generate_site("tiny", 15, 2, buildings=1, floors=1, rooms=(3, 1), aps_per_floor=3),
    )
    yield "UJIIndoorLoc", TRAIN_PATH, TEST_PATH
    yield "mall", *get_site_paths("Mall")
    if not os.environ.get("SKIP_TENFOLD"):
        yield (
            "tenfold",
            *generate_site(
                "tenfold", 800, 5, buildings=10, floors=5, rooms=(16, 5), aps_per_floor=36
            ),
        )


def measure_command(arguments, one_core=False) -> Measurement:
    """Run the command `arguments`, pinned to core 0 if `one_core`.

    GNU time measures the memory, because a direct child would inherit this process's peak.
    """
    affinity_prefix = ["taskset", "-c", "0"] if one_core else []
    command = ["time", "-f", "%M", *affinity_prefix, *map(str, arguments)]
    started_s = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    duration_s = time.perf_counter() - started_s
    assert result.returncode == 0, result.stderr
    peak_kb = int(result.stderr.splitlines()[-1])
    return Measurement(duration_s, peak_kb / 1000, result.stdout)


def read_peak_mb(process):
    """Return the peak resident memory of the running `process`."""
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000


def measure_min_call_s(function, call_count):
    """Return the time per call in the fastest of five runs of `call_count` calls."""
    return min(timeit.repeat(function, number=call_count, repeat=5)) / call_count
