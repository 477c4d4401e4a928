"""Training on a whole survey: a calibrated model, and a held-out estimate of its error."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import FedlocError
from fedloc.model.inference import predict
from fedloc.model.metadata import Calibration, ModelMetadata, TrainingCoverage
from fedloc.model.metrics import Scores, compute_radius_shortfall, compute_scores
from fedloc.model.model import Model
from fedloc.model.network import Network
from fedloc.surveys.survey import Survey
from fedloc.training.batches import Batch, generate_batches
from fedloc.training.estimate import Evidence, count_room_scans, recommend_room_scans
from fedloc.training.examples import Examples
from fedloc.training.holdout import Holdout, hash_trained_blocks, split_holdout
from fedloc.training.numpy_backend import NumpyBackend
from fedloc.training.presets import PRESETS
from fedloc.training.recipe import Schedule
from fedloc.training.summary import TrainingResult

_SECOND_STAGE_MARGIN = 1.1
"""The second stage shrinks the predicted spread by more than it reduces the error."""
Progress = Callable[[int, int], None]
"""Takes the number of completed steps, and the total."""


class Backend(Protocol):
    """Runs the optimizer: Keras on a server, or NumPy anywhere."""

    takes_local_batches: bool

    def __init__(self, network: Network, schedule: Schedule, seed: int) -> None: ...

    def fit(self, batches: Iterator[Batch], rates: Array, on_steps: Callable[[int], None]) -> None:
        """Take a step for each of `rates`. Call `on_steps` with the count since its last call."""

    def get_weights(self) -> Array: ...


def build_training_network(metadata: ModelMetadata, schedule: Schedule) -> Network:
    dropout = tuple(rate * schedule.dropout_scale for rate in metadata.architecture.trunk_dropout)
    return Network.from_schema(
        replace(metadata.architecture, trunk_dropout=dropout), metadata.schema
    )


class _StageRunner:
    """Trains one network in successive stages, and reports their combined progress."""

    def __init__(
        self,
        metadata: ModelMetadata,
        schedule: Schedule,
        backend: type[Backend],
        seed: int,
        progress: Progress,
    ) -> None:
        self._metadata = metadata
        self._schedule = schedule
        self._backend = backend(build_training_network(metadata, schedule), schedule, seed)
        self._rng = np.random.default_rng(seed)
        self._progress = progress
        self._completed_steps = 0

    def run_stage(self, scans: Survey, step_count: int) -> Model:
        examples = Examples.from_survey(scans, self._metadata)
        if not len(examples):
            raise FedlocError("Too few scans detect a stable AP. Survey more points, or longer.")
        batch_size = self._schedule.batch_size
        batches = generate_batches(
            examples, self._rng, batch_size, step_count, self._backend.takes_local_batches
        )
        learning_rates = self._schedule.compute_learning_rates(step_count)
        self._backend.fit(batches, learning_rates, self._report_progress)
        support = tuple(np.round(examples.coverage, 2).tolist())
        trained_on = TrainingCoverage(support, hash_trained_blocks(scans))
        return Model(replace(self._metadata, trained_on=trained_on), self._backend.get_weights())

    def _report_progress(self, step_count: int) -> None:
        self._completed_steps += step_count
        self._progress(self._completed_steps, self._schedule.steps)


def train(
    survey: Survey,
    metadata: ModelMetadata,
    backend: type[Backend] = NumpyBackend,
    seed: int = 0,
    epochs: int | None = None,
    progress: Progress = lambda completed, total: None,
) -> TrainingResult:
    """Train on `survey` without a holdout, then measure and calibrate on the holdout.

    If the preset's schedule has a second stage, training continues on all labelled scans.
    Raises FedlocError if no scan detects an AP of the schema.
    """
    survey = survey if survey.is_labelled.all() else survey.take(survey.is_labelled)
    schedule = PRESETS[metadata.preset].build_schedule(survey, epochs)
    runner = _StageRunner(metadata, schedule, backend, seed, progress)
    interval = schedule.holdout_interval
    holdout = split_holdout(survey, interval=interval)
    evidence = Evidence.from_holdout(survey, holdout, interval)
    first_stage_steps = int(schedule.steps * schedule.first_stage_fraction)
    model = runner.run_stage(holdout.train, first_stage_steps)
    board_error_m = _measure_board_error_m(model, holdout) if evidence.distance else None
    calibration = metadata.calibration
    estimate = None
    if len(holdout.test):
        calibration = _calibrate_radius(model, holdout)
        predictions = predict(model.with_metadata(calibration=calibration), holdout.test)
        estimate = evidence.filter_scores(compute_scores(predictions, holdout.test))
    if first_stage_steps < schedule.steps:
        model = runner.run_stage(survey, schedule.steps - first_stage_steps)
    trained_on = replace(
        model.metadata.trained_on,
        expected_error_m=_round_error_m(estimate),
        expected_board_error_m=board_error_m,
    )
    rooms = count_room_scans(survey)
    room_scan_count = recommend_room_scans(len(rooms), interval)
    return TrainingResult(
        model=model.with_metadata(calibration=calibration, trained_on=trained_on),
        estimate=estimate,
        has_whole_blocks=holdout.has_whole_blocks,
        evidence=evidence,
        recommended_room_scans=room_scan_count,
        sparse_rooms=tuple(room for room in rooms if room.scan_count < room_scan_count),
    )


def _round_error_m(scores: Scores | None) -> float | None:
    if scores is None or scores.mde_3d is None:
        return None
    return round(scores.mde_3d, 2)


def _measure_board_error_m(model: Model, holdout: Holdout) -> float | None:
    """Return the held-out error from 2.4 GHz readings alone, if the model has other bands too."""
    if not (model.metadata.schema.bands > 2).any():
        return None
    scans = holdout.test.to_2_4_ghz()
    return _round_error_m(compute_scores(predict(model, scans), scans))


def _calibrate_radius(model: Model, holdout: Holdout) -> Calibration:
    shortfall = None
    if holdout.has_whole_blocks:
        predictions = predict(model.without_min_radius(), holdout.test)
        shortfall = compute_radius_shortfall(predictions, holdout.test)
    point_count = len(np.unique(holdout.test.point_hashes))
    return model.metadata.calibration.rescale(_SECOND_STAGE_MARGIN * (shortfall or 1), point_count)
