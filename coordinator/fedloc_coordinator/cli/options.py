"""Options that several commands share."""

import click

from fedloc.cli.options import PATH_TYPE

PRESET_TYPE = click.Choice(["default", "paper", "paper-flat"])
SEED_TYPE = click.IntRange(0, 2**31 - 1)
state_option = click.option(
    "--state",
    type=PATH_TYPE,
    metavar="DIR",
    required=True,
    help="The coordinator's state directory.",
)
site_option = click.option(
    "--site", type=PATH_TYPE, metavar="SITE.toml", help="Floors, rooms and floor plans."
)
seed_option = click.option("--seed", type=SEED_TYPE, default=0, help="The random seed.")
