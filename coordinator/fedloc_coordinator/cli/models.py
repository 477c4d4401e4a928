"""`coordinator train`, `evaluate`, `export` and `demo`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedloc.cli.options import PATH_TYPE, columns_option, json_option
from fedloc_coordinator.cli.options import PRESET_TYPE, seed_option, site_option
from fedloc_export.boards import BOARDS

if TYPE_CHECKING:
    from fedloc.model.metadata import PresetName


@click.command()
@click.argument("surveys", type=PATH_TYPE, nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    type=PATH_TYPE,
    metavar="MODEL",
    required=True,
    help="The .tflite file to write.",
)
@click.option("--preset", type=PRESET_TYPE, default="default", show_default=True)
@site_option
@seed_option
@click.option(
    "--epochs",
    type=click.IntRange(1, 100_000),
    help="[default: from the survey; 1,000 for the paper's presets]",
)
@click.option(
    "--flash-kb", type=click.IntRange(1), help="Keep the board export within this many kB."
)
@columns_option
@json_option
def train(
    surveys: tuple[Path, ...],
    output: Path,
    preset: "PresetName",
    site: Path | None,
    seed: int,
    epochs: int | None,
    flash_kb: int | None,
    columns: dict[str, str],
    as_json: bool,
) -> None:
    """Fit the Keras H-MLP to SURVEYS, and write it as one TFLite file."""
    from fedloc_coordinator.central.runner import train_model

    result = train_model(
        surveys,
        output,
        columns=columns,
        preset=preset,
        site_path=site,
        seed=seed,
        epoch_count=epochs,
        max_flash_bytes=1000 * flash_kb if flash_kb else None,
    )
    print(json.dumps(result.as_dict()) if as_json else f"Wrote {output}: {result}")


@click.command()
@click.argument("model", type=PATH_TYPE)
@click.argument("survey", type=PATH_TYPE)
@click.option(
    "--report", type=PATH_TYPE, metavar="OUT.html", help="Also write a page with maps and advice."
)
@click.option(
    "--survey",
    "--train",
    "training_survey",
    type=PATH_TYPE,
    help="A training survey, for a k-NN baseline.",
)
@click.option("--track", is_flag=True, help="Score tracked fixes, with a track for each device.")
@click.option("--board", is_flag=True, help="Score with only the 2.4 GHz APs, as a board does.")
@columns_option
@json_option
def evaluate(
    model: Path,
    survey: Path,
    report: Path | None,
    training_survey: Path | None,
    track: bool,
    board: bool,
    columns: dict[str, str],
    as_json: bool,
) -> None:
    """Score MODEL on SURVEY, with the paper's metrics."""
    from fedloc.terminal import print_table
    from fedloc_coordinator.evaluation.runner import MODEL_LABEL, evaluate_model
    from fedloc_coordinator.evaluation.score_table import build_score_rows

    result = evaluate_model(
        model,
        survey,
        columns=columns,
        report_path=report,
        training_survey_path=training_survey,
        track=track,
        only_2_4_ghz=board,
    )
    if report:
        click.echo(f"Wrote {report}.", err=True)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        rows = build_score_rows(result.scores, *result.baseline_scores.values())
        print_table(["Score", MODEL_LABEL, *result.baseline_scores], rows)


@click.command()
@click.argument("model", type=PATH_TYPE)
@click.option("--target", type=click.Choice(["phone", "board"]), required=True)
@click.option("-o", "--output", type=PATH_TYPE, metavar="DIR", required=True)
@click.option(
    "--board", type=click.Choice(list(BOARDS)), help="Narrow the model to fit it, or else fail."
)
@click.option("--both-bands", is_flag=True, help="For a board that also receives 5 GHz.")
@click.option("--enrolment", type=PATH_TYPE, help="Make the sketch a tag in this file's fleet.")
@json_option
def export(
    model: Path,
    target: str,
    output: Path,
    board: str | None,
    both_bands: bool,
    enrolment: Path | None,
    as_json: bool,
) -> None:
    """Write a directory that lets an app or a board locate offline."""
    from fedloc.federation.enrolment import Enrolment
    from fedloc.storage.files import check_writable
    from fedloc_coordinator.cli.board_export import (
        build_board_json,
        check_tag_enrolment,
        format_board_summary,
    )
    from fedloc_export.board import export_board, write_secrets_header
    from fedloc_export.model_file import read_model
    from fedloc_export.phone import export_phone

    if target == "phone" and (board or both_bands or enrolment):
        raise click.UsageError("--board, --both-bands and --enrolment are for --target board.")
    loaded_model = read_model(model)
    if output.is_dir():
        check_writable(output / f"{target}.tflite", inputs=[model])
    if target == "phone":
        size_bytes = export_phone(loaded_model, output)
        print(
            json.dumps({"model_bytes": size_bytes})
            if as_json
            else f"Wrote {output}, with a model of {size_bytes / 1000:.0f} kB."
        )
        return
    tag_enrolment = Enrolment.load(enrolment) if enrolment else None
    board_export = export_board(loaded_model, output, BOARDS[board] if board else None, both_bands)
    if tag_enrolment:
        write_secrets_header(output, tag_enrolment)
        check_tag_enrolment(tag_enrolment)
    if as_json:
        print(json.dumps(build_board_json(board_export, loaded_model.metadata)))
    else:
        summary = format_board_summary(board_export, loaded_model.metadata, both_bands)
        print(f"Wrote {output}. {summary}")


@click.command()
@click.option(
    "-o", "--output", type=PATH_TYPE, metavar="DIR", default="fedloc-demo", show_default=True
)
@click.option("--rounds", type=click.IntRange(1, 1000), default=20, show_default=True)
@click.option(
    "--console",
    is_flag=False,
    flag_value="0",
    metavar="[[HOST:]PORT]",
    help="Then show the console, with carts moving.",
)
@seed_option
def demo(output: Path, rounds: int, console: str | None, seed: int) -> None:
    """Train, federate and locate on a synthetic site. Needs no data and no hardware."""
    from fedloc_coordinator.demo.run import run_demo

    run_demo(output, rounds, seed, console)
