"""`coordinator simulate`, from file paths to the scores of each round."""

from dataclasses import dataclass
from pathlib import Path

from fedloc.model.inference import predict
from fedloc.model.metadata import PresetName
from fedloc.model.metrics import Scores, compute_scores
from fedloc.model.model import Model
from fedloc.storage.files import check_writable
from fedloc.storage.serialization import to_dict
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.site import load_site
from fedloc.surveys.survey import Survey
from fedloc.terminal import show_progress
from fedloc.training.new_model import build_untrained_model
from fedloc_coordinator.config import load_config
from fedloc_coordinator.evaluation.rooms import fill_missing_rooms
from fedloc_coordinator.evaluation.score_table import format_distance
from fedloc_coordinator.monitoring.alerts import Alert, collect_device_alerts
from fedloc_coordinator.rounds.message_log import MessageLogEntry, RoundSummary
from fedloc_coordinator.rounds.policy_loading import load_policy
from fedloc_coordinator.simulation.simulation import Simulation, TrafficTotals
from fedloc_coordinator.simulation.splits import split_survey
from fedloc_export.model_file import read_model, write_model


@dataclass(frozen=True)
class RoundResult:
    summary: RoundSummary
    scores: Scores
    """Of the published model after this round, on the test survey."""


@dataclass(frozen=True)
class SimulationResult:
    model: Model
    client_count: int
    initial_scores: Scores
    history: list[RoundResult]
    totals: TrafficTotals
    alerts: list[Alert]
    rejections: list[MessageLogEntry]

    @property
    def scores(self) -> Scores:
        """The scores of the final model."""
        return self.history[-1].scores if self.history else self.initial_scores

    def to_dict(self) -> dict[str, object]:
        """Return the object that `--json` prints."""
        return {
            **to_dict(self.scores),
            **to_dict(self.totals),
            "clients": self.client_count,
            "rounds": len(self.history),
            "model_version": self.model.metadata.version,
            "model_digest": self.model.digest,
            "initial": to_dict(self.initial_scores),
            "alerts": [to_dict(alert) for alert in self.alerts],
            "refusals": [to_dict(entry) for entry in self.rejections],
            "history": [to_dict(item.summary) | to_dict(item.scores) for item in self.history],
        }


def run_simulation(
    survey_path: Path,
    test_path: Path,
    *,
    split: str | None = None,
    client_count: int | None = None,
    model_path: Path | None = None,
    preset: PresetName | None = None,
    seed: int = 0,
    site_path: Path | None = None,
    round_count: int | None = None,
    server_survey_path: Path | None = None,
    strategy_spec: str | None = None,
    columns: dict[str, str] | None = None,
    config_path: Path | None = None,
    uplink_bits: int | None = None,
    output_path: Path | None = None,
) -> SimulationResult:
    """Split the survey among simulated devices, and score each round on the test survey.

    Runs `round_count` rounds, or until convergence, and shows progress on a terminal. The keyword
    arguments are the options of `coordinator simulate`.
    """
    columns = columns or {}
    if output_path:
        input_paths = [survey_path, test_path, server_survey_path, config_path, site_path]
        check_writable(output_path, inputs=input_paths)
    if model_path:
        initial_model = read_model(model_path)
    else:
        initial_model = build_untrained_model(preset or "default", load_site(site_path), seed)
    metadata = initial_model.metadata
    config = load_config(config_path, preset or metadata.preset, uplink_bits=uplink_bits)
    site = load_site(site_path) if site_path else metadata.site
    site = site.with_origin(metadata.site.origin)
    survey = read_survey(survey_path, columns, site.origin, require_labels=not model_path)
    site = site.with_origin(None if metadata.schema.grid_cells else survey.origin)
    test_survey = fill_missing_rooms(read_survey(test_path, columns, site.origin), site)
    device_surveys = split_survey(survey, split, client_count, seed)
    policy = load_policy(strategy_spec, server_survey_path, columns)
    simulation = Simulation(
        initial_model, device_surveys, config, seed=seed, policy=policy, site=site
    )

    initial_scores = _score_model(initial_model, test_survey)
    history: list[RoundResult] = []
    with show_progress("Federating") as report_progress:

        def record_round(summary: RoundSummary, model: Model) -> None:
            if summary.outcome == "published":
                scores = _score_model(model, test_survey)
            else:
                scores = history[-1].scores if history else initial_scores
            history.append(RoundResult(summary, scores))
            max_rounds = round_count or config.federation.max_rounds
            report_progress(summary.round, max_rounds, format_distance(scores.mde_3d))

        final_model = simulation.run(round_count, record_round)
    if output_path:
        write_model(output_path, final_model)
    return SimulationResult(
        model=final_model,
        client_count=len(device_surveys),
        initial_scores=initial_scores,
        history=history,
        totals=simulation.compute_totals(),
        alerts=collect_device_alerts(simulation.rounds.device_registry.records),
        rejections=[entry for entry in simulation.message_log if entry.rejection],
    )


def _score_model(model: Model, survey: Survey) -> Scores:
    return compute_scores(predict(model, survey), survey)
