"""Telling the APs that belong to a site from hotspots that pass through it and APs that died."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fedloc.arrays import Array, find_unique_rows
from fedloc.model.features import count_detections
from fedloc.model.model import Model
from fedloc.model.schema import Ap
from fedloc.radio_map.synthetic_scans import estimate_ap_locations
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.survey import Survey

LONG_S = 6 * 3600
_LOUD_DBM = -65
_NEAR_M = 6.0
_SILENT_SCANS = 30
_ONE_AP_REACH_M = 60.0


@dataclass(frozen=True, eq=False)
class ApHistory:
    """For each AP of a survey: whether it has earned a row in the model, whether it has gone
    from where it used to be, and about the strongest that it was heard."""

    lasting: Array
    gone: Array
    peak_dbm: Array


def ap_history(survey: Survey) -> ApHistory:
    aps, scan = len(survey.aps), survey.reading_scan_index
    scans = count_detections(survey)
    point = np.unique(survey.point_hashes, return_inverse=True)[1]
    pairs = survey.ap.astype(np.int64) * len(survey) + point[scan]
    _, first, times_there = np.unique(pairs, return_index=True, return_counts=True)
    del pairs
    points = np.bincount(survey.ap[first], minlength=aps)
    scans_there = np.bincount(point)[point[scan[first]]]
    regular = 2 * times_there >= scans_there

    def anywhere(pairs: Array) -> Array:
        return np.bincount(survey.ap[first[pairs]], minlength=aps) > 0

    by_strength = (np.sort((survey.ap << 8) + (survey.rssi_dbm - UNDETECTED_DBM)) & 255).astype(
        np.intp
    )
    levels = np.pad(by_strength, (0, 1), constant_values=1) + UNDETECTED_DBM
    ends = np.cumsum(scans)
    peak_dbm, weakest_dbm = levels[ends - np.minimum(scans, 2)], levels[ends - scans]

    span_s = _range_by_ap(survey, survey.time_s)
    if point.max() == 0:
        # One spot: only time can tell. Without a clock, the AP must be in half of all scans.
        settled = np.where(np.isnan(span_s), anywhere(regular), span_s >= LONG_S)
    else:
        in_a_room = anywhere(regular & ~survey.has_coordinates[scan[first]])
        settled = (points >= min(3, (int(point.max()) + 2) // 2)) | in_a_room | (span_s >= LONG_S)
    often = (scans >= np.clip(0.005 * len(survey), min(3, len(survey)), 100)) | (points >= 15)

    # A mounted AP fades with distance. A hotspot is loud and then absent, or loud everywhere.
    never_fades = weakest_dbm > np.quantile(survey.rssi_dbm, 0.1) + 15
    reach_m = np.hypot(*(_range_by_ap(survey, axis) for axis in survey.xy.T))
    confined = (reach_m > 0) & (2 * scans < len(survey))
    if not survey.has_coordinates.all():
        in_rooms = ~survey.has_coordinates[scan[first]]
        confined |= _missed_next_door(
            survey.ap[first[in_rooms]], point[scan[first[in_rooms]]], regular[in_rooms], aps
        )
    brief = confined & ~(span_s >= LONG_S)
    hotspot = never_fades & (brief | (reach_m > _ONE_AP_REACH_M))
    gone = _gone(survey, point, peak_dbm >= _LOUD_DBM)
    return ApHistory(often & settled & ~hotspot, gone, peak_dbm)


def _missed_next_door(ap: Array, room: Array, regular: Array, aps: int) -> Array:
    """For each AP, whether it is usual in one room and never heard in that room's neighbour.
    Without coordinates, a room's neighbour is the one that hears most of its usual APs, if that is
    over half of them. The arguments describe each pair of an AP and a room that heard it."""
    missed = np.zeros(aps, bool)
    for here in np.unique(room).tolist():
        usual = np.bincount(ap[(room == here) & regular], minlength=aps) > 0
        shared = np.bincount(room[usual[ap] & (room != here)], minlength=1)
        if 2 * shared.max() > usual.sum():
            usual[ap[room == shared.argmax()]] = False
            missed |= usual
    return missed


def _range_by_ap(survey: Survey, value: Array) -> Array:
    """For each AP, the largest minus the smallest of a value of its scans. NaN if unknown."""
    low, high = np.full((2, len(survey.aps)), np.nan)
    np.fmin.at(low, survey.ap, value[survey.reading_scan_index])
    np.fmax.at(high, survey.ap, value[survey.reading_scan_index])
    return np.asarray(high - low)


def _gone(survey: Survey, point: Array, candidates: Array) -> Array:
    """APs that a device heard loudly, and that the same device has since missed there many times
    with nobody hearing them again. Another device might just lack the band. "Since" is by the
    order of the scans, as a clock can be wrong."""
    scan = survey.reading_scan_index
    last = np.full(len(survey.aps), -1, scan.dtype)
    np.maximum.at(last, survey.ap, scan)
    visit = find_unique_rows(survey.device, survey.building, survey.floor)[1]
    by_visit = np.argsort(visit, kind="stable")
    starts = np.searchsorted(visit[by_visit], np.arange(visit.max() + 2))
    loud = np.flatnonzero((survey.rssi_dbm >= _LOUD_DBM) & candidates[survey.ap])
    loud = loud[np.argsort(survey.ap[loud], kind="stable")]
    latest = loud[np.diff(survey.ap[loud], append=-1) != 0]
    gone = np.zeros(len(survey.aps), bool)
    for ap, there in zip(survey.ap[latest].tolist(), scan[latest].tolist(), strict=True):
        later = by_visit[starts[visit[there]] : starts[visit[there] + 1]]
        later = later[later > last[ap]]
        near = np.hypot(*(survey.xy[later] - survey.xy[there]).T) <= _NEAR_M
        gone[ap] = (near | (point[later] == point[there])).sum() >= _SILENT_SCANS
    return gone


def replaced_aps(survey: Survey, model: Model, proposed: Sequence[Ap]) -> set[str]:
    """The model's APs that this survey never heard, though it has many scans where they were loud
    and a new AP is loud there now. Without a new one, the device might just lack their band."""
    schema = model.metadata.schema
    new = {name for ap in proposed if schema.find_ap_index(ap) is None for name in ap.names}
    unheard = ~schema.build_ap_mask(compress(survey.aps, count_detections(survey)))
    aps = [ap for ap in compress(schema.aps, unheard) if ap.effective_peak_dbm >= _LOUD_DBM]
    if not (aps and new and schema.grid_cells):
        return set()
    loud = np.array([name in new for name in survey.aps])[survey.ap] & (
        survey.rssi_dbm >= _LOUD_DBM
    )
    _, first, point = np.unique(survey.point_hashes, return_index=True, return_inverse=True)
    scans, newcomers = (
        np.bincount(point),
        np.bincount(point[survey.reading_scan_index[loud]], minlength=len(first)),
    )
    xy, building, floor = survey.xy[first], survey.building[first], survey.floor[first]
    homes, replaced = estimate_ap_locations(model, aps), set()
    for n, ap in enumerate(aps):
        near = np.flatnonzero(np.hypot(*(xy - homes.xy[n]).T) <= _NEAR_M)
        near = near[(building[near] == homes.building[n]) & (floor[near] == homes.floor[n])]
        if len(near) >= 2 and scans[near].sum() >= _SILENT_SCANS and newcomers[near].any():
            replaced.add(ap.name)
    return replaced
