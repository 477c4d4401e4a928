"""The `firmware-sim` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedloc.terminal import run_command
from fedloc_export.boards import BOARDS

if TYPE_CHECKING:
    from fedloc.model.fix import Fix

_UNCHECKED_PATH = click.Path(path_type=Path, readable=False)


@click.group()
@click.version_option(package_name="fedloc")
def firmware_sim() -> None:
    """A virtual IoT board on TensorFlow Lite Micro."""


@firmware_sim.command()
@click.argument("directory", metavar="BOARD_DIR", type=click.Path(path_type=Path))
@click.option(
    "--from",
    "scans_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    required=True,
    help="A survey file, or captured scanner output.",
)
@click.option(
    "--board", "board_name", type=click.Choice(list(BOARDS)), default="esp32", show_default=True
)
@click.option(
    "--model",
    "model_path",
    type=_UNCHECKED_PATH,
    metavar="MODEL.bin",
    help="Load this model instead of the built-in one.",
)
@click.option("--track", is_flag=True, help="Track the file's scans as one tag, by their times.")
@click.option(
    "--enrolment", "enrolment_path", type=_UNCHECKED_PATH, help="Run as a tag in this file's fleet."
)
@click.option(
    "--broker",
    "broker_url",
    metavar="URL",
    help="Run as a tag on this broker.  [default: the enrolment's]",
)
@click.option("--allow-plain", is_flag=True, help="Allow MQTT without TLS beyond this machine.")
@click.option(
    "--id",
    "device_id",
    default="tag",
    show_default=True,
    help="The tag's name, without an enrolment.",
)
@click.option("--site-id", help="The tag's site, without an enrolment.  [default: the model's]")
@click.option(
    "--flash",
    "flash_path",
    type=_UNCHECKED_PATH,
    help="A file that stores the models that the tag has downloaded.",
)
@click.option(
    "--interval",
    "interval_s",
    type=click.FloatRange(0.01, 86_400),
    default=5,
    show_default=True,
    help="Seconds between a tag's scans.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def run(as_json: bool, **arguments: Any) -> None:
    """Locate each scan with the directory from 'coordinator export --target board'."""
    from fedloc_firmware.simulation import SimulationOptions, run_simulation

    options = SimulationOptions(**arguments)
    is_live = bool(options.broker_url or options.enrolment_path)

    def print_fix(fix: "Fix") -> None:
        print(fix.as_json() if as_json else fix.format_text(None), flush=is_live)

    run_simulation(options, print_fix)


def main() -> None:
    run_command(lambda: firmware_sim(prog_name="firmware-sim"))


if __name__ == "__main__":
    main()
