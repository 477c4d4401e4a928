"""The service outlives a full disk and an invalid site, and reports them and its own hangs."""

import shutil
import subprocess
from pathlib import Path
from signal import SIGCONT, SIGSTOP
from types import SimpleNamespace

import pytest

from browser import LAPTOP, launch_chromium
from fedloc.surveys.site import load_stored_site
from fedloc_coordinator.monitoring.status import read_status
from fedloc_coordinator.service import status_reporter
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.service.site_source import SiteSource
from fedloc_coordinator.service.status_reporter import StatusReporter
from fedloc_coordinator.storage import status_socket
from fedloc_coordinator.storage.service_status import ServiceStatus
from support import build_command, run_cli, run_failing, wait_until


def read_alert_kinds(state_directory):
    return {alert.kind for alert in read_status(state_directory).alerts}


@pytest.fixture
def start_service(processes, broker):
    def start(state_directory, *options):
        service = processes.start(
            "coordinator", "serve", "--state", state_directory, "--broker", broker, *options
        )
        wait_until((state_directory / "service.json").exists)
        return service

    return start


@pytest.fixture
def small_disk(processes, tmp_path):
    """A 4 MB tmpfs. `command_prefix` runs a command in its mount namespace."""
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = f"mount -t tmpfs -o size=4m none {mount_point}"
    if not shutil.which("unshare") or subprocess.run([*unshare, mount]).returncode:
        pytest.skip("cannot create a mount namespace")
    holder = processes.spawn([*unshare, f"{mount}; echo mounted; exec sleep 600"])
    wait_until(lambda: "mounted" in holder.output)
    pid = holder.popen.pid
    return SimpleNamespace(
        mount_point=mount_point,
        command_prefix=[
            "nsenter",
            f"--target={pid}",
            "--user",
            "--mount",
            "--preserve-credentials",
        ],
        outside_path=Path(f"/proc/{pid}/root{mount_point}"),
    )


def test_service_outlives_full_disk(processes, small_disk):
    state_option = ("--state", small_disk.mount_point / "c")
    port = find_free_port()

    def read_status_text():
        command = [
            *small_disk.command_prefix,
            *build_command("coordinator", "status", *state_option),
        ]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    state_directory = small_disk.outside_path / "c"
    state_directory.mkdir()
    (state_directory / "fixes.db").touch()  # a valid history would free its reserved space
    processes.start_mosquitto(port)
    serve = build_command(
        "coordinator", "serve", *state_option, "--broker", f"mqtt://127.0.0.1:{port}"
    )
    service = processes.spawn([*small_disk.command_prefix, *serve])
    wait_until((state_directory / "service.json").exists)
    filler_path = small_disk.outside_path / "filler"
    with pytest.raises(OSError, match="No space"):
        filler_path.write_bytes(bytes(4 * 2**20))

    # An invalid site raises an alert, which cannot be saved.
    (state_directory / "site.toml").mkdir()
    wait_until(lambda: "service.json: No space left" in read_status_text())

    # A restart has to save a checkpoint.
    service.kill()
    service.start()
    wait_until(lambda: "Rounds are paused" in service.output)
    assert "Rounds are paused" in read_status_text()

    filler_path.unlink()
    wait_until(lambda: ServiceStatus.load(state_directory).site_error_message)
    wait_until(lambda: "Rounds are paused" not in read_status_text())
    assert service.popen.poll() is None


def test_invalid_site_falls_back_with_alert(start_service, tmp_path):
    state_directory = tmp_path / "c"
    state_directory.mkdir()
    site_path = state_directory / "site.toml"
    site_path.write_text('name = "Clinic"')
    start_service(state_directory).kill()
    site_path.write_text('nmae = "Hospital"')
    (state_directory / "service.json").unlink()
    start_service(state_directory)
    assert read_alert_kinds(state_directory) == {"site_invalid"}
    assert load_stored_site(state_directory / "site.json").name == "Clinic"
    site_path.write_text('name = "Hospital"')
    wait_until(lambda: not read_alert_kinds(state_directory))


def test_first_start_rejects_invalid_site(tmp_path):
    (tmp_path / "site.toml").write_text('nmae = "Clinic"')
    assert "nmae" in run_failing("coordinator", "serve", "--state", tmp_path)


def test_missing_plan_is_retried(tmp_path, monkeypatch):
    monkeypatch.setattr("fedloc_coordinator.service.site_source._RETRY_INTERVAL_S", 0)
    site_text = '[[floors]]\nfloor = 1\nplan = {image = "plan.svg", width_m = 9}'
    (tmp_path / "site.toml").write_text(site_text)
    site_source = SiteSource(tmp_path, None)
    site_source.needs_reload()
    assert site_source.reload() is None
    (tmp_path / "plan.svg").write_text("<svg/>")
    assert site_source.needs_reload()


def test_stopped_process_raises_alert(start_service, tmp_path, monkeypatch):
    state_directory = tmp_path / "c"
    service = start_service(state_directory)
    service.popen.send_signal(SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(status_socket, "RESPONSE_TIMEOUT_S", 0.2)
        wait_until(lambda: read_alert_kinds(state_directory) == {"coordinator_hung"})
    service.popen.send_signal(SIGCONT)
    assert not read_alert_kinds(state_directory)


def test_stopped_process_raises_console_alert(start_service, tmp_path):
    service = start_service(tmp_path / "c", "--console", 0)
    link = run_cli("coordinator", "console", "--state", tmp_path / "c").stdout.strip()
    with launch_chromium() as browser:
        browser.open(link, LAPTOP)
        browser.wait_for_text("#alerts", "All is well")
        browser.execute_script(
            "const timeout = AbortSignal.timeout.bind(AbortSignal);"
            "AbortSignal.timeout = () => timeout(500);"
        )
        service.popen.send_signal(SIGSTOP)
        browser.wait_for_text("#alerts", "not responding")


@pytest.fixture
def clock(monkeypatch):
    fake = SimpleNamespace(now_s=0.0, monotonic=lambda: fake.now_s, time=lambda: fake.now_s)
    monkeypatch.setattr(status_reporter, "time", fake)
    return fake


@pytest.fixture
def reporter(clock, tmp_path):
    connection = SimpleNamespace(is_connected=True)
    recorder = SimpleNamespace(error_message="")
    return StatusReporter(tmp_path, connection, recorder, None, SiteSource(tmp_path, None))


def test_stalled_event_loop_is_hung(reporter, clock):
    clock.now_s = 61
    assert reporter.get_status().is_hung
    reporter.refresh()
    assert not reporter.get_status().is_hung


@pytest.mark.parametrize(("elapsed_s", "expected_ids"), [(61, ["pi"]), (91, [])])
def test_forgery_expires(reporter, clock, elapsed_s, expected_ids):
    reporter.record_forgery("pi", "it is a replay")
    clock.now_s = elapsed_s
    reporter.refresh()
    assert list(reporter.get_status().forgeries) == expected_ids
