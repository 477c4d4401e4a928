"""There is no radio here. Fake tools simulate successful and failed scans."""

import json
import os
import resource
import shutil
import signal
import subprocess

import pytest

from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_edge.scanning import scanner
from fedloc_edge.scanning.errors import ScanError
from fedloc_edge.scanning.scanner import Scanner
from support import (
    build_command,
    build_resource_limiter,
    run_cli,
    run_failing,
    run_json,
    wait_until,
)

DEV = "phy#0\\n\\tInterface ap0\\n\\t\\ttype AP\\n\\tInterface wlx00c0ca\\n\\t\\ttype managed\\n"
BSS = (
    "BSS 02:00:00:00:0{}:00(on wlx00c0ca)\\n\\tfreq: 2412.0\\n\\tsignal: -{}.00 dBm\\n"
    "\\tlast seen: {} ms ago\\n"
)
GOOD = f"printf '{BSS.format(1, 50, 20)}{BSS.format(2, 60, 29000)}'"
BUSY = "echo 'command failed: Device or resource busy (-16)' >&2; exit 240"
DENIED = "echo 'command failed: Operation not permitted (-1)' >&2; exit 255"


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Installs a fake tool. Every other tool fails, so that no real one is ever run."""

    def install(name, script):
        finder = f"[ $# = 1 ] && printf '{DEV}' && exit\n" if name == "iw" else ""
        path = tmp_path / "bin" / name
        path.write_text(
            f'#!/bin/sh\n{finder}echo "$LC_ALL $*" >> "$0.calls"\nn=$(wc -l < "$0.calls")\n'
            f"{script}\n"
        )
        path.chmod(0o755)
        return path.with_suffix(".calls")

    (tmp_path / "bin").mkdir()
    for name in ("iw", "nmcli", "iwlist"):
        install(name, "echo absent >&2; exit 1")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(scanner, "RETRY_DELAYS_S", (0, 0, 0))
    monkeypatch.setattr(scanner, "NMCLI_INTERVAL_S", 0)
    return install


def test_iw_rescans_and_drops_stale_entries(tool):
    calls = tool("iw", GOOD)
    assert run_json("edge-client", "scan")[0]["wifi"] == {"02:00:00:00:01:00": -50}
    assert calls.read_text() == "C dev wlx00c0ca scan flush\n"


def test_busy_radio_retries_are_bounded(tool):
    calls = tool("iw", f"[ $n -lt 7 ] && {{ {BUSY}; }}\n{GOOD}")
    radio = Scanner()
    with pytest.raises(ScanError, match="busy"):
        radio.scan()
    assert len(calls.read_text().splitlines()) == 4
    assert radio.scan().is_single_band


def test_hanging_tool_times_out(tool, monkeypatch):
    tool("iw", "sleep 600")
    monkeypatch.setattr(scanner, "TIMEOUT_S", 1.0)
    with pytest.raises(ScanError, match="did not finish"):
        Scanner().scan()


def test_permission_error_names_remedy(tool):
    tool("iw", DENIED)
    assert "CAP_NET_ADMIN" in run_failing("edge-client", "scan")


def test_doctor_reports_missing_permission(tool):
    tool("iw", DENIED)
    verdicts = {
        result["check"]: result["verdict"]
        for result in json.loads(
            run_cli(
                "edge-client",
                "doctor",
                "--json",
                "--broker",
                f"mqtt://127.0.0.1:{find_free_port()}",
                ok=False,
            ).stdout
        )
    }
    assert verdicts == {
        "permission": "fail",
        "radio": "warn",
        "bands": "warn",
        "interpreter": "ok",
        "model": "warn",
        "clock": "ok",
        "broker": "fail",
        "disk": "ok",
        "store": "ok",
    }


def test_nmcli_is_fallback_without_permission(tool):
    tool("iw", DENIED)
    calls = tool("nmcli", r"printf '%s\n' 'no:x:02\:00\:00\:00\:01\:00:Infra:36:5180 MHz:50'")
    assert Scanner().scan().scan.wifi == {"02:00:00:00:01:00": -70}
    assert "--rescan yes" in calls.read_text()


@pytest.mark.parametrize("script", ["echo lorem ipsum", "true", r"printf '\377\376\000'"])
def test_failed_scan_is_not_stored(tool, script):
    tool("iw", script)
    run_failing("edge-client", "survey", "add", "--room", "Lab")
    assert run_json("edge-client", "survey", "list") == [[]]


NM_LIST = (
    r"printf '%s\n' 'no:x:02\:00\:00\:00\:01\:00:Infra:1:2412 MHz:50' "
    r"'yes:y:02\:00\:00\:00\:02\:00:Infra:1:2412 MHz:'$((70 + n))"
)


def test_nmcli_cache_is_not_stored(tool):
    rejection = "Error: org.freedesktop.NetworkManager.wifi.scan request failed: not authorized."
    tool("nmcli", f'[ "$3" = rescan ] && {{ echo {rejection} >&2; exit 1; }}\n{NM_LIST}')
    assert "CAP_NET_ADMIN" in run_failing("edge-client", "survey", "add", "--room", "Lab")
    assert run_json("edge-client", "survey", "list") == [[]]


def test_connected_ap_uses_kernel_rssi(tool, monkeypatch):
    tool("nmcli", NM_LIST)
    rssi_values = iter([-47, -49, 0])
    monkeypatch.setattr(scanner, "read_link_dbm", lambda: next(rssi_values))
    radio = Scanner()
    readings = [radio.scan() for _ in range(3)]
    assert [reading.scan.wifi.get("02:00:00:00:02:00") for reading in readings] == [-47, -49, None]
    assert [reading.is_repeated for reading in readings] == [False, True, True]


def test_scan_needs_no_disk_space(tool):
    tool("iw", GOOD)
    assert run_json(
        "edge-client", "scan", preexec_fn=build_resource_limiter(resource.RLIMIT_FSIZE, 40)
    )[0]["wifi"]


def test_termux_error_is_reported(tool):
    tool(
        "termux-wifi-scaninfo",
        """echo '{"API_ERROR": "Location needs to be enabled on the device"}'""",
    )
    assert "Location needs" in run_failing("edge-client", "scan")


def test_termux_repeat_is_detected(tool):
    tool(
        "termux-wifi-scaninfo",
        """echo '[{"bssid": "02:00:00:00:01:00", "rssi": -50, "ssid": "x", "timestamp": 9}]'""",
    )
    radio = Scanner()
    assert [radio.scan().is_repeated for _ in range(2)] == [False, True]


def test_android_scan_age_uses_timestamp(tool, monkeypatch):
    monkeypatch.setenv("ANDROID_ROOT", "/system")
    monkeypatch.setattr(scanner.time, "clock_gettime", lambda clock: 100.0)
    entry = '{"bssid": "02:00:00:00:01:00", "rssi": -50, "timestamp": 40000000}'
    tool("termux-wifi-scaninfo", f"echo '[{entry}]'")
    assert Scanner().scan().age_s == 60


def test_empty_scan_does_not_select_tool(tool):
    tool("iw", f"[ $n = 1 ] && {{ echo 'Network is down' >&2; exit 156; }}\n{GOOD}")
    tool("nmcli", "true")
    radio = Scanner()
    with pytest.raises(ScanError, match="no access point"):
        radio.scan()
    assert len(radio.scan().scan.wifi) == 1
    assert radio.tool == "iw"


def test_live_survey_skips_repeated_scans(tool):
    tool("iw", f"printf '{BSS.format(1, '%d', 20)}' $((50 + n * 2 / 3))")
    run_cli(
        "edge-client", "survey", "add", "--x", "1,5", "--y", "-2", "--floor", "G", "--count", "3"
    )
    scans = run_json("edge-client", "survey", "export")
    assert [(scan["x"], scan["y"], scan["floor"], *scan["wifi"].values()) for scan in scans] == [
        (1.5, -2, "G", -n) for n in (50, 51, 52)
    ]


def test_interrupted_walk_stores_completed_legs(tool, processes):
    calls = tool("iw", f"sleep 0.05; printf '{BSS.format(1, '%d', 20)}' $((40 + n % 50))")
    walk = processes.spawn(
        build_command("edge-client", "survey", "add", "--walk", "0,0 9,0 9,9"),
        stdin=subprocess.PIPE,
    )
    for scans in (5, 10):
        os.write(walk.popen.stdin.fileno(), b"\n")
        wait_until(lambda n=scans: calls.exists() and len(calls.read_text().splitlines()) > n)
    walk.popen.send_signal(signal.SIGHUP)
    walk.finish()
    stored = run_json("edge-client", "survey", "export")
    assert len(stored) >= 4
    assert all(0 <= scan["x"] <= 9 and scan["y"] == 0 for scan in stored)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_unit_passes_systemd_analyze(tmp_path, processes):
    unit = run_cli("edge-client", "unit").stdout
    (tmp_path / "fedloc-edge.service").write_text(unit)
    verify = processes.spawn(["systemd-analyze", "verify", str(tmp_path / "fedloc-edge.service")])
    verify.finish()
    assert "fedloc-edge" not in verify.output
    assert "\nCapabilityBoundingSet=CAP_NET_ADMIN\n" in unit
