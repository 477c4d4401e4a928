"""`coordinator evaluate`, from file paths to scores."""

from dataclasses import dataclass
from pathlib import Path

from fedloc.model.inference import predict
from fedloc.model.metrics import Scores, compute_scores
from fedloc.model.model import Model
from fedloc.storage.files import check_writable, write_atomically
from fedloc.storage.serialization import to_dict
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.survey import Survey
from fedloc_coordinator.evaluation.knn import get_ranking_key, predict_baselines
from fedloc_coordinator.evaluation.mismatches import check_test_survey
from fedloc_coordinator.evaluation.report import render_report
from fedloc_coordinator.evaluation.rooms import fill_missing_rooms
from fedloc_coordinator.evaluation.tracks import track_predictions
from fedloc_export.boards import list_other_band_aps
from fedloc_export.model_file import read_model

MODEL_LABEL = "fedloc"


@dataclass(frozen=True)
class EvaluationResult:
    scores: Scores
    baseline_scores: dict[str, Scores]
    """By label. Empty without a training survey."""

    def to_dict(self) -> dict[str, object]:
        """Return the object that `--json` prints, which has only the best baseline."""
        document = to_dict(self.scores)
        if self.baseline_scores:
            document["knn"] = to_dict(min(self.baseline_scores.values(), key=get_ranking_key))
        return document


def evaluate_model(
    model_path: Path,
    survey_path: Path,
    *,
    columns: dict[str, str],
    report_path: Path | None = None,
    training_survey_path: Path | None = None,
    track: bool = False,
    only_2_4_ghz: bool = False,
) -> EvaluationResult:
    """Score the model, and k-NN on `training_survey_path`. Write HTML to `report_path`."""
    model = read_model(model_path)
    site = model.metadata.site
    survey = fill_missing_rooms(_load_survey(survey_path, columns, model, only_2_4_ghz), site)
    check_test_survey(survey, model.metadata.schema)
    if report_path:
        check_writable(report_path, inputs=[model_path, survey_path, training_survey_path])
    predictions = predict(model, survey)
    if track:
        predictions = track_predictions(predictions, survey, site)
    baselines = {}
    if training_survey_path:
        training_survey = _load_survey(training_survey_path, columns, model, only_2_4_ghz)
        for label, baseline in predict_baselines(training_survey, survey).items():
            baselines[label] = fill_missing_rooms(baseline, site)
    if report_path:
        page = render_report(model, survey, {MODEL_LABEL: predictions, **baselines})
        write_atomically(report_path, page.encode())
    return EvaluationResult(
        compute_scores(predictions, survey),
        {label: compute_scores(baseline, survey) for label, baseline in baselines.items()},
    )


def _load_survey(path: Path, columns: dict[str, str], model: Model, only_2_4_ghz: bool) -> Survey:
    survey = read_survey(path, columns, model.metadata.site.origin)
    return survey.to_2_4_ghz(set(list_other_band_aps(model))) if only_2_4_ghz else survey
