"""Options that both `coordinator` and `edge-client` take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from fedloc.errors import InvalidDataError

F = TypeVar("F", bound=Callable[..., Any])
PATH_TYPE = click.Path(path_type=Path, readable=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _parse_columns(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    if not pairs:
        return {}
    from fedloc.surveys.files.headings import parse_columns

    try:
        return parse_columns(pairs)
    except InvalidDataError as error:
        raise click.BadParameter(str(error)) from error


columns_option: Callable[[Any], Any] = click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="FIELD=HEADING",
    callback=_parse_columns,
    help="Say what a survey's column is: floor=Storey, 'x (cm)=East' or ignore=Notes.",
)
