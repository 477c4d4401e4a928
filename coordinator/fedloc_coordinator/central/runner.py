"""`coordinator train`, from survey files to a model file."""

from collections.abc import Sequence
from pathlib import Path

from fedloc.model.metadata import PresetName
from fedloc.storage.files import check_writable
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.site import load_site
from fedloc.surveys.survey import Survey
from fedloc.terminal import show_progress
from fedloc.training.central import train
from fedloc.training.new_model import build_metadata
from fedloc.training.summary import TrainingResult
from fedloc_coordinator.central.flash import fit_to_flash, scale_epochs
from fedloc_coordinator.central.loading import import_keras_model
from fedloc_coordinator.evaluation.mismatches import check_site
from fedloc_export.model_file import write_model


def train_model(
    survey_paths: Sequence[Path],
    output_path: Path,
    *,
    columns: dict[str, str],
    preset: PresetName = "default",
    site_path: Path | None = None,
    seed: int = 0,
    epoch_count: int | None = None,
    max_flash_bytes: int | None = None,
) -> TrainingResult:
    """Train with Keras, showing progress on a terminal, and write the model to `output_path`.

    With `max_flash_bytes`, the network is narrowed until its board export fits.
    """
    check_writable(output_path, inputs=[*survey_paths, site_path])
    site = load_site(site_path)
    survey = Survey.concatenate([read_survey(path, columns, site.origin) for path in survey_paths])
    metadata = build_metadata(survey, preset, site)
    check_site(metadata.site, metadata.schema)
    if max_flash_bytes:
        narrowed_metadata = fit_to_flash(metadata, survey, max_flash_bytes)
        epoch_count = epoch_count or scale_epochs(narrowed_metadata, metadata, survey)
        metadata = narrowed_metadata
    with show_progress("Training") as report_progress:
        backend = import_keras_model().KerasBackend
        result = train(survey, metadata, backend, seed, epoch_count, report_progress)
    write_model(output_path, result.model)
    return result
