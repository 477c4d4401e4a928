"""`edge-client run`, `page` and `daily`."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedloc.cli.options import json_option
from fedloc.terminal import suppress_stop_signals
from fedloc_edge.cli.options import (
    broker_options,
    interval_option,
    resolve_interval_s,
    setting_option,
    site_option,
    source_options,
    state_option,
)

if TYPE_CHECKING:
    from fedloc.model.fix import Fix


@click.command()
@state_option
@broker_options
@setting_option("--id", help="This device's name.  [default: the enrolment's, or a generated one]")
@setting_option(
    "--site-id", help="The site to join.  [default: the enrolment's, or the broker's only one]"
)
@source_options
@setting_option("--no-scan", is_flag=True, help="Only take part in rounds.")
@interval_option
@click.option(
    "--publish-fixes/--no-publish-fixes",
    default=None,
    envvar="FEDLOC_PUBLISH_FIXES",
    show_envvar=True,
    help="Publish fixes to MQTT.  [default: as enrolled, or no]",
)
@setting_option(
    "--no-daily-scans",
    is_flag=True,
    help="Keep no sample of scans to relearn APs from, and wipe it.",
)
@setting_option("--page", metavar="[HOST:]PORT", help="Serve the survey page.")
@site_option
@setting_option(
    "--link-dbm",
    type=click.IntRange(-120, -1),
    help="The RSSI of this device's link.  [default: measured]",
)
@json_option
def run(
    state: Path,
    broker: str | None,
    allow_plain: bool,
    id: str | None,
    site_id: str | None,
    replay: Path | None,
    columns: dict[str, str],
    scanner: str,
    interface: str | None,
    no_scan: bool,
    interval: float | None,
    publish_fixes: bool | None,
    no_daily_scans: bool,
    page: str | None,
    site: Path | None,
    link_dbm: int | None,
    as_json: bool,
) -> None:
    """Keep locating, and take part in the coordinator's rounds."""
    from fedloc_edge.scanning.source import ScanSource
    from fedloc_edge.service.service import Service, ServiceOptions
    from fedloc_edge.service.startup import open_state_directory

    if no_scan and (replay or page or publish_fixes):
        raise click.UsageError(
            "--from, --page and --publish-fixes need scans. Leave out --no-scan."
        )
    # A service's output goes to the journal, which should not become a record of movements.
    is_visible = replay is not None or sys.stdout.isatty()
    last_location = None

    def print_fix(fix: "Fix", age_s: float) -> None:
        nonlocal last_location
        location = (fix.status, fix.building, fix.floor, fix.room)
        if as_json or (is_visible and location != last_location):
            with suppress(OSError):  # such as a log on a full disk
                print(fix.as_json(age_s) if as_json else fix.format_text(age_s), flush=True)
        last_location = location

    source = None if no_scan else ScanSource(replay, scanner, interface, columns)
    interval_s = resolve_interval_s(interval, replay)
    with suppress_stop_signals():
        state_directory = open_state_directory(state, source, interval_s, print_fix)
        enrolment = state_directory.load_enrolment()
        if publish_fixes is None:
            publish_fixes = bool(enrolment and enrolment.publish_fixes)
        options = ServiceOptions(
            broker=state_directory.get_broker(broker, allow_plain),
            device=id,
            site_id=site_id,
            source=source,
            interval_s=interval_s,
            publish_fixes=publish_fixes,
            sample_unlabelled_scans=not no_daily_scans,
            page_address=page,
            site_path=site,
            link_dbm=link_dbm,
        )
        Service(state_directory, options, print_fix).run()


@click.command()
@state_option
@setting_option(
    "--page",
    metavar="[HOST:]PORT",
    default="8080",
    help="Where to listen.  [default: 8080, on loopback]",
)
@site_option
@click.option("--link", is_flag=True, help="Only print the page's link, with its token.")
@source_options
@interval_option
def page(
    state: Path,
    page: str,
    site: Path | None,
    link: bool,
    replay: Path | None,
    columns: dict[str, str],
    scanner: str,
    interface: str | None,
    interval: float | None,
) -> None:
    """Serve the survey page to a phone, without a broker."""
    import signal

    from fedloc_edge.locating.scan_loop import ScanLoop
    from fedloc_edge.scanning.source import ScanSource
    from fedloc_edge.storage.state_directory import StateDirectory
    from fedloc_edge.web.access import PageAccess
    from fedloc_edge.web.app import serve_page

    state_directory = StateDirectory(state)
    access = PageAccess(state, page)
    if link:
        access.print_link(qr_code=sys.stdout.isatty())
        return
    source = ScanSource(replay, scanner, interface, columns, state)
    loop = ScanLoop(
        source,
        state_directory.model_path,
        state_directory.store,
        3.0 if interval is None else interval,
        lambda fix, age_s: None,
    )
    with suppress_stop_signals(), serve_page(page, state_directory, loop, site):
        if sys.stdout.isatty() and access.token_path:
            access.print_link(qr_code=True)
        loop.run()
        signal.pause()


@click.command()
@state_option
@click.option("--wipe", is_flag=True, help="Overwrite and delete them.")
@json_option
def daily(state: Path, wipe: bool, as_json: bool) -> None:
    """Count the unlabelled scans that 'run' keeps, to relearn replaced APs from."""
    from fedloc_edge.storage.surveys import DeviceStore

    sample = DeviceStore(state).unlabelled
    if wipe:
        sample.wipe()
    scan_count = len(sample.load())
    area_count = len(sample.count_segments_by_area())
    text = f"The sample holds {scan_count:,} unlabelled scans from {area_count} areas."
    print(json.dumps({"scans": scan_count, "areas": area_count}) if as_json else text)
