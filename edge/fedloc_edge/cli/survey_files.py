"""`edge-client survey import` and `export`."""

import json
import sys
from pathlib import Path

import click

from fedloc.cli.options import PATH_TYPE, columns_option, json_option
from fedloc.errors import FedlocError
from fedloc_edge.cli.options import state_option


@click.command("import")
@click.argument("file", type=PATH_TYPE)
@state_option
@click.option("--name", help="[default: the file's]")
@columns_option
@json_option
def import_survey(
    file: Path, state: Path, name: str | None, columns: dict[str, str], as_json: bool
) -> None:
    """Store the scans of a survey file."""
    from fedloc.surveys.files.read import read_survey
    from fedloc.surveys.scan import Scan
    from fedloc_edge.storage.state_directory import StateDirectory
    from fedloc_edge.storage.surveys import MAX_SCANS
    from fedloc_edge.surveying.quarantine import check_survey_labels

    scans = read_survey(file, columns, max_scans=MAX_SCANS)
    state_directory = StateDirectory(state)
    store = state_directory.store
    survey_id, is_new = store.add_survey(
        name or click.format_filename(file.name)[:48], "import", Scan({}), scans
    )
    if unlabelled_count := int((~scans.is_labelled).sum()):
        click.echo(
            f"{unlabelled_count} scans lack a label or any reading. They are stored, but not used.",
            err=True,
        )
    text = (
        f"Survey {survey_id}: {len(scans)} scans."
        if is_new
        else f"These scans are already stored, as survey {survey_id}."
    )
    del scans
    if is_new:
        check_survey_labels(state_directory, survey_id)
    print(json.dumps(store.find_survey(str(survey_id)).as_dict()) if as_json else text)


@click.command()
@click.argument("file", type=PATH_TYPE, required=False)
@click.option("-o", "--output", type=PATH_TYPE, help="The same as FILE.")
@click.option("--survey", "id_or_name", help="Only this survey.")
@click.option("--force", is_flag=True, help="Replace FILE even if it holds other scans.")
@state_option
@json_option
def export(
    file: Path | None,
    output: Path | None,
    id_or_name: str | None,
    force: bool,
    state: Path,
    as_json: bool,
) -> None:
    """Write the scans to FILE (.csv or .jsonl, and .gz), or as JSON lines to standard output."""
    from fedloc.surveys.files.write import format_json_lines, would_lose_scans, write_survey
    from fedloc_edge.storage.state_directory import StateDirectory

    state_directory = StateDirectory(state)
    scans = state_directory.store.load(
        state_directory.store.find_survey(id_or_name).id if id_or_name else None
    )
    if scans.degrees is not None:
        model = state_directory.load_model()
        scans = scans.project_from(model.metadata.site.origin if model else None)
    if not len(scans):
        raise FedlocError(f"There are no scans in {state}. Check --state, or add a survey.")
    if path := file or output:
        if not force and would_lose_scans(path, scans):
            raise FedlocError(
                f"{path} holds something other than these scans, which would be lost. "
                "Name another file, or pass --force."
            )
        write_survey(path, scans, 0o600)
        click.echo(f"Wrote {len(scans)} scans to {path}.", err=True)
    else:
        sys.stdout.writelines(format_json_lines(scans))
