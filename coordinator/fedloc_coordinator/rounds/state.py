"""The coordinator's persistent state. Each checkpoint holds all of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated

from fedloc.model.model import Model
from fedloc.storage.serialization import Key
from fedloc_coordinator.rounds.convergence import RunProgress
from fedloc_coordinator.rounds.device_registry import DeviceRecord
from fedloc_coordinator.rounds.server_survey import ServerSurvey
from fedloc_coordinator.strategy.base import State


@dataclass(frozen=True)
class FleetState:
    """The state machine's own state."""

    fleet: Annotated[str, Key("fleet")]
    """A random id. Devices store it, to detect a coordinator with a new state directory."""
    source_digest: Annotated[str, Key("source_digest")]
    """The digest of the model file that the operator last passed."""
    source_version: Annotated[int, Key("source_version")] = 1
    """The version as which that model was published."""
    seed: Annotated[int, Key("seed")] = 0
    takeover: Annotated[bool, Key("takeover")] = False
    epoch: Annotated[int, Key("epoch")] = 1
    """Increases when the model is replaced or rolled back, which invalidates all work in flight."""
    base_version: Annotated[int, Key("base_version")] = 0
    """The version that the last rollback went back to; 0 after a replacement."""
    round: Annotated[int, Key("round")] = 0
    """The last round opened."""
    budgets: Annotated[Mapping[str, int], Key("budgets")] = field(default_factory=dict)
    """Not empty while that round is open."""
    downlink_bits: Annotated[int, Key("downlink_bits")] = 0

    @property
    def is_round_open(self) -> bool:
        return bool(self.budgets)

    @property
    def last_closed_round(self) -> int:
        return self.round - 1 if self.is_round_open else self.round


@dataclass(frozen=True, eq=False)
class Checkpoint:
    state: FleetState
    model: Model
    progress: RunProgress = field(default_factory=RunProgress)
    devices: Mapping[str, DeviceRecord] = field(default_factory=dict)
    parts: Mapping[str, State] = field(default_factory=dict)
    """The state of the strategy, each guard and the rest of the pipeline, by `state_key`."""

    def switch_model(self, model: Model, base_version: int) -> "Checkpoint":
        """Publish `model` as the next version, in a new epoch, and retrain on every survey.

        `base_version` is the version rolled back to, or 0 for a replacement. Of the pipeline's
        state, only the age of the server survey is preserved.
        """
        state = self.state
        metadata = self.model.metadata
        survey_state = self.parts.get(ServerSurvey.state_key, {})
        return Checkpoint(
            replace(state, epoch=state.epoch + 1, base_version=base_version, budgets={}),
            model.with_metadata(
                site_id=metadata.site_id,
                site=metadata.site,
                version=metadata.version + 1,
                schema_version=metadata.schema_version + 1,
            ),
            self.progress.start_run(state.round),
            {
                name: _roll_back_record(record, base_version)
                for name, record in self.devices.items()
            },
            {ServerSurvey.state_key: ServerSurvey.select_age_state(survey_state)},
        )


def _roll_back_record(record: DeviceRecord, base_version: int) -> DeviceRecord:
    """Mark the device's data as unlearned, and clear a withdrawal that the rollback resolves."""
    withdrawn_version = record.withdrawn_version if record.withdrawn_version <= base_version else 0
    return replace(record, learned_revision=-1, withdrawn_version=withdrawn_version)
