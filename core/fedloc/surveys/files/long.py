"""The long form of a table: a row for each reading.

Rows with the same labels form a group. Without a scan number or a time, a repeated AP starts a new
group. With one, the group is a single scan that lists an AP more than once, unless several complete
scans evidently share the time.
"""

import logging
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError
from fedloc.surveys.files.csv_table import Table
from fedloc.surveys.files.fields import AXES, LABEL_PARSERS, parse_coordinate
from fedloc.surveys.files.labels import LABEL_FIELDS
from fedloc.surveys.files.reading_rows import SurveyBuilder, remove_undetected
from fedloc.surveys.scan import parse_band, parse_label
from fedloc.surveys.survey import Survey, fold_label

log = logging.getLogger(__name__)

_OTHER_RADIO_TYPES = frozenset(["BT", "BLE", "GSM", "CDMA", "WCDMA", "LTE", "NR"])
"""The values of WiGLE's Type column that are not WiFi."""
_MAX_LISTINGS_PER_AP = 3
"""If a group lists its APs more often than this on average, it is several scans."""
_MAX_LISTINGS_PER_AP_BY_MINUTE = 1.5
"""The same limit for a file whose times are all whole minutes."""
_MIN_CHECKED_APS = 3
_MAX_SINGLE_READING_FRACTION = 0.9
_MIN_CHECKED_BOUNDARIES = 4
_MAX_CONSECUTIVE_REPEAT_FRACTION = 0.75
_GROUPING_REMEDY = "give all rows of a scan the same position and time, or add a 'scan' column"


@dataclass(frozen=True, slots=True)
class _Group:
    index: int
    ap_indexes: "array[int]"
    has_identifier: bool
    """Whether its rows have a scan number or a time."""


class _RowGrouper:
    """Assigns each row to a group, and adds each group to `builder` as a scan."""

    def __init__(self, fields: Mapping[str, int], builder: SurveyBuilder) -> None:
        self._builder = builder
        self._id_column = fields.get("scan", fields.get("timestamp", fields.get("date")))
        self._key_fields = [field for field in (*LABEL_FIELDS, "scan") if field in fields]
        if "scan" in fields and "timestamp" in fields:  # each row of a scan may have its own time
            self._key_fields.remove("timestamp")
        self._key_columns = [fields[field] for field in self._key_fields]
        self._latest_groups: dict[str, _Group] = {}
        self._previous_cells: list[str] | None = None
        self._previous_key: str | None = None

    def assign_group(self, line: int, row: list[str], ap_index: int) -> int:
        """Return the index of the group of `row`, which has a reading of the AP `ap_index`."""
        cells = [row[column] for column in self._key_columns]
        key = self._previous_key
        if key is None or cells != self._previous_cells:
            key = self._build_key(line, cells)
        group = self._latest_groups.get(key)
        # A scan number or time that recurs after other rows may belong to a later session.
        allows_repeat = group is not None and group.has_identifier and key == self._previous_key
        if group is None or (not allows_repeat and ap_index in group.ap_indexes):
            has_identifier = self._id_column is not None and bool(row[self._id_column].strip())
            group = _Group(self._builder.add_scan(line, row), array("i"), has_identifier)
            self._latest_groups[key] = group
        group.ap_indexes.append(ap_index)
        self._previous_cells = cells
        self._previous_key = key
        return group.index

    def _build_key(self, line: int, cells: list[str]) -> str:
        """Return a key that is equal for equivalent spellings of the labels in `cells`."""
        try:
            return "\0".join(map(_normalize_key_cell, self._key_fields, cells))
        except InvalidDataError as error:
            raise InvalidDataError(f"row {line}: {error}") from None


def _normalize_key_cell(field: str, text: str) -> str:
    if field in AXES:
        return str(parse_coordinate(text))
    if field in LABEL_PARSERS:
        return fold_label(LABEL_PARSERS[field](text))
    return fold_label(parse_label(text) if field == "scan" else text)


def read_long(
    table: Table, fields: Mapping[str, int], builder: SurveyBuilder, source: str
) -> Survey:
    """Read one reading from each row of `table`. `fields` gives each field's column."""
    groups = _read_groups(table, fields, builder)
    scans = groups if "scan" in fields else _split_groups(groups)
    survey = scans.without_repeated_readings()
    if repeat_count := len(scans.ap) - len(survey.ap):
        log.warning(
            "%s: %d rows repeat an AP within a scan. The strongest reading of each AP is used.",
            source,
            repeat_count,
        )
    if not fields.keys() & {"scan", "timestamp"}:
        _reject_consecutive_repeats(survey)
    survey = remove_undetected(survey)
    _reject_single_reading_scans(survey, has_degrees="latitude" in fields)
    return survey


