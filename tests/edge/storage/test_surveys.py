import json
import resource
import shutil
import sqlite3
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from fedloc.errors import FedlocError
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.files.write import format_json_lines, write_survey
from fedloc.surveys.scan import Scan
from fedloc_edge.storage import scan_loading
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_edge.surveying.live import interpolate_positions
from support import build_command, run_cli, run_failing, run_json


def list_surveys():
    return [
        (entry["id"], entry["name"], entry["scans"])
        for entry in run_json("edge-client", "survey", "list")[0]
    ]


def test_survey_lifecycle(files, tmp_path, test_survey):
    for _ in range(2):
        run_cli("edge-client", "survey", "import", files / "test.csv")
    run_cli(
        "edge-client",
        "survey",
        "add",
        "--room",
        "Lab'; DROP TABLE scans; --",
        "--count",
        4,
        "--from",
        files / "survey.csv",
    )
    run_cli("edge-client", "survey", "rename", "2", "[bold]lab")
    assert list_surveys() == [(1, "test.csv", 240), (2, "[bold]lab", 4)]
    assert "[bold]lab" in run_cli("edge-client", "survey", "list").stdout
    run_cli("edge-client", "survey", "remove", "[bold]lab")
    run_cli("edge-client", "survey", "export", tmp_path / "out.csv")
    assert [(entry.wifi, entry.x, entry.floor) for entry in read_survey(tmp_path / "out.csv")] == [
        (entry.wifi, entry.x, entry.floor) for entry in test_survey
    ]


def test_export_replaces_only_its_own_scans(files, tmp_path):
    export = ("edge-client", "survey", "export", tmp_path / "out.csv")
    for name in ("test.csv", "survey.csv"):
        run_cli("edge-client", "survey", "import", files / name)
        run_cli(*export)
    full_export = (tmp_path / "out.csv").read_bytes()
    assert "would be lost" in run_failing(*export, "--survey", 1)
    assert (tmp_path / "out.csv").read_bytes() == full_export
    run_cli(*export, "--survey", 1, "--force")
    assert len(read_survey(tmp_path / "out.csv")) == 240


def test_walk_interpolates_positions(files):
    run_cli(
        "edge-client",
        "survey",
        "add",
        "--walk",
        "0,0 6,0 6,2",
        "--floor",
        1,
        "--count",
        5,
        "--from",
        files / "test.csv",
    )
    assert [(entry["x"], entry["y"]) for entry in run_json("edge-client", "survey", "export")] == [
        (0, 0),
        (2, 0),
        (4, 0),
        (6, 0),
        (6, 2),
    ]


def test_interpolation_uses_waypoint_times():
    assert interpolate_positions([(0, 0), (10, 0), (10, 10)], [0, 10, 50], [5, 30]) == [
        (5, 0),
        (10, 5),
    ]


def test_import_on_full_disk_loses_nothing(files):
    run_cli("edge-client", "survey", "import", files / "pi-0.csv")
    before = list_surveys()
    message = run_failing(
        "edge-client",
        "survey",
        "import",
        files / "survey.csv",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
    )
    assert "free space" in message
    assert list_surveys() == before


def test_newer_store_is_rejected(tmp_path):
    DeviceStore(tmp_path)
    sqlite3.connect(tmp_path / "device.db").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(FedlocError, match="Upgrade"):
        DeviceStore(tmp_path)


def test_edit_changes_labels(tmp_path):
    (tmp_path / "s.csv").write_text("x,y,floor,ap1\n10,20,1,-50\n30,0,1,-51\n30,0,2,-52\n")
    run_cli("edge-client", "survey", "import", tmp_path / "s.csv")
    edit = ("edge-client", "survey", "edit", 1)
    run_cli(*edit, "--drop", "30,0", "--on-floor", 1)
    run_cli(*edit, "--scale", 0.3048, "--shift", "-1,2", "--building", "East")
    run_cli(*edit, "--floor", "3.0", "--on-floor", 2)
    scans = run_json("edge-client", "survey", "export")
    assert [(entry["x"], entry["y"], entry["building"], entry["floor"]) for entry in scans] == [
        (2.048, 8.096, "East", 1),
        (8.144, 2, "East", 3),
    ]


