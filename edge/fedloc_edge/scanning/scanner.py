"""Live scans, through whichever WiFi tool the system has. Nothing here ever calls sudo."""

import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedloc.errors import InvalidDataError
from fedloc.surveys.scanner_output.parsers import (
    ApObservation,
    parse_iw,
    parse_iwlist,
    parse_nmcli,
    parse_termux,
)
from fedloc.surveys.scanner_output.readings import ScanResult, build_reading
from fedloc_edge.scanning.errors import NotPermittedError, ScanError, UnusableToolError
from fedloc_edge.scanning.process import OutputLimitError, run_tool

log = logging.getLogger(__name__)

TOOLS = ("termux-wifi-scaninfo", "iw", "nmcli", "iwlist")
"""In order of preference. nmcli needs no privilege, but only gives percent."""
TIMEOUT_S = 20.0
NMCLI_INTERVAL_S = 8.0
RETRY_DELAYS_S = (0.5, 1.0, 2.0, 4.0)
_NMCLI_FORMAT = (
    "--terse",
    "--escape",
    "yes",
    "--fields",
    "active,ssid,bssid,mode,chan,freq,signal",
)
_CAP_NET_ADMIN = 1 << 12
_BUSY_PATTERN = re.compile(
    r"resource busy|temporarily unavailable|scan aborted|not allowed while|immediately following",
    re.I,
)
_DENIED_PATTERN = re.compile(
    r"not permitted|permission denied|not authorized|insufficient privileges", re.I
)


class _BusyError(ScanError):
    pass


def _build_permission_error(program: str) -> NotPermittedError:
    return NotPermittedError(
        "Scanning needs CAP_NET_ADMIN. Run 'sudo edge-client setup', whose service has it, "
        f"or grant it with: sudo setcap cap_net_admin+ep {program}"
    )


def _is_same_scan(
    current: ScanResult, previous: ScanResult, observations: Sequence[ApObservation]
) -> bool:
    """Compare the RSSIs, except that of the connected AP, which changes even in a cached list."""
    connected_aps = [entry.ap for entry in observations if entry.is_connected]
    masked = dict.fromkeys(connected_aps if len(observations) > 1 else (), 0)
    return {**current.scan.wifi, **masked} == {**previous.scan.wifi, **masked}


