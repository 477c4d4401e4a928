"""Where daily scans were taken, by the model's answers to them and to the scans around them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedloc.arrays import Array
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.schema import Schema
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.survey import Survey

CHUNK = 256
"""Scans or APs that go through the network together."""
_WINDOW_S, _WINDOW_SCANS = 4.0, 16
"""A scan counts for those this many seconds before and after it, in which a walker stays within
the model's error. No radio scans more often than the second figure allows for."""
_WINDOWS_S = {"floors": 20.0, "buildings": 20.0}
_SHARPNESS = 2
"""Averaging blurs the answers. Without this, each generation of APs would be placed more
vaguely."""
_CLASSES_KEPT = 48
_SCAN_IN_APS = 4
"""One AP must be amplified to the signal of a whole scan, or the answer is vague."""
_NEXT_DOOR_M = 11
_VISIT_GAP_S = 60.0


def area_head(metadata: ModelMetadata) -> str:
    """The head that says where a scan is, or "" if the model has none that gives probabilities."""
    return next((name for name in ("places", "rooms") if name in metadata.network.widths), "")


def level_table(survey: Survey, columns: Array, width: int) -> Array:
    """(scans, width) levels above NOT_HEARD_DBM. `columns` gives each AP's column, or -1."""
    levels, column = np.zeros((len(survey), width), np.uint8), columns[survey.ap]
    kept = column >= 0
    np.maximum.at(
        levels,
        (survey.reading_scan_index[kept], column[kept]),
        (survey.rssi_dbm[kept] - UNDETECTED_DBM).astype(np.uint8),
    )
    return levels


def visit_numbers(scans: Survey) -> Array:
    """Rises at each pause between scans. Scans that have no time are a visit each."""
    return np.cumsum(np.concatenate([[False], ~(np.abs(np.diff(scans.time_s)) <= _VISIT_GAP_S)]))


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """For each head, the likeliest classes of each scan and their probabilities."""

    classes: dict[str, Array]
    shares: dict[str, Array]

    @classmethod
    def of(cls, model: Model, levels: Array, time_s: Array) -> "PseudoLabels":
        """`levels` is (scans, APs), in the order in which one device took the scans."""
        metadata = model.metadata
        classes: dict[str, list[Array]] = {head.name: [] for head in metadata.network.heads}
        shares: dict[str, list[Array]] = {name: [] for name in classes}
        for own, around in _chunks(len(levels)):
            answers = metadata.network.forward(
                model.weights, metadata.features.table[levels[around]]
            )
            means = {
                name: _closeness(own, around, time_s, _WINDOWS_S.get(name, _WINDOW_S))
                @ answers[name]
                for name in classes
            }
            if "places" in means:
                means["places"] *= means["floors"][:, metadata.schema.cell_floors] + 1e-6
            for name in classes:
                mean = means[name] ** _SHARPNESS
                kept = min(_CLASSES_KEPT, mean.shape[1])
                best = np.argpartition(mean, -kept, axis=1)[:, -kept:].astype(np.int16)
                mean = np.take_along_axis(mean, best, axis=1)
                classes[name].append(best)
                shares[name].append(mean / mean.sum(axis=1, keepdims=True))
        return cls(*({n: np.vstack(p) for n, p in each.items()} for each in (classes, shares)))

    def likeliest(self, head: str) -> Array:
        best = self.shares[head].argmax(axis=1)[:, None]
        return np.take_along_axis(self.classes[head], best, axis=1)[:, 0]

    def dense(self, head: str, scans: Array | slice, units: int) -> Array:
        """(scans, units) probabilities."""
        classes = self.classes[head][scans]
        targets = np.zeros((len(classes), units), np.float32)
        np.put_along_axis(targets, classes, self.shares[head][scans], axis=1)
        return targets

    def distances_m(self, schema: Schema, homes: Array) -> Array:
        """(scans, APs) in whole metres up to 255, from each scan to each AP's `homes` class.
        Another floor is that far. Without coordinates, every other room counts as next door."""
        if not schema.grid_cells:
            return np.where(self.likeliest("rooms")[:, None] == homes, 0, _NEXT_DOOR_M).astype(
                np.uint8
            )
        xy = place_points(schema)
        grid_cells, scan_place = np.unique(self.likeliest("places"), return_inverse=True)
        rows = [
            np.minimum(np.abs(xy[homes] - xy[place]), 255).astype(np.uint8) for place in grid_cells
        ]
        return np.array(rows)[scan_place]


def place_points(schema: Schema) -> Array:
    """Each place as x + iy, with floors and buildings set far apart."""
    level = schema.cell_buildings * 1000 + schema.cell_floors
    return np.asarray(schema.anchors_m @ np.array([1, 1j]) + 1e5 * level)


def homes_of(model: Model) -> Array:
    """For each AP, the place or room in which it is loudest."""
    return np.concatenate([footprint.argmax(axis=1) for _, footprint in footprints(model)])


def footprints(model: Model) -> Iterator[tuple[slice, Array]]:
    """For some APs at a time, (APs, areas): the answer to a scan that hears nothing but that AP."""
    metadata = model.metadata
    peaks = _SCAN_IN_APS * metadata.features.transform(metadata.schema.effective_peaks_dbm)
    for start in range(0, len(peaks), CHUNK):
        aps = slice(start, start + CHUNK)
        features = np.eye(len(peaks[aps]), len(peaks), start, np.float32) * peaks
        yield aps, metadata.network.forward(model.weights, features)[area_head(metadata)]


def _chunks(scans: int) -> Iterator[tuple[Array, Array]]:
    for start in range(0, scans, CHUNK):
        stop = min(start + CHUNK, scans)
        around = np.arange(max(start - _WINDOW_SCANS, 0), min(stop + _WINDOW_SCANS, scans))
        yield np.arange(start, stop), around


def _closeness(own: Array, around: Array, time_s: Array, window_s: float) -> Array:
    """(own, around) weights. A scan without a time stands alone."""
    apart = np.nan_to_num((time_s[own, None] - time_s[around]) / window_s, nan=10)
    steps = np.abs(own[:, None] - around)
    weights = np.exp(-0.5 * np.minimum(apart * apart, 20)) * (np.abs(apart) < 4)
    return np.where(steps == 0, 1, weights * (steps <= _WINDOW_SCANS)).astype(np.float32)
