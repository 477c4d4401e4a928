"""`edge-client train`."""

import json
import sys
from pathlib import Path

import click

from fedloc.cli.options import PATH_TYPE, json_option
from fedloc_edge.cli.options import site_option, state_option


@click.command()
@state_option
@click.option(
    "-o", "--output", type=PATH_TYPE, metavar="MODEL", help="[default: the device's own model]"
)
@site_option
@click.option(
    "--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="Seeds all that is random."
)
@click.option("--force", is_flag=True, help="Train even on surveys whose APs have been replaced.")
@click.option(
    "--progress", is_flag=True, hidden=True, help="For the page: print the percentage done."
)
@json_option
def train(
    state: Path,
    output: Path | None,
    site: Path | None,
    seed: int,
    force: bool,
    progress: bool,
    as_json: bool,
) -> None:
    """Train a model on this device's surveys. A running service loads it."""
    from fedloc.terminal import show_progress
    from fedloc_edge.service.standalone_training import train_on_device
    from fedloc_edge.storage.state_directory import StateDirectory

    state_directory = StateDirectory(state)
    with show_progress("Training") as update_progress_bar:
        on_progress = _print_percentage if progress else update_progress_bar
        result = train_on_device(state_directory, output, site, seed, force, on_progress)
    path = output or state_directory.model_path
    print(json.dumps(result.as_dict()) if as_json else f"Wrote {path}: {result}")


def _print_percentage(completed_count: int, total_count: int) -> None:
    print(f"{100 * completed_count // total_count}%", file=sys.stderr)
