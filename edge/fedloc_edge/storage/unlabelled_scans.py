"""The sample of unlabelled scans in device.db. It is not a survey, and is never exported."""

import json
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fedloc.storage.database import Database
from fedloc.surveys.scan import Scan
from fedloc.surveys.survey import Survey

SEGMENT_SCAN_COUNT = 16
MAX_SEGMENT_COUNT = 200
MAX_SEGMENTS_PER_AREA = 8
_MAX_AGE_SEGMENTS = 1500
"""A segment expires after this many later ones, which needs no clock. A stationary device adds two
an hour, so this is about a month."""


@dataclass(frozen=True)
class Segment:
    """Consecutive scans, stored together so that each has neighbours to be located by."""

    area_hash: int
    scans: Sequence[Scan]


@dataclass(frozen=True)
class SampleRevision:
    """Changes whenever the sample does."""

    segment_count: int = 0
    last_id: int = 0


class UnlabelledScanStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_segments(self, segments: Iterable[Segment]) -> None:
        """Store `segments`. Past a limit, the area with the most segments loses its oldest."""
        with self._database.transaction() as db:
            db.executemany(
                "INSERT INTO daily (area, scans) VALUES (?, ?)",
                ((segment.area_hash, _pack_scans(segment.scans)) for segment in segments),
            )
            rank_query = (
                "SELECT id, row_number() OVER (PARTITION BY area ORDER BY id DESC) AS rank "
                "FROM daily WHERE id > (SELECT max(id) FROM daily) - ?"
            )
            db.execute(
                f"DELETE FROM daily WHERE id NOT IN (SELECT id FROM ({rank_query}) WHERE rank <= ? "
                "ORDER BY rank, id DESC LIMIT ?)",
                (_MAX_AGE_SEGMENTS, MAX_SEGMENTS_PER_AREA, MAX_SEGMENT_COUNT),
            )

    def read_revision(self) -> SampleRevision:
        with self._database.transaction(write=False) as db:
            segment_count, last_id = db.execute("SELECT count(*), max(id) FROM daily").fetchone()
        return SampleRevision(segment_count, last_id or 0)

    def count_segments_by_area(self) -> dict[int, int]:
        with self._database.transaction(write=False) as db:
            return dict(db.execute("SELECT area, count(*) FROM daily GROUP BY area"))

    def load(self) -> Survey:
        """Return the scans, oldest first. Corrupt segments are skipped."""
        with self._database.transaction(write=False) as db:
            rows = db.execute("SELECT scans FROM daily ORDER BY id")
            return Survey.from_scans(scan for (blob,) in rows for scan in _unpack_scans(blob))

    def wipe(self) -> None:
        with self._database.transaction() as db:
            db.execute("DELETE FROM daily")
            db.execute("REPLACE INTO memory VALUES ('daily_wipe', randomblob(8))")

    def read_wipe_token(self) -> object:
        """Return an opaque value, never None, that changes with each `wipe`."""
        with self._database.transaction(write=False) as db:
            return db.execute("SELECT content FROM memory WHERE name = 'daily_wipe'").fetchall()


def _pack_scans(scans: Sequence[Scan]) -> bytes:
    rows = [
        [None if math.isnan(scan.time_s) else scan.time_s, scan.wifi, scan.bands] for scan in scans
    ]
    return zlib.compress(json.dumps(rows, separators=(",", ":")).encode())


def _unpack_scans(blob: bytes) -> Iterator[Scan]:
    try:
        text = zlib.decompress(blob)
    except (zlib.error, TypeError):
        return
    for time_s, wifi, bands in json.loads(text):
        yield Scan(wifi, time_s=math.nan if time_s is None else time_s, bands=bands)
