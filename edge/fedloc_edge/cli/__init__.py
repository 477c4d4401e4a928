"""The commands of `edge-client`. Each imports what it needs only when it runs."""

import click

from fedloc.cli.home_assistant import build_home_assistant_command
from fedloc_edge.cli.installation import doctor, join, setup, unit
from fedloc_edge.cli.locating import locate, scan
from fedloc_edge.cli.options import state_option
from fedloc_edge.cli.running import daily, page, run
from fedloc_edge.cli.surveys import survey
from fedloc_edge.cli.training import train


@click.group(
    commands=[
        setup,
        join,
        unit,
        doctor,
        build_home_assistant_command(state_option),
        scan,
        survey,
        train,
        locate,
        run,
        daily,
        page,
    ]
)
@click.version_option(package_name="fedloc")
def edge_client() -> None:
    """Scan WiFi, locate this device offline, and take part in federated rounds."""
