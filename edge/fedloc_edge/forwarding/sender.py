"""Selection of the batches to send, and processing of their acknowledgements. Does no I/O."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from fedloc.federation.fix_messages import MAX_BATCH_FIXES, Acknowledgement, BatchEntry, FixBatch
from fedloc.federation.topics import BatchKind
from fedloc.uptime import UPTIME_RESOLUTION_S
from fedloc_edge.forwarding.clock import ClockSample
from fedloc_edge.forwarding.fix_queue import FixQueue

MAX_ROUND_TRIP_S = 1.5
"""Slower round trips do not update the clock mapping. A sample's error is at most half of this."""
REQUEST_TIMEOUT_S = 10.0
_PROBE_INTERVAL_S = 2.0


@dataclass(frozen=True)
class _Request:
    sent_uptime_s: float
    sequences: Sequence[int]
    segment_ids: Sequence[int]


class FixSender:
    """Sends recent fixes at once, and the backlog with one batch in flight.

    Until the coordinator has answered, and again after a timeout, it sends only empty probes.
    """

    def __init__(self, queue: FixQueue) -> None:
        self._queue = queue
        self._requests: dict[str, _Request] = {}
        self._is_coordinator_responding = False
        self._probe_due_s = 0.0

    def handle_connect(self) -> None:
        self._requests.clear()
        self._is_coordinator_responding = False
        self._probe_due_s = 0.0

    def handle_acknowledgement(self, acknowledgement: Acknowledgement, uptime_s: float) -> None:
        request = self._requests.pop(acknowledgement.request_id, None)
        if request is None:
            return
        # The offset and delay of NTP (RFC 5905, section 8).
        round_trip_s = max(uptime_s - request.sent_uptime_s - acknowledgement.processing_s, 0)
        if round_trip_s <= MAX_ROUND_TRIP_S:
            offset_s = acknowledgement.time_s + round_trip_s / 2 - uptime_s
            error_s = round_trip_s / 2 + UPTIME_RESOLUTION_S
            self._queue.add_clock_sample(ClockSample(uptime_s, offset_s, error_s))
            self._is_coordinator_responding = True
        elif not acknowledgement.is_stored:
            self._is_coordinator_responding = False
        if acknowledgement.is_stored:
            self._queue.remove_fixes(request.sequences, request.segment_ids)

    def build_batches(self, uptime_s: float) -> list[tuple[BatchKind, FixBatch]]:
        """Return the batches that are due at `uptime_s`, in the order in which to send them."""
        self._expire_requests(uptime_s)
        if not self._is_coordinator_responding:
            return self._build_probes(uptime_s)
        batches: list[tuple[BatchKind, FixBatch]] = []
        if sequences := self._find_unsent_sequences():
            entries = self._queue.build_recent_entries(sequences)
            batches.append(
                ("live", self._start_request(_Request(uptime_s, sequences, ()), entries))
            )
        is_backlog_in_flight = any(request.segment_ids for request in self._requests.values())
        if self._queue.has_backlog and not is_backlog_in_flight:
            segment_ids, entries = self._queue.build_backlog_entries()
            request = _Request(uptime_s, (), segment_ids)
            batches.append(("backlog", self._start_request(request, entries)))
        return batches

    def _build_probes(self, uptime_s: float) -> list[tuple[BatchKind, FixBatch]]:
        if uptime_s < self._probe_due_s:
            return []
        self._probe_due_s = uptime_s + _PROBE_INTERVAL_S
        return [("live", self._start_request(_Request(uptime_s, (), ()), []))]

    def _find_unsent_sequences(self) -> list[int]:
        in_flight = {number for request in self._requests.values() for number in request.sequences}
        unsent = [number for number in self._queue.recent_sequences if number not in in_flight]
        return unsent[-MAX_BATCH_FIXES:]

    def _expire_requests(self, uptime_s: float) -> None:
        for request_id, request in list(self._requests.items()):
            if uptime_s - request.sent_uptime_s > REQUEST_TIMEOUT_S:
                del self._requests[request_id]
                if request.sequences or request.segment_ids:
                    self._is_coordinator_responding = False

    def _start_request(self, request: _Request, entries: list[BatchEntry]) -> FixBatch:
        request_id = secrets.token_hex(8)
        self._requests[request_id] = request
        clock = self._queue.clock
        sent_s = round(clock.to_coordinator_time(request.sent_uptime_s), 3) if clock else None
        return FixBatch(request_id=request_id, sent_s=sent_s, entries=tuple(entries))
