"""`where` and `history`, with similar IDs, a wrong system clock, a full disk and format 1."""

import json
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from fedloc.model.fix import Fix
from fedloc_coordinator.cli import positions
from fedloc_coordinator.device_erasure import erase_device
from fedloc_coordinator.device_lookup import NoFixesError, find_device_id
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.rounds.device_registry import DeviceRecord
from fedloc_coordinator.rounds.message_log import MessageLogEntry
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.storage.initialization import initialize_fleet
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.history import FixHistory, FixRecord
from releases import extract_archive

LAB = Fix("ok", room="Lab")
DAY_S = 86_400


@pytest.fixture
def history(tmp_path):
    CoordinatorStore(tmp_path, create=True)
    return FixHistory(tmp_path)


def add_fixes(history, device_id, ages_s=(0,)):
    history.add([FixRecord(device_id, time.time() - age_s, LAB) for age_s in ages_s])


def invoke_command(command, state_directory, *arguments):
    arguments = [*arguments, "--state", str(state_directory)]
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


def enroll_device(state_directory, device_id):
    initialize_fleet(state_directory, (), find_free_port(), None, None, None)
    FleetPki(state_directory).enroll(device_id, "device", lambda _: None)


def record_presence(state_directory, device_id):
    entry = MessageLogEntry(0, device_id, "presence", 8, 8, "")
    CoordinatorStore(state_directory).save(None, [entry], devices={device_id: DeviceRecord()})


def test_unique_loose_name_matches(history, tmp_path):
    add_fixes(history, "Pump_7")
    assert find_device_id(tmp_path, history, "pump 7") == "Pump_7"


@pytest.mark.parametrize("register", [enroll_device, record_presence])
@pytest.mark.parametrize("name", ["bed-1-12", "bed 112"])
def test_loose_match_considers_device_without_fixes(history, tmp_path, register, name):
    register(tmp_path, "bed-1-12")
    add_fixes(history, "bed-11-2")
    with pytest.raises(NoFixesError):
        find_device_id(tmp_path, history, name)


def test_repeated_erase_spares_similar_id(history, tmp_path):
    record_presence(tmp_path, "bed-1-12")
    for device_id in ("bed-1-12", "bed-11-2"):
        add_fixes(history, device_id)
    assert [erase_device(tmp_path, "bed-1-12").fix_count for _ in range(2)] == [1, 0]
    assert history.list_device_ids() == ["bed-11-2"]


def test_erase_names_exact_id(history, tmp_path):
    add_fixes(history, "cart-4")
    with pytest.raises(NoFixesError, match="exact ID: cart-4"):
        erase_device(tmp_path, "Cart 4")


def test_history_reports_gap_apart_from_fixes(history, tmp_path):
    add_fixes(history, "cart", (600, 300))
    result = invoke_command(positions.history, tmp_path, "cart", "--json", "--to", "400s")
    assert [json.loads(line)["room"] for line in result.stdout.splitlines()] == ["Lab"]
    assert result.stderr.count("Gap: no fix from") == 1


def test_history_lists_gaps(history, tmp_path):
    history.add([FixRecord("cart", time_s, LAB) for time_s in (0, 600)])
    assert invoke_command(positions.history, tmp_path, "cart", "--gaps").stdout.splitlines() == [
        "from,to",
        "1970-01-01T00:00:00+00:00,1970-01-01T00:10:00+00:00",
        "1970-01-01T00:10:00+00:00,",
    ]


def test_where_at_shows_gap(history, tmp_path):
    add_fixes(history, "cart", (7200, 0))
    assert "no later fix" in invoke_command(positions.where, tmp_path, "--at", "1h").stdout


RECORD_ONE_FIX = """
import pathlib, sys
from fedloc.model.fix import Fix
from fedloc_coordinator.tracking.history import FixHistory, FixRecord
history = FixHistory(pathlib.Path(sys.argv[1]))
history.add([FixRecord("cart", history.get_time_s(), Fix("ok", room="Ward"))])
history.run_maintenance()
"""


@pytest.mark.skipif(not shutil.which("faketime"), reason="faketime is not installed")
def test_process_with_clock_a_year_ahead_stores_true_time(history, tmp_path):
    add_fixes(history, "cart", [29 * DAY_S])
    command = ["faketime", "-f", "+365d", sys.executable, "-c", RECORD_ONE_FIX, tmp_path]
    subprocess.run(command, check=True)
    ages_s = [time.time() - fix["timestamp"] for fix in history.iterate_fixes("cart")]
    assert ages_s == pytest.approx([29 * DAY_S, 0], abs=600)


@pytest.mark.parametrize(
    ("action", "expected_counts"),
    [("erase", {"pump": 101}), ("expire", {"cart": 800, "pump": 101})],
)
@pytest.mark.parametrize("format_version", [1, 2])
def test_deletion_works_on_full_disk(format_1_directory, format_version, action, expected_counts):
    mount_point = format_1_directory / "disk"
    mount_point.mkdir()
    source_path = format_1_directory / "fixes.db" if format_version == 1 else ""
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = f"mount -t tmpfs -o size=6m none {mount_point}"
    if not shutil.which("unshare") or subprocess.run([*unshare, mount]).returncode:
        pytest.skip("cannot create a mount namespace")
    script_path = Path(__file__).with_name("full_disk.py")
    command = f"{mount}; exec {sys.executable} {script_path} {mount_point} {action} {source_path}"
    output = subprocess.check_output([*unshare, command])
    assert json.loads(output) == expected_counts


@pytest.fixture
def format_1_directory(tmp_path):
    """The state directory of release 0.2.0."""
    return extract_archive(2, tmp_path) / "fleet"


def select_rows(state_directory, sql):
    with closing(sqlite3.connect(state_directory / "fixes.db")) as database, database:
        return database.execute(sql).fetchall()


def test_migration_leaves_fixes_in_place(format_1_directory):
    query = "SELECT rootpage, fixes.* FROM sqlite_master, fixes WHERE name = 'fixes'"
    expected_rows = select_rows(format_1_directory, query)
    FixHistory(format_1_directory)
    assert select_rows(format_1_directory, "PRAGMA user_version") == [(2,)]
    assert select_rows(format_1_directory, query) == expected_rows


def test_migrated_history_accepts_fixes(format_1_directory):
    history = FixHistory(format_1_directory)
    history.add([FixRecord("pi", history.get_time_s(), LAB, "stream", 0)])
    assert history.load_latest_fixes("pi")[0]["room"] == "Lab"


def test_migrated_future_fix_does_not_hide_newer_fix(format_1_directory):
    future_ms = 1000 * (time.time() + 365 * DAY_S)
    latest_ms = "(SELECT max(time_ms) FROM fixes)"
    update = f"UPDATE fixes SET time_ms = {future_ms:.0f} WHERE time_ms = {latest_ms}"
    select_rows(format_1_directory, update)
    history = FixHistory(format_1_directory)
    for fix in (Fix("ok", room="Ward"), LAB):
        history.add([FixRecord("pi", history.get_time_s(), fix)])
    (latest_fix,) = history.load_latest_fixes("pi")
    assert latest_fix["room"] == "Lab"
