"""The bounded queue of unacknowledged fixes. Does no I/O.

A new fix is *recent*. If it stays unacknowledged, it is compressed into a *segment* of the backlog.
"""

import logging
import secrets
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fedloc.federation.fix_messages import MAX_BATCH_BYTES, BatchEntry
from fedloc.model.fix import Fix
from fedloc.storage.serialization import parse_json, to_json
from fedloc_edge.forwarding.clock import ClockMapping, ClockSample

log = logging.getLogger(__name__)

MAX_BACKLOG_BYTES = 8_000_000
_MAX_SEGMENT_FIXES = 100
_MAX_DRAIN_FIXES = 250
"""For one backlog batch. Larger ones delay the coordinator's rounds and live fixes."""
_MAX_DRAIN_BYTES = MAX_BATCH_BYTES // 2
"""Of uncompressed segments. A batch adds a stream id and a longer time to each fix."""


class QueuedFix(NamedTuple):
    sequence: int
    uptime_s: float
    fields: dict[str, object]


class Segment(NamedTuple):
    stream_id: str
    boot_id: str
    fix_count: int
    content: bytes
    """A compressed JSON list of QueuedFix."""


@dataclass(frozen=True)
class Backlog:
    """The part of the queue that is stored."""

    segments: Mapping[int, Segment] = field(default_factory=dict)
    """By segment id, oldest first."""
    clocks: Mapping[str, ClockMapping] = field(default_factory=dict)
    """By boot id."""


class FixQueue:
    def __init__(self, boot_id: str, backlog: Backlog, max_bytes: int = MAX_BACKLOG_BYTES) -> None:
        self._boot_id = boot_id
        self._max_bytes = max_bytes
        self._stream_id = secrets.token_hex(8)
        self._next_sequence = 0
        self._recent_fixes: dict[int, QueuedFix] = {}
        self._segments = dict(backlog.segments)
        self._next_segment_id = max(self._segments, default=0) + 1
        self._clocks = dict(backlog.clocks)
        self._is_overflowing = False
        self._discard_unmapped_segments()

    @property
    def clock(self) -> ClockMapping | None:
        """The mapping of the current boot. None until the coordinator has answered."""
        return self._clocks.get(self._boot_id)

    @property
    def has_backlog(self) -> bool:
        return bool(self._segments)

    @property
    def recent_sequences(self) -> list[int]:
        return list(self._recent_fixes)

    def add_fix(self, fix: Fix, uptime_s: float) -> None:
        fields = {key: value for key, value in fix.as_dict().items() if value is not None}
        sequence = self._next_sequence
        self._recent_fixes[sequence] = QueuedFix(sequence, round(uptime_s, 3), fields)
        self._next_sequence += 1

    def add_clock_sample(self, sample: ClockSample) -> None:
        clock = self.clock or ClockMapping(sample, sample)
        self._clocks[self._boot_id] = clock.with_sample(sample, self.has_backlog)

    def remove_fixes(self, sequences: Iterable[int], segment_ids: Iterable[int]) -> None:
        for sequence in sequences:
            self._recent_fixes.pop(sequence, None)
        for segment_id in segment_ids:
            self._segments.pop(segment_id, None)

    def build_recent_entries(self, sequences: Iterable[int]) -> list[BatchEntry]:
        """Requires `clock`."""
        fixes = [self._recent_fixes[sequence] for sequence in sequences]
        return self._build_entries(self._stream_id, self._boot_id, fixes)

    def build_backlog_entries(self) -> tuple[list[int], list[BatchEntry]]:
        """Return the ids and entries of the oldest segments that fit a batch. Requires `clock`."""
        segment_ids: list[int] = []
        entries: list[BatchEntry] = []
        size_bytes = 0
        for segment_id, segment in self._segments.items():
            content = zlib.decompress(segment.content)
            size_bytes += len(content)
            fix_count = len(entries) + segment.fix_count
            if entries and (fix_count > _MAX_DRAIN_FIXES or size_bytes > _MAX_DRAIN_BYTES):
                break
            fixes = map(QueuedFix._make, parse_json(content))
            entries += self._build_entries(segment.stream_id, segment.boot_id, fixes)
            segment_ids.append(segment_id)
        return segment_ids, entries

    def move_to_backlog(self, sequences: list[int]) -> None:
        """Compress these recent fixes into segments. Beyond `max_bytes`, drop the oldest."""
        for start in range(0, len(sequences), _MAX_SEGMENT_FIXES):
            segment_sequences = sequences[start : start + _MAX_SEGMENT_FIXES]
            fixes = [self._recent_fixes.pop(sequence) for sequence in segment_sequences]
            content = zlib.compress(to_json(fixes))
            segment = Segment(self._stream_id, self._boot_id, len(fixes), content)
            self._segments[self._next_segment_id] = segment
            self._next_segment_id += 1
        self._enforce_size_limit()

    def find_recent_before(self, uptime_s: float) -> list[int]:
        """Return the sequence numbers of the recent fixes that were taken before `uptime_s`."""
        return [fix.sequence for fix in self._recent_fixes.values() if fix.uptime_s < uptime_s]

    def get_backlog(self) -> Backlog:
        boot_ids = {self._boot_id, *(segment.boot_id for segment in self._segments.values())}
        clocks = {boot_id: clock for boot_id, clock in self._clocks.items() if boot_id in boot_ids}
        return Backlog(dict(self._segments), clocks)

    def _build_entries(
        self, stream_id: str, boot_id: str, fixes: Iterable[QueuedFix]
    ) -> list[BatchEntry]:
        to_time = self._clocks[boot_id].to_coordinator_time
        return [
            BatchEntry(stream_id, fix.sequence, round(to_time(fix.uptime_s), 3), fix.fields)
            for fix in fixes
        ]

    def _enforce_size_limit(self) -> None:
        size_bytes = sum(len(segment.content) for segment in self._segments.values())
        if size_bytes > self._max_bytes and not self._is_overflowing:
            log.warning(
                "The queue of unacknowledged fixes has reached %s bytes, so the oldest are "
                "dropped. Check that the coordinator is running and reachable.",
                f"{self._max_bytes:,}",
            )
            self._is_overflowing = True
        elif not self._segments:
            self._is_overflowing = False
        while size_bytes > self._max_bytes:
            size_bytes -= len(self._segments.pop(next(iter(self._segments))).content)

    def _discard_unmapped_segments(self) -> None:
        """An earlier boot that never reached the coordinator can no longer be mapped."""
        mappable_boot_ids = {self._boot_id, *self._clocks}
        fix_count = 0
        for segment_id, segment in list(self._segments.items()):
            if segment.boot_id not in mappable_boot_ids:
                fix_count += self._segments.pop(segment_id).fix_count
        if fix_count:
            log.warning(
                "Discarded %s queued fixes whose times cannot be known: they are from a boot "
                "during which this device never reached the coordinator.",
                f"{fix_count:,}",
            )
