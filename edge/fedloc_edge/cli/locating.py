"""`edge-client scan` and `locate`."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedloc.cli.options import PATH_TYPE, json_option
from fedloc.errors import FedlocError
from fedloc_edge.cli.options import (
    interval_option,
    resolve_interval_s,
    source_options,
    state_option,
)
from fedloc_edge.storage.locations import StateLayout

if TYPE_CHECKING:
    from fedloc.model.fix import Fix


@click.command()
@state_option
@source_options
@json_option
def scan(
    state: Path,
    replay: Path | None,
    columns: dict[str, str],
    scanner: str,
    interface: str | None,
    as_json: bool,
) -> None:
    """Scan once, and show each access point in dBm."""
    from fedloc.surveys.files.json_lines import scan_to_dict
    from fedloc.terminal import to_printable
    from fedloc_edge.scanning.source import ScanSource

    source = ScanSource(replay, scanner, interface, columns, state)
    for reading in source.read_batch():
        if as_json:
            print(json.dumps(scan_to_dict(reading.scan)))
        else:
            strongest_first = sorted(reading.scan.wifi.items(), key=lambda item: -item[1])
            print(
                *(f"{to_printable(ap)}  {rssi_dbm:4} dBm" for ap, rssi_dbm in strongest_first),
                f"{len(strongest_first)} access points",
                sep="\n",
            )


@click.command()
@click.option("--model", type=PATH_TYPE, help="A model file.  [default: the device's own]")
@state_option
@source_options
@click.option("--watch", is_flag=True, help="Keep locating, with tracking.")
@click.option(
    "--track", is_flag=True, help="With --from: follow each device of the file from scan to scan."
)
@interval_option
@json_option
def locate(
    model: Path | None,
    state: Path,
    replay: Path | None,
    columns: dict[str, str],
    scanner: str,
    interface: str | None,
    watch: bool,
    track: bool,
    interval: float | None,
    as_json: bool,
) -> None:
    """Say where this device is, with no network."""
    from fedloc_edge.locating.localizer import Localizer
    from fedloc_edge.locating.tracker import Tracker
    from fedloc_edge.scanning.source import ScanSource

    if model is None and not (StateLayout(state).model_path).exists():
        raise FedlocError(
            f"There is no model in {state}. Pass --model, train one with 'edge-client train', "
            "or fetch one with 'edge-client run'."
        )
    model = model or StateLayout(state).model_path
    localizer = Localizer.load(model)
    source = ScanSource(replay, scanner, interface, columns, state)
    if watch:
        from fedloc_edge.locating.scan_loop import ScanLoop

        def print_fix(fix: "Fix", age_s: float) -> None:
            print(fix.as_json(age_s) if as_json else fix.format_text(age_s), flush=True)

        ScanLoop(source, model, None, resolve_interval_s(interval, replay), print_fix).run()
        return
    trackers: dict[str, Tracker] = defaultdict(lambda: Tracker(localizer))
    for reading in source.read_batch():
        scan = reading.scan
        age_s = None if replay else reading.age_s
        fix = (
            trackers[scan.device].update(scan.wifi, scan.time_s)
            if track
            else localizer.locate(scan.wifi)
        )
        sys.stdout.write((fix.as_json(age_s) if as_json else fix.format_text(age_s)) + "\n")
