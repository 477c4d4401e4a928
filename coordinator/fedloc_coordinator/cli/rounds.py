"""`coordinator serve` and `simulate`."""

import json
import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedloc.cli.options import PATH_TYPE, F, columns_option, json_option
from fedloc_coordinator.cli.options import (
    PRESET_TYPE,
    SEED_TYPE,
    seed_option,
    site_option,
    state_option,
)

if TYPE_CHECKING:
    from fedloc.model.metadata import PresetName
    from fedloc.model.model import Model
    from fedloc_coordinator.rounds.message_log import RoundSummary
    from fedloc_coordinator.simulation.runner import SimulationResult

log = logging.getLogger(__name__)


def add_round_options(command: F) -> F:
    """Add the options that `serve` and `simulate` share to `command`."""
    for option in (
        click.option(
            "-o", "--output", type=PATH_TYPE, metavar="MODEL", help="Write the last model here."
        ),
        click.option(
            "--uplink-bits",
            type=click.IntRange(1),
            help="Cap each update, below what the channel allows.",
        ),
        click.option(
            "--config", type=PATH_TYPE, help="The channel model and the settings of federation."
        ),
        click.option(
            "--survey",
            "server_survey",
            type=PATH_TYPE,
            help="A survey of the coordinator's own, which takes part as one more device.",
        ),
        click.option(
            "--strategy",
            metavar="FILE.py:Class|module:Class",
            help="A custom aggregation strategy.",
        ),
        click.option(
            "--rounds", type=click.IntRange(1, 10**6), help="Stop after this many rounds."
        ),
        site_option,
        columns_option,
        json_option,
    ):
        command = option(command)
    return command


@click.command()
@click.argument("model", type=PATH_TYPE, required=False)
@state_option
@click.option(
    "--broker",
    metavar="URL",
    help="mqtt[s]://HOST:PORT  [default: the one from 'init', or an embedded one]",
)
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=1883,
    show_default=True,
    help="The embedded broker's, on loopback.",
)
@click.option("--allow-plain", is_flag=True, help="Allow MQTT without TLS beyond this machine.")
@click.option(
    "--min-clients",
    type=click.IntRange(1),
    help="Wait for this many devices with scans.  [default: 1]",
)
@click.option(
    "--replace-model", is_flag=True, help="Move a running fleet to MODEL. Devices keep their scans."
)
@click.option("--console", metavar="[HOST:]PORT", help="Serve the operator's console.")
@click.option("--run-broker", is_flag=True, help="Also run the Mosquitto that 'init' has set up.")
@click.option("--seed", type=SEED_TYPE, help="Seeds the devices' training.")
@add_round_options
def serve(
    model: Path | None,
    console: str | None,
    run_broker: bool,
    state: Path,
    broker: str | None,
    port: int,
    allow_plain: bool,
    min_clients: int | None,
    replace_model: bool,
    seed: int | None,
    site: Path | None,
    rounds: int | None,
    server_survey: Path | None,
    strategy: str | None,
    columns: dict[str, str],
    config: Path | None,
    uplink_bits: int | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Run federated rounds over MQTT, starting from MODEL. Started again, it resumes.

    Without MODEL, a new site is learned from its devices' surveys. Without --config, the
    settings of the last start apply.
    """
    from fedloc.storage.files import check_writable
    from fedloc.storage.serialization import to_json
    from fedloc.terminal import suppress_stop_signals, to_printable
    from fedloc_coordinator.rounds.policy_loading import load_policy
    from fedloc_coordinator.service import service
    from fedloc_coordinator.storage.settings import resolve_settings
    from fedloc_export.model_file import read_model

    if replace_model and not model:
        raise click.UsageError("--replace-model needs a MODEL.")
    initial_model = read_model(model) if model else None
    if output:
        check_writable(output, inputs=[server_survey, config, site])
    settings = resolve_settings(
        state, config, model, uplink_bits=uplink_bits, min_clients=min_clients
    )
    options = service.ServeOptions(
        state=state,
        config=settings.config,
        settings_content=settings.content,
        broker_url=broker,
        embedded_port=port,
        allow_plain=allow_plain,
        rounds=rounds,
        seed=seed,
        policy=load_policy(strategy, server_survey, columns),
        site_file=site,
        replace_model=replace_model,
        output=output,
        console=console,
        run_broker=run_broker,
    )

    def print_round(summary: "RoundSummary", published_model: "Model") -> None:
        log.info("%s", to_printable(str(summary)))
        if as_json:
            print(to_json(summary).decode(), flush=True)

    with nullcontext() if rounds else suppress_stop_signals():
        service.serve(initial_model, options, print_round)


@click.command()
@click.argument("survey", type=PATH_TYPE)
@click.option(
    "--test",
    type=PATH_TYPE,
    metavar="SURVEY",
    required=True,
    help="Scored after each round, and never trained on.",
)
@click.option(
    "--split",
    type=click.Choice(["device", "iid", "floor", "building"]),
    help="[default: device, if the survey names several]",
)
@click.option(
    "--clients", type=click.IntRange(1, 10_000), help="[default: one for each part, or 5 for iid]"
)
@click.option(
    "--model", type=PATH_TYPE, help="Start from this model.  [default: untrained weights]"
)
@click.option("--preset", type=PRESET_TYPE, help="[default: the model's]")
@seed_option
@add_round_options
def simulate(
    survey: Path,
    test: Path,
    split: str | None,
    clients: int | None,
    model: Path | None,
    preset: "PresetName | None",
    seed: int,
    site: Path | None,
    rounds: int | None,
    server_survey: Path | None,
    strategy: str | None,
    columns: dict[str, str],
    config: Path | None,
    uplink_bits: int | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Split SURVEY among simulated devices and federate, until converged or for --rounds."""
    from fedloc.terminal import to_printable
    from fedloc_coordinator.simulation.runner import run_simulation

    result = run_simulation(
        survey,
        test,
        split=split,
        client_count=clients,
        model_path=model,
        preset=preset,
        seed=seed,
        site_path=site,
        round_count=rounds,
        server_survey_path=server_survey,
        strategy_spec=strategy,
        columns=columns,
        config_path=config,
        uplink_bits=uplink_bits,
        output_path=output,
    )
    for alert in result.alerts:
        log.warning("%s", to_printable(alert.message))
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        _print_simulation_tables(result)


def _print_simulation_tables(result: "SimulationResult") -> None:
    from fedloc.storage.serialization import to_dict
    from fedloc.terminal import print_table
    from fedloc_coordinator.evaluation.score_table import (
        build_score_rows,
        format_distance,
        format_rate,
    )

    round_rows = [
        [
            round_result.summary.round,
            round_result.summary.outcome,
            format_distance(round_result.scores.mde_3d),
            format_rate(round_result.scores.floor_accuracy),
            round_result.summary.uplink_bits,
            round_result.summary.downlink_bits,
        ]
        for round_result in result.history
    ]
    print_table(["Round", "Outcome", "Error", "Floor", "Bits up", "Bits down"], round_rows)
    score_rows = build_score_rows(result.scores, result.initial_scores)
    for key, bits in to_dict(result.totals).items():
        score_rows.append([key.replace("_", " ").capitalize(), f"{bits:,}", ""])
    print_table(["Score", "After", "Before"], score_rows)