class Scanner:
    def __init__(self, tool: str = "auto", interface: str | None = None) -> None:
        if interface and not re.fullmatch(r"[^\s/-][^\s/]{0,14}", interface):
            raise ScanError(f"{interface!r} is not an interface name. 'iw dev' lists them.")
        # A normal user's PATH on Debian lacks the sbin directories, where iw and iwlist live.
        path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
        tool_names = [name for name in TOOLS if tool == "auto" or name.split("-")[0] == tool]
        self._programs = {
            name: program for name in tool_names if (program := shutil.which(name, path=path))
        }
        if not self._programs:
            raise ScanError(
                f"No WiFi tool found ({', '.join(tool_names)}). Install one (sudo apt install iw), "
                "or replay a file with --from."
            )
        self._interface = interface
        self._last_reading: ScanResult | None = None
        self._last_fresh_s = 0.0
        self._nmcli_due_s = 0.0
        self.tool: str | None = None

    def scan(self) -> ScanResult:
        observations = self._scan_with_any_tool()
        reading = build_reading(observations, time.time(), drop_stale=True)
        if not reading.scan.wifi:
            raise ScanError(f"{self.tool} found no access point that may be used.")
        if self._last_reading and _is_same_scan(reading, self._last_reading, observations):
            return replace(
                reading,
                is_repeated=True,
                age_s=self._last_reading.age_s + time.monotonic() - self._last_fresh_s,
            )
        self._last_reading = reading
        self._last_fresh_s = time.monotonic()
        return reading

    def _scan_with_any_tool(self) -> list[ApObservation]:
        """Stay with the first tool that works: the tools' RSSI values differ slightly."""
        failures = []
        for tool in [self.tool] if self.tool else self._programs:
            try:
                observations = self._scan_with_retry(tool)
            except UnusableToolError as error:
                failures.append(error)
                self.tool = None
                continue
            if not observations:
                raise ScanError(
                    f"{tool} found no access point. Is WiFi on? Try: rfkill unblock wifi"
                )
            if failures:
                log.info("Scanning with %s. %s", tool, failures[0])
            self.tool = tool
            return observations
        raise next(
            (failure for failure in failures if isinstance(failure, NotPermittedError)), failures[0]
        )

    def _scan_with_retry(self, tool: str) -> list[ApObservation]:
        for delay_s in RETRY_DELAYS_S:
            try:
                return self._scan_once(tool)
            except _BusyError:
                time.sleep(delay_s)
        return self._scan_once(tool)

    def _scan_once(self, tool: str) -> list[ApObservation]:
        arguments = self._prepare_scan(tool)
        parse = _get_parser(tool)
        stdout, stderr = self._run_tool(tool, arguments)
        try:
            observations = parse(stdout)
        except InvalidDataError as error:
            raise ScanError(f"{tool} failed: {error}.") from error
        if not observations and _BUSY_PATTERN.search(stdout + stderr):
            raise _BusyError(
                f"The radio stayed busy ({tool}). Another program may be scanning; try again."
            )
        text = (stdout + stderr).strip()
        if not observations and text not in ("", "[]") and "No scan results" not in text:
            raise UnusableToolError(
                f"{tool} gave no scan: {_quote_first_line(text)}. Run 'edge-client doctor'."
            )
        return observations

    def _prepare_scan(self, tool: str) -> list[str]:
        """Check that `tool` can scan now, and return its arguments."""
        if tool == "iw":
            return ["dev", self._find_interface(tool), "scan", "flush"]
        if tool == "iwlist":
            if not _can_trigger_scans(self._programs[tool]):
                # Without the privilege, iwlist silently prints the results of an earlier scan.
                raise _build_permission_error(self._programs[tool])
            return [self._interface, "scanning"] if self._interface else ["scanning"]
        if tool == "nmcli":
            interface_arguments = ["ifname", self._interface] if self._interface else []
            self._prepare_nmcli(interface_arguments)
            return [
                *_NMCLI_FORMAT,
                "device",
                "wifi",
                "list",
                "--rescan",
                "yes",
                *interface_arguments,
            ]
        return []

    def _prepare_nmcli(self, interface_arguments: list[str]) -> None:
        """Check the permission to rescan, and wait for NetworkManager's rate limit.

        Without the permission, as over SSH, `wifi list` silently prints its cache, whereas
        `wifi rescan` fails. While connected, NetworkManager scans at most once in 8 s.
        """
        if self.tool is None:
            self._run_tool("nmcli", ["device", "wifi", "rescan", *interface_arguments])
        time.sleep(max(self._nmcli_due_s - time.monotonic(), 0))
        self._nmcli_due_s = time.monotonic() + NMCLI_INTERVAL_S

    def _find_interface(self, tool: str) -> str:
        if self._interface:
            return self._interface
        stdout, _ = self._run_tool(tool, ["dev"])
        _, *blocks = re.split(r"^\s*Interface ", stdout, flags=re.MULTILINE)
        managed = [block for block in blocks if re.search(r"^\s*type managed", block, re.MULTILINE)]
        stations = managed or blocks
        if not stations or not stations[0].split():
            raise UnusableToolError(
                "No WiFi interface found. Check 'rfkill list', or name one with --interface."
            )
        return str(stations[0].split()[0])

    def _run_tool(self, tool: str, arguments: list[str]) -> tuple[str, str]:
        program = self._programs[tool]
        try:
            exit_code, stdout, stderr = run_tool([program, *arguments], TIMEOUT_S)
        except OutputLimitError as error:
            raise ScanError(f"{tool} {error}. Choose another tool with --scanner.") from None
        except TimeoutError:
            raise ScanError(
                f"{tool} did not finish its scan. The radio may be stuck; try again, or reboot."
            ) from None
        except OSError as error:
            raise UnusableToolError(f"Cannot run {program}: {error.strerror}.") from error
        if exit_code == 0:
            return stdout, stderr
        if _BUSY_PATTERN.search(stderr):
            return "", stderr
        if _DENIED_PATTERN.search(stderr):
            raise _build_permission_error(program if tool != "nmcli" else "/usr/sbin/iw")
        raise UnusableToolError(
            f"{tool} failed: {_quote_first_line(stderr or stdout)}. Run 'edge-client doctor'."
        )


def _get_parser(tool: str) -> Callable[[str], list[ApObservation]]:
    parsers = {"iw": parse_iw, "iwlist": parse_iwlist, "nmcli": _parse_live_nmcli}
    return parsers.get(tool) or partial(parse_termux, now_s=_read_android_uptime_s())


def _parse_live_nmcli(text: str) -> list[ApObservation]:
    """Between scans, NetworkManager rates the connected AP on another scale, and does not say
    which one it has used. The kernel knows that link's RSSI in dBm."""
    return [
        replace(entry, rssi_dbm=read_link_dbm() or None) if entry.is_connected else entry
        for entry in parse_nmcli(text)
    ]


def _read_android_uptime_s() -> float | None:
    """Read the clock of Termux's timestamps. Termux returns Android's last scan, however old."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) if "ANDROID_ROOT" in os.environ else None


def _quote_first_line(text: str) -> str:
    return repr(text.strip().split("\n")[0][:100])


def _can_trigger_scans(program: str) -> bool:
    try:
        ambient = re.search(
            r"^CapAmb:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE
        )
        is_granted = bool(ambient and int(ambient[1], 16) & _CAP_NET_ADMIN)
        return is_granted or os.geteuid() == 0 or "security.capability" in os.listxattr(program)
    except OSError:
        return False


def read_link_dbm() -> int:
    """Return the RSSI of this device's WiFi link, or 0 if it has none."""
    try:
        table = Path("/proc/net/wireless").read_text()
    except OSError:
        return 0
    rssi_values = [
        int(rssi_dbm)
        for rssi_dbm in re.findall(r"^\s*\S+:\s+\w+\s+\d+\.?\s+(-\d+)", table, re.MULTILINE)
    ]
    return max((rssi_dbm for rssi_dbm in rssi_values if rssi_dbm > -120), default=0)
