"""Running a fleet: crashes, rollback, replacing the model, and status."""

import resource
from dataclasses import replace
from signal import SIGCONT, SIGSTOP

import numpy as np
import pytest

from chaos import run_with_kills
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.files.write import write_survey
from fedloc.surveys.scan import Scan
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_export.model_file import read_model
from support import (
    build_resource_limiter,
    read_alerts,
    run_cli,
    run_failing,
    run_json,
    subscribe_to,
    wait_until,
)


def test_run_survives_random_kills(processes, files, tmp_path):
    surveys = [files / f"pi-{index}.csv" for index in range(3)]
    _, _, kill_counts = run_with_kills(
        processes, tmp_path, files / "seed.tflite", surveys, kills=12, rounds=40
    )
    assert kill_counts["broker"]
    assert kill_counts["coordinator"]


@pytest.fixture
def device(processes, broker, files, tmp_path):
    """A running device with a survey, whose state is in `tmp_path`/pi."""
    run_cli("edge-client", "survey", "import", files / "pi-0.csv", "--state", tmp_path / "pi")
    return processes.start(
        "edge-client",
        "run",
        "--no-scan",
        "--state",
        tmp_path / "pi",
        "--broker",
        broker,
        "--id",
        "pi",
    )


@pytest.fixture
def serve_prefix(broker):
    """A `serve` command up to the value of --state."""
    return "coordinator", "serve", "--broker", broker, "--state"


def test_resume_rollback_and_status(
    device, serve_prefix, processes, files, tmp_path, partial_model
):
    serve_command = (*serve_prefix, tmp_path / "c", files / "seed.tflite")
    state_option = ("--state", tmp_path / "c")
    run_cli(*serve_command, "--rounds", 2)
    run_cli(*serve_command, "--rounds", 2)
    (status,) = run_json("coordinator", "status", *state_option, "--check", ok=False)
    assert [alert["kind"] for alert in status["alerts"]] == ["coordinator_down"]
    assert [summary["round"] for summary in status["history"]] == [1, 2, 3, 4]
    assert status["model_version"] == 5
    assert (
        "Offline device: pi"
        in run_cli(
            "coordinator", "status", *state_option, "--check", "--silent-after", 0, ok=False
        ).stdout
    )

    # Roll back while the service is stopped.
    assert "Stored versions: 1, 2, 3, 4" in run_failing(
        "coordinator", "rollback", *state_option, "--to", 9
    )
    assert "as version 6" in run_cli("coordinator", "rollback", *state_option).stdout
    assert (
        "Version 3 is published again" in run_cli("coordinator", "rollback", *state_option).stdout
    )
    assert "as version 8" in run_cli("coordinator", "rollback", *state_option, "--to", 1).stdout
    assert "version 8 (version 1 again)" in run_cli("coordinator", "status", *state_option).stdout
    assert read_model(tmp_path / "c/model.tflite").digest == partial_model.digest

    # Roll back while the service runs.
    service = processes.start(*serve_command)
    wait_until(lambda: "Round 7: published" in service.output)  # its survey is learned again
    run_cli("coordinator", "status", *state_option, "--check")
    assert "Another service" in run_failing(*serve_command)
    assert (
        "Version 8 is published again"
        in run_cli("coordinator", "rollback", *state_option, "--to", 8).stdout
    )
    assert "Back at version 8" in service.output


def test_relearn_undoes_confirmed_wrong_survey(
    processes, broker, files, tmp_path, survey, test_survey
):
    floor_1_scans = survey.take(survey.floor == "1")
    state_option = ("--state", tmp_path / "c")
    write_survey(
        tmp_path / "wrong.csv",
        replace(floor_1_scans, floor=np.full(len(floor_1_scans), "0", object)),
    )
    serve_command = (
        "coordinator",
        "serve",
        files / "model.tflite",
        *state_option,
        "--broker",
        broker,
        "--rounds",
    )

    def measure_floor_accuracy():
        model_path = tmp_path / "c/model.tflite"
        (scores,) = run_json("coordinator", "evaluate", model_path, files / "test.csv")
        return scores["floor_accuracy"]

    run_cli("edge-client", "survey", "import", tmp_path / "wrong.csv")
    processes.start("edge-client", "run", "--no-scan", "--broker", broker)
    run_cli(*serve_command, 2)
    assert "building A, floor 1" in read_alerts(tmp_path / "c")["survey_held"]
    assert measure_floor_accuracy() > 0.95
    run_cli("edge-client", "survey", "confirm", 1)
    run_cli(*serve_command, 25)
    assert measure_floor_accuracy() < 0.8
    assert read_alerts(tmp_path / "c").keys() == {"coordinator_down"}
    assert "coordinator relearn" in run_cli("edge-client", "survey", "edit", 1, "--floor", 1).stderr
    service = processes.start(*serve_command[:-1])
    wait_until(
        lambda: "coordinator relearn" in run_cli("coordinator", "status", *state_option).stdout
    )
    service.kill()
    assert "Version 1 is published again" in run_cli("coordinator", "relearn", *state_option).stdout
    run_cli(*serve_command, 10)
    assert measure_floor_accuracy() > 0.95
    assert "relearn" not in run_cli("coordinator", "status", *state_option).stdout


