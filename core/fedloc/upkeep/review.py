"""What one device's daily scans say about the APs: which are gone, moved or new."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import compress

import numpy as np

from fedloc.arrays import Array
from fedloc.model.features import count_detections
from fedloc.model.inference import get_ap_indexes
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.schema import Ap, Schema, quantize_peak_dbm
from fedloc.radio_map.radios import group_by_radio
from fedloc.radio_map.stability import LONG_S
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.survey import Survey
from fedloc.upkeep.pseudo_labels import (
    PseudoLabels,
    area_head,
    homes_of,
    level_table,
    visit_numbers,
)

_SCANS_AS_EVIDENCE, _SCANS_OF_ONE_VISIT = 5, 7
_CLEAR_LEVEL = -72 - UNDETECTED_DBM
"""An AP that is this loud somewhere is hardly ever missed there."""
_PASSED_LEVEL = -52 - UNDETECTED_DBM
"""Only of an AP that a survey has passed this closely does the model know where it was."""
_NEAR_PEAK_DB, _ABOVE_PEAK_DB = 15, 8
_AT_HOME_M, _NEAR_HOME_M, _FAR_FROM_HOME_M = 12, 18, 25
"""From where an AP is loudest. Indoors, its level falls by about 15 dB over the second."""
_UNRELATED = 0.25
"""A cosine between first-layer weights."""
_LEAST_CORRELATION = 0.4
_RECENT_SCANS = 100
_MOST_CANDIDATES = 4000
_LOUDEST_LEFT_OUT = 3


class Sighting(IntEnum):
    """What a device says of an AP that the model has."""

    MOVED = -2
    MISSED = -1
    NONE = 0
    HEARD = 1
    AT_HOME = 2


@dataclass(frozen=True, eq=False)
class Review:
    schema: Schema
    sightings: Array
    """One for each AP of that schema."""
    proposals: tuple[Ap, ...]
    labels: PseudoLabels
    usable: Array
    """For each scan, whether its label can be trusted."""

    def sightings_in(self, schema: Schema) -> Array:
        return np.asarray(np.pad(self.sightings, (0, 1))[schema.map_indexes_to(self.schema, "aps")])

    @property
    def lost(self) -> bool:
        return bool(len(self.usable) >= _RECENT_SCANS and self.usable[-_RECENT_SCANS:].mean() < 0.1)

    @property
    def news(self) -> set[str]:
        """What calls for a training run: each new, missed or moved AP, and which it is."""
        found = zip(self.schema.aps, self.sightings.tolist(), strict=True)
        changed = {f"{Sighting(kind).name} {ap.name}" for ap, kind in found if kind < 0}
        return changed | {f"NEW {ap.name}" for ap in self.proposals}


def can_review(metadata: ModelMetadata, new_aps: int = 0) -> bool:
    return bool(area_head(metadata)) and len(metadata.schema.aps) > new_aps


def review(model: Model, scans: Survey, new_aps: int = 0) -> Review:
    """`scans` are in the order in which they were taken. The model's last `new_aps` are still being
    learned, so they place no scan."""
    schema, visit = model.metadata.schema, visit_numbers(scans)
    rows = get_ap_indexes(scans, schema)
    levels = level_table(scans, rows, len(schema.aps))
    levels[:, len(schema.aps) - new_aps :] = 0
    peaks = schema.effective_peaks_dbm - UNDETECTED_DBM
    loud = levels >= np.maximum(peaks - _NEAR_PEAK_DB, _CLEAR_LEVEL).astype(np.uint8)

    homes = homes_of(model)
    moved = _moved(model, scans, levels, loud, homes)
    levels[:, moved], loud[:, moved] = 0, False
    labels = PseudoLabels.of(model, levels, scans.time_s)
    apart_m = labels.distances_m(schema, homes)
    # Replaced APs make a scan "unknown" just as an unsurveyed area does. But only in a surveyed
    # place are some of the known APs as loud as they should be, and few of them louder.
    anchors = loud & (apart_m <= _NEAR_HOME_M)
    too_loud = levels > (peaks + _ABOVE_PEAK_DB).astype(np.uint8)
    anchors &= ~too_loud
    usable = _with_neighbours(anchors.sum(axis=1) - too_loud.sum(axis=1), visit) > 0

    heard = levels > 0
    chances = (apart_m <= _AT_HOME_M) & usable[:, None]
    chances &= ~np.logical_or.accumulate(heard[::-1])[::-1]  # since it was last heard
    missed = (chances.sum(axis=0) >= _SCANS_AS_EVIDENCE) & (peaks >= _CLEAR_LEVEL + 7)
    area = np.where(usable, labels.likeliest(area_head(model.metadata)), -1)
    missed |= _stopped(heard, area)
    missed[len(schema.aps) - new_aps :] = False
    missed &= ~moved
    in_need = usable & (apart_m[:, missed] <= _FAR_FROM_HOME_M).any(axis=1)
    proposals = _newcomers(model, scans, rows < 0, levels, in_need, area)

    sightings = np.select(
        [moved, missed, anchors.sum(axis=0) >= _SCANS_AS_EVIDENCE, heard.any(axis=0)],
        [Sighting.MOVED, Sighting.MISSED, Sighting.AT_HOME, Sighting.HEARD],
    )
    # A device may lack an AP's band. Where bands are not known, the sign of that is that it has
    # never heard the AP, and hears no other in its place.
    if bands := set(scans.bands.values()):
        missed_band = ~np.isin(schema.bands, [0, *bands])
        sightings[missed_band] = Sighting.NONE
    if len(proposals) * 4 < missed.sum():
        sightings[missed & ~heard.any(axis=0)] = Sighting.NONE
    return Review(schema, sightings.astype(np.int8), proposals, labels, usable)


def _with_neighbours(evidence: Array, visit: Array) -> Array:
    """Each scan's, summed with that of the two scans before and after it."""
    total = evidence.copy()
    for apart in (1, 2):
        together = visit[apart:] == visit[:-apart]
        total[apart:] += evidence[:-apart] * together
        total[:-apart] += evidence[apart:] * together
    return total


