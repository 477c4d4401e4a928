"""The commands that set a device up: `setup`, `join`, `unit` and `doctor`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedloc.cli.options import PATH_TYPE, json_option
from fedloc_edge.cli.options import broker_options, radio_options, state_option

if TYPE_CHECKING:
    from fedloc_edge.service.setup import Setup, Step


@click.command()
@click.argument("enrolment", type=PATH_TYPE, required=False)
@click.option(
    "--page", metavar="[HOST:]PORT", help="Where the survey page listens.  [default: 0.0.0.0:8080]"
)
@click.option(
    "--site", type=PATH_TYPE, help="A site file with floor plans, for a device in no fleet."
)
@click.option("--user", help="Who the service runs as.  [default: whoever calls sudo]")
@click.option("--dry-run", is_flag=True, help="Only say what it would do.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--undo", is_flag=True, help="Remove the service. Its data stays.")
@click.option("--purge", is_flag=True, help="With --undo: delete the data too.")
def setup(
    enrolment: Path | None,
    page: str | None,
    site: Path | None,
    user: str | None,
    dry_run: bool,
    yes: bool,
    undo: bool,
    purge: bool,
) -> None:
    """Install the locating service: standalone, or in the fleet of ENROLMENT."""
    from fedloc.federation.enrolment import Enrolment
    from fedloc.systemd import require_root
    from fedloc_edge.service.setup import Setup, build_undo_steps

    if (purge and not undo) or (undo and enrolment):
        raise click.UsageError("Give an ENROLMENT to set up, or --undo, with or without --purge.")
    if not dry_run:
        require_root()
    should_confirm = not yes and (purge or sys.stdin.isatty())
    if undo:
        _run_steps(build_undo_steps(purge), dry_run, should_confirm, is_destructive=purge)
        return
    plan = Setup(user, Enrolment.load(enrolment) if enrolment else None, page, site)
    if not dry_run:
        plan.check_prerequisites()
    _run_steps(plan.build_steps(), dry_run, should_confirm, is_destructive=False)
    if not dry_run:
        _print_setup_result(plan, enrolment)


def _run_steps(
    steps: "list[Step]", dry_run: bool, should_confirm: bool, is_destructive: bool
) -> None:
    lines = (f"  {number}. {step.description}." for number, step in enumerate(steps, 1))
    print("This will:", *lines, sep="\n", flush=True)
    if dry_run:
        return
    if should_confirm:
        click.confirm("Continue?", default=not is_destructive, abort=True)
    for step in steps:
        step.run()


def _print_setup_result(plan: "Setup", enrolment_path: Path | None) -> None:
    from fedloc_edge.service.doctor import format_results, run_checks
    from fedloc_edge.service.setup import is_enabled
    from fedloc_edge.storage.locations import SERVICE_STATE_DIRECTORY
    from fedloc_edge.storage.state_directory import StateDirectory
    from fedloc_edge.web.access import PageAccess

    url = str(plan.settings.get("broker", ""))
    is_plain_allowed = is_enabled(plan.settings.get("allow_plain"))
    results = run_checks(
        StateDirectory(SERVICE_STATE_DIRECTORY), url or None, is_plain_allowed, "auto", None
    )
    print(f"\n{format_results(results)}\n")
    if enrolment_path:
        print(f"Delete {enrolment_path} now: it holds this device's key.")
    if plan.page:
        print("Open the survey page on a phone:", flush=True)
        PageAccess(SERVICE_STATE_DIRECTORY, plan.page).print_link(qr_code=True)


@click.command()
@click.argument("file", type=PATH_TYPE)
@state_option
def join(file: Path, state: Path) -> None:
    """Join a fleet, with the file from 'coordinator enroll'."""
    from fedloc.federation.enrolment import Enrolment
    from fedloc_edge.storage.state_directory import StateDirectory

    enrolment = Enrolment.load(file)
    StateDirectory(state).join_fleet(enrolment)
    click.echo(
        (
            f"Joined {enrolment.site_id} as {enrolment.device}. "
            f"Delete {file}, and (re)start 'edge-client run'."
        ),
        err=True,
    )


@click.command()
def unit() -> None:
    """Print a hardened systemd unit for 'edge-client run'."""
    from fedloc_edge.service.setup import render_unit

    print(render_unit(), end="")


@click.command()
@state_option
@broker_options
@radio_options
@json_option
def doctor(
    state: Path,
    broker: str | None,
    allow_plain: bool,
    scanner: str,
    interface: str | None,
    as_json: bool,
) -> None:
    """Check the radio, model, clock, broker and disk. Exits with 1 if any check fails."""
    from fedloc.storage.serialization import to_dict
    from fedloc_edge.service.doctor import format_results, run_checks
    from fedloc_edge.storage.state_directory import StateDirectory

    results = run_checks(StateDirectory(state), broker, allow_plain, scanner, interface)
    print(
        json.dumps([to_dict(result) for result in results]) if as_json else format_results(results)
    )
    if any(result.verdict == "fail" for result in results):
        sys.exit(1)
