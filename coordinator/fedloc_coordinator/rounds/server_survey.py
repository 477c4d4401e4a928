"""The coordinator's own survey (`--survey`), taking part in rounds as one more device."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from fedloc.federation.downlink import TrainConfig
from fedloc.federation.local.trainer import LocalTrainer
from fedloc.federation.local.update import UpdateTask, build_update
from fedloc.federation.uplink import Report, RoundId
from fedloc.model.model import Model
from fedloc.surveys.survey import Survey
from fedloc.upkeep.outdated import still_current
from fedloc_coordinator.strategy.base import ClientUpdate, Round, State

SERVER_DEVICE = "(server survey)"
_HALF_LIFE_ROUNDS = 200
"""Rounds happen only while the site changes, so they measure a survey's age better than a clock."""
_MAX_HALF_LIVES = 30
_AP_PROPOSAL_ROUNDS = 5
"""After this, proposing the survey's APs would restore ones that have been retired since."""
_PLACEHOLDER_ROUND_ID = RoundId(0, 0, 0, 0, b"")
_UNLIMITED_BUDGET = 2**40


class ServerSurvey:
    """Builds an update and a report from the survey in each round.

    Its aggregation weight decays with age, so that newer scans dominate.
    """

    state_key = "ServerSurvey"

    def __init__(self, survey: Survey, model: Model) -> None:
        self.state: State = {}
        self._survey = survey.project_from(model.metadata.site.origin)
        self._trainer: LocalTrainer | None = None
        self._trainer_cache_key: object = None
        content = survey.point_hashes.tobytes() + survey.rssi_dbm.tobytes()
        self._digest = hashlib.sha256(content).hexdigest()

    @staticmethod
    def select_age_state(state: State) -> State:
        """Return the part of `state` that gives the survey's age, which outlasts a model."""
        return {key: state[key] for key in state.keys() & {"digest", "since"}}

    def compute_update(
        self, device_updates: Sequence[ClientUpdate], round: Round, config: TrainConfig
    ) -> ClientUpdate:
        """Train on the survey, or only propose if `device_updates` have no weight."""
        if self.state.get("digest") != self._digest:
            self.state |= {"digest": self._digest, "since": round.number, "aps_since": round.number}
        age_rounds = round.number - self.state["since"]
        proposal_age_rounds = round.number - self.state.setdefault("aps_since", round.number)
        device_weight = sum(update.weight for update in device_updates)
        task = UpdateTask(
            round.model,
            config if device_weight else None,
            _PLACEHOLDER_ROUND_ID._replace(round=round.number),
            round.seed,
            _UNLIMITED_BUDGET,
        )
        payload = build_update(task, self._get_trainer(round.model)).payload
        update = ClientUpdate.decode(SERVER_DEVICE, payload, round.model.metadata)
        # The survey regularizes the devices. If it outweighed them, the model would overfit it.
        scale = min(1.0, device_weight / max(update.weight, 1e-9))
        age_decay = 0.5 ** min(age_rounds / _HALF_LIFE_ROUNDS, _MAX_HALF_LIVES)
        aps = update.proposal.aps if proposal_age_rounds <= _AP_PROPOSAL_ROUNDS else ()
        return replace(
            update,
            counts=update.counts * scale * age_decay,
            proposal=replace(update.proposal, missing=(), aps=aps),
        )

    def build_report(self, published: Model, candidate: Model, round: int) -> Report | None:
        """Score `candidate`, or return None if the survey is older than its half-life."""
        if round - self.state["since"] > _HALF_LIFE_ROUNDS:
            return None
        evaluator = self._get_trainer(candidate).evaluator
        return evaluator.build_report(
            published, candidate, _PLACEHOLDER_ROUND_ID, _UNLIMITED_BUDGET
        )

    def _get_trainer(self, model: Model) -> LocalTrainer:
        metadata = model.metadata
        if self._trainer is None or self._trainer_cache_key != metadata.schema.outdated:
            scans = still_current(self._survey, metadata.schema)
            point_hashes = metadata.trained_on.trained_point_hashes
            self._trainer = LocalTrainer(scans, point_hashes, is_private=False)
            self._trainer_cache_key = metadata.schema.outdated
        return self._trainer
