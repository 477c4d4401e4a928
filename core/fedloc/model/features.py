"""The paper's preprocessing (§III-A): AP selection, and the powed representation of RSSI."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from fedloc.arrays import Array
from fedloc.storage.serialization import Key, Range
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.survey import Survey


@dataclass(frozen=True)
class Features:
    exponent: Annotated[float, Key("exponent"), Range(0.1, 10)] = 3.2
    """β of eq. 4."""
    scale: Annotated[float, Key("scale"), Range(1e-3, 1e3)] = 30.0
    """A factor on eq. 4. Without normalization layers, inputs near 0.1 train too slowly."""

    def get_digest_fields(self) -> dict[str, Any]:
        """Return the values that a model's digest covers. A new field must not change them."""
        return {"exponent": self.exponent, "scale": self.scale}

    @cached_property
    def table(self) -> Array:
        """Eq. 4 for each whole dBm, indexed by `rssi_dbm - UNDETECTED_DBM`."""
        normalized_rssi = np.arange(1 - UNDETECTED_DBM) / -UNDETECTED_DBM
        return np.asarray(self.scale * normalized_rssi**self.exponent, np.float32)

    def transform(self, dbm: Array) -> Array:
        """Apply eq. 4 to readings of any shape in whole dBm, where 0 is undetected."""
        rssi_index = ((dbm - UNDETECTED_DBM) * (dbm < 0)).astype(np.intp)
        return np.asarray(self.table.take(rssi_index, mode="clip"))


PAPER_FEATURES = Features(math.e, 1.0)


def count_detections(survey: Survey) -> Array:
    """Return (survey APs,): the number of scans that detected each AP."""
    return np.bincount(survey.ap, minlength=len(survey.aps))


def select_visible_aps(survey: Survey, threshold: float = 0.98) -> Array:
    """Return a mask of the APs undetected in at most `threshold` (the paper's τ) of the scans."""
    return np.asarray(len(survey) - count_detections(survey) <= threshold * len(survey))
