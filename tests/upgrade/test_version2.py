"""What release 0.2.0 stored loads without loss, and its fleets continue."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from fedloc.federation.enrolment import Enrolment
from fedloc.home_assistant.settings import HomeAssistantSettings
from fedloc.model.model import Model
from fedloc.storage.serialization import from_json, to_json
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.site import load_stored_site
from fedloc_coordinator.config import FederationSettings
from fedloc_coordinator.pki.registry import MemberRegistry
from fedloc_coordinator.rounds.pipeline import Pipeline, Policy
from fedloc_coordinator.storage.service_status import ServiceStatus
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_export.metadata_file import read_metadata
from fedloc_export.model_file import read_model
from releases import extract_archive, read_json_lines, start_secured_broker
from support import run_cli, run_failing, run_json

CHECKSUM_BYTES = 4


@pytest.fixture
def release_directory(tmp_path):
    return extract_archive(2, tmp_path)


def query_rows(path, sql):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


def query_record(path, sql):
    ((content,),) = query_rows(path, sql)
    return json.loads(content[:-CHECKSUM_BYTES])


def assert_contains(actual, expected):
    """Every key of `expected` is in `actual` with the same value. Records may gain keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_round_trip(record, stored):
    assert_contains(json.loads(to_json(record)), stored)


def test_model_digest_is_unchanged(release_directory):
    (status,) = read_json_lines(release_directory / "status.json")
    assert read_model(release_directory / "first.tflite").digest != status["model_digest"]
    for name in ("pi/model.tflite", "fleet/model.tflite"):
        assert read_model(release_directory / name).digest == status["model_digest"]


def test_model_json_is_byte_identical(release_directory):
    metadata, content = read_metadata(release_directory / "fleet/model.tflite")
    assert to_json(metadata) in content


def test_stored_models_match_their_digests(release_directory):
    expected = dict(
        query_rows(release_directory / "fleet/coordinator.db", "SELECT version, digest FROM models")
    )
    store = CoordinatorStore(release_directory / "fleet")
    assert store.load_digests() == expected
    assert {version: store.load_model(version).digest for version in expected} == expected


def test_fixes_are_unchanged(release_directory):
    fixes = run_json(
        "edge-client",
        "locate",
        "--state",
        release_directory / "pi",
        "--from",
        release_directory / "walk.jsonl",
    )
    assert fixes == [
        pytest.approx(fix, abs=0.005) for fix in read_json_lines(release_directory / "fixes.jsonl")
    ]


@pytest.mark.parametrize(
    ("output", "state", "arguments"),
    [
        ("where.jsonl", "fleet", ("coordinator", "where")),
        ("history.jsonl", "fleet", ("coordinator", "history", "pi")),
        ("scans.jsonl", "pi", ("edge-client", "survey", "export")),
        ("daily.json", "pi", ("edge-client", "daily")),
    ],
)
def test_command_output_is_unchanged(release_directory, output, state, arguments):
    assert_contains(
        run_json(*arguments, "--state", release_directory / state),
        read_json_lines(release_directory / output),
    )


def test_survey_list_is_unchanged(release_directory):
    (expected,) = read_json_lines(release_directory / "surveys.json")
    for survey in expected:
        del survey["created"]  # depends on the time zone
    assert_contains(
        run_json("edge-client", "survey", "list", "--state", release_directory / "pi"), [expected]
    )


def test_unlabelled_scans_keep_their_readings(release_directory):
    stored = [
        scan.wifi for scan in StateDirectory(release_directory / "pi").store.unlabelled.load()
    ]
    assert stored == [
        scan["wifi"] for scan in read_json_lines(release_directory / "unlabelled.jsonl")
    ]


def test_status_is_unchanged(release_directory):
    (expected,) = read_json_lines(release_directory / "status.json")
    for key in ("alerts", "problems", "remarks"):  # prose, which depends on the date
        del expected[key]
    for device in expected["devices"]:
        del device["last_seen_s"]
    assert_contains(
        run_json("coordinator", "status", "--state", release_directory / "fleet"), [expected]
    )


def test_checkpoint_keeps_every_key(release_directory):
    stored = query_record(
        release_directory / "fleet/coordinator.db", "SELECT state FROM checkpoint"
    )
    checkpoint = CoordinatorStore(release_directory / "fleet").load_checkpoint()
    assert_round_trip(checkpoint.state, stored["state"])
    assert_round_trip(checkpoint.progress, stored["progress"])
    assert_round_trip(checkpoint.devices, stored["devices"])


