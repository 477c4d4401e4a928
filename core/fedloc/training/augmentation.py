"""Data augmentation: blending neighbouring scans, dropping readings and perturbing RSSI."""

from typing import NamedTuple

import numpy as np

from fedloc.arrays import Array, index_ragged_rows
from fedloc.model.schema import CELL_TABLE
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.training.examples import Examples
from fedloc.training.recipe import Augmentation

_GAIN_PIVOT_INDEX = -75 - UNDETECTED_DBM
"""A gain error leaves a reading of -75 dBm unchanged."""
_MAX_RSSI_INDEX = -1 - UNDETECTED_DBM
_SUFFICIENT_READING_COUNT = 14
"""A scan with more readings than this can lose more of them and still be located."""
_ROOM_ONLY_MAX_DROP = 0.6
_SPARSE_BLEND_BOOST = 0.8
_BAND_LOSS_MIN_DROP = 0.4
_BAND_LOSS_DROP_RANGE = 0.3


class AugmentedScans(NamedTuple):
    """Sparse scans. The first three arrays are (readings,), sorted by scan."""

    scan_indexes: Array
    ap_indexes: Array
    rssi_indexes: Array
    xy_m: Array
    """(scans, 2), relative to `Schema.origin_m`."""
    label_sources: Array
    """(scans,): the index of the example that contributed most to each scan."""


def augment_scans(
    examples: Examples, augmentation: Augmentation, rng: np.random.Generator, scans: Array
) -> AugmentedScans:
    """Return one perturbed scan for each of the indexes `scans` into `examples`."""
    count = len(scans)
    partners = _sample_partners(examples, rng, scans)
    blend_probability = augmentation.blend_fraction * (1 + _SPARSE_BLEND_BOOST * examples.sparsity)
    blend_mask = rng.random(count, np.float32) < blend_probability
    own_fraction = np.where(blend_mask, rng.random(count, np.float32), np.float32(1))
    partner_xy_m = examples.xy_m[partners]
    xy_m = partner_xy_m + own_fraction[:, None] * (examples.xy_m[scans] - partner_xy_m)

    # Source 2n is scan n, and source 2n + 1 is its partner.
    sources = np.column_stack([np.ones(count, bool), blend_mask]).ravel().nonzero()[0]
    source_examples = np.column_stack([scans, partners]).ravel()[sources]
    readings, reading_counts = index_ragged_rows(examples.starts, source_examples)
    scan_indexes = np.repeat(sources >> 1, reading_counts)
    partner_mask = np.repeat(sources & 1 == 1, reading_counts)
    ap_indexes = examples.ap[readings]
    # One draw for each scan and AP selects the source, so an AP that both detected appears once.
    draws = rng.random(examples.metadata.network.input_count + count, np.float32)
    keep_mask = (draws[ap_indexes + scan_indexes] >= own_fraction[scan_indexes]) == partner_mask
    drop_rates = _sample_drop_rates(examples, augmentation, rng, scans)
    keep_mask &= rng.random(len(ap_indexes), np.float32) >= drop_rates[scan_indexes]

    keep_indexes = keep_mask.nonzero()[0]
    scan_indexes = scan_indexes[keep_indexes]
    rssi = examples.rssi_index[readings[keep_indexes]].astype(np.float32)
    gain_errors = _sample_normal(rng, augmentation.gain, count)
    rssi += (rssi - _GAIN_PIVOT_INDEX) * gain_errors[scan_indexes]
    rounding = np.float32(0.5)
    offsets_db = _sample_normal(rng, augmentation.offset_db, count) + rounding
    rssi += offsets_db[scan_indexes] + _sample_normal(rng, augmentation.noise_db, len(rssi))
    return AugmentedScans(
        scan_indexes,
        ap_indexes[keep_indexes],
        np.clip(rssi, 0, _MAX_RSSI_INDEX).astype(np.intp),
        xy_m,
        np.where(own_fraction >= 0.5, scans, partners),
    )


def _sample_partners(examples: Examples, rng: np.random.Generator, scans: Array) -> Array:
    """Return, for each of `scans`, a random scan from a random neighbouring reference point."""
    order, starts = examples.scans_by_point
    neighbour_ranks = rng.integers(examples.neighbours.shape[1], size=len(scans))
    points = examples.neighbours[examples.point_indexes[scans], neighbour_ranks]
    return np.asarray(order[rng.integers(starts[points], starts[points + 1])])


def _sample_drop_rates(
    examples: Examples, augmentation: Augmentation, rng: np.random.Generator, scans: Array
) -> Array:
    """Return, for each of `scans`, the probability that each of its readings is dropped."""
    count = len(scans)
    band_loss_mask = rng.random(count, np.float32) < augmentation.band_loss_fraction
    surplus_fraction = 1 - _SUFFICIENT_READING_COUNT / np.diff(examples.starts)[scans]
    surplus_fraction[examples.labels[CELL_TABLE][scans] < 0] = _ROOM_ONLY_MAX_DROP
    max_rates = np.clip(surplus_fraction, augmentation.max_drop, 3 * augmentation.max_drop)
    band_loss_rates = _BAND_LOSS_MIN_DROP + _BAND_LOSS_DROP_RANGE * rng.random(count, np.float32)
    return np.where(band_loss_mask, band_loss_rates, max_rates * rng.random(count, np.float32))


def _sample_normal(rng: np.random.Generator, deviation: float, size: int) -> Array:
    return rng.standard_normal(size, np.float32) * np.float32(deviation)
