"""Labelling the scans of a device that stays at a known reference point."""

import logging
import math
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from fedloc.surveys.scanner_output.readings import ScanResult
from fedloc_edge.storage.survey_info import SurveyInfo
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_edge.survey_status import RecordingState
from fedloc_edge.surveying.live import is_fresh, label_reading

log = logging.getLogger(__name__)

_INITIAL_SCAN_COUNT = 50
_SAMPLING_STRIDE = 60
"""After the initial scans, one in this many is stored."""
_WRITE_BATCH_SIZE = 5
_BASELINE_SCAN_COUNT = 200
_WINDOW_SIZE = 8
_STRONGEST_AP_COUNT = 12
_DEVICE_MOVED_DB = 6.0
_AP_MOVED_DB = 12.0
_AP_MOVED_WINDOW_COUNT = 3


class FixedRecorder:
    """Labelling pauses while the device seems to have been moved.

    Moving the device changes the RSSI of the APs that are still detected. Replacing APs does not,
    and that is the change that a fixed device is there to record.
    """

    def __init__(self, store: DeviceStore, survey: SurveyInfo) -> None:
        self.survey = survey
        self._store = store
        scans = store.load(survey.id)
        start = max(0, len(scans) - _BASELINE_SCAN_COUNT)
        self._baseline_scans = [scan.wifi for scan in islice(scans, start, None)]
        self._baseline_dbm = _compute_median_rssi(self._baseline_scans)
        self._window: list[ScanResult] = []
        self._pending: list[ScanResult] = []
        self._scan_count = 0
        self._shifted_window_counts: dict[str, int] = {}

    @property
    def moved_aps(self) -> list[str]:
        counts = self._shifted_window_counts
        return sorted(ap for ap, count in counts.items() if count >= _AP_MOVED_WINDOW_COUNT)

    def add_reading(self, reading: ScanResult) -> None:
        """Scans are evaluated a window at a time, and stored only if the next window agrees."""
        if not is_fresh(reading):
            return
        self._window.append(reading)
        if len(self._window) < _WINDOW_SIZE:
            return
        window = self._window
        self._window = []
        median_dbm = _compute_median_rssi([item.scan.wifi for item in window])
        self._shifted_window_counts = {
            ap: self._shifted_window_counts.get(ap, 0) + 1
            for ap in self._find_shifted_aps(median_dbm)
        }
        has_moved = self._has_device_moved(median_dbm)
        if has_moved != self.survey.status.is_paused:
            self._set_paused(has_moved)
        if has_moved:
            self._pending = []
            return
        if (
            len(self._pending) >= _WRITE_BATCH_SIZE
            or len(self._baseline_scans) < _INITIAL_SCAN_COUNT
        ):
            self._write_pending()
        for item in window:
            self._scan_count += 1
            is_initial = len(self._baseline_scans) + len(self._pending) < _INITIAL_SCAN_COUNT
            if is_initial or self._scan_count % _SAMPLING_STRIDE == 0:
                self._pending.append(item)
        self._baseline_dbm = self._baseline_dbm or median_dbm

    def _set_paused(self, is_paused: bool) -> None:
        state = RecordingState.PAUSED if is_paused else RecordingState.ACTIVE
        self._store.set_recording_state(self.survey.id, state)
        self.survey = self._store.find_survey(str(self.survey.id))
        if is_paused:
            log.warning("This device seems to have been moved, so its labelling is paused.")
        else:
            log.warning("This device is back at its fixed position.")

    def _write_pending(self) -> None:
        if not self._pending:
            return
        scans = [label_reading(reading, self.survey.reference_point) for reading in self._pending]
        self._store.append_scans(self.survey.id, scans)
        self._baseline_scans += [scan.wifi for scan in scans]
        del self._baseline_scans[:-_BASELINE_SCAN_COUNT]
        self._baseline_dbm = _compute_median_rssi(self._baseline_scans)
        self._pending = []

    def _find_shifted_aps(self, median_dbm: Mapping[str, float]) -> list[str]:
        """Return the APs whose RSSI has changed greatly, if that of most others has not."""
        shifts_db = self._compute_shifts_db(median_dbm)
        if len(self._baseline_scans) < _INITIAL_SCAN_COUNT / 2 or not shifts_db:
            return []
        if np.median(list(shifts_db.values())) > _DEVICE_MOVED_DB / 2:
            return []
        return [ap for ap, shift_db in shifts_db.items() if shift_db >= _AP_MOVED_DB]

    def _has_device_moved(self, median_dbm: Mapping[str, float]) -> bool:
        if not self._baseline_dbm:
            return False
        aps_by_rssi = sorted(self._baseline_dbm, key=self._baseline_dbm.__getitem__)
        strongest_aps = aps_by_rssi[-_STRONGEST_AP_COUNT:]
        all_shifts_db = self._compute_shifts_db(median_dbm)
        shifts_db = [all_shifts_db[ap] for ap in strongest_aps if ap in all_shifts_db]
        if len(shifts_db) < math.ceil(len(strongest_aps) / 3):
            return True
        return float(np.mean(shifts_db)) > _DEVICE_MOVED_DB

    def _compute_shifts_db(self, median_dbm: Mapping[str, float]) -> dict[str, float]:
        return {
            ap: abs(median_dbm[ap] - baseline_dbm)
            for ap, baseline_dbm in self._baseline_dbm.items()
            if ap in median_dbm
        }


def _compute_median_rssi(scans: Sequence[Mapping[str, int]]) -> dict[str, float]:
    """Return the median dBm of each AP that is detected in at least a third of `scans`."""
    rssi_by_ap: dict[str, list[int]] = {}
    for wifi in scans:
        for ap, rssi_dbm in wifi.items():
            rssi_by_ap.setdefault(ap, []).append(rssi_dbm)
    return {
        ap: sorted(values)[len(values) // 2]
        for ap, values in rssi_by_ap.items()
        if 3 * len(values) >= len(scans)
    }
