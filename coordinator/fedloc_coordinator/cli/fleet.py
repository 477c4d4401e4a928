"""The commands that operate a fleet: `status`, `rollback`, `relearn` and `backup`."""

import sys
import time
from pathlib import Path

import click

from fedloc.cli.options import PATH_TYPE, json_option
from fedloc_coordinator.cli.options import state_option

_WATCH_INTERVAL_S = 2


@click.command()
@state_option
@click.option("--watch", is_flag=True, help="Refresh every two seconds.")
@click.option("--check", is_flag=True, help="Exit with 1 while there is any alert.")
@click.option(
    "--silent-after",
    "offline_timeout_s",
    type=click.FloatRange(0),
    default=300,
    show_default=True,
    metavar="SECONDS",
)
@json_option
def status(state: Path, watch: bool, check: bool, offline_timeout_s: float, as_json: bool) -> None:
    """Show devices, budgets, rejections, the error over rounds, and changes in APs."""
    from fedloc.storage.serialization import to_json
    from fedloc_coordinator.cli.status_output import print_status
    from fedloc_coordinator.monitoring.status import read_status

    while True:
        fleet_status = read_status(state, offline_timeout_s)
        if as_json:
            print(to_json(fleet_status).decode())
        else:
            if watch:
                click.clear()
            print_status(fleet_status)
        sys.stdout.flush()
        if check and fleet_status.alerts:
            sys.exit(1)
        if not watch:
            return
        time.sleep(_WATCH_INTERVAL_S)


@click.command()
@state_option
@click.option(
    "--to",
    "version",
    type=click.IntRange(0, 2**32),
    help="A model version.  [default: the one before the published model first appeared]",
)
def rollback(state: Path, version: int | None) -> None:
    """Publish an earlier model again. The devices' surveys are then relearned."""
    from fedloc_coordinator.storage.rollback import roll_back

    result = roll_back(state, version)
    print(f"Version {result.restored_version} is published again, as version {result.new_version}.")


@click.command()
@state_option
def relearn(state: Path) -> None:
    """Unlearn surveys that were edited or removed, and learn those that devices hold now."""
    from fedloc_coordinator.storage import rollback

    result = rollback.relearn(state)
    print(
        f"Version {result.restored_version} is published again, as version {result.new_version}. "
        "'coordinator serve' trains it on the devices' surveys."
    )


@click.command()
@state_option
@click.option("-o", "--output", type=PATH_TYPE, metavar="OUT.tar.gz", required=True)
@click.option("--no-history", is_flag=True, help="Omit the history of fixes.")
def backup(state: Path, output: Path, no_history: bool) -> None:
    """Archive the state directory, with its keys, site and history, also while the service runs."""
    from fedloc_coordinator.storage.backup import write_backup

    write_backup(state, output, include_history=not no_history)
    print(
        f"Wrote {output}, which is a secret. To restore: "
        f"mkdir -m 700 DIR && tar -xf {output} -C DIR && coordinator init --state DIR"
    )
