"""`coordinator simulate`: the production round logic on both sides, joined in memory."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from fedloc.errors import FedlocError
from fedloc.model.model import Model
from fedloc.mqtt.message import Publish
from fedloc.storage.serialization import Key
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc_coordinator.config import CoordinatorConfig
from fedloc_coordinator.rounds.machine import (
    SLOW_DEVICE_FACTOR,
    Fading,
    RoundStateMachine,
    get_unit_gain,
)
from fedloc_coordinator.rounds.message_log import MessageLogEntry, RoundSummary
from fedloc_coordinator.rounds.pipeline import Policy
from fedloc_coordinator.rounds.state import Checkpoint, FleetState
from fedloc_edge.client.actions import ClientState
from fedloc_edge.client.client import Client
from fedloc_edge.client.local_data import LocalData
from fedloc_edge.storage.unlabelled_scans import MAX_SEGMENT_COUNT, SEGMENT_SCAN_COUNT

Transport = Callable[[Publish], Iterable[Publish]]
"""Maps a sent message to those delivered. Experiments use it to drop, repeat or alter messages."""

_STALL_MARGIN_S = 200
"""A simulation has stalled if no round opens within three extended deadlines and this margin."""


def build_rayleigh_fading(seed: int) -> Fading:
    def sample_gain(device: str, round_number: int) -> float:
        rng = np.random.default_rng([seed, round_number, zlib.crc32(device.encode())])
        return float(rng.exponential())

    return sample_gain


@dataclass
class TrafficTotals:
    uplink_bits_total: Annotated[int, Key("uplink_bits_total")] = 0
    uplink_bits_max_update: Annotated[int, Key("uplink_bits_max_update")] = 0
    downlink_bits_total: Annotated[int, Key("downlink_bits_total")] = 0
    snapshot_bits_total: Annotated[int, Key("snapshot_bits_total")] = 0
    presence_bits_total: Annotated[int, Key("presence_bits_total")] = 0


class Simulation:
    """A coordinator and its devices. Virtual time advances only when no message is queued."""

    def __init__(
        self,
        model: Model,
        surveys: Mapping[str, Survey],
        config: CoordinatorConfig,
        *,
        seed: int = 0,
        policy: Policy | None = None,
        site: Site | None = None,
        transport: Transport = lambda message: (message,),
    ) -> None:
        start = Checkpoint(FleetState("simulation", model.digest, seed=seed), model)
        fading = (
            build_rayleigh_fading(seed) if config.channel.fading == "rayleigh" else get_unit_gain
        )
        self.rounds = RoundStateMachine(
            start, config, site or model.metadata.site, policy, fading=fading
        )
        self.devices: dict[str, Client] = {}
        self.message_log: list[MessageLogEntry] = []
        self.history: list[RoundSummary] = []
        self.now_s = 0.0
        self._transport = transport
        self._queue: deque[Publish] = deque()
        self._retained: list[Publish] = []
        self._on_round: Callable[[RoundSummary, Model], None] = lambda summary, model: None
        self._stall_timeout_s = (
            3 * SLOW_DEVICE_FACTOR * config.federation.deadline_s + _STALL_MARGIN_S
        )
        self.perform_actions(self.rounds.handle_connect(self.now_s))
        for name, survey in surveys.items():
            self.set_device_surveys(name, survey)

    def set_device_surveys(self, name: str, *surveys: Survey, confirmed: bool = False) -> None:
        """Start device `name` with `surveys`, or replace the surveys of a running device.

        Scans with neither coordinates nor a room become its unlabelled scans.
        """
        if name not in self.devices:
            self.devices[name] = Client(
                self.rounds.topics.site_id, name, None, ClientState(), clock=lambda: self.now_s
            )
            for message in self._retained:
                self.perform_actions(
                    self.devices[name].receive(message.topic, message.payload, self.now_s)
                )
        device = self.devices[name]
        self.perform_actions(
            device.set_surveys(
                LocalData.from_surveys(surveys, device.state.drift.surveys_revision + 1, confirmed),
                self.now_s,
            )
        )
        scans = Survey.concatenate(surveys)
        has_readings = np.diff(scans.starts) > 0
        unlabelled_indexes = np.flatnonzero(
            ~scans.has_coordinates & (scans.room == "") & has_readings
        )
        newest_indexes = unlabelled_indexes[-MAX_SEGMENT_COUNT * SEGMENT_SCAN_COUNT :]
        self.perform_actions(device.set_unlabelled_scans(scans.take(newest_indexes), self.now_s))
        self.perform_actions(device.handle_connect(self.now_s))

    def run(
        self, rounds: int | None, on_round: Callable[[RoundSummary, Model], None] | None = None
    ) -> Model:
        """Run this many `rounds`, or with None until convergence. Return the published model."""
        self._on_round = on_round or self._on_round
        machine = self.rounds
        machine.extend_run(rounds)
        last_round = machine.state.round
        last_progress_s = self.now_s
        while True:
            self._deliver_messages()
            if machine.is_finished or (machine.is_idle and not machine.progress.needs_rounds):
                return machine.model
            if machine.state.round != last_round:
                last_round = machine.state.round
                last_progress_s = self.now_s
            elif self.now_s - last_progress_s > self._stall_timeout_s:
                raise FedlocError(
                    "No round can start: too few clients have scans, or the channel cannot "
                    "carry the smallest update. Check min_clients and the [channel] settings."
                )
            self.advance_time(1)

    def advance_time(self, seconds: int) -> None:
        for _ in range(seconds):
            self.now_s += 1
            for device in self.devices.values():
                self.perform_actions(device.tick(self.now_s))
            self.perform_actions(self.rounds.tick(self.now_s))
            self._deliver_messages()

    def compute_totals(self) -> TrafficTotals:
        return TrafficTotals(
            sum(summary.uplink_bits for summary in self.history),
            max((summary.uplink_bits_max_update for summary in self.history), default=0),
            sum(summary.downlink_bits for summary in self.history),
            sum(entry.bits for entry in self.message_log if entry.kind == "snapshot"),
            sum(entry.bits for entry in self.message_log if entry.kind == "presence"),
        )

    def perform_actions(self, actions: Iterable[object]) -> None:
        for action in actions:
            if isinstance(action, Publish):
                self._queue.extend(self._transport(action))
            elif isinstance(action, MessageLogEntry):
                self.message_log.append(action)
            elif isinstance(action, RoundSummary):
                self.history.append(action)
                self._on_round(action, self.rounds.model)

    def _deliver_messages(self) -> None:
        topics = self.rounds.topics
        while self._queue:
            message = self._queue.popleft()
            receivers: Iterable[Client | RoundStateMachine] = [self.rounds]
            if message.topic == topics.round:
                receivers = list(self.devices.values())
                self._retained = [message]
            elif topics.parse_uplink(message.topic) is None:
                receivers = [self.devices[message.topic.rpartition("/")[2]]]
            for receiver in receivers:
                self.perform_actions(receiver.receive(message.topic, message.payload, self.now_s))
