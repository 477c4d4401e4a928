"""Building a scan from a scanner's output, and replaying a file as scans."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from fedloc.errors import InvalidDataError
from fedloc.surveys.files.headings import Columns
from fedloc.surveys.files.read import parse_scans
from fedloc.surveys.files.survey_file import SurveyFile
from fedloc.surveys.scan import Scan, parse_band
from fedloc.surveys.scanner_output.parsers import ApObservation, select_parser

MAX_CAPTURE_LINES = 500_000
_STALE_S = 10.0
_DETECTION_LINES = 20
_MAX_2_4_GHZ_MHZ = 3000


@dataclass(frozen=True)
class ScanResult:
    scan: Scan
    age_s: float = 0.0
    """The age of the newest entry, as the scanner reported it."""
    is_repeated: bool = False
    """Whether the scanner's output equals its previous output, which indicates a cache."""
    is_single_band: bool = False


def build_reading(
    observations: Sequence[ApObservation], time_s: float = math.nan, drop_stale: bool = False
) -> ScanResult:
    """Build one scan, without the APs that opted out. A repeated AP keeps its strongest reading.

    `drop_stale` also omits entries that are over `_STALE_S` older than the newest.
    """
    freshest_s = min((entry.age_s for entry in observations), default=0.0)
    wifi: dict[str, int] = {}
    for entry in observations:
        is_stale = drop_stale and entry.age_s > freshest_s + _STALE_S
        if entry.rssi_dbm is not None and not (is_stale or entry.has_opted_out):
            wifi[entry.ap] = max(entry.rssi_dbm, wifi.get(entry.ap, entry.rssi_dbm))
    frequencies = [entry.frequency_mhz for entry in observations if entry.frequency_mhz]
    is_single_band = bool(frequencies) and max(frequencies) < _MAX_2_4_GHZ_MHZ
    bands = {
        entry.ap: band
        for entry in observations
        if entry.ap in wifi and (band := parse_band(str(entry.frequency_mhz)))
    }
    return ScanResult(
        Scan(wifi, time_s=time_s, bands=bands),
        freshest_s if drop_stale else 0.0,
        is_single_band=is_single_band,
    )


def replay_file(path: Path, columns: Columns | None = None) -> Iterator[ScanResult]:
    """Yield the scans of a survey file, or the one scan of captured scanner output."""
    file = SurveyFile(path, columns or {})
    with file.open_lines() as lines:
        first_lines = list(islice(lines, _DETECTION_LINES))
        if parse := select_parser("".join(first_lines)):
            observations = parse("".join(chain(first_lines, islice(lines, MAX_CAPTURE_LINES))))
            if observations and all(entry.rssi_dbm is None for entry in observations):
                raise InvalidDataError(
                    "it gives no signal strength for any AP; capture the whole output"
                )
            yield build_reading(observations)
        else:
            yield from map(ScanResult, parse_scans(chain(first_lines, lines), file))