@pytest.fixture
def edit(files):
    run_cli("edge-client", "survey", "import", files / "pi-0.csv")
    return ("edge-client", "survey", "edit", 1)


def test_edit_without_effect_fails(edit):
    assert "changes no scan" in run_failing(*edit, "--drop", "999,999")


def test_edit_without_options_fails(edit):
    assert "Say what to change" in run_failing(*edit)


def test_wrong_survey_is_quarantined(files, tmp_path, test_survey):
    state = ("--state", tmp_path)
    shutil.copy(files / "model.tflite", tmp_path)
    upstairs = test_survey.take(test_survey.floor == "1")
    write_survey(tmp_path / "s.csv", replace(upstairs, floor=np.full(len(upstairs), "0", object)))

    def get_status():
        return run_json("edge-client", "survey", "list", *state)[0][0]["status"]

    assert (
        "building A, floor 1"
        in run_cli("edge-client", "survey", "import", tmp_path / "s.csv", *state).stderr
    )
    assert get_status() == "held"
    run_cli("edge-client", "survey", "confirm", 1, *state)
    assert get_status() == ""
    assert (
        "3.3 times too large"
        in run_cli("edge-client", "survey", "edit", 1, "--floor", 1, "--scale", 3.28, *state).stderr
    )
    run_cli("edge-client", "survey", "edit", 1, "--scale", 1 / 3.28, *state)
    assert get_status() == ""


def test_remove_erases_scans_and_frees_space(tmp_path, survey):
    store = DeviceStore(tmp_path)
    store.add_survey("retained", "point", Scan({}), [Scan({"other": -50}, room="Lab")])
    empty_bytes = (tmp_path / "device.db").stat().st_size
    store.remove_survey(store.add_survey("removed", "import", Scan({}), survey)[0])
    content = (tmp_path / "device.db").read_bytes()
    assert len(content) == empty_bytes
    assert b"02:00:00" not in content


def test_remove_needs_no_journal_space(tmp_path, survey):
    DeviceStore(tmp_path).add_survey("removed", "import", Scan({}), survey)
    (tmp_path / "device.db-journal").symlink_to(tmp_path / "no/such/directory")
    with pytest.raises(FedlocError, match="free space"):
        DeviceStore(tmp_path).rename_survey(1, "other")
    DeviceStore(tmp_path).remove_survey(1)
    assert DeviceStore(tmp_path).list_surveys() == []


def test_export_to_full_disk_fails(files):
    run_cli("edge-client", "survey", "import", files / "test.csv")
    with open("/dev/full", "w") as full_device:
        result = subprocess.run(
            build_command("edge-client", "survey", "export"),
            stdout=full_device,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "No space left" in result.stderr


def test_export_skips_corrupt_scans(tmp_path, survey):
    DeviceStore(tmp_path).add_survey("walk", "import", Scan({}), survey)
    content = bytearray((tmp_path / "device.db").read_bytes())
    content[content.rindex(b'":-') + 3] ^= 1  # still a reading, but not the one that was stored
    page = content.index(b'{"02:', len(content) // 2) // 4096 * 4096
    content[page : page + 4096] = bytes(4096)
    (tmp_path / "device.db").write_bytes(content)
    result = run_cli("edge-client", "survey", "export", "--state", tmp_path)
    rescued, stored = (
        [repr(json.loads(line) | {"bands": None}) for line in lines]
        for lines in (result.stdout.splitlines(), format_json_lines(survey))
    )
    assert set(rescued) < set(stored)
    assert len(rescued) > len(survey) - 20
    assert f"{len(survey) - len(rescued)} scans cannot be read" in result.stderr


def test_training_sample_thins_only_large_survey(tmp_path, survey, monkeypatch):
    monkeypatch.setattr(scan_loading, "MAX_TRAINING_SCANS", 300)
    store = DeviceStore(tmp_path)
    store.add_survey("large", "import", Scan({}), survey)
    store.add_survey("small", "import", Scan({}), survey.take(np.arange(20)))
    scans, ids = store.load_training_sample(store.list_surveys())
    assert np.bincount(ids).tolist() == [0, 240, 20]
    assert set(scans.point_hashes) == set(survey.point_hashes)
