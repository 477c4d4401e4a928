"""Keeping old surveys from teaching APs that have since been replaced or moved."""

import numpy as np

from fedloc.arrays import Array
from fedloc.model.features import Features
from fedloc.model.schema import Schema
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.survey import Survey

_MOST_LOST_SHARE = 1 / 3


def still_current(survey: Survey, schema: Schema, first_version: Array | int = 0) -> Survey:
    """Without the readings of APs that changed after the model had learned the scan, and without
    the scans that then have little signal left. `first_version` is that model's, for each scan."""
    if not schema.outdated:
        return survey
    changed_in = {name.lower(): version for version, names in schema.outdated for name in names}
    versions = np.array([changed_in.get(name.lower(), -1) for name in survey.aps], np.int64)
    scan = survey.reading_scan_index
    lost = np.broadcast_to(first_version, len(survey))[scan] <= versions[survey.ap]
    signal = Features().table[survey.rssi_dbm - UNDETECTED_DBM]
    lost_signal, all_signal = (np.bincount(scan, s, len(survey)) for s in (signal * lost, signal))
    return survey.with_readings(~lost).take(lost_signal <= _MOST_LOST_SHARE * all_signal)
