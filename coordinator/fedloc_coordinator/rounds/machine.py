"""The state machine of Algorithm 1. Messages and the time go in, and actions come out.

    idle --invite--> train --aggregate--> check --publish or reject--> idle

In "train", the invited devices send updates. In "check", everyone gets the candidate as a patch,
and the invited score it. Each phase ends when all have answered, or at its deadline. The
pipeline processes the responses.

A checkpoint precedes every announcement that depends on it. After a crash the open round starts
again from "train" and devices resend the same updates, so none is lost and none counts twice.
"""

import logging
import math
import secrets
from collections.abc import Callable
from dataclasses import replace

from fedloc.errors import ProtocolError
from fedloc.federation.downlink import (
    CHUNK_BYTES,
    Announcement,
    Chunk,
    Downlink,
    Invitation,
    Phase,
    Sign,
    TrainConfig,
    VersionMismatchError,
    Welcome,
    pack_signed,
)
from fedloc.federation.topics import Topics, UplinkKind
from fedloc.federation.uplink import (
    ENCRYPTION_OVERHEAD_BITS,
    ENCRYPTION_OVERHEAD_BYTES,
    Fetch,
    Hello,
    RoundId,
)
from fedloc.mqtt.message import Publish
from fedloc.surveys.site import Site
from fedloc.upkeep.site_upkeep import UpkeepPlan
from fedloc_coordinator.config import CoordinatorConfig
from fedloc_coordinator.rounds.device_registry import DIGEST_PREFIX_LENGTH, DeviceRegistry
from fedloc_coordinator.rounds.downloads import DownloadCache
from fedloc_coordinator.rounds.message_log import MessageLogEntry, Outcome, RoundSummary
from fedloc_coordinator.rounds.open_round import OpenRound
from fedloc_coordinator.rounds.pipeline import Pipeline, Policy, Verdict
from fedloc_coordinator.rounds.selection import Cohort, has_enough_devices, select_cohort
from fedloc_coordinator.rounds.state import Checkpoint
from fedloc_coordinator.strategy.base import Round

log = logging.getLogger(__name__)

Action = Publish | Checkpoint | MessageLogEntry | RoundSummary
Fading = Callable[[str, int], float]
"""A device's power gain |h|² in a round, about its mean."""

SLOW_DEVICE_FACTOR = 4
"""A phase waits this many times longer while a device that has answered late is pending."""
_CHECK_DEADLINE_FRACTION = 0.5
_RETRY_DELAY_S = 2.0
"""After a round without a quorum."""
_UNKNOWN_DEVICES = "(strangers)"
"""Unregistered devices share this name in the message log, so that invented ids cannot fill it."""


def get_unit_gain(device: str, round_number: int) -> float:
    """The `Fading` of a channel that does not fade."""
    return 1.0