def _read_groups(table: Table, fields: Mapping[str, int], builder: SurveyBuilder) -> Survey:
    """Return a survey with one scan for each group of rows."""
    type_column = table.find_column("type")
    frequency_column = table.find_column("freq.*")
    frequencies: dict[int, str] = {}
    grouper = _RowGrouper(fields, builder)
    for line, row in table.read_rows():
        if type_column is not None and row[type_column].strip().upper() in _OTHER_RADIO_TYPES:
            continue
        ap_index, rssi_dbm = builder.parse_reading(line, row[fields["ap"]], row[fields["rssi"]])
        builder.add_reading(grouper.assign_group(line, row, ap_index), ap_index, rssi_dbm)
        if frequency_column is not None:
            frequencies[ap_index] = row[frequency_column]
    groups = builder.build_survey()
    bands = {groups.aps[index]: parse_band(text) for index, text in frequencies.items()}
    return replace(groups, bands={name: band for name, band in bands.items() if band})


def _split_groups(groups: Survey) -> Survey:
    """Split each group that holds several scans before every repeated AP."""
    split_indexes = []
    for group_index in np.flatnonzero(_find_multiple_scan_mask(groups)):
        start, stop = groups.starts[group_index : group_index + 2].tolist()
        seen_ap_indexes: set[int] = set()
        for reading_index, ap_index in enumerate(groups.ap[start:stop].tolist(), start):
            if ap_index in seen_ap_indexes:
                split_indexes.append(reading_index)
                seen_ap_indexes.clear()
            seen_ap_indexes.add(ap_index)
    if not split_indexes:
        return groups
    starts = np.union1d(groups.starts, split_indexes)
    labels_only = groups.with_readings(np.zeros(len(groups.ap), bool))
    scans = labels_only.take(groups.reading_scan_index[starts[:-1]])
    return replace(scans, starts=starts, ap=groups.ap, rssi_dbm=groups.rssi_dbm)


def _find_multiple_scan_mask(groups: Survey) -> Array:
    """Return the (groups,) mask of those that list their APs too often to be one scan.

    Consecutive rows of one AP count as one listing.
    """
    is_new_listing = np.diff(groups.ap, prepend=-1) != 0
    is_new_listing[groups.starts[:-1]] = True
    listing_counts = np.bincount(groups.reading_scan_index[is_new_listing], minlength=len(groups))
    ap_counts = np.diff(groups.without_repeated_readings().starts)
    has_seconds = (groups.time_s % 60 > 0).any()
    max_listings = _MAX_LISTINGS_PER_AP if has_seconds else _MAX_LISTINGS_PER_AP_BY_MINUTE
    return np.asarray(listing_counts > max_listings * ap_counts)


def _reject_consecutive_repeats(survey: Survey) -> None:
    """Raise InvalidDataError if most scans start with the AP that ended the previous one."""
    boundaries = survey.starts[1:-1]
    if len(survey.aps) < _MIN_CHECKED_APS or len(boundaries) < _MIN_CHECKED_BOUNDARIES:
        return
    repeat_mask = survey.ap[boundaries] == survey.ap[boundaries - 1]
    if repeat_mask.mean() > _MAX_CONSECUTIVE_REPEAT_FRACTION:
        name = survey.aps[survey.ap[boundaries[repeat_mask.argmax()]]]
        raise InvalidDataError(
            f"consecutive rows repeat an AP, such as {name!r}, and no column identifies their "
            f"scan; {_GROUPING_REMEDY}"
        )


def _reject_single_reading_scans(survey: Survey, has_degrees: bool) -> None:
    """Raise InvalidDataError if almost all labelled scans have at most one reading."""
    labelled_mask = survey.has_coordinates | (survey.room != "") | has_degrees
    single_reading_mask = np.diff(survey.starts)[labelled_mask] <= 1
    if len(survey.aps) < _MIN_CHECKED_APS or len(single_reading_mask) <= 1:
        return
    if single_reading_mask.mean() > _MAX_SINGLE_READING_FRACTION:
        raise InvalidDataError(f"each row seems to be a scan of its own; {_GROUPING_REMEDY}")
