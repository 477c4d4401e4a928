"""Memory use at a device's scan limit, and the time to reject files that exceed a limit."""

import gzip
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import (
    ensure_file,
    load_survey,
    print_table,
    run_parts,
    save_survey,
    train_model,
)

# isort: split
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_edge.storage.surveys import MAX_SCANS
from support import Processes, build_command, build_resource_limiter, run_cli, run_failing
from timing import TRAIN_PATH, measure_command, read_peak_mb

ADDRESS_SPACE_BYTES = 700_000 * 1024


def report_full_store():
    train = load_survey(TRAIN_PATH)
    survey = train.take(np.arange(MAX_SCANS) % len(train))
    survey_path = save_survey("full-store", replace(survey, time_s=np.arange(MAX_SCANS) * 5.0))
    with tempfile.TemporaryDirectory() as directory, Processes(Path(directory)) as processes:
        import_measurement = measure_command(
            build_command("edge-client", "survey", "import", survey_path, "--state", directory)
        )
        port = find_free_port()
        processes.start_mosquitto(port)
        broker_options = ("--broker", f"mqtt://127.0.0.1:{port}")
        device = processes.start(
            "edge-client", "run", "--no-scan", "--state", directory, *broker_options
        )
        serve_options = ("--state", f"{directory}/c", *broker_options, "--rounds", 3)
        run_cli("coordinator", "serve", train_model(TRAIN_PATH), *serve_options)
        print(
            f"\nAt {MAX_SCANS:,} scans, import peaks at {import_measurement.peak_mb:.0f} MB, "
            f"and three rounds of `run` at {read_peak_mb(device):.0f} MB."
        )


def build_rejection_row(title, chunk, repeat_count):
    """Time the rejection of a gzipped CSV file whose body is `chunk`, `repeat_count` times."""
    content = b"x,y,floor,ap1\n" + chunk * repeat_count
    path = ensure_file(f"{title}.csv.gz", lambda path: path.write_bytes(gzip.compress(content, 1)))
    limit_memory = build_resource_limiter(resource.RLIMIT_AS, ADDRESS_SPACE_BYTES)
    with tempfile.TemporaryDirectory() as directory:
        started_s = time.monotonic()
        message = run_failing(
            "edge-client", "survey", "import", path, "--state", directory, preexec_fn=limit_memory
        )
    return title, f"{time.monotonic() - started_s:.1f} s", message.split(": ")[-1].strip()


def report_oversized_files():
    cases = [
        ("1.9 million rows", b"1,2,3,-60\n", 1_900_000),
        ("100 million blank lines", b"\n", 100_000_000),
        ("One line of 100 MB", b"1", 100_000_000),
    ]
    print_table(
        ["A gzip of", "Rejected after", "Message"], (build_rejection_row(*case) for case in cases)
    )


if __name__ == "__main__":
    run_parts(full_store=report_full_store, past_a_limit=report_oversized_files)
