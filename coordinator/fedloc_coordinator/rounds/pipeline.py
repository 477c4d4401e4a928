"""From a round's updates to a candidate, and from the candidate's scores to a verdict.

updates -> guards -> strategy -> guards -> broadcast -> candidate
proposals -> admission ----------------------^
unlabelled scans' part -> adaptation ---------^
reports -> guards -> verdict
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import FedlocError
from fedloc.federation.downlink import TrainConfig
from fedloc.federation.uplink import Report
from fedloc.model.metadata import Calibration
from fedloc.model.model import Model
from fedloc.model.schema import AP_TABLE, CELL_TABLE, ROOM_TABLE
from fedloc.model.schema_delta import SchemaDelta
from fedloc.surveys.survey import Survey
from fedloc.upkeep.site_upkeep import SiteUpkeep, UpkeepStep
from fedloc_coordinator.config import FederationSettings
from fedloc_coordinator.guards import build_default_guards
from fedloc_coordinator.guards.base import Guard
from fedloc_coordinator.guards.report_pooling import Evaluation, pool_reports
from fedloc_coordinator.rounds.admission import SchemaAdmission
from fedloc_coordinator.rounds.broadcast import Candidate, PatchBuilder
from fedloc_coordinator.rounds.convergence import MIN_SIGNIFICANT_GAIN
from fedloc_coordinator.rounds.selection import Cohort
from fedloc_coordinator.rounds.server_survey import SERVER_DEVICE, ServerSurvey
from fedloc_coordinator.rounds.training_coverage import (
    compute_training_coverage,
    select_retired_aps,
)
from fedloc_coordinator.strategy import CoverageFedAvg
from fedloc_coordinator.strategy.base import ClientUpdate, Round, State, Strategy

_ROUNDS_TO_CALIBRATE = 10
"""Every round scores the same held-out points, so each counts for this fraction of the evidence."""


class _StatefulComponent(Protocol):
    state: State


def _get_state_key(part: _StatefulComponent) -> str:
    """The key of `part.state` in a checkpoint: its class's own `state_key`. A user's strategy or
    guard that sets none is keyed by its class name, so it never inherits another class's state."""
    return str(vars(type(part)).get("state_key", type(part).__name__))


@dataclass(frozen=True, eq=False)
class Policy:
    """The pluggable parts of the pipeline. With `guards` None, the settings select them."""

    strategy: type[Strategy] = CoverageFedAvg
    guards: Sequence[type[Guard]] | None = None
    server_survey: Survey | None = None


@dataclass(frozen=True, eq=False)
class Verdict:
    model: Model
    """The published model from now on."""
    rejection: str
    """Empty if `model` is the candidate."""
    gain: float
    evaluation: Evaluation


@dataclass(frozen=True, eq=False)
class ScreeningResult:
    accepted: list[ClientUpdate]
    """Includes the server survey's update, unless every device's update was rejected."""
    rejections: dict[str, str]
    """The reason for each rejected device."""