class RoundStateMachine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: CoordinatorConfig,
        site: Site,
        policy: Policy | None = None,
        sign: Sign | None = None,
        fading: Fading = get_unit_gain,
    ) -> None:
        self.state = checkpoint.state
        self.progress = checkpoint.progress
        self.device_registry = DeviceRegistry(checkpoint.devices)
        self._downloads = DownloadCache(site, checkpoint.model)
        self.model = checkpoint.model.with_metadata(site=self._downloads.site_without_plans)
        self.topics = Topics(self.model.metadata.site_id)
        self.boot = secrets.token_hex(8)
        self._config = config
        self._settings = config.federation
        self._pipeline = Pipeline(policy or Policy(), self._settings, self.model, checkpoint.parts)
        self._part_states = (
            self._pipeline.copy_part_states()
        )  # the state between rounds, which a restart needs
        self._sign = sign
        self._fading = fading
        self._encryption_bytes = ENCRYPTION_OVERHEAD_BYTES if sign else 0
        self._sequence = 0
        self._open_round: OpenRound | None = None
        self._round_id: RoundId | None = None
        self._retry_at_s = 0.0
        self._restarted_after_round: int | None = None
        self._actions: list[Action] = []

    @property
    def is_idle(self) -> bool:
        return not self.state.is_round_open

    @property
    def is_finished(self) -> bool:
        goal = self.progress.goal_round
        return goal is not None and self.state.round >= goal and self.is_idle

    @property
    def is_settled(self) -> bool:
        """Whether the published model is likely to stay for a while."""
        is_before_first_round = self.state.round == self.progress.run_start
        return self.is_idle and (
            self.is_finished or is_before_first_round or not self.progress.needs_rounds
        )

    def build_checkpoint(self) -> Checkpoint:
        return Checkpoint(
            self.state,
            self.model,
            self.progress,
            dict(self.device_registry.records),
            self._part_states,
        )

    def set_round_limit(self, rounds: int | None) -> None:
        """Finish after this many `rounds`, or with None, never."""
        self.progress = self.progress.with_round_limit(rounds, self.state.last_closed_round)

    def extend_run(self, round_count: int | None) -> None:
        """Finish after `round_count` more rounds. Unlike `set_round_limit`, start no new run."""
        goal_round = self.state.round + round_count if round_count is not None else None
        self.progress = replace(self.progress, goal_round=goal_round)

    def list_lagging_devices(self, now_s: float) -> list[str]:
        """Return the devices, online or in this run, that have not confirmed the model."""
        online = set(self.device_registry.list_online_devices(now_s))
        return [
            device
            for device, record in self.device_registry.records.items()
            if record.digest != self.model.digest[:DIGEST_PREFIX_LENGTH]
            and (device in online or record.last_invited > self.progress.run_start)
        ]

    def handle_connect(self, now_s: float) -> list[Action]:
        if self._open_round:
            self._open_round.phase_start_s = now_s
        elif not self.is_idle:
            self._open_round = self._build_open_round(now_s)
        self._send_announcement()
        return self._drain_actions()

    def set_site(self, site: Site) -> list[Action]:
        downloads = DownloadCache(site, self.model)
        if downloads.site_digest != self._downloads.site_digest:
            self._downloads = downloads
            self.model = self.model.with_metadata(site=downloads.site_without_plans)
            self._actions.append(self.build_checkpoint())
            if self._round_id:
                self._send_announcement()
        return self._drain_actions()

    def receive(self, topic: str, payload: bytes, now_s: float) -> list[Action]:
        """Handle one uplink message. In an enrolled fleet, `payload` is already decrypted."""
        uplink = self.topics.parse_uplink(topic)
        if uplink is None:
            return []
        device, kind = uplink
        if kind in ("hello", "fetch"):
            self._handle_presence(device, kind, payload, now_s)
        else:
            self._handle_response(device, kind, payload, now_s)
        return self._drain_actions()

    def tick(self, now_s: float) -> list[Action]:
        if self._open_round and now_s >= self._compute_phase_end_s(self._open_round):
            self._end_phase(self._open_round, now_s)
        elif self.is_idle and self._round_id:
            self._try_open_round(now_s)
        return self._drain_actions()

    # The phases

    def _try_open_round(self, now_s: float) -> bool:
        """Open the next round if one is due and has enough devices. Return whether it opened."""
        if self.is_finished or not self.progress.needs_rounds or now_s < self._retry_at_s:
            return False
        registry = self.device_registry
        round_number = self.state.round + 1
        is_first_round = self.state.round == self.progress.run_start
        eligible = registry.list_eligible_devices(now_s)
        since_arrival_s = now_s - registry.last_arrival_s
        # A restart for a late device continues a run that has already had `min_clients`.
        needs_min_clients = is_first_round and self.state.round != self._restarted_after_round
        if not has_enough_devices(
            len(eligible), needs_min_clients, since_arrival_s, self._settings
        ):
            return False
        cohort = self._select_cohort(eligible, round_number)
        if not cohort.budgets:
            return False
        if is_first_round:
            self._pipeline.begin_run(self.model, round_number)
            self._part_states = self._pipeline.copy_part_states()
        self.state = replace(
            self.state,
            round=round_number,
            budgets=cohort.budgets,
            downlink_bits=cohort.downlink_bits,
        )
        registry.record_invitations(cohort.budgets, round_number)
        self._actions.append(self.build_checkpoint())
        self._open_round = self._build_open_round(now_s)
        self._send_announcement()
        return True

    def _select_cohort(self, eligible: list[str], round_number: int) -> Cohort:
        records = self.device_registry.records
        snrs = {}
        for device in eligible:
            mean_snr = self._config.channel.compute_link_snr(device, records[device].link_dbm)
            snrs[device] = mean_snr * self._fading(device, round_number)
        target_bits = self._pipeline.broadcast.compute_target_bits(self.model)
        overhead_bits = ENCRYPTION_OVERHEAD_BITS if self._sign else 0
        return select_cohort(records, snrs, round_number, target_bits, self._config, overhead_bits)

    def _build_open_round(self, now_s: float) -> OpenRound:
        state = self.state
        decay = self.progress.compute_decay(state.round, self._settings)
        round = Round(state.round, self.model, state.seed, decay)
        config = (
            None if self.progress.is_converged else self._pipeline.strategy.configure_train(round)
        )
        cohort = Cohort(state.budgets, state.downlink_bits)
        return OpenRound(round, cohort, config, now_s)

    def _compute_phase_end_s(self, current: OpenRound) -> float:
        timeout_s = self._settings.deadline_s
        if current.candidate:
            timeout_s *= _CHECK_DEADLINE_FRACTION
        if self.device_registry.has_slow_device(current.pending_devices):
            timeout_s *= SLOW_DEVICE_FACTOR
        return current.phase_start_s + timeout_s

    def _record_missed_deadline(self, current: OpenRound) -> None:
        """Record that the round has lost the updates of its pending devices."""
        deadline_s = self._settings.deadline_s
        self.device_registry.set_missed_deadline(current.pending_devices, deadline_s)
        if current.pending_devices:
            log.warning(
                "No answer in time to round %d from %s (deadline_s = %g).",
                current.round.number,
                ", ".join(sorted(current.pending_devices)),
                deadline_s,
            )

    def _end_phase(self, current: OpenRound, now_s: float) -> None:
        if self._round_id:
            self.device_registry.record_missing_responses(current.pending_devices, self._round_id)
        if current.candidate is None:
            self._end_train_phase(current, now_s)
        elif not current.reports:
            self._record_missed_deadline(current)
            self._close_round(current, "no quorum", None, now_s)
        else:
            verdict = self._pipeline.review_candidate(
                current.candidate.model, current.reports, current.round
            )
            self.device_registry.record_accepted_updates(
                current.accepted_devices, current.round.number
            )
            self.model = verdict.model.with_metadata(site=self._downloads.site_without_plans)
            self._close_round(
                current, "rejected" if verdict.rejection else "published", verdict, now_s
            )

    def _end_train_phase(self, current: OpenRound, now_s: float) -> None:
        responders = current.cohort.budgets.keys() - current.pending_devices
        self.device_registry.set_missed_deadline(responders, 0.0)
        self._record_missed_deadline(current)
        self.device_registry.record_timeouts(current.pending_devices)
        updates = current.updates
        quorum_count = math.ceil(self._settings.quorum * len(current.cohort.budgets))
        if not updates or current.responder_count < quorum_count:
            self._close_round(current, "no quorum", None, now_s)
        elif current.config is None:
            self._close_round(current, "quiet", None, now_s)
        elif not self._pipeline.has_work(updates, current.round):
            for update in updates:
                self.device_registry.mark_revision_learned(update.device)
            self._close_round(current, "quiet", None, now_s)
        else:
            self._aggregate_updates(current, current.config, now_s)

    def _aggregate_updates(self, current: OpenRound, config: TrainConfig, now_s: float) -> None:
        screening = self._pipeline.screen_updates(current.updates, current.round, config)
        for device, reason in screening.rejections.items():
            self._actions.append(current.build_rejection_entry(device, reason))
        if not screening.accepted:
            self._close_round(current, "no quorum", None, now_s)
            return
        candidate = self._pipeline.build_candidate(
            screening.accepted, current.round, current.cohort
        )
        devices = {update.device for update in screening.accepted}
        current.start_check_phase(candidate, devices, now_s)
        self._send_announcement()

    def _close_round(
        self, current: OpenRound, outcome: Outcome, verdict: Verdict | None, now_s: float
    ) -> None:
        self._actions.append(current.build_summary(outcome, self.model, verdict))
        if current.candidate and not verdict:
            self._pipeline.discard_candidate()
        self._open_round = None
        self._part_states = self._pipeline.copy_part_states()
        self.state = replace(self.state, budgets={})
        gain: float | None = verdict.gain if verdict else 0.0
        if outcome == "no quorum":
            gain = None
            self._retry_at_s = now_s + _RETRY_DELAY_S
        self.progress = self.progress.record_round(self.state.round, gain, self._settings)
        if not self._try_open_round(now_s):
            self._actions.append(self.build_checkpoint())
            self._send_announcement()

    # Messages

    def _drain_actions(self) -> list[Action]:
        actions = self._actions
        self._actions = []
        return actions

    def _send_message(self, topic: str, message: Downlink, body: bytes = b"") -> int:
        """Queue a signed message, and return its size in bits."""
        payload = pack_signed(topic, message, body, self._sign)
        self._actions.append(Publish(topic, payload, retain=topic == self.topics.round))
        return 8 * len(payload)

    def _send_announcement(self) -> None:
        self._sequence += 1
        state = self.state
        metadata = self.model.metadata
        current = self._open_round
        candidate = current.candidate if current else None
        phase: Phase = "idle"
        adaptation_plan = UpkeepPlan()
        if current:
            phase = "check" if candidate else "train"
            adaptation_plan = self._pipeline.adaptation.plan(metadata.schema, current.round.decay)
        announcement = Announcement(
            fleet=state.fleet,
            takeover=state.takeover,
            boot=self.boot,
            sequence=self._sequence,
            epoch=state.epoch,
            base_version=state.base_version,
            round=state.round,
            seed=state.seed,
            phase=phase,
            model_version=metadata.version,
            schema_version=metadata.schema_version,
            digest=self.model.digest,
            calibration=metadata.calibration,
            site_digest=self._downloads.site_digest,
            candidate_digest=candidate.model.digest if candidate else "",
            train_config=current.config if current and not candidate else None,
            deadline_s=self._settings.deadline_s,
            adaptation_plan=adaptation_plan,
            invited=self._build_invitations(),
        )
        self._round_id = RoundId.from_announcement(announcement)
        bits = self._send_message(
            self.topics.round, announcement, candidate.patch if candidate else b""
        )
        if current:
            current.downlink_bits += bits

    def _build_invitations(self) -> dict[str, Invitation]:
        records = self.device_registry.records
        # Between rounds, a budget of 0 tells the last round's devices that they were accepted.
        budgets = self.state.budgets or {
            device: 0
            for device, record in records.items()
            if record.last_accepted == self.state.round > 0
        }
        return {
            device: Invitation(bits, records[device].last_accepted)
            for device, bits in budgets.items()
        }

    def _handle_response(self, device: str, kind: UplinkKind, payload: bytes, now_s: float) -> None:
        self.device_registry.record_activity(device, now_s)
        if self.device_registry.detect_late_response(device, payload):
            self._retry_missed_run(device)
        current = self._open_round
        if current is None or self._round_id is None:
            return
        entry = current.add_response(device, kind, payload, self._round_id, self._encryption_bytes)
        if entry:
            self.device_registry.record_model_digest(device, self.model.digest)
            self._actions.append(entry)
        if not current.pending_devices:
            self._end_phase(current, now_s)

    def _retry_missed_run(self, device: str) -> None:
        if self.device_registry.claim_retry(device, self.progress, self.state.round):
            self.progress = self.progress.start_run(self.state.round)
            self._restarted_after_round = self.state.round

    def _handle_presence(self, device: str, kind: UplinkKind, payload: bytes, now_s: float) -> None:
        handler = self._handle_hello if kind == "hello" else self._handle_fetch
        rejection = ""
        try:
            handler(device, payload, now_s)
        except ProtocolError as error:
            rejection = str(error)
        is_registered = device in self.device_registry.records
        if is_registered or rejection:
            name = device if is_registered else _UNKNOWN_DEVICES
            size_bits = 8 * (len(payload) + self._encryption_bytes)
            self._actions.append(
                MessageLogEntry(self.state.round, name, "presence", size_bits, rejection=rejection)
            )

    def _handle_hello(self, device: str, payload: bytes, now_s: float) -> None:
        try:
            hello = Hello.unpack(payload)
        except VersionMismatchError as error:
            self.device_registry.record_version_mismatch(device, error.version, now_s)
            return
        if self.device_registry.handle_hello(device, hello, self.progress.is_converged, now_s):
            self.progress = self.progress.start_run(self.state.round)
        self._retry_missed_run(device)
        self._send_message(
            self.topics.get_inbox_topic(device),
            Welcome(hello.nonce.hex(), self.boot, self._sequence),
        )

    def _handle_fetch(self, device: str, payload: bytes, now_s: float) -> None:
        fetch = Fetch.unpack(payload)
        content = self._downloads.get_content(fetch.digest.hex(), self.model)
        if fetch.offset < len(content) and self.device_registry.authorize_fetch(
            device, len(content), now_s
        ):
            chunk = Chunk(fetch.digest.hex(), fetch.offset, len(content))
            body = content[fetch.offset : fetch.offset + CHUNK_BYTES]
            bits = self._send_message(self.topics.get_inbox_topic(device), chunk, body)
            self._actions.append(MessageLogEntry(self.state.round, device, "snapshot", bits))
