"""Accumulating the rows of tables whose cells name the APs: the long form and the pairs form."""

from array import array
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np

from fedloc.errors import InvalidDataError
from fedloc.surveys.files.csv_table import find_filler_mask
from fedloc.surveys.files.fields import parse_rssi
from fedloc.surveys.files.labels import LabelColumns
from fedloc.surveys.files.survey_file import SurveyFile
from fedloc.surveys.scan import UNDETECTED_DBM, normalize_ap_name
from fedloc.surveys.survey import NameIndex, Survey, check_size

_BATCH_ROWS = 4096
_MAX_CACHED_CELLS = 50_000


class SurveyBuilder:
    """Accumulates scans, and their readings in any order. `fields` gives each label's column."""

    def __init__(self, labels: LabelColumns, fields: Mapping[str, int], file: SurveyFile) -> None:
        self._labels = labels
        self._fields = fields
        self._file = file
        self._pending_lines: list[int] = []
        self._pending_rows: list[list[str]] = []
        self._ap_index = NameIndex()
        self._rssi_by_text: dict[str, int] = {}
        self._scan_indexes = array("i")
        self._ap_indexes = array("i")
        self._rssi_dbm = array("b")

    def parse_reading(self, line: int, name: str, rssi_text: str) -> tuple[int, int]:
        """Return the AP's index and its RSSI in dBm, which is `UNDETECTED_DBM` if it has none."""
        try:
            rssi_dbm = self._rssi_by_text.get(rssi_text)
            if rssi_dbm is None:
                rssi_dbm = parse_rssi(rssi_text) or UNDETECTED_DBM
                if len(self._rssi_by_text) < _MAX_CACHED_CELLS:
                    self._rssi_by_text[rssi_text] = rssi_dbm
            name = normalize_ap_name(name)
            if not name and rssi_dbm != UNDETECTED_DBM:
                raise InvalidDataError(f"the reading of {rssi_dbm} dBm names no AP")
        except InvalidDataError as error:
            raise InvalidDataError(f"row {line}: {error}") from None
        return self._ap_index[name], rssi_dbm

    def add_scan(self, line: int, row: list[str]) -> int:
        """Add a scan with the labels in `row`, and return its index."""
        self._pending_lines.append(line)
        self._pending_rows.append(row)
        if len(self._pending_rows) == _BATCH_ROWS:
            self._flush_labels()
        return len(self._labels) + len(self._pending_rows) - 1

    def add_reading(self, scan_index: int, ap_index: int, rssi_dbm: int) -> None:
        self._scan_indexes.append(scan_index)
        self._ap_indexes.append(ap_index)
        self._rssi_dbm.append(rssi_dbm)

    def build_survey(self) -> Survey:
        """Return the scans with all readings in file order, including repeated and undetected."""
        self._flush_labels()
        scan_indexes = np.frombuffer(self._scan_indexes, np.intc)
        ap_indexes = np.frombuffer(self._ap_indexes, np.intc)
        rssi_dbm = np.frombuffer(self._rssi_dbm, np.int8)
        if (np.diff(scan_indexes) < 0).any():
            order = np.argsort(scan_indexes, kind="stable")
            scan_indexes = scan_indexes[order]
            ap_indexes = ap_indexes[order]
            rssi_dbm = rssi_dbm[order]
        starts = np.searchsorted(scan_indexes, np.arange(len(self._labels) + 1, dtype=np.intc))
        return self._labels.build_survey(self._ap_index.names, starts, ap_indexes, rssi_dbm)

    def _flush_labels(self) -> None:
        self._labels.add_rows(self._pending_lines, self._pending_rows, self._fields)
        self._pending_lines = []
        self._pending_rows = []
        self._file.check_scan_count(len(self._labels))
        check_size(ap_count=len(self._ap_index.names), reading_count=len(self._rssi_dbm))


def remove_undetected(survey: Survey) -> Survey:
    """Remove the readings that mean "undetected", and the APs that have no other."""
    survey = survey.with_readings(survey.rssi_dbm > UNDETECTED_DBM)
    detected_mask = np.zeros(len(survey.aps), bool)
    detected_mask[survey.ap] = True
    new_indexes = np.cumsum(detected_mask, dtype=np.intc) - 1
    survey = replace(
        survey, aps=tuple(compress(survey.aps, detected_mask)), ap=new_indexes[survey.ap]
    )
    return survey.with_readings(~find_filler_mask(survey.rssi_dbm, len(survey.ap)))
