"""`edge-client doctor`: checks everything that a device needs, and gives each remedy."""

import importlib
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from fedloc.clock import is_clock_unset
from fedloc.errors import FedlocError
from fedloc.federation.topics import ANY_SITE_ROUND, Topics
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.connection import MqttConnection
from fedloc.mqtt.message import Publish
from fedloc.storage.serialization import Key
from fedloc.surveys.scanner_output.readings import ScanResult
from fedloc.terminal import to_printable
from fedloc_edge.locating.localizer import INTERPRETERS, Localizer
from fedloc_edge.scanning.errors import NotPermittedError
from fedloc_edge.scanning.source import Radio, open_radio
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_edge.survey_status import format_quarantine_message

_MIN_FREE_BYTES = 100_000_000
_BROKER_TIMEOUT_S = 3.0
Verdict = Literal["ok", "warn", "fail"]
_Outcome = tuple[Verdict, str]


@dataclass(frozen=True)
class CheckResult:
    check: Annotated[str, Key("check")]
    verdict: Annotated[Verdict, Key("verdict")]
    detail: Annotated[str, Key("detail")]


def run_checks(
    state: StateDirectory, url: str | None, allow_plain: bool, tool: str, interface: str | None
) -> list[CheckResult]:
    results, reading = _check_radio(lambda: open_radio(state.path, tool, interface))
    checks: dict[str, Callable[[], _Outcome]] = {
        "interpreter": _check_interpreter,
        "model": lambda: _check_model(state.model_path, reading),
        "clock": _check_clock,
        "broker": lambda: _check_broker(
            state.get_broker(url, allow_plain) if url or state.is_in_fleet() else None, state
        ),
        "disk": lambda: _check_disk(state.path),
        "store": lambda: _check_store(state),
    }
    for name, check in checks.items():
        try:
            results.append(CheckResult(name, *check()))
        except FedlocError as error:
            results.append(CheckResult(name, "fail", str(error)))
    return results


def _check_radio(make_scanner: Callable[[], Radio]) -> tuple[list[CheckResult], ScanResult | None]:
    try:
        scanner = make_scanner()
        reading = scanner.scan()
    except FedlocError as error:
        is_denied = isinstance(error, NotPermittedError)
        failed_check = "permission" if is_denied else "radio"
        skipped_check = "radio" if is_denied else "permission"
        skipped = [
            CheckResult(name, "warn", "Not checked, as no scan succeeded.")
            for name in (skipped_check, "bands")
        ]
        return [CheckResult(failed_check, "fail", str(error)), *skipped], None
    permission: _Outcome = "ok", "Allowed to scan."
    if scanner.tool == "nmcli":
        permission = (
            "warn",
            (
                "nmcli gives coarse RSSI values. "
                "For dBm, install iw and run as the service ('sudo edge-client setup')."
            ),
        )
    bands: _Outcome = "ok", "More than 2.4 GHz is detected."
    if reading.is_single_band:
        bands = (
            "warn",
            (
                "Only 2.4 GHz is detected, as on a Pi Zero 2. Survey with such a device too. "
                "Elsewhere, set the WiFi country."
            ),
        )
    radio = CheckResult(
        "radio", "ok", f"{scanner.tool} detects {len(reading.scan.wifi)} access points."
    )
    return [radio, CheckResult("permission", *permission), CheckResult("bands", *bands)], reading


def _check_interpreter() -> _Outcome:
    for module in INTERPRETERS:
        try:
            importlib.import_module(module)
        except ImportError:
            continue
        return "ok", module.partition(".")[0]
    if sys.version_info >= (3, 15):
        return "ok", "NumPy. No TFLite interpreter is published for Python 3.15 or later."
    if sys.maxsize < 2**32 and sys.version_info >= (3, 12):
        return "ok", "NumPy. No TFLite interpreter is published for a 32-bit Python after 3.11."
    return (
        "warn",
        "No TFLite interpreter, so fixes are made in NumPy. In the checkout: pip install '.[edge]'",
    )


def _check_model(path: Path, reading: ScanResult | None) -> _Outcome:
    if not path.exists():
        return (
            "warn",
            "None yet. Survey, and run 'edge-client train'; a fleet's coordinator sends its own. "
            f"Or copy one to {path}.",
        )
    localizer = Localizer.load(path)
    metadata = localizer.metadata
    fix = localizer.locate(reading.scan.wifi) if reading else None
    detail = (
        f"Version {metadata.version} of {metadata.site_id}, with {len(metadata.schema.aps)} APs."
    )
    if fix and fix.status != "ok":
        return "warn", f"{detail} Here, {fix.reason}; survey this area."
    return "ok", f"{detail} Here: {fix}" if fix else detail


def _check_clock() -> _Outcome:
    now = datetime.now(UTC).isoformat(" ", "minutes")
    if is_clock_unset():
        return (
            "warn",
            (
                f"{now} is before this release of fedloc. Scans get wrong dates. Try: "
                "timedatectl set-ntp true"
            ),
        )
    return "ok", now


def _check_broker(broker: Broker | None, state: StateDirectory) -> _Outcome:
    if broker is None:
        return "ok", "This device is in no fleet, and needs none."
    enrolment = state.load_enrolment()
    expiry_warning = enrolment.get_expiry_warning() if enrolment else ""
    deadline_s = time.monotonic() + _BROKER_TIMEOUT_S
    with MqttConnection(
        broker, [Topics(enrolment.site_id).round if enrolment else ANY_SITE_ROUND], quiet=True
    ) as connection:
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            if isinstance(event := connection.receive(remaining_s), Publish):
                return (
                    ("warn", expiry_warning)
                    if expiry_warning
                    else ("ok", f"{broker} has site {event.topic.split('/')[1]}.")
                )
        if connection.is_connected:
            return (
                "warn",
                (
                    f"{broker} answers, but no coordinator has announced itself. "
                    f"Start 'coordinator serve'. {expiry_warning}"
                ),
            )
        if enrolment and enrolment.is_expired():
            return "fail", expiry_warning
        return "fail", connection.error_message


def _check_store(state: StateDirectory) -> _Outcome:
    state.store.check_integrity()
    surveys = state.store.list_surveys()
    for survey in surveys:
        if reason := survey.status.quarantine_reason:
            return "warn", to_printable(format_quarantine_message(survey.id, reason))
    return "ok", f"{len(surveys)} surveys, with {sum(info.scan_count for info in surveys):,} scans."


def _check_disk(directory: Path) -> _Outcome:
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < _MIN_FREE_BYTES:
        return "fail", f"Only {free_bytes // 10**6} MB is free for {directory}. Free some space."
    return "ok", f"{free_bytes / 1e9:.1f} GB free for {directory}."


def format_results(results: list[CheckResult]) -> str:
    return "\n".join(f"{result.verdict:5}{result.check:13}{result.detail}" for result in results)
