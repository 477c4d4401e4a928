"""Finding the BSSIDs that belong to one radio. A managed AP has one for each of its networks.

As separate inputs they would make the model several times as large. They would also defeat
augmentation, which drops and perturbs each input independently.
"""

from collections import defaultdict
from itertools import islice

import numpy as np

from fedloc.arrays import Array
from fedloc.model.schema import MAX_ALIASES
from fedloc.surveys.scan import get_radio_id
from fedloc.surveys.survey import Survey

_MAX_MEAN_DIFFERENCE_DB = 3.0
"""The limit for two BSSIDs of one radio. It is about the noise of one reading."""


def group_by_radio(survey: Survey, ap_mask: Array) -> list[list[int]]:
    """Group the indexes of the survey APs in `ap_mask` by radio, the most often detected first.

    Similar addresses are not sufficient, because an AP's two bands have them too, as may APs that
    were numbered by hand. The BSSIDs must also be detected together, with similar RSSI.
    """
    detection_counts = np.bincount(survey.ap, minlength=len(survey.aps))
    ap_indexes = np.flatnonzero(ap_mask).tolist()
    ap_indexes.sort(key=lambda index: (-detection_counts[index], survey.aps[index]))
    candidates = defaultdict(list)
    for index in ap_indexes:
        candidates[get_radio_id(survey.aps[index])].append(index)
    if len(candidates) == len(ap_indexes):
        return list(candidates.values())
    ap_order = np.argsort(survey.ap, kind="stable")
    ap_ends = np.cumsum(detection_counts)
    primary_dbm = np.zeros(len(survey), np.int16)

    def get_readings(index: int) -> tuple[Array, Array]:
        readings = ap_order[ap_ends[index] - detection_counts[index] : ap_ends[index]]
        return survey.reading_scan_index[readings], survey.rssi_dbm[readings]

    def matches_primary(index: int) -> bool:
        scans, rssi_dbm = get_readings(index)
        differences_db = np.abs(primary_dbm[scans] - rssi_dbm)[primary_dbm[scans] < 0]
        is_codetected = 2 * len(differences_db) >= len(scans)
        return bool(is_codetected and differences_db.mean() <= _MAX_MEAN_DIFFERENCE_DB)

    groups = []
    for remaining in candidates.values():
        while remaining:
            primary, *others = remaining
            scans, rssi_dbm = get_readings(primary)
            primary_dbm[scans] = rssi_dbm
            aliases = list(islice(filter(matches_primary, others), MAX_ALIASES))
            primary_dbm[scans] = 0
            groups.append([primary, *aliases])
            remaining = [index for index in others if index not in aliases]
    return groups