def test_checkpoint_parts_reach_their_owners(release_directory):
    rows = query_rows(
        release_directory / "fleet/coordinator.db", "SELECT owner, name, kind, content FROM parts"
    )
    checkpoint = CoordinatorStore(release_directory / "fleet").load_checkpoint()
    policy = Policy(server_survey=read_survey(release_directory / "server.jsonl"))
    parts = Pipeline(
        policy, FederationSettings(), checkpoint.model, checkpoint.parts
    ).copy_part_states()
    assert len({owner for owner, *_ in rows}) == 7
    for owner, name, kind, stored in rows:
        content = stored[:-CHECKSUM_BYTES]
        if kind == "model":
            assert parts[owner][name].digest == Model.from_bytes(content).digest
        else:
            assert parts[owner][name] == json.loads(content)


def test_client_state_keeps_every_key(release_directory):
    sql = "SELECT content FROM memory WHERE name = 'client'"
    stored = query_record(release_directory / "pi/device.db", sql)
    assert_round_trip(StateDirectory(release_directory / "pi").load_client_state(), stored)


def test_device_keeps_its_identity(release_directory):
    (release_directory / "pi/enrolment.json").unlink()
    assert StateDirectory(release_directory / "pi").resolve_identity(None, None) == (
        "pi",
        "synthetic",
    )


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("pi/site.json", lambda path: StateDirectory(path.parent).load_site()),
        ("pi/enrolment.json", lambda path: from_json(Enrolment, path.read_bytes())),
        ("fleet/site.json", load_stored_site),
        ("fleet/service.json", lambda path: ServiceStatus.load(path.parent)),
        ("fleet/home-assistant.json", HomeAssistantSettings.load),
        ("fleet/keys/registry.json", lambda path: MemberRegistry.load(path.parents[1])),
    ],
)
def test_json_file_keeps_every_key(release_directory, name, load):
    (stored,) = read_json_lines(release_directory / name)
    stored.pop("format", None)
    assert_round_trip(load(release_directory / name), stored)


def test_registry_checksum_detects_a_change(release_directory):
    path = release_directory / "fleet/keys/registry.json"
    path.write_text(path.read_text().replace('"revoked":true', '"revoked":false'))
    assert "checksum" in run_failing(
        "coordinator", "status", "--state", release_directory / "fleet"
    )


def test_phone_export_keeps_its_labels(release_directory):
    run_cli(
        "coordinator",
        "export",
        release_directory / "pi/model.tflite",
        "--target",
        "phone",
        "-o",
        release_directory / "new-export",
    )
    actual = json.loads((release_directory / "new-export/labels.json").read_text())
    assert_contains(actual, json.loads((release_directory / "phone/labels.json").read_text()))


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_board_blob_runs_on_current_firmware(release_directory):
    pytest.importorskip("tflite_micro")
    run_cli(
        "coordinator",
        "export",
        release_directory / "pi/model.tflite",
        "--target",
        "board",
        "-o",
        release_directory / "new-export",
    )
    simulate = (
        "firmware-sim",
        "run",
        release_directory / "new-export",
        "--from",
        release_directory / "walk.jsonl",
    )
    expected = [fix["x"] for fix in run_json(*simulate)]
    shutil.copy(release_directory / "board/model.bin", release_directory / "new-export")
    assert [fix["x"] for fix in run_json(*simulate)] == pytest.approx(expected, abs=0.5)


def test_secured_fleet_continues(release_directory, processes):
    (before,) = read_json_lines(release_directory / "status.json")
    fleet = ("--state", release_directory / "fleet")
    (release_directory / "fleet/home-assistant.json").unlink()  # its port is not this test's
    start_secured_broker(release_directory, processes)
    processes.start("edge-client", "run", "--no-scan", "--state", release_directory / "pi")
    options = (
        "--rounds",
        2,
        "--config",
        release_directory / "config.toml",
        "--survey",
        release_directory / "server.jsonl",
    )
    run_cli("coordinator", "serve", release_directory / "first.tflite", *fleet, *options)

    (after,) = run_json("coordinator", "status", *fleet)
    assert_contains(after["history"][:3], before["history"])
    assert [summary["outcome"] for summary in after["history"][3:]] == ["published"] * 2
    assert before["model_digest"] != after["model_digest"]
    assert read_model(release_directory / "pi/model.tflite").digest == after["model_digest"]
    downloads = [entry for entry in after["ledger"] if entry["kind"] == "snapshot"]
    assert all(entry["round"] < before["round"] for entry in downloads)
