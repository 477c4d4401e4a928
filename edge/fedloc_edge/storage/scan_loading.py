"""Loading stored scans into a `Survey`, subsampled if they would not fit in memory."""

import logging
import math
import sqlite3
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError
from fedloc.storage.database import Database
from fedloc.surveys.ap_resolution import resolve_aps
from fedloc.surveys.scan import Scan
from fedloc.surveys.survey import Survey
from fedloc_edge.storage.scan_rows import ScanReader
from fedloc_edge.storage.survey_info import SurveyInfo

log = logging.getLogger(__name__)

MAX_TRAINING_SCANS = 50_000
MAX_TRAINING_BYTES = 25_000_000
"""Of stored JSON, which is about a million readings."""
_MEAN_SCAN_BYTES_QUERY = (
    "SELECT avg(length(wifi)) FROM (SELECT wifi FROM scans WHERE survey = ? LIMIT 100)"
)


def choose_strides(database: Database, surveys: Iterable[SurveyInfo]) -> dict[int, int]:
    """Return a sampling stride for each survey id, so that all fit the training limits.

    The largest surveys are subsampled first.
    """
    budget_fractions = {}
    with database.transaction(write=False) as db:
        for survey in surveys:
            scan_bytes = db.execute(_MEAN_SCAN_BYTES_QUERY, (survey.id,)).fetchone()[0] or 0
            scan_fraction = max(scan_bytes / MAX_TRAINING_BYTES, 1 / MAX_TRAINING_SCANS)
            budget_fractions[survey.id] = survey.scan_count * scan_fraction
    strides: dict[int, int] = {}
    remaining_fraction = 1.0
    for survey_id, fraction in sorted(budget_fractions.items(), key=lambda item: item[1]):
        remaining_count = len(budget_fractions) - len(strides)
        stride = math.ceil(fraction * remaining_count / max(remaining_fraction, 1e-6)) or 1
        strides[survey_id] = stride
        remaining_fraction -= fraction / stride
    return strides


def load_scans(database: Database, strides: Mapping[int, int]) -> tuple[Survey, Array]:
    """Load one in `strides[id]` scans of each survey in `strides`, in storage order.

    Returns the scans and the survey id of each. Corrupt scans are logged and skipped. A BSSID
    that was stored with decoration is returned plain.
    """
    scan_ids = array("q")
    survey_ids = array("q")

    def iter_scans(reader: ScanReader) -> Iterator[Scan]:
        for survey_id, stride in sorted(strides.items()):
            for scan_id, scan in reader.iter_scans(survey_id, stride):
                scan_ids.append(scan_id)
                survey_ids.append(survey_id)
                yield scan

    with database.transaction(write=False) as db:
        reader = ScanReader(db)
        scans = Survey.from_scans(iter_scans(reader))
        with suppress(sqlite3.DatabaseError, InvalidDataError):  # bands are only a hint
            bands = db.execute("SELECT ap, band FROM bands WHERE band IN (2, 5, 6)")
            scans = replace(scans, bands=dict(bands))
    if reader.corrupt_count:
        log.warning(
            "%s is corrupt: %d scans cannot be read. The rest are intact.",
            database.path,
            reader.corrupt_count,
        )
    scans = resolve_aps(scans, np.array(survey_ids))
    order = np.argsort(scan_ids)
    if not (np.diff(order) == 1).all():
        scans = scans.take(order)
    return scans, np.array(survey_ids, np.intp)[order]
