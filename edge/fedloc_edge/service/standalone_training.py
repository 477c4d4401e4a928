"""`edge-client train`: central training on the device, in NumPy."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedloc.errors import FedlocError
from fedloc.model.model import Model
from fedloc.storage.files import check_writable
from fedloc.surveys.site import Site, load_site
from fedloc.surveys.survey import Survey
from fedloc.terminal import to_printable
from fedloc.training import central
from fedloc.training.new_model import build_metadata
from fedloc.training.summary import TrainingResult
from fedloc.upkeep.outdated import still_current
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_edge.storage.survey_info import SurveyInfo
from fedloc_edge.survey_status import NOT_LEARNED_VERSION, format_quarantine_message
from fedloc_export.model_file import write_model

log = logging.getLogger(__name__)


def train_on_device(
    state: StateDirectory,
    output_path: Path | None,
    site_path: Path | None,
    seed: int,
    force: bool,
    progress: central.Progress,
) -> TrainingResult:
    """Train the next model version, and write it to `output_path` or as the device's own.

    `force` includes the scans that predate an AP replacement.
    """
    if output_path and output_path.resolve() == state.model_path.resolve():
        output_path = None
    if not output_path and state.is_in_fleet():
        raise FedlocError(
            "This device is in a fleet, whose rounds learn its surveys. To train a separate model, "
            "name another file with -o."
        )
    check_writable(output_path or state.model_path, inputs=[site_path, state.database_path])
    site = load_site(site_path) if site_path else state.load_site()
    previous = state.load_model()
    site = site or (previous.metadata.site if previous else Site())
    surveys = _select_surveys(state)
    scans = _load_scans(state, surveys, None if force else previous).project_from(site.origin)
    metadata = build_metadata(scans, "default", site)
    if previous:
        site_id = site.id or previous.metadata.site_id
        metadata = replace(metadata, site_id=site_id, version=previous.metadata.version + 1)
    result = central.train(scans, metadata, seed=seed, progress=progress)
    if output_path:
        write_model(output_path, result.model)
    else:
        state.save_model(result.model)
        state.store.mark_learned([survey.id for survey in surveys], result.model.metadata.version)
    return result


def _select_surveys(state: StateDirectory) -> list[SurveyInfo]:
    """Return the surveys that have scans, and log the quarantined ones instead."""
    surveys = [survey for survey in state.store.list_surveys() if survey.scan_count]
    for survey in surveys:
        if reason := survey.status.quarantine_reason:
            log.warning("%s", to_printable(format_quarantine_message(survey.id, reason)))
    return [survey for survey in surveys if not survey.status.is_quarantined]


def _load_scans(
    state: StateDirectory, surveys: Sequence[SurveyInfo], model: Model | None
) -> Survey:
    """Load the scans of `surveys`, except those that `model` records as outdated."""
    scans, survey_ids = state.store.load_training_sample(surveys)
    if not scans.is_labelled.any():
        raise FedlocError(
            "There is no survey to train on. Take one on the page, "
            "or with 'edge-client survey add'."
        )
    if model is None:
        return scans
    versions = {survey.id: survey.first_model_version or NOT_LEARNED_VERSION for survey in surveys}
    scan_versions = np.array([versions[survey_id] for survey_id in survey_ids.tolist()])
    current_scans = still_current(scans, model.metadata.schema, scan_versions)
    if 2 * len(current_scans) < len(scans):
        raise FedlocError(
            "Most of the surveys are from before APs were replaced, so a new model would be worse "
            "than the adapted one. Survey again, and remove the old surveys. Or pass --force."
        )
    return current_scans