def _visits(chosen: Array, visit: Array) -> Array:
    """For each column of a (scans, n) mask, whether it is set in more than one visit."""
    return np.asarray(visit[chosen.argmax(axis=0)] != visit[::-1][chosen[::-1].argmax(axis=0)])


def _moved(model: Model, scans: Survey, levels: Array, loud: Array, homes: Array) -> Array:
    """APs that are now at their loudest far from their footprint. A moved AP drags the answer to
    its old place, so each scan is located without its loudest APs."""
    left_out = min(_LOUDEST_LEFT_OUT, levels.shape[1] // 4)
    others = levels.copy()
    for _ in range(left_out):
        others[np.arange(len(levels)), others.argmax(axis=1)] = 0
    apart_m = PseudoLabels.of(model, others, scans.time_s).distances_m(model.metadata.schema, homes)
    placed = np.asarray((loud & (others > 0) & (apart_m <= _NEAR_HOME_M)).any(axis=1))
    peaks = model.metadata.schema.effective_peaks_dbm - UNDETECTED_DBM
    close = (
        (levels >= np.minimum(peaks - 8, _PASSED_LEVEL))
        & (peaks >= _PASSED_LEVEL)
        & placed[:, None]
    )
    far = np.asarray(close & (apart_m > _FAR_FROM_HOME_M))
    # Some footprints are wrong. But the row of an AP that is in place resembles its neighbours'.
    scan, ap = np.nonzero(far)
    rows, table = (
        model.metadata.network.get_input_weights(model.weights),
        model.metadata.features.table,
    )
    for n, row in zip(scan.tolist(), ap.tolist(), strict=True):
        company = np.setdiff1d(np.flatnonzero(others[n]), row)
        around = table[others[n, company]] @ rows[company]
        far[n, row] = around @ rows[row] < _UNRELATED * np.linalg.norm(around) * np.linalg.norm(
            rows[row]
        )
    count = far.sum(axis=0)
    return np.asarray(
        (count >= _SCANS_AS_EVIDENCE)
        & (count >= 0.7 * close.sum(axis=0))
        & _visits(far, visit_numbers(scans))
    )


def _newcomers(
    model: Model, scans: Survey, unknown: Array, known: Array, in_need: Array, area: Array
) -> tuple[Ap, ...]:
    """The unknown APs that have lasted, that are mounted, and that are loudest where the model has
    lost an AP. Elsewhere the survey knows better than pseudo-labels do."""
    counts, site = count_detections(scans) * unknown, model.metadata.site
    counts[np.argsort(-counts, kind="stable")[_MOST_CANDIDATES:]] = 0
    if not in_need.any() or not (groups := group_by_radio(scans, counts >= _SCANS_AS_EVIDENCE)):
        return ()
    columns = np.full(len(scans.aps), -1)
    for column, group in enumerate(groups):
        columns[group] = column
    levels = level_table(scans, columns, len(groups))
    peaks = levels.max(axis=0).astype(int)
    loudest = (levels >= peaks - 10) & (levels > 0)
    wanted = 2 * loudest[in_need].sum(axis=0) >= loudest.sum(axis=0)
    wanted &= _lasting(levels > 0, area, scans) & _follows_others(levels, known)
    # A mounted AP fades with distance. A hotspot that is switched on and off does not.
    faint = np.quantile(scans.rssi_dbm, 0.1) + 15 - UNDETECTED_DBM
    wanted &= ((levels > 0) & (levels <= faint)).any(axis=0) | _varies(levels, peaks)
    aps = []
    for group, peak in compress(zip(groups, peaks.tolist(), strict=True), wanted):
        if names := [scans.aps[ap] for ap in group if not site.is_ap_denied(scans.aps[ap])]:
            peak_dbm, band = quantize_peak_dbm(peak + UNDETECTED_DBM), scans.bands.get(names[0], 0)
            aps.append(Ap(names[0], peak_dbm, tuple(names[1:]), band))
    return tuple(sorted(aps))


def _stopped(heard: Array, area: Array) -> Array:
    """For each column of (scans, APs), whether the device has been back where it used to hear that
    AP, and has missed it there too often for chance. `area` is each scan's, or -1."""
    stopped, last = np.zeros(heard.shape[1], bool), len(heard) - heard[::-1].argmax(axis=0)
    area = np.unique(area, return_inverse=True)[1] * (area >= 0) + (area >= 0)
    for ap in np.flatnonzero(last < len(heard)).tolist():
        before, size = area[: last[ap]], area.max() + 1
        rate = np.bincount(before, heard[: last[ap], ap], size) / (
            np.bincount(before, None, size) + 1
        )
        stopped[ap] = (
            rate[1:] @ np.bincount(area[last[ap] :], None, size)[1:] >= 2 * _SCANS_AS_EVIDENCE
        )
    return stopped


def _lasting(heard: Array, area: Array, scans: Survey) -> Array:
    """APs that are more than a passer-by. One whose arrival the device has seen must stay for
    hours, which also lets the fleet gather scans of it."""
    steps_s = np.abs(np.nan_to_num(np.diff(scans.time_s), nan=LONG_S))
    age_s = np.append(np.cumsum(steps_s[::-1])[::-1], 0)[heard.argmax(axis=0)]
    just_arrived = _stopped(heard[::-1], area[::-1]) & (age_s < LONG_S)
    often = _visits(heard, visit_numbers(scans)) | (heard.sum(axis=0) >= _SCANS_OF_ONE_VISIT)
    return np.asarray(often & ~just_arrived & ~_stopped(heard, area))


def _varies(levels: Array, peaks: Array) -> Array:
    """In a small site, an AP is never faint, but it is often far below its peak."""
    heard = levels > 0
    return np.asarray(5 * (heard & (levels <= peaks - 20)).sum(axis=0) >= heard.sum(axis=0))


def _follows_others(new: Array, known: Array) -> Array:
    """Whether each new AP rises and falls with some known one. A hotspot on the cart does not, and
    nothing does for a device that never moves."""

    def standardized(levels: Array) -> Array:
        values = levels.astype(np.float32)
        values -= values.mean(axis=0)
        values /= np.sqrt(np.einsum("ij,ij->j", values, values)) + 1e-6
        return values

    best, heard = np.zeros(new.shape[1]), np.flatnonzero(known.any(axis=0))
    ours = standardized(new).T
    for some in np.array_split(heard, 1 + len(heard) // 256):
        best = np.maximum(best, (ours @ standardized(known[:, some])).max(axis=1, initial=0))
    return best >= _LEAST_CORRELATION
