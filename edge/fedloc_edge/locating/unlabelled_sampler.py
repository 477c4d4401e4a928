"""Choosing which of a running device's scans to store as its sample of unlabelled scans."""

import threading
import time
import zlib
from collections import deque

from fedloc.model.fix import Fix
from fedloc.surveys.scan import Scan
from fedloc.upkeep.health import AREA_CELLS
from fedloc_edge.storage.unlabelled_scans import (
    MAX_SEGMENT_COUNT,
    MAX_SEGMENTS_PER_AREA,
    SEGMENT_SCAN_COUNT,
    Segment,
    UnlabelledScanStore,
)

_WRITE_INTERVAL_S = 1800.0
_MAX_GAP_S = 120.0


class UnlabelledSampler:
    """Buffers scans in segments, and writes them twice an hour.

    An area that is at its limit gets one new segment per write, so a stationary device does not
    evict the areas that it passed through.
    """

    def __init__(self, store: UnlabelledScanStore) -> None:
        self._store = store
        self._lock = threading.RLock()
        self._open_segment: list[tuple[int, Scan]] = []
        self._pending: deque[Segment] = deque(maxlen=MAX_SEGMENT_COUNT)
        self._stored_counts: dict[int, int] | None = None
        self._wipe_token: object = None
        """The store's token when buffering began. If it changes, the buffer is discarded."""
        self._write_due_s = time.monotonic() + _WRITE_INTERVAL_S

    def add_scan(self, scan: Scan, estimate: Fix, cell_m: float) -> None:
        """`estimate` is the most likely position, even if its status is "unknown"."""
        area_hash = _hash_area(estimate, AREA_CELLS * cell_m)
        with self._lock:
            if self._wipe_token is None:
                self._wipe_token = self._store.read_wipe_token()
            previous = self._open_segment[-1][1] if self._open_segment else scan
            if scan.device != previous.device or abs(scan.time_s - previous.time_s) > _MAX_GAP_S:
                self._close_segment()
            self._open_segment.append((area_hash, scan))
            if len(self._open_segment) == SEGMENT_SCAN_COUNT:
                self._close_segment()
            if len(self._open_segment) <= 1 and time.monotonic() >= self._write_due_s:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            self._close_segment()
            segments = list(self._pending)
            wipe_token = self._wipe_token
            self._pending.clear()
            self._stored_counts = None
            self._wipe_token = None
            self._write_due_s = time.monotonic() + _WRITE_INTERVAL_S
            if segments and wipe_token == self._store.read_wipe_token():
                self._store.add_segments(segments)

    def _close_segment(self) -> None:
        entries = self._open_segment
        if not entries:
            return
        self._open_segment = []
        area_hash, _ = entries[len(entries) // 2]
        if self._stored_counts is None:
            self._stored_counts = self._store.count_segments_by_area()
        pending_count = sum(segment.area_hash == area_hash for segment in self._pending)
        total_count = pending_count + self._stored_counts.get(area_hash, 0)
        if not pending_count or total_count < MAX_SEGMENTS_PER_AREA:
            self._pending.append(Segment(area_hash, [scan for _, scan in entries]))


def _hash_area(fix: Fix, size_m: float) -> int:
    area = fix.room if fix.x is None or fix.y is None else (fix.x // size_m, fix.y // size_m)
    return zlib.crc32(repr((fix.building, fix.floor, area)).encode())