def test_switching_model_requires_replace_flag(
    device, serve_prefix, processes, files, tmp_path, model, partial_model
):
    run_cli(*serve_prefix, tmp_path / "c", files / "seed.tflite", "--rounds", 1)
    assert "--replace-model" in run_failing(*serve_prefix, tmp_path / "c", files / "model.tflite")
    unrelated_service = processes.start(
        *serve_prefix, tmp_path / "lost-state", files / "seed.tflite"
    )
    wait_until(lambda: "--replace-model" in device.output)
    unrelated_service.kill()
    assert read_model(tmp_path / "pi/model.tflite").digest != partial_model.digest
    run_cli(*serve_prefix, tmp_path / "c", files / "model.tflite", "--replace-model", "--rounds", 1)
    assert (
        read_model(tmp_path / "pi/model.tflite").metadata.schema.buildings
        == model.metadata.schema.buildings
    )
    assert (
        run_json("edge-client", "survey", "list", "--state", tmp_path / "pi")[0][0]["scans"] == 200
    )


def test_service_resumes_after_full_disk(device, serve_prefix, files, tmp_path):
    serve_command = (*serve_prefix, tmp_path / "c", files / "seed.tflite", "--rounds")
    run_cli(*serve_command, 1)
    size_bytes = (tmp_path / "c/coordinator.db").stat().st_size
    assert "free space" in run_failing(
        *serve_command, 9, preexec_fn=build_resource_limiter(resource.RLIMIT_FSIZE, size_bytes)
    )
    run_cli(*serve_command, 9)
    assert len(run_json("coordinator", "status", "--state", tmp_path / "c")[0]["history"]) == 10


def test_default_broker_is_embedded(processes, files, tmp_path):
    port = find_free_port()
    run_cli("edge-client", "survey", "import", files / "pi-0.csv")
    service = processes.start(
        "coordinator",
        "serve",
        files / "seed.tflite",
        "--state",
        tmp_path / "c",
        "--port",
        port,
        "--rounds",
        1,
    )
    processes.start("edge-client", "run", "--no-scan", "--broker", f"mqtt://127.0.0.1:{port}")
    service.finish()
    assert "Round 1: published" in service.output


def test_unknown_config_key_is_rejected(files, tmp_path):
    (tmp_path / "c.toml").write_text("[channel]\nbandwith_hz = 5")
    simulate_command = (
        "coordinator",
        "simulate",
        files / "survey.csv",
        "--test",
        files / "test.csv",
    )
    assert "'bandwith_hz' is not one of: bandwidth_hz" in run_failing(
        *simulate_command, "--config", tmp_path / "c.toml"
    )


def test_too_small_budget_is_rejected(files):
    simulate_command = (
        "coordinator",
        "simulate",
        files / "survey.csv",
        "--test",
        files / "test.csv",
    )
    assert "uplink_bits: 10 should be from 800" in run_failing(
        *simulate_command, "--uplink-bits", 10
    )


def test_rounds_tolerate_offline_devices_and_duplicates(processes, broker, files, tmp_path):
    devices = {}
    for index in range(7):
        name = f"pi-{index}"
        DeviceStore(tmp_path / name).add_survey(
            "walk", "import", Scan({}), read_survey(files / f"pi-{index % 5}.csv")
        )
        devices[name] = processes.start(
            "edge-client",
            "run",
            "--no-scan",
            "--state",
            tmp_path / name,
            "--broker",
            broker,
            "--id",
            name,
        )
    (tmp_path / "c.toml").write_text(
        "[federation]\ndeadline_s = 3\nlocal_steps = 2\npatience_rounds = 999\n"
    )
    offline_process = devices["pi-0"].popen
    late_process = devices["pi-1"].popen
    duplicated_payloads = set()
    with subscribe_to(broker, "fedloc/+/devices/pi-2/+") as duplicator:
        service = processes.start(
            "coordinator",
            "serve",
            files / "seed.tflite",
            "--state",
            tmp_path / "c",
            "--broker",
            broker,
            "--config",
            tmp_path / "c.toml",
            "--min-clients",
            7,
            "--rounds",
            60,
            "--uplink-bits",
            8000,
        )

        def poll_round(round_number):
            """Publish each new message of pi-2 again, and return whether that round has closed."""
            while message := duplicator.receive(0):
                if message.payload not in duplicated_payloads:
                    duplicated_payloads.add(message.payload)
                    duplicator.publish(message)
            return f"Round {round_number}:" in service.output

        for round_number, process, signal in [
            (1, offline_process, SIGSTOP),
            (2, late_process, SIGSTOP),
            (12, late_process, SIGCONT),
            (55, offline_process, SIGCONT),
        ]:
            wait_until(lambda round_number=round_number: poll_round(round_number), 200)
            process.send_signal(signal)
        service.finish()
    (status,) = run_json("coordinator", "status", "--state", tmp_path / "c")
    assert len(duplicated_payloads) > 50
    assert len(status["history"]) == 60
    assert [summary["outcome"] for summary in status["history"]].count("no quorum") < 5
    assert status["history"][30]["updates"] < 7
    assert {read_model(tmp_path / name / "model.tflite").digest for name in devices} == {
        status["model_digest"]
    }
