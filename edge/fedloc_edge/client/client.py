"""A device's side of federation. Messages and the time go in, and actions come out; no I/O.

`Session` decides which announcement to follow, `ModelSync` keeps the model current, and
`TrainingData` holds the scans. `Client` routes messages to them, and answers each round.
"""

import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedloc.errors import InvalidDataError, ProtocolError
from fedloc.federation.downlink import Announcement, Renewal, Verify, Welcome, unpack_signed
from fedloc.federation.local.error_feedback import ErrorFeedback
from fedloc.federation.local.time_limit import Clock, TimeLimit
from fedloc.federation.local.update import UpdateTask, build_update
from fedloc.federation.topics import Topics
from fedloc.federation.uplink import (
    DIGEST_PREFIX_BYTES,
    ENCRYPTION_OVERHEAD_BITS,
    ENCRYPTION_OVERHEAD_BYTES,
    MIN_BUDGET_BITS,
    DeviceAlert,
    RoundId,
)
from fedloc.model.model import Model
from fedloc.mqtt.message import MAX_PAYLOAD_BYTES
from fedloc.surveys.survey import Survey
from fedloc_edge.client.actions import Action, ClientState, Outbox
from fedloc_edge.client.local_data import LocalData
from fedloc_edge.client.model_sync import ModelSync
from fedloc_edge.client.session import HelloContent, ReceivedAnnouncement, Session
from fedloc_edge.client.training_data import TrainingData
from fedloc_edge.survey_status import SurveyStatuses

if TYPE_CHECKING:
    from fedloc.federation.encryption import MessageEncryptor

log = logging.getLogger(__name__)


