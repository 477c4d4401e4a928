"""The commands of `coordinator`. Each imports what it needs only when it runs."""

import click

from fedloc.cli.home_assistant import build_home_assistant_command
from fedloc_coordinator.cli.fleet import backup, relearn, rollback, status
from fedloc_coordinator.cli.members import enroll, init, revoke, unit
from fedloc_coordinator.cli.models import demo, evaluate, export, train
from fedloc_coordinator.cli.options import state_option
from fedloc_coordinator.cli.positions import console, history, where
from fedloc_coordinator.cli.rounds import serve, simulate


@click.group(
    commands=[
        demo,
        train,
        evaluate,
        export,
        serve,
        simulate,
        init,
        unit,
        enroll,
        revoke,
        status,
        rollback,
        relearn,
        backup,
        where,
        history,
        console,
        build_home_assistant_command(state_option),
    ]
)
@click.version_option(package_name="fedloc")
def coordinator() -> None:
    """Train a WiFi positioning model, and improve it in federated rounds. Start with 'demo'."""
