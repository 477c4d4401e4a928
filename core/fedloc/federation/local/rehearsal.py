"""Rehearsal, for a device whose scans are all on one floor, or in only some of the rooms.

Training on such scans alone learns to always predict that floor. So a fraction of each batch is
replaced by synthetic scans from other areas, whose target is the model's current floor prediction.
In a site without coordinates, the same applies to the room. The other areas are those near APs
whose peak RSSI in the model is much stronger than in this device's scans. If there is no such
AP, as in a small home, the synthetic scans for the room are random.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from fedloc.arrays import Array
from fedloc.model.model import Model
from fedloc.model.schema import FLOOR_TABLE, ROOM_TABLE
from fedloc.radio_map.synthetic_scans import SyntheticScans
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.training.batches import Batch, compute_head_weights
from fedloc.training.examples import Examples

_RSSI_MARGIN_DB = 10
"""More than the offset between two radios, and less than the attenuation of a floor."""
_REHEARSAL_FRACTION = 0.25
_RANDOM_MEAN_RANGE_DBM = (-90, -45)
_RANDOM_SPREAD_DB = 12
_RANDOM_MAX_DROP_RATE = 0.5

_ScanGenerator = Callable[[np.random.Generator, int], Array]
"""Takes a scan count, and returns (scans, APs) in whole dBm, with 0 for undetected."""


def mix_in_rehearsal(
    batches: Iterable[Batch], examples: Examples, model: Model, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield `batches` with their first rows overwritten by synthetic scans, if a head needs it."""
    head = _find_head_at_risk(examples)
    generate_scans = _select_scan_generator(head, examples, model) if head else None
    if head is None or generate_scans is None:
        yield from batches
        return
    metadata = model.metadata
    head_weights = compute_head_weights(metadata)
    for batch in batches:
        row_count = int(_REHEARSAL_FRACTION * len(batch.features))
        rssi = generate_scans(rng, row_count)
        batch.features[:row_count] = metadata.features.transform(rssi)
        outputs = metadata.network.forward(model.weights, batch.features[:row_count])
        batch.targets[head][:row_count] = outputs[head]
        for name, sample_weights in batch.weights.items():
            sample_weights[:row_count] = head_weights[name] if name == head else 0
        yield batch


def _select_scan_generator(head: str, examples: Examples, model: Model) -> _ScanGenerator | None:
    distant_ap_mask = _find_distant_aps(examples)
    if distant_ap_mask.any():
        return SyntheticScans(model, distant_ap_mask).generate
    if head == ROOM_TABLE:
        return partial(_generate_random_scans, len(distant_ap_mask))
    return None


def _generate_random_scans(ap_count: int, rng: np.random.Generator, scan_count: int) -> Array:
    shape = (scan_count, ap_count)
    mean_dbm = rng.uniform(*_RANDOM_MEAN_RANGE_DBM, (scan_count, 1))
    rssi_dbm = np.rint(mean_dbm + rng.uniform(-_RANDOM_SPREAD_DB, _RANDOM_SPREAD_DB, shape))
    detected_mask = rng.random(shape) > rng.uniform(0, _RANDOM_MAX_DROP_RATE, (scan_count, 1))
    return np.where(detected_mask, rssi_dbm, 0).astype(np.float32)


def _find_head_at_risk(examples: Examples) -> str | None:
    """Return the output head that training on `examples` alone would bias, if any."""
    schema = examples.metadata.schema
    if not schema.grid_cells and len(np.unique(examples.labels[ROOM_TABLE])) < len(schema.rooms):
        return ROOM_TABLE
    if len(schema.floors) > 1 and not np.ptp(examples.labels[FLOOR_TABLE]):
        return FLOOR_TABLE
    return None


def _find_distant_aps(examples: Examples) -> Array:
    """Return the (aps,) mask of APs whose peak in the schema is well above that in `examples`."""
    peaks_dbm = examples.metadata.schema.effective_peaks_dbm
    local_peak_indexes = np.zeros(len(peaks_dbm), np.uint8)
    np.maximum.at(local_peak_indexes, examples.ap, examples.rssi_index)
    return np.asarray(peaks_dbm - UNDETECTED_DBM - _RSSI_MARGIN_DB > local_peak_indexes)
