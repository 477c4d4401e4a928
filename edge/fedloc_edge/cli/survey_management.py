"""The `edge-client survey` commands that list and change stored surveys."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedloc.cli.options import json_option
from fedloc.errors import FedlocError
from fedloc.terminal import to_printable
from fedloc_edge.cli.options import state_option

if TYPE_CHECKING:
    from fedloc_edge.storage.survey_info import SurveyInfo


@click.command("list")
@state_option
@json_option
def list_surveys(state: Path, as_json: bool) -> None:
    """Show the surveys, with the first model version that each went into."""
    from fedloc.terminal import print_table
    from fedloc_edge.storage.surveys import DeviceStore
    from fedloc_edge.survey_status import format_quarantine_message

    surveys = [info.as_dict() for info in DeviceStore(state).list_surveys()]
    if as_json:
        print(json.dumps(surveys))
        return
    columns = {
        "Id": "id",
        "Name": "name",
        "Kind": "kind",
        "Status": "status",
        "Scans": "scans",
        "Made": "created",
        "First model": "first_model_version",
    }
    print_table(list(columns), ([row[key] for key in columns.values()] for row in surveys))
    for row in surveys:
        if row["held"]:
            print(to_printable(format_quarantine_message(row["id"], row["held"])))


@click.command()
@click.argument("survey")
@click.argument("name", required=False)
@click.option("--room", help="Change the room of all its scans.")
@state_option
def rename(survey: str, name: str | None, room: str | None, state: Path) -> None:
    """Give SURVEY (an id or a name) a new NAME, or a new room."""
    from fedloc_edge.storage.state_directory import StateDirectory
    from fedloc_edge.storage.surveys import validate_survey_name
    from fedloc_edge.surveying.quarantine import check_survey_labels

    room = room and validate_survey_name(room.strip())
    if not (name or room):
        raise click.UsageError("Give a new NAME, or --room.")
    state_directory = StateDirectory(state)
    store = state_directory.store
    info = store.find_survey(survey)
    if room:
        edited_count = store.edit_scans(
            info, lambda scan: scan if scan.room == room else replace(scan, room=room)
        )
        if edited_count:
            check_survey_labels(state_directory, info.id)
    if name:
        store.rename_survey(info.id, name)


@click.command()
@click.argument("survey")
@click.option("--floor", help="The right floor.")
@click.option("--building", help="The right building.")
@click.option("--room", help="The right room.")
@click.option(
    "--scale", type=click.FloatRange(1e-6, 1e6), help="Multiply x and y: 0.3048 for feet."
)
@click.option("--shift", metavar="DX,DY", help="Add these metres to x and y, after any --scale.")
@click.option("--drop", metavar="X,Y", help="Delete the scans within half a metre of this point.")
@click.option(
    "--on-floor", metavar="FLOOR", help="Change only the scans that are now on this floor."
)
@state_option
def edit(survey: str, state: Path, **changes: Any) -> None:
    """Correct the labels of SURVEY (an id or a name)."""
    from fedloc_edge.storage.state_directory import StateDirectory
    from fedloc_edge.surveying.editing import LabelEdit
    from fedloc_edge.surveying.quarantine import check_survey_labels

    state_directory = StateDirectory(state)
    info = state_directory.store.find_survey(survey)
    edited_count = state_directory.store.edit_scans(info, LabelEdit.parse(**changes))
    if info.scan_count and not edited_count:
        raise FedlocError(
            f"That changes no scan of survey {info.id}. Check it with 'survey export'."
        )
    click.echo(
        f"Changed {edited_count} scans of survey {info.id}.{_format_relearn_hint(info)}", err=True
    )
    check_survey_labels(state_directory, info.id)


@click.command()
@click.argument("surveys", nargs=-1, required=True)
@state_option
def confirm(surveys: tuple[str, ...], state: Path) -> None:
    """Confirm SURVEYS, so that they are trained on although they contradict the model."""
    from fedloc_edge.storage.surveys import DeviceStore

    store = DeviceStore(state)
    for info in [store.find_survey(key) for key in surveys]:
        store.confirm_survey(info.id)
        click.echo(f"Confirmed survey {info.id}.", err=True)


def _format_relearn_hint(info: "SurveyInfo") -> str:
    version = info.first_model_version
    if not version:
        return ""
    return f" Model version {version} had learned them. To undo that, run 'coordinator relearn'."


@click.command()
@click.argument("surveys", nargs=-1, required=True)
@state_option
def remove(surveys: tuple[str, ...], state: Path) -> None:
    """Delete SURVEYS (ids or names) and their scans."""
    from fedloc_edge.storage.surveys import DeviceStore

    store = DeviceStore(state)
    for info in [store.find_survey(key) for key in surveys]:
        store.remove_survey(info.id)
        click.echo(
            f"Removed survey {info.id}, with {info.scan_count} scans.{_format_relearn_hint(info)}",
            err=True,
        )
