"""Labelling live scans: at a point, in a room or along a walk."""

import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.surveys.files.fields import parse_scan
from fedloc.surveys.scan import Scan
from fedloc.surveys.scanner_output.readings import ScanResult
from fedloc.surveys.site import Point
from fedloc_edge.scanning.errors import ScanError
from fedloc_edge.scanning.source import ScanSource
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_export.metadata_file import read_metadata

log = logging.getLogger(__name__)

_MAX_SCAN_COUNT = 1000
_MAX_DURATION_S = 3600
_MAX_CONSECUTIVE_FAILURES = 3
_MAX_CACHED_S = 150.0
"""Android allows four scans in two minutes, and repeats itself in between."""
_MAX_AGE_S = 20.0
_NO_SCAN_MESSAGE = (
    "No fresh scan was taken, so nothing is stored. Allow more time, or run 'edge-client doctor'."
)


def label_reading(reading: ScanResult, reference_point: Scan) -> Scan:
    return replace(
        reference_point,
        wifi=reading.scan.wifi,
        time_s=reading.scan.time_s,
        bands=reading.scan.bands,
    )


def is_fresh(reading: ScanResult) -> bool:
    return bool(reading.scan.wifi) and not reading.is_repeated and reading.age_s <= _MAX_AGE_S


def iter_fresh_readings(
    source: ScanSource, count: int | None, duration_s: float | None
) -> Iterator[ScanResult]:
    """Yield up to `count` readings within `duration_s`. Skip failed, cached and empty scans."""
    started_s = time.monotonic()
    last_fresh_s = started_s
    scan_count = 0
    failure_count = 0
    while scan_count < (count or _MAX_SCAN_COUNT) and time.monotonic() - started_s < (
        duration_s or _MAX_DURATION_S
    ):
        try:
            reading = source.read_next()
        except StopIteration:
            return
        except ScanError:
            failure_count += 1
            if failure_count >= _MAX_CONSECUTIVE_FAILURES or not scan_count:
                raise
            continue
        failure_count = 0
        if is_fresh(reading):
            scan_count += 1
            last_fresh_s = time.monotonic()
            yield reading
        elif source.is_live:
            if time.monotonic() - last_fresh_s > _MAX_CACHED_S:
                raise ScanError("The radio only repeats an old scan. Run 'edge-client doctor'.")
            log.info("The radio repeated an old scan; waiting for a new one.")
            time.sleep(2)


def interpolate_positions(
    waypoints: Sequence[Point], reached_s: Sequence[float] | None, taken_s: Sequence[float]
) -> list[Point]:
    """Return the position at each time in `taken_s`, given when each waypoint was reached.

    If `reached_s` is None, the speed is constant from the first scan to the last.
    """
    path = np.array(waypoints)
    if reached_s is None:
        walked_m = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(path, axis=0).T))])
        reached_s = list(taken_s[0] + walked_m / (walked_m[-1] or 1) * (taken_s[-1] - taken_s[0]))
    xs, ys = (np.interp(taken_s, reached_s, axis[: len(reached_s)]) for axis in path.T)
    return list(zip(xs.round(2).tolist(), ys.round(2).tolist(), strict=True))


def parse_point(text: str) -> Point:
    pair = text.split(",")
    reference_point = (
        parse_scan(dict(zip("xy", pair, strict=False)), {}) if len(pair) == 2 else None
    )
    if reference_point is None or math.isnan(reference_point.x):
        raise InvalidDataError(
            f'{text[:40]!r} is not two numbers with a comma between, such as "12.5,8"'
        )
    return reference_point.x, reference_point.y


def parse_waypoints(text: str) -> list[Point]:
    pairs = text.replace(", ", ",").replace(";", " ").split()
    if len(pairs) < 2:
        raise InvalidDataError('a walk is two or more waypoints, such as "0,0 12.5,0 12.5,8"')
    return list(map(parse_point, pairs))


def format_labels(reference_point: Scan) -> str:
    parts = [
        reference_point.room,
        f"floor {reference_point.floor}" if reference_point.floor else "",
        f"({reference_point.x:g}, {reference_point.y:g})"
        if not math.isnan(reference_point.x)
        else "",
    ]
    return ", ".join(filter(None, parts)).encode()[:100].decode(errors="ignore")


def require_floor(reference_point: Scan, has_coordinates: bool, model_path: Path) -> None:
    """Raise FedlocError if the labels would add an unnamed floor or building to the model."""
    if has_coordinates and model_path.exists():
        schema = read_metadata(model_path)[0].schema
        for option, label, known_labels in (
            ("floor", reference_point.floor, schema.floors),
            ("building", reference_point.building, schema.buildings),
        ):
            if not label and known_labels and "" not in known_labels:
                raise FedlocError(
                    f"Give the {option} too (--{option}). "
                    f"The model knows: {', '.join(known_labels)}."
                )


def record_point(
    store: DeviceStore,
    source: ScanSource,
    name: str,
    reference_point: Scan,
    count: int | None,
    duration_s: float | None,
) -> int:
    """Record a survey and return its id. Each scan is stored at once, in case of interruption."""
    survey_id = None
    for reading in iter_fresh_readings(source, count, duration_s):
        if survey_id is None:
            survey_id = store.add_survey(
                name, "point", reference_point, [label_reading(reading, reference_point)]
            )[0]
        else:
            store.append_scans(survey_id, [label_reading(reading, reference_point)])
        if source.is_live:
            log.info("Detected %d access points.", len(reading.scan.wifi))
    if survey_id is None:
        raise ScanError(_NO_SCAN_MESSAGE)
    return survey_id


def record_walk(
    store: DeviceStore,
    source: ScanSource,
    name: str,
    reference_point: Scan,
    waypoints: Sequence[Point],
    count: int | None,
    duration_s: float | None,
) -> int:
    """Record a walk and return its id. If interrupted, store it up to the last waypoint."""
    is_interactive = source.is_live and not (count or duration_s)
    reached_s: list[float] = []
    if is_interactive:
        _wait_for_arrivals(waypoints[:1], reached_s)
        input_thread = threading.Thread(
            target=_wait_for_arrivals, args=(waypoints[1:], reached_s), daemon=True
        )
        input_thread.start()
        signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))  # SSH drops as one walks
    readings = []
    taken_s = []
    since_s = time.monotonic()
    try:
        for reading in iter_fresh_readings(source, count, duration_s):
            now_s = time.monotonic()
            readings.append(reading)
            taken_s.append((since_s + now_s) / 2 if source.is_live else len(readings))
            since_s = now_s
            if is_interactive and not input_thread.is_alive():
                break
    except (KeyboardInterrupt, SystemExit, ScanError) as error:
        if len(reached_s) < 2:
            raise
        log.warning("The walk ended early. %s", error)
    if is_interactive:
        taken_s = [time_s for time_s in taken_s if reached_s and time_s <= reached_s[-1]]
    if not taken_s:
        raise ScanError(_NO_SCAN_MESSAGE)
    points = interpolate_positions(waypoints, list(reached_s) if is_interactive else None, taken_s)
    scans = [
        label_reading(reading, replace(reference_point, x=x, y=y))
        for reading, (x, y) in zip(readings, points, strict=False)
    ]
    return store.add_survey(name, "walk", reference_point, scans)[0]


def _wait_for_arrivals(waypoints: Sequence[Point], reached_s: list[float]) -> None:
    for x, y in waypoints:
        log.info("Press Enter when you are at (%g, %g).", x, y)
        if not sys.stdin.readline():
            return
        reached_s.append(time.monotonic())
