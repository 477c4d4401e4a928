"""Collects the responses to one open round, and counts their bits."""

import hashlib
from collections.abc import Iterable
from typing import Literal

from fedloc.errors import ProtocolError
from fedloc.federation.downlink import TrainConfig
from fedloc.federation.topics import UplinkKind
from fedloc.federation.uplink import Report, RoundId
from fedloc.model.model import Model
from fedloc_coordinator.guards.report_pooling import ScorePair
from fedloc_coordinator.rounds.admission import validate_proposal
from fedloc_coordinator.rounds.broadcast import Candidate
from fedloc_coordinator.rounds.message_log import MessageLogEntry, Outcome, RoundSummary
from fedloc_coordinator.rounds.pipeline import Verdict
from fedloc_coordinator.rounds.selection import Cohort
from fedloc_coordinator.strategy.base import ClientUpdate, Round


class OpenRound:
    """Only a device's first response in a phase counts.

    Responses are sorted by payload hash, so the result depends on neither their order of arrival
    nor the device names.
    """

    def __init__(
        self, round: Round, cohort: Cohort, config: TrainConfig | None, start_s: float
    ) -> None:
        self.round = round
        self.cohort = cohort
        self.config = config
        self.phase_start_s = start_s
        self.pending_devices = set(cohort.budgets)
        self.candidate: Candidate | None = None
        self.accepted_devices: list[str] = []
        """The devices whose updates are in the candidate."""
        self.downlink_bits = 0
        self._updates: dict[str, ClientUpdate] = {}
        self._reports: dict[str, Report] = {}
        self._payload_hashes: dict[str, bytes] = {}
        self._spent_bits: dict[str, int] = {}
        self._largest_update_bits = 0

    @property
    def responder_count(self) -> int:
        return len(self._spent_bits)

    @property
    def updates(self) -> list[ClientUpdate]:
        return [self._updates[device] for device in self._sort_devices(self._updates)]

    @property
    def reports(self) -> list[Report]:
        """The reports of `accepted_devices`. A rejected device has no vote on the candidate."""
        voters = self._reports.keys() & self.accepted_devices
        return [self._reports[device] for device in self._sort_devices(voters)]

    @property
    def _expected_kind(self) -> Literal["update", "report"]:
        return "report" if self.candidate else "update"

    def _sort_devices(self, devices: Iterable[str]) -> list[str]:
        return sorted(devices, key=lambda device: (self._payload_hashes[device], device))

    def add_response(
        self, device: str, kind: UplinkKind, payload: bytes, round_id: RoundId, overhead_bytes: int
    ) -> MessageLogEntry | None:
        """Accept or reject a response. Return None for a late, repeated or foreign one."""
        if device not in self.pending_devices or kind != self._expected_kind:
            return None
        size_bits = 8 * (len(payload) + overhead_bytes)
        rejection = ""
        try:
            if RoundId.from_payload(payload) != round_id:
                return None
            self._store_response(device, payload, size_bits)
        except ProtocolError as error:
            rejection = str(error)
        self.pending_devices.remove(device)
        self._spent_bits[device] = self._spent_bits.get(device, 0) + size_bits
        budget_bits = self.cohort.budgets[device]
        return MessageLogEntry(
            self.round.number, device, self._expected_kind, size_bits, budget_bits, rejection
        )

    def _store_response(self, device: str, payload: bytes, size_bits: int) -> None:
        remaining_bits = self.cohort.budgets[device] - self._spent_bits.get(device, 0)
        if size_bits > remaining_bits:
            raise ProtocolError(f"it is over budget: {size_bits:,} of {remaining_bits:,} bits")
        self._payload_hashes[device] = hashlib.sha256(payload).digest()
        if self.candidate:
            self._reports[device] = Report.unpack(payload)
        else:
            update = ClientUpdate.decode(device, payload, self.round.model.metadata)
            validate_proposal(update.proposal, self.round.model.metadata.schema)
            self._updates[device] = update
            self._largest_update_bits = max(self._largest_update_bits, size_bits)

    def build_rejection_entry(self, device: str, reason: str) -> MessageLogEntry:
        """Return the log entry for an update that a guard rejected."""
        budget_bits = self.cohort.budgets[device]
        return MessageLogEntry(
            self.round.number, device, "update", self._spent_bits[device], budget_bits, reason
        )

    def start_check_phase(
        self, candidate: Candidate, accepted_devices: set[str], start_s: float
    ) -> None:
        self.candidate = candidate
        self.pending_devices = set(self._updates)
        self.accepted_devices = sorted(accepted_devices & self.pending_devices)
        self.phase_start_s = start_s
        self._updates = {}

    def build_summary(
        self, outcome: Outcome, model: Model, verdict: Verdict | None
    ) -> RoundSummary:
        """`model` is the published model after the round."""
        previous = self.round.model.metadata
        schema = model.metadata.schema
        old_aps = dict.fromkeys(ap.name for ap in previous.schema.aps)
        new_aps = dict.fromkeys(ap.name for ap in schema.aps)
        newly_missing = {*model.metadata.trained_on.missing_aps} - {
            *previous.trained_on.missing_aps
        }
        is_published = outcome == "published"

        def select_score(scores: ScorePair | None) -> float | None:
            if scores is None:
                return None
            return scores.after if is_published else scores.before

        errors_m = verdict.evaluation.error_m if verdict and schema.grid_cells else None
        success_rates = verdict.evaluation.success_rate if verdict else None
        return RoundSummary(
            round=self.round.number,
            outcome=outcome,
            reason=verdict.rejection if verdict else "",
            model_version=model.metadata.version,
            invited=len(self.cohort.budgets),
            updates=len(self.accepted_devices),
            uplink_bits=sum(self._spent_bits.values()),
            uplink_bits_max_update=self._largest_update_bits,
            downlink_bits=self.downlink_bits,
            downlink_budget_bits=self.cohort.downlink_bits,
            held_out_error_m=select_score(errors_m),
            held_out_success_rate=select_score(success_rates),
            aps=len(schema.aps),
            grid_cells=len(schema.grid_cells),
            aps_added=tuple(name for name in new_aps if name not in old_aps),
            aps_retired=tuple(name for name in old_aps if name not in new_aps),
            aps_moved=self.candidate.delta.moved if self.candidate and is_published else (),
            aps_missing=tuple(sorted(newly_missing)),
        )
