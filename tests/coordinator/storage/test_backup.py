"""Backing up a secured fleet, and restoring it with another broker."""

import subprocess
import time

import pytest

from fedloc.errors import CorruptionError
from fedloc.federation.enrolment import Enrolment
from fedloc.model.fix import Fix
from fedloc.surveys.site import load_site
from fedloc_coordinator.service.site_source import SiteSource
from fedloc_coordinator.storage.backup import write_backup
from fedloc_coordinator.storage.settings import resolve_settings
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.history import FixHistory, FixRecord
from fedloc_export.model_file import read_model
from secured_fleet import SecuredFleet, can_connect
from support import run_cli, run_failing, run_json, wait_until


def test_backup_does_not_overwrite_other_file(tmp_path):
    run_cli("coordinator", "init", "--state", tmp_path / "c")
    output_path = tmp_path / "survey.csv"
    output_path.write_text("x,y\n")
    stderr = run_failing("coordinator", "backup", "--state", tmp_path / "c", "-o", output_path)
    assert "would be lost" in stderr


def test_restored_backup_resumes_on_new_broker(processes, files, tmp_path):
    def run_rounds(round_count):
        """Return the number of the last round, after checking that the device has its model."""
        run_cli(
            "coordinator",
            "serve",
            files / "seed.tflite",
            *fleet.state_option,
            "--rounds",
            round_count,
        )
        (status,) = run_json("coordinator", "status", *fleet.state_option)
        assert read_model(tmp_path / "a/model.tflite").digest == status["model_digest"]
        return status["round"]

    fleet = SecuredFleet(processes, tmp_path)
    fleet.join_device("a")
    run_cli("edge-client", "survey", "import", files / "pi-0.csv", "--state", tmp_path / "a")
    device = fleet.start_device("a")
    run_rounds(1)
    archive_path = tmp_path / "backup.tar.gz"
    run_cli("coordinator", "backup", *fleet.state_option, "-o", archive_path)

    # The device keeps working with its old credential after a renewal.
    old_credential = Enrolment.load(tmp_path / "a.fedloc").credential
    renewed_broker = fleet.join_device("a", "--renew", directory_name="renewed")
    assert Enrolment.load(tmp_path / "a.fedloc").credential != old_credential
    assert can_connect(renewed_broker)
    assert run_rounds(3) == 4

    device.kill()
    fleet.mosquitto.kill()
    fleet.state_directory = tmp_path / "restored"
    fleet.state_directory.mkdir(0o700)
    subprocess.run(["tar", "-xf", archive_path, "-C", fleet.state_directory], check=True)
    fleet.start_broker()
    fleet.start_device("a", "--broker", f"mqtts://localhost:{fleet.port}")
    assert run_rounds(1) == 2


@pytest.fixture
def state_directory(tmp_path):
    CoordinatorStore(tmp_path / "c", create=True)
    return tmp_path / "c"


def restore_backup(state_directory, *options):
    """Back `state_directory` up, and return a new directory with the extracted archive."""
    archive_path = state_directory.parent / "backup.tar.gz"
    run_cli("coordinator", "backup", "--state", state_directory, "-o", archive_path, *options)
    restored_directory = state_directory.parent / "restored"
    restored_directory.mkdir()
    subprocess.run(["tar", "-xf", archive_path, "-C", restored_directory], check=True)
    return restored_directory


def write_site_with_plan(directory, image="plan.svg"):
    (directory / image).parent.mkdir(parents=True, exist_ok=True)
    (directory / image).write_text("<svg/>")
    (directory / "site.toml").write_text(
        f'# The east wing\n[[floors]]\nfloor = 1\nplan = {{image = "{image}", width_m = 9}}\n'
    )
    return load_site(directory / "site.toml")


def test_backup_includes_open_history(state_directory):
    history = FixHistory(state_directory)
    with history.keep_open():  # so that the fix is only in the WAL
        history.add([FixRecord("pump", time.time(), Fix("ok", room="Ward"))])
        restored_directory = restore_backup(state_directory)
    (fix,) = FixHistory(restored_directory).load_latest_fixes()
    assert fix["room"] == "Ward"


def test_restored_databases_are_private(state_directory):
    FixHistory(state_directory)
    paths = restore_backup(state_directory).glob("*.db")
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o600, 0o600]


def test_history_can_be_omitted(state_directory):
    FixHistory(state_directory)
    assert not (restore_backup(state_directory, "--no-history") / "fixes.db").exists()


def test_corrupt_history_is_not_archived(state_directory, tmp_path):
    (state_directory / "fixes.db").write_bytes(b"x" * 4096)
    with pytest.raises(CorruptionError):
        write_backup(state_directory, tmp_path / "backup.tar.gz")
    assert list(tmp_path.iterdir()) == [state_directory]


def test_backup_includes_settings(state_directory):
    (state_directory / "settings.toml").write_text("[history]\ndays = 365")
    assert resolve_settings(restore_backup(state_directory), None, None).config.history.days == 365


@pytest.mark.parametrize("image", ["plan.svg", "drawings/plan.svg", "../plan.svg"])
def test_backup_includes_plans(state_directory, image):
    expected = write_site_with_plan(state_directory, image)
    restored_directory = restore_backup(state_directory)
    (state_directory / image).unlink()
    assert load_site(restored_directory / "site.toml") == expected


def test_backup_includes_external_site(processes, broker, state_directory, tmp_path):
    site_directory = tmp_path / "elsewhere"
    expected = write_site_with_plan(site_directory)
    options = ("--state", state_directory, "--broker", broker, "--site", "site.toml")
    processes.start("coordinator", "serve", *options, cwd=site_directory)
    wait_until((state_directory / "service.json").exists)
    assert load_site(restore_backup(state_directory) / "site.toml") == expected


def test_backup_preserves_site_comments(state_directory):
    write_site_with_plan(state_directory, "../plan.svg")
    assert "# The east wing" in (restore_backup(state_directory) / "site.toml").read_text()


def test_backup_replaces_invalid_site(state_directory):
    expected = write_site_with_plan(state_directory)
    SiteSource(state_directory, None).load()
    (state_directory / "site.toml").write_text("name = ")
    restored_directory = restore_backup(state_directory)
    assert load_site(restored_directory / "site.toml") == expected
    assert (restored_directory / "site.invalid.toml").read_text() == "name = "