class Pipeline:
    def __init__(
        self,
        policy: Policy,
        settings: FederationSettings,
        model: Model,
        states: Mapping[str, State],
    ) -> None:
        self.strategy = policy.strategy(settings)
        self.broadcast = PatchBuilder(settings.broadcast_share)
        self.adaptation = SiteUpkeep()
        if policy.guards is None:
            self._guards = build_default_guards(settings)
        else:
            self._guards = [guard_type() for guard_type in policy.guards]
        self._admission = SchemaAdmission(settings.max_new_rows)
        self._survey = ServerSurvey(policy.server_survey, model) if policy.server_survey else None
        parts: list[_StatefulComponent | None] = [
            self.strategy,
            self.broadcast,
            self._admission,
            self.adaptation,
            self._survey,
            *self._guards,
        ]
        self._parts = {_get_state_key(part): part for part in parts if part}
        for key, part in self._parts.items():
            part.state.update(states.get(key, {}))

    def copy_part_states(self) -> dict[str, State]:
        """Return a shallow copy of each part's state, by `state_key`."""
        return {key: dict(part.state) for key, part in self._parts.items()}

    def begin_run(self, model: Model, round_number: int) -> None:
        self.strategy.begin_run(model)
        self.adaptation.begin_run(round_number)

    def has_work(self, updates: Sequence[ClientUpdate], round: Round) -> bool:
        """Whether `updates` would change the model."""
        if not all(update.is_empty for update in updates):
            return True
        step = self._compute_adaptation_step(updates, round.model, round.decay)
        return step is not None and (
            bool(step.change.any())
            or step.delta != SchemaDelta()
            or step.metadata.trained_on != round.model.metadata.trained_on
        )

    def screen_updates(
        self, updates: Sequence[ClientUpdate], round: Round, config: TrainConfig
    ) -> ScreeningResult:
        server_updates = (
            [self._survey.compute_update(updates, round, config)] if self._survey else []
        )
        accepted = list(updates)
        rejections: dict[str, str] = {}
        for guard in self._guards:
            rejections |= guard.screen_updates([*accepted, *server_updates], round, config)
            accepted = [update for update in accepted if update.device not in rejections]
        rejections.pop(SERVER_DEVICE, None)
        return ScreeningResult([*accepted, *server_updates] if accepted else [], rejections)

    def build_candidate(
        self, updates: Sequence[ClientUpdate], round: Round, cohort: Cohort
    ) -> Candidate:
        change = self._run_strategy([update for update in updates if update.weight], round)
        coverage = compute_training_coverage(updates, round.model.metadata)
        model = round.model.with_metadata(trained_on=coverage)
        delta = self._admission.admit_proposals(updates, model.metadata)
        if step := self._compute_adaptation_step(updates, model, round.decay):
            model = Model(step.metadata, model.weights)
            change = np.where(step.taken, step.change, change)
            delta = _merge_adaptation_delta(delta, step)
        else:
            delta = replace(delta, retired=select_retired_aps(delta.aps, model.metadata))
        for guard in self._guards:
            change = guard.limit_change(change)
        rng = np.random.default_rng([round.seed, round.number])
        return self.broadcast.build_candidate(model, change, delta, cohort, rng)

    def discard_candidate(self) -> None:
        self.strategy.rejected()
        self.broadcast.discard_residual()
        self.adaptation.rejected()

    def review_candidate(
        self, candidate: Model, reports: Sequence[Report], round: Round
    ) -> Verdict:
        published = round.model.metadata
        schema = candidate.metadata.schema
        if self._survey:
            server_report = self._survey.build_report(round.model, candidate, round.number)
            reports = [*reports, server_report] if server_report else reports
        evaluation = pool_reports(reports, schema)
        reasons = [guard.review_candidate(evaluation) for guard in self._guards]
        if any(reasons):
            self.discard_candidate()
            return Verdict(round.model, "; ".join(filter(None, reasons)), 0.0, evaluation)
        self._admission.charge_quotas(schema)
        self.adaptation.published(published.schema, schema)
        calibration = _recalibrate_radius(candidate.metadata.calibration, evaluation)
        model = candidate.with_metadata(version=published.version + 1, calibration=calibration)
        # New entries are still untrained, so a run that adds them has not stalled.
        has_new_entries = any(
            (schema.map_indexes_to(published.schema, table) < 0).any()
            for table in (AP_TABLE, CELL_TABLE, ROOM_TABLE)
        )
        gain = max(evaluation.gain, MIN_SIGNIFICANT_GAIN) if has_new_entries else evaluation.gain
        return Verdict(model, "", gain, evaluation)

    def _compute_adaptation_step(
        self, updates: Sequence[ClientUpdate], model: Model, decay: float
    ) -> UpkeepStep | None:
        adaptations = [update.adaptation for update in updates if update.adaptation]
        return self.adaptation.step(adaptations, model, decay) if adaptations else None

    def _run_strategy(self, updates: Sequence[ClientUpdate], round: Round) -> Array:
        weights = round.model.weights
        change = np.asarray(self.strategy.aggregate(updates, round) if updates else 0 * weights)
        if change.shape != weights.shape or not np.isfinite(change).all():
            raise FedlocError(
                f"{type(self.strategy).__name__}.aggregate must return one finite number for each "
                f"of the model's {len(weights):,} weights. It returned shape {change.shape}."
            )
        return change


def _merge_adaptation_delta(admitted: SchemaDelta, step: UpkeepStep) -> SchemaDelta:
    # No missing AP is retired for an admitted one here: adaptation lets new APs inherit first.
    retired = (*select_retired_aps((), step.metadata), *step.delta.retired)
    admitted_aps = (ap for ap in admitted.aps if set(ap.names).isdisjoint(step.delta.retired))
    return replace(
        admitted,
        aps=(*step.delta.aps, *admitted_aps),
        retired=retired[: len(step.metadata.schema.aps) - 1],
        outdated=step.delta.outdated,
        moved=step.delta.moved,
    )


def _recalibrate_radius(calibration: Calibration, evaluation: Evaluation) -> Calibration:
    shortfall = evaluation.radius_shortfall
    if calibration.learned_fraction:
        # After adaptation, old surveys test only unchanged areas, so they cannot shrink the radius.
        shortfall = max(shortfall, 1.0)
    return calibration.rescale(shortfall, evaluation.radius_point_count / _ROUNDS_TO_CALIBRATE)
