"""Conversion of fix messages to history records and acknowledgements. Does no I/O."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fedloc.errors import InvalidDataError
from fedloc.federation.fix_messages import (
    MAX_BATCH_BYTES,
    MAX_BATCH_FIXES,
    Acknowledgement,
    FixBatch,
    parse_fix,
)
from fedloc.federation.topics import FixKind
from fedloc.model.fix import Fix
from fedloc_coordinator.tracking.history import FixRecord

_MAX_CLOCK_LEAD_S = 1.0
_MAX_TRANSIT_S = 10.0
"""A batch that seems older was stalled, or was timed before this clock was stepped."""
_MAX_WAITING_BYTES = MAX_BATCH_BYTES // 10
"""The size limit of a compressed backlog batch, of which each device can have one waiting."""
_BACKLOG_TARGET_FIXES = 150
"""A write takes backlog batches until it has this many fixes from them."""
UNDELIVERED_TIMEOUT_S = 120.0


class FixMessage(NamedTuple):
    device: str
    kind: FixKind
    payload: bytes
    received_s: float
    """By the monotonic clock."""


class Receipt(NamedTuple):
    """A batch to acknowledge after the write."""

    device: str
    request_id: str
    is_stored: bool
    received_s: float

    def build_acknowledgement(self, time_s: float, monotonic_s: float) -> Acknowledgement:
        return Acknowledgement(
            request_id=self.request_id,
            is_stored=self.is_stored,
            time_s=round(time_s, 4),
            processing_s=round(monotonic_s - self.received_s, 4),
        )


@dataclass
class PendingWrite:
    clock_offset_s: float
    records: list[FixRecord] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)
    live_fixes: list[tuple[str, Fix]] = field(default_factory=list)
    """The plain fixes with their devices, for Home Assistant."""


class _Interval(NamedTuple):
    start_s: float
    end_s: float


class FixIntake:
    """A write takes every live fix, and about one batch of backlog. Devices take turns at that."""

    def __init__(self) -> None:
        self._waiting_backlog: dict[str, FixMessage] = {}
        self._undelivered: dict[str, _Interval] = {}
        """For each device, when its `queued` fixes have arrived since its last stored batch."""

    def build_write(self, messages: Iterable[FixMessage], clock_offset_s: float) -> PendingWrite:
        """`clock_offset_s` is the history's time minus the monotonic time.

        A message is ignored if it is invalid, or its device has MAX_BATCH_FIXES live fixes already.
        """
        write = PendingWrite(clock_offset_s)
        live_counts = Counter[str]()
        for message in messages:
            if message.kind == "backlog":
                if len(message.payload) <= _MAX_WAITING_BYTES:
                    self._waiting_backlog[message.device] = message
            elif live_counts[message.device] < MAX_BATCH_FIXES:
                live_counts[message.device] += self._process_message(message, write)
        backlog_count = 0
        while self._waiting_backlog and backlog_count < _BACKLOG_TARGET_FIXES:
            device = next(iter(self._waiting_backlog))
            backlog_count += self._process_message(self._waiting_backlog.pop(device), write)
        return write

    def find_undelivered_devices(self, monotonic_s: float) -> list[str]:
        """Return the devices whose `queued` fixes keep arriving, but without their batches."""
        self._undelivered = {
            device: interval
            for device, interval in self._undelivered.items()
            if monotonic_s - interval.end_s < UNDELIVERED_TIMEOUT_S
        }
        return sorted(
            device
            for device, interval in self._undelivered.items()
            if interval.end_s - interval.start_s > UNDELIVERED_TIMEOUT_S
        )

    def _process_message(self, message: FixMessage, write: PendingWrite) -> int:
        """Return the cost of `message` against the limits: its number of fixes, and at least 1."""
        try:
            if message.kind == "fix":
                self._add_plain_fix(message, write)
                return 1
            return max(self._add_batch(message, write), 1)
        except InvalidDataError:
            return 1

    def _add_plain_fix(self, message: FixMessage, write: PendingWrite) -> None:
        plain = parse_fix(message.payload)
        write.live_fixes.append((message.device, plain.fix))
        if plain.is_queued:
            end_s = message.received_s
            interval = self._undelivered.get(message.device, _Interval(end_s, end_s))
            self._undelivered[message.device] = _Interval(interval.start_s, end_s)
        else:
            time_s = message.received_s + write.clock_offset_s - plain.age_s
            write.records.append(FixRecord(message.device, time_s, plain.fix))

    def _add_batch(self, message: FixMessage, write: PendingWrite) -> int:
        """Return the number of entries in the batch."""
        batch = FixBatch.decode(message.payload)
        arrival_s = message.received_s + write.clock_offset_s
        transit_s = math.inf if batch.sent_s is None else arrival_s - batch.sent_s
        is_timely = -_MAX_CLOCK_LEAD_S <= transit_s <= _MAX_TRANSIT_S
        if is_timely:
            self._undelivered.pop(message.device, None)
            write.records += [
                FixRecord(message.device, entry.time_s, fix, entry.stream_id, entry.sequence)
                for entry, fix in batch.parse_fixes(max_time_s=arrival_s + 2 * _MAX_CLOCK_LEAD_S)
            ]
        receipt = Receipt(message.device, batch.request_id, is_timely, message.received_s)
        write.receipts.append(receipt)
        return len(batch.entries)
