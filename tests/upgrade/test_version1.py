"""What release 0.1.0 stored loads without loss, and its fleets continue."""

import shutil

import numpy as np
import pytest

from fedloc.model.inference import predict
from fedloc.mqtt.message import Publish
from fedloc.surveys.files.read import read_survey
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_export.model_file import read_model, write_model
from releases import extract_archive, read_json_lines, start_secured_broker
from support import read_alerts, run_cli, run_failing, run_json, subscribe_to, wait_until

requires_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")


@pytest.fixture
def release_directory(tmp_path):
    return extract_archive(1, tmp_path)


def test_rewritten_model_keeps_its_digest(release_directory):
    (status,) = read_json_lines(release_directory / "status.json")
    model = read_model(release_directory / "pi/model.tflite")
    write_model(release_directory / "rewritten.tflite", model)
    assert model.original_digest == status["model_digest"]
    assert read_model(release_directory / "rewritten.tflite").digest == model.digest


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_located_fixes_are_unchanged(release_directory, is_rewritten):
    model_path = release_directory / "pi/model.tflite"
    if is_rewritten:
        write_model(model_path, read_model(model_path))
    fixes = run_json(
        "edge-client", "locate", "--model", model_path, "--from", release_directory / "walk.jsonl"
    )
    expected = read_json_lines(release_directory / "fixes.jsonl")
    assert fixes == [pytest.approx(fix, abs=0.005) for fix in expected]


def test_predictions_are_unchanged(release_directory):
    model = read_model(release_directory / "pi/model.tflite")
    xy = predict(model, read_survey(release_directory / "walk.jsonl")).xy
    fixes = read_json_lines(release_directory / "fixes.jsonl")
    np.testing.assert_allclose(xy, [(fix["x"], fix["y"]) for fix in fixes], atol=0.005)


def test_device_keeps_its_scans(release_directory):
    scans = run_json("edge-client", "survey", "export", "--state", release_directory / "pi")
    assert scans == read_json_lines(release_directory / "walk.jsonl")


def test_duplicate_import_is_detected(release_directory):
    result = run_cli(
        "edge-client",
        "survey",
        "import",
        release_directory / "walk.jsonl",
        "--state",
        release_directory / "pi",
    )
    assert "already stored" in result.stdout


def test_device_keeps_its_state(release_directory):
    state = StateDirectory(release_directory / "pi")
    checkpoint = CoordinatorStore(release_directory / "fleet").load_checkpoint()
    assert state.store.list_surveys()[0].first_model_version == 2
    assert state.load_client_state().fleet == checkpoint.state.fleet
    assert state.load_site().floors


def test_status_is_unchanged(release_directory):
    (before,) = read_json_lines(release_directory / "status.json")
    (after,) = run_json("coordinator", "status", "--state", release_directory / "fleet")
    for key in ("round", "model_version", "versions_kept", "ledger"):
        assert after[key] == before[key]
    model = read_model(release_directory / "fleet/model.tflite")
    assert model.original_digest == before["model_digest"]
    assert model.digest == after["model_digest"]
    new_fields = {"aps_silenced": [], "aps_moved": []}
    assert after["history"] == [summary | new_fields for summary in before["history"]]


def test_rollback_restores_the_first_model(release_directory):
    run_cli("coordinator", "rollback", "--state", release_directory / "fleet", "--to", 1)
    assert (
        read_model(release_directory / "fleet/model.tflite").digest
        == read_model(release_directory / "first.tflite").digest
    )


@requires_gcc
def test_board_directory_runs_only_after_new_export(release_directory):
    pytest.importorskip("tflite_micro")
    board_directory = release_directory / "board"
    simulate = ("firmware-sim", "run", board_directory, "--from", release_directory / "walk.jsonl")
    assert "Export it again: coordinator export" in run_failing(*simulate)
    model_path = release_directory / "pi/model.tflite"
    run_cli("coordinator", "export", model_path, "--target", "board", "-o", board_directory)
    fix_pairs = zip(
        run_json(*simulate), read_json_lines(release_directory / "fixes.jsonl"), strict=True
    )
    assert np.mean([abs(actual["x"] - expected["x"]) for actual, expected in fix_pairs]) < 0.5


@requires_gcc
def test_export_rejects_edited_board_sources(release_directory):
    pytest.importorskip("tflite_micro")
    header_path = release_directory / "board/fedloc.h"
    with open(header_path, "a") as file:
        file.write("/* user edit */")
    export = ("coordinator", "export", release_directory / "pi/model.tflite", "--target", "board")
    assert "fedloc.h has your changes" in run_failing(*export, "-o", release_directory / "board")
    assert header_path.read_text().endswith("/* user edit */")
    assert not (release_directory / "board/model.bin").exists()


def test_secured_fleet_continues(release_directory, processes):
    fleet_directory = release_directory / "fleet"
    state_options = ("--state", fleet_directory)
    start_secured_broker(release_directory, processes)
    service = processes.start(
        "coordinator", "serve", release_directory / "first.tflite", *state_options, "--rounds", 2
    )

    # A device that still uses protocol 1 raises an alert.
    broker = StateDirectory(release_directory / "pi").get_broker(None, False)
    with subscribe_to(broker, "#") as connection:

        def send_hello_and_check_alert():
            connection.publish(Publish("fedloc/synthetic/devices/pi/hello", b"\1" + bytes(29)))
            return "old_protocol" in read_alerts(fleet_directory)

        wait_until(send_hello_and_check_alert)

    # The upgraded device clears the alert and trains.
    processes.start("edge-client", "run", "--no-scan", "--state", release_directory / "pi")
    service.finish()
    (status,) = run_json("coordinator", "status", *state_options)
    assert "old_protocol" not in read_alerts(fleet_directory)
    assert [summary["outcome"] for summary in status["history"][3:]] == ["published"] * 2
    assert read_model(release_directory / "pi/model.tflite").digest == status["model_digest"]

    # It may download the site file again, but not the model.
    snapshots = [entry for entry in status["ledger"] if entry["kind"] == "snapshot"]
    first_bits, *later_bits = (entry["bits"] for entry in snapshots)
    assert sum(later_bits) < first_bits / 2
