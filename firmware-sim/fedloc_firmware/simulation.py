"""`firmware-sim run`: replaying scans on a virtual board, or on a virtual tag."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from fedloc.federation.enrolment import Enrolment
from fedloc.model.fix import Fix
from fedloc.surveys.scan import Scan
from fedloc.surveys.scanner_output.readings import replay_file
from fedloc.surveys.site import validate_id
from fedloc.terminal import suppress_stop_signals
from fedloc_export.boards import BOARDS
from fedloc_firmware.flash import Flash
from fedloc_firmware.virtual_board import VirtualBoard


@dataclass(frozen=True)
class SimulationOptions:
    """The options of `firmware-sim run`."""

    directory: Path
    scans_path: Path
    board_name: str
    model_path: Path | None
    track: bool
    enrolment_path: Path | None
    broker_url: str | None
    allow_plain: bool
    device_id: str
    site_id: str | None
    flash_path: Path | None
    interval_s: float


def run_simulation(options: SimulationOptions, on_fix: Callable[[Fix], None]) -> None:
    """Call `on_fix` with each fix. With a broker, this runs until the process is stopped."""
    enrolment = Enrolment.load(options.enrolment_path) if options.enrolment_path else None
    board = VirtualBoard(options.directory, BOARDS[options.board_name], options.model_path)
    scans = (reading.scan for reading in replay_file(options.scans_path))
    click.echo(
        f"Running as {options.board_name}. {board.requirements} "
        f"TFLM uses {board.interpreter.arena_used_bytes:,} bytes of the arena.",
        err=True,
    )
    if options.track or options.flash_path or options.broker_url or enrolment:
        _simulate_tag(options, board, enrolment, scans, on_fix)
    else:
        for scan in scans:
            on_fix(board.locate(scan))


def _simulate_tag(
    options: SimulationOptions,
    board: VirtualBoard,
    enrolment: Enrolment | None,
    scans: Iterator[Scan],
    on_fix: Callable[[Fix], None],
) -> None:
    from fedloc_firmware.fleet import connect_to_broker, run_tag
    from fedloc_firmware.virtual_tag import TagIdentity, VirtualTag, track_scans

    flash = Flash(board.profile.slot_bytes, options.flash_path)
    url = options.broker_url or (enrolment.broker if enrolment else None)
    if not url:
        for fix in track_scans(board, flash, scans):
            on_fix(fix)
        return
    if enrolment:
        identity = TagIdentity(
            enrolment.site_id, enrolment.device, enrolment.authority, enrolment.publish_fixes
        )
    else:
        identity = TagIdentity(
            validate_id(options.site_id or board.site_id, "site id"),
            validate_id(options.device_id, "device id"),
        )
    if not identity.publish_fixes:
        click.echo(
            f"{identity.device_id} was enrolled without --publish-fixes, "
            "so its fixes are not published.",
            err=True,
        )
    with suppress_stop_signals():
        tag = VirtualTag(board, flash, identity)
        with connect_to_broker(url, options.allow_plain, enrolment) as connection:
            run_tag(tag, connection, scans, options.interval_s, on_fix)