class Client:
    def __init__(
        self,
        site_id: str,
        device: str,
        model: Model | None,
        state: ClientState,
        verify: Verify | None = None,
        encryptor: "MessageEncryptor | None" = None,
        clock: Clock = time.monotonic,
    ) -> None:
        """`clock` only measures local training, which stops in time for the round's deadline."""
        self.topics = Topics(site_id)
        self.device = device
        self.link_dbm = 0
        self.max_update_bytes = MAX_PAYLOAD_BYTES
        """The driver lowers this if the broker rejects large packets."""
        self._verify = verify
        self._clock = clock
        self._outbox = Outbox(state)
        self._session = Session(
            self.topics, device, encryptor, self._outbox, self._build_hello_content
        )
        self._training_data = TrainingData(self._session, self._outbox)
        self._model_sync = ModelSync(model, self._session, self._training_data, self._outbox)
        self._feedback: ErrorFeedback | None = None
        self._driver_alerts: tuple[DeviceAlert, ...] = ()
        self._last_error_message = ""

    @property
    def model(self) -> Model | None:
        return self._model_sync.model

    @property
    def state(self) -> ClientState:
        return self._outbox.state

    @property
    def survey_statuses(self) -> SurveyStatuses:
        return self._training_data.statuses

    @property
    def subscriptions(self) -> list[str]:
        inbox_topic = self.topics.get_inbox_topic(self.device)
        return [self.topics.round, inbox_topic, self._session.hello_topic]

    def set_encryptor(self, encryptor: "MessageEncryptor") -> None:
        self._session.encryptor = encryptor

    def set_surveys(self, data: LocalData, now_s: float) -> list[Action]:
        """Replace the device's surveys.

        If a person has changed any, the unsent residual is dropped: it may stem from deleted scans.
        """
        if self._training_data.has_changed(data):
            self._feedback = None
        self._training_data.set_surveys(data)
        self._training_data.detect_drift(self.model, now_s)
        return self._outbox.drain()

    def set_unlabelled_scans(self, scans: Survey, now_s: float) -> list[Action]:
        """Replace the device's sample of unlabelled scans. `scans` are oldest first."""
        self._training_data.set_unlabelled_scans(scans, now_s)
        self._training_data.detect_drift(self.model, now_s)
        return self._outbox.drain()

    def set_alerts(self, alerts: Sequence[DeviceAlert], now_s: float) -> None:
        """Replace the driver's own alerts, which `coordinator status` shows."""
        if tuple(alerts) != self._driver_alerts:
            self._driver_alerts = tuple(alerts)
            self._session.schedule_hello(now_s)

    def handle_connect(self, now_s: float) -> list[Action]:
        self._session.handle_connect(now_s)
        return self._outbox.drain()

    def tick(self, now_s: float) -> list[Action]:
        self._session.tick(now_s)
        self._model_sync.tick(now_s)
        return self._outbox.drain()

    def receive(self, topic: str, payload: bytes, now_s: float) -> list[Action]:
        """Handle one MQTT message. An invalid one is logged and ignored."""
        try:
            if topic == self._session.hello_topic:
                self._session.check_hello_echo(payload)
            elif payload:
                self._dispatch_message(topic, payload, now_s)
        except (ProtocolError, InvalidDataError) as error:
            if str(error) != self._last_error_message:
                self._last_error_message = str(error)
                log.warning("Ignoring a message on %s: %s.", topic, error)
        return self._outbox.drain()

    def _dispatch_message(self, topic: str, payload: bytes, now_s: float) -> None:
        message, body = unpack_signed(topic, payload, self._verify)
        if isinstance(message, Renewal):
            self._outbox.append(message)
            return
        if isinstance(message, Announcement):
            has_progressed = self._session.handle_announcement(message, body, now_s)
        elif isinstance(message, Welcome):
            has_progressed = self._session.handle_welcome(message, now_s)
        else:
            has_progressed = self._model_sync.handle_chunk(message, body, now_s)
        pending = self._session.pending_announcement
        if has_progressed and pending:
            self._answer_announcement(pending, now_s)

    def _answer_announcement(self, received: ReceivedAnnouncement, now_s: float) -> None:
        """Catch up with the announced model, and then answer the announcement once."""
        announcement = received.announcement
        if self._model_sync.join_fleet(announcement):
            self._feedback = None
        model = self._model_sync.synchronize(announcement, now_s)
        if model is None:
            return
        self._session.mark_answered()
        budget_bits = self._session.get_invitation(announcement).budget_bits
        if self._session.encryptor:
            budget_bits = max(budget_bits - ENCRYPTION_OVERHEAD_BITS, 0)
        if announcement.phase == "check":
            self._send_report(model, received, budget_bits)
        elif announcement.phase == "train" and budget_bits >= MIN_BUDGET_BITS:
            self._send_update(model, announcement, budget_bits, now_s)
        elif announcement.phase == "train" and self._training_data.scan_count:
            self._session.schedule_reminder()  # not invited, perhaps after a missed deadline
        elif announcement.phase == "idle":
            self._training_data.detect_drift(model, now_s)
            self._session.send_hello(now_s)

    def _send_update(
        self, model: Model, announcement: Announcement, budget_bits: int, now_s: float
    ) -> None:
        """Train and send an update. A repeated request for one round gets the same bytes."""
        self._training_data.check_labels(model, now_s)
        trainer = self._training_data.get_trainer(model)
        round_id = RoundId.from_announcement(announcement)
        budget_bits = min(budget_bits, 8 * (self.max_update_bytes - ENCRYPTION_OVERHEAD_BYTES))
        feedback = self._feedback
        if (
            feedback is None
            or RoundId.from_payload(feedback.payload) != round_id
            or 8 * len(feedback.payload) >= budget_bits
        ):
            residual = None
            if feedback:
                last_accepted_round = self._session.get_invitation(announcement).last_accepted_round
                residual = feedback.compute_residual(model.metadata, round_id, last_accepted_round)
            deadline_s = announcement.deadline_s
            task = UpdateTask(
                model,
                announcement.train_config,
                round_id,
                announcement.seed,
                budget_bits,
                announcement.adaptation_plan,
                TimeLimit(self._clock, deadline_s) if deadline_s else None,
            )
            unlabelled_data = self._training_data.adaptation.unlabelled_data
            feedback = build_update(task, trainer, unlabelled_data, residual)
            self._feedback = feedback
        self._training_data.mark_submitted(announcement, now_s)
        self._session.send_message("update", feedback.payload)

    def _send_report(self, model: Model, received: ReceivedAnnouncement, budget_bits: int) -> None:
        """Score the candidate against `model`, within what the update left of `budget_bits`."""
        candidate = self._model_sync.build_candidate(model, received.patch)
        if not budget_bits or candidate.digest != received.announcement.candidate_digest:
            return
        trainer = self._training_data.get_trainer(candidate)
        update_bytes = len(self._feedback.payload) if self._feedback else 0
        max_bytes = min(trainer.get_report_bytes(budget_bits), budget_bits // 8 - update_bytes)
        round_id = RoundId.from_announcement(received.announcement)
        report = trainer.evaluator.build_report(model, candidate, round_id, max_bytes)
        self._session.send_message("report", report.pack())

    def _build_hello_content(self) -> HelloContent:
        digest = bytes.fromhex(self.model.digest) if self.model else bytes(DIGEST_PREFIX_BYTES)
        scan_count = 0 if self._model_sync.is_rejecting_fleet else self._training_data.scan_count
        return HelloContent(
            digest_prefix=digest[:DIGEST_PREFIX_BYTES],
            revision=self._outbox.state.drift.revision,
            scan_count=_round_up_to_power_of_two(scan_count),
            link_dbm=self.link_dbm,
            withdrawn_version=min(self._training_data.statuses.withdrawn_versions, default=0),
            alerts=(*self._driver_alerts, *self._training_data.alerts),
        )


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length() if count else 0
