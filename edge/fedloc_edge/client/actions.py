"""The actions that a client returns for its driver to perform."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from fedloc.federation.downlink import Renewal
from fedloc.model.model import Model
from fedloc.mqtt.message import Publish
from fedloc.storage.serialization import Key
from fedloc_edge.client.drift import Drift


@dataclass(frozen=True)
class ClientState:
    """What a device stores across restarts, beside its model. As an action: save this state."""

    fleet: Annotated[str, Key("fleet")] = ""
    site_digest: Annotated[str, Key("site_digest")] = ""
    epoch: Annotated[int, Key("epoch")] = 0
    drift: Annotated[Drift, Key("drift")] = field(default_factory=Drift)
    is_joining: Annotated[bool, Key("joining")] = False
    """True after `edge-client join`: the next announcement may come from a different fleet."""


@dataclass(frozen=True, eq=False)
class SaveModel:
    model: Model
    is_final: bool
    """False during a training run, when the next model follows within seconds."""


@dataclass(frozen=True)
class SaveSite:
    site_json: bytes


@dataclass(frozen=True)
class MarkLearned:
    """Record that `model_version` was trained on `survey_ids`."""

    survey_ids: frozenset[int]
    model_version: int


@dataclass(frozen=True)
class MarkRolledBack:
    """Record that the fleet has returned to `base_version`, and lost what it learned later."""

    base_version: int


@dataclass(frozen=True)
class MarkQuarantined:
    """Quarantine the surveys in `reasons`, by id, and release all others."""

    reasons: Mapping[int, str]


StoreAction = ClientState | SaveModel | SaveSite | MarkLearned | MarkRolledBack | MarkQuarantined
Action = Publish | StoreAction | Renewal


class Outbox:
    """The actions that the parts of a client have queued, in order.

    `state` changes only through `save_state`, so no change to it goes unsaved.
    """

    def __init__(self, state: ClientState) -> None:
        self._state = state
        self._actions: list[Action] = []

    @property
    def state(self) -> ClientState:
        return self._state

    def save_state(self, state: ClientState) -> None:
        self._state = state
        self.append(state)

    def append(self, action: Action) -> None:
        self._actions.append(action)

    def drain(self) -> list[Action]:
        actions = self._actions
        self._actions = []
        return actions
