"""The speed benchmarks that run a fleet of processes."""

import json
import math
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import (
    WORK_DIRECTORY,
    load_survey,
    print_table,
    save_survey,
    train_model,
)

# isort: split
from fedloc.model.metadata import TrainingCoverage
from fedloc.model.model import Model
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.simulation.splits import split_survey
from fedloc_export.model_file import read_model, write_model
from support import Processes, is_listening, run_cli, wait_until
from timing import PEERS_COMMAND, TEST_PATH, TRAIN_PATH, read_peak_mb

TARGET_ERROR_M = 7.5
# (rounds, local steps). Ratios are against the plan that suits Flower best.
FLOWER_PLANS = ((20, 12), (40, 12), (10, 48))
# By title: the rounds, and the config file's content after its [federation] header.
FEDLOC_PLANS = {
    "With no bit budget, like Flower": (
        20,
        "broadcast_share = 2\n[channel]\nuplink_airtime_s = 1e4\ndownlink_airtime_s = 1e4",
    ),
    "With default settings": (30, ""),
    "At 32,000 bits": (60, "uplink_bits = 32000"),
}


@dataclass(frozen=True)
class FleetResult:
    """`duration_s` and `uplink_bytes` count from the first process's start to `TARGET_ERROR_M`.

    Both are infinite if the run does not reach that error.
    """

    duration_s: float
    uplink_bytes: float
    device_peak_mb: float
    final_error_m: float


def start_fedloc_fleet(processes, model_path, survey_paths, round_count, settings):
    """Return the start time, the server process and one client process."""
    state_directories = [processes.directory / str(index) for index in range(len(survey_paths))]
    for survey_path, state_directory in zip(survey_paths, state_directories, strict=True):
        run_cli("edge-client", "survey", "import", survey_path, "--state", state_directory)
        # Random weights contradict any survey, so an unconfirmed one would be quarantined.
        run_cli("edge-client", "survey", "confirm", 1, "--state", state_directory)
    config_path = processes.directory / "config.toml"
    config_path.write_text(f"[federation]\n{settings}")
    port = find_free_port()
    broker_url = f"mqtt://127.0.0.1:{port}"
    started_s = time.time()
    processes.start_mosquitto(port)
    arguments = (
        model_path,
        TEST_PATH,
        round_count,
        config_path,
        broker_url,
        processes.directory / "c",
    )
    server = processes.spawn([*PEERS_COMMAND, "run_fedloc_server", *arguments])
    clients = [
        processes.start(
            "edge-client", "run", "--no-scan", "--state", directory, "--broker", broker_url
        )
        for directory in state_directories
    ]
    return started_s, server, clients[0]


def start_flower_fleet(processes, model_path, survey_paths, round_count, step_count):
    """Return the start time, the server process and one client process."""
    started_s = time.time()
    port = find_free_port()
    address = f"127.0.0.1:{port}"
    server = processes.spawn(
        [*PEERS_COMMAND, "run_flower_server", model_path, TEST_PATH, round_count, address]
    )
    wait_until(lambda: is_listening(port))
    environment = os.environ | {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
    client_command = [*PEERS_COMMAND, "run_flower_client", model_path]
    clients = [
        processes.spawn([*client_command, path, step_count, address], env=environment)
        for path in survey_paths
    ]
    return started_s, server, clients[0]


def measure_fleet(start_fleet, model_path, survey_paths, plan) -> FleetResult:
    with tempfile.TemporaryDirectory() as directory, Processes(Path(directory)) as processes:
        started_s, server, client = start_fleet(
            processes, model_path, survey_paths, *map(str, plan)
        )
        device_peak_mb = 0
        while server.popen.poll() is None:
            with suppress(OSError, TypeError):  # A Flower client exits before its server.
                device_peak_mb = read_peak_mb(client)
            time.sleep(0.05)
        server.finish()
        history = json.loads(server.output.splitlines()[-1])
    final_error_m = history[-1][0]
    for error_m, uplink_bytes, time_s in history:
        if error_m <= TARGET_ERROR_M:
            return FleetResult(time_s - started_s, uplink_bytes, device_peak_mb, final_error_m)
    return FleetResult(math.inf, math.inf, device_peak_mb, final_error_m)


def report_federated_run():
    """Time five devices on UJIIndoorLoc, from random weights. Both sides know the schema."""
    metadata = (
        read_model(train_model(TRAIN_PATH)).with_metadata(trained_on=TrainingCoverage()).metadata
    )
    model_path = WORK_DIRECTORY / "blank.tflite"
    write_model(
        model_path, Model(metadata, metadata.network.initialize_weights(np.random.default_rng(0)))
    )
    partitions = split_survey(load_survey(TRAIN_PATH), "iid", 5)
    survey_paths = [save_survey(f"iid-{name}", survey) for name, survey in partitions.items()]
    fedloc_results = {
        title: measure_fleet(start_fedloc_fleet, model_path, survey_paths, plan)
        for title, plan in FEDLOC_PLANS.items()
    }
    flower_results = {}
    for plan in FLOWER_PLANS:
        title = f"Flower, {plan[0]} rounds of {plan[1]} steps"
        flower_results[title] = measure_fleet(start_flower_fleet, model_path, survey_paths, plan)
    min_flower_s = min(result.duration_s for result in flower_results.values())
    min_flower_bytes = min(result.uplink_bytes for result in flower_results.values())
    rows = [
        (
            title,
            f"{result.duration_s:.1f} s ({min_flower_s / result.duration_s:.1f}×)",
            f"{result.uplink_bytes:,} ({min_flower_bytes / result.uplink_bytes:.1f}×)",
            f"{result.device_peak_mb:.0f} MB",
            f"{result.final_error_m:.2f} m",
        )
        for title, result in (fedloc_results | flower_results).items()
    ]
    print_table(
        ["Run", f"To {TARGET_ERROR_M} m", "Uplink bytes", "A device's memory", "At the end"], rows
    )


def wait_for_fixes(device, fix_count):
    wait_until(lambda: device.log.read_bytes().count(b'"status"') >= fix_count, 600)


def report_device_memory():
    """Report the peak memory of a device that trains on 5,000 scans while it replays 100,000."""
    survey = load_survey(TRAIN_PATH)
    model_path = train_model(TRAIN_PATH)
    replay_path = save_survey("replay", survey.take(np.arange(100_000) % len(survey)))
    survey_path = save_survey("five-thousand", survey.take(np.arange(0, 15_000, 3)))
    with tempfile.TemporaryDirectory() as directory, Processes(Path(directory)) as processes:
        run_cli("edge-client", "survey", "import", survey_path, "--state", directory)
        port = find_free_port()
        processes.start_mosquitto(port)
        broker_options = ("--broker", f"mqtt://127.0.0.1:{port}")
        serve_options = ("--state", f"{directory}/c", *broker_options, "--rounds", 1000)
        processes.start("coordinator", "serve", model_path, *serve_options)
        run_options = ("--state", directory, *broker_options, "--from", replay_path, "--json")
        device = processes.start("edge-client", "run", *run_options)
        samples = []
        for scan_count in (25_000, 50_000, 100_000):
            wait_for_fixes(device, scan_count)
            samples.append(f"{read_peak_mb(device):.0f} MB after {scan_count:,} scans")
        version_count = device.output.count("Now on model")
        print(
            f"\nA device's peak memory, over {version_count} model versions: {', '.join(samples)}."
        )
