"""An enrolled fleet under random kill -9. Tests run it briefly, and benchmarks at length."""

import json
import random
import time

from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_export.model_file import read_model
from support import run_cli, run_json, wait_until

UPLINK_BITS = 16_000


def run_with_kills(processes, directory, model_path, survey_paths, kills, rounds, seed=0):
    """Run `rounds` rounds with `kills` random kills, and assert that no state is lost.

    Returns the final model, the round summaries and the kill count of each process.
    """
    rng = random.Random(seed)
    port = find_free_port()
    state_directory = directory / "coordinator"
    run_cli("coordinator", "init", "--state", state_directory, "--port", port)
    run_cli(
        "coordinator",
        "enroll",
        *(path.stem for path in survey_paths),
        "--state",
        state_directory,
        cwd=directory,
    )
    (directory / "config.toml").write_text(
        "[federation]\ndeadline_s = 120\nlocal_steps = 100\npatience_rounds = 10000\n"
    )
    exported_scans = {}
    fleet = {"broker": processes.start_mosquitto(port, state_directory / "broker/mosquitto.conf")}
    for path in survey_paths:
        run_cli(
            "edge-client",
            "join",
            directory / f"{path.stem}.fedloc",
            "--state",
            directory / path.stem,
        )
        run_cli("edge-client", "survey", "import", path, "--state", directory / path.stem)
        exported_scans[path.stem] = run_json(
            "edge-client", "survey", "export", "--state", directory / path.stem
        )
        fleet[path.stem] = processes.start(
            "edge-client",
            "run",
            "--no-scan",
            "--state",
            directory / path.stem,
        )
    fleet["coordinator"] = coordinator = processes.start(
        "coordinator",
        "serve",
        model_path,
        "--state",
        state_directory,
        "--rounds",
        rounds,
        "--uplink-bits",
        UPLINK_BITS,
        "--min-clients",
        len(exported_scans),
        "--config",
        directory / "config.toml",
        "-o",
        directory / "final.tflite",
    )
    wait_until(lambda: "Round 1:" in coordinator.output)
    killed_names = []
    for kill_index in range(kills):
        # On a fast machine the kills come sooner, so that the run outlasts them.
        due_s = time.monotonic() + rng.random()
        due_round = 2 + kill_index * (rounds - 4) // kills
        while time.monotonic() < due_s and f"Round {due_round}:" not in coordinator.output:
            time.sleep(0.01)
        assert f"Round {rounds}:" not in coordinator.output, "the run ended before the kills did"
        killed_names.append(
            rng.choice(["broker", "coordinator", rng.choice(sorted(exported_scans))])
        )
        fleet[killed_names[-1]].kill()
        fleet[killed_names[-1]].start()
    coordinator.finish(900)

    final_model = read_model(directory / "final.tflite")
    store = CoordinatorStore(state_directory)
    history = store.load_history()
    assert [summary.round for summary in history] == list(range(1, rounds + 1))
    assert final_model.metadata.version == 1 + [summary.outcome for summary in history].count(
        "published"
    )
    assert all(summary.updates <= summary.invited for summary in history)
    assert all(summary.uplink_bits <= UPLINK_BITS * summary.invited for summary in history)
    for name, scans in exported_scans.items():
        assert read_model(directory / name / "model.tflite").digest == final_model.digest
        assert json.dumps(
            run_json("edge-client", "survey", "export", "--state", directory / name)
        ) == json.dumps(scans)
    return final_model, history, {name: killed_names.count(name) for name in fleet}
