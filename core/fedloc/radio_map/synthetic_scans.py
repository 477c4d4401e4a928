"""Plausible scans of a site, made from its model alone.

They substitute for real scans, which stay on the devices: to rehearse what a model knows, to find
the ranges for int8, and as test vectors. They are never used to measure accuracy.
"""

from collections.abc import Sequence

import numpy as np

from fedloc.arrays import Array
from fedloc.model.inference import Predictions, predict
from fedloc.model.model import Model
from fedloc.model.schema import Ap
from fedloc.surveys.scan import Scan
from fedloc.surveys.survey import Survey

# The distances that attenuate about as much as a wall and a floor do.
_WALL_EQUIVALENT_M = 12.0
_FLOOR_EQUIVALENT_M = 8.0
_REFERENCE_DISTANCE_M = 5
_NOISE_RANGE_DB = 18
_MAX_RSSI_DBM = -15


def estimate_ap_locations(model: Model, aps: Sequence[Ap]) -> Predictions:
    """Return the model's prediction for a scan that detects only that AP, at its peak RSSI."""
    return predict(model, Survey.from_scans(Scan({ap.name: ap.effective_peak_dbm}) for ap in aps))


class SyntheticScans:
    def __init__(self, model: Model, ap_mask: Array | bool = True) -> None:
        """Scans are generated near the APs that `ap_mask` selects."""
        schema = model.metadata.schema
        locations = estimate_ap_locations(model, schema.aps)
        self._peaks_dbm = schema.effective_peaks_dbm.astype(np.float32)
        self._x_m, self._y_m = np.nan_to_num(locations.xy - schema.origin_m).T.astype(np.float32)
        self._floor_ids = np.unique(locations.floor, return_inverse=True)[1].astype(np.float32)
        rooms_without_coordinates = np.where(np.isnan(locations.xy[:, 0]), locations.room, "")
        self._room_ids = np.unique(rooms_without_coordinates, return_inverse=True)[1]
        self._max_offset_m = 2 * schema.cell_m
        ap_weights = np.clip(self._peaks_dbm.astype(float) + 90, 1, 35) * ap_mask
        self._ap_probabilities = ap_weights / ap_weights.sum()

    def generate(self, rng: np.random.Generator, count: int) -> Array:
        """Return (count, APs) in whole dBm, with 0 for undetected.

        Each scan is near a random AP, preferably a strong one. RSSI follows a log-distance path
        loss model whose parameters vary from scan to scan.
        """

        def sample_per_scan(low: float, high: float) -> Array:
            return rng.uniform(low, high, (count, 1)).astype(np.float32)

        centre_aps = rng.choice(len(self._peaks_dbm), (count, 1), p=self._ap_probabilities)
        offset_range_m = (-self._max_offset_m, self._max_offset_m)
        dx_m = self._x_m[centre_aps] + sample_per_scan(*offset_range_m) - self._x_m
        dy_m = self._y_m[centre_aps] + sample_per_scan(*offset_range_m) - self._y_m
        dz_m = _FLOOR_EQUIVALENT_M * (self._floor_ids[centre_aps] - self._floor_ids)
        squared_m2 = dx_m * dx_m + dy_m * dy_m + dz_m**2
        other_room_mask = self._room_ids[centre_aps] != self._room_ids
        squared_m2 += other_room_mask * np.float32(_WALL_EQUIVALENT_M**2)
        attenuation_db = sample_per_scan(0, 14)
        slope_db = sample_per_scan(12, 22)
        path_loss_db = slope_db * np.log10(1 + squared_m2 / _REFERENCE_DISTANCE_M**2)
        dbm = self._peaks_dbm - attenuation_db - path_loss_db
        noise, drop_draws = rng.random((2, *dbm.shape), np.float32)
        dbm = np.rint(np.minimum(dbm + _NOISE_RANGE_DB * (noise - 0.5), _MAX_RSSI_DBM))
        sensitivity_dbm = sample_per_scan(-96, -84)
        drop_rate = sample_per_scan(0, 0.5)
        return np.where((dbm > sensitivity_dbm) & (drop_draws > drop_rate), dbm, np.float32(0))
