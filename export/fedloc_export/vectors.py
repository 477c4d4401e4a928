"""`test_vectors.jsonl`: scans with their expected fixes, for checking an app or a firmware."""

import json

import numpy as np

from fedloc.model.decoding import UNKNOWN_AP_SLOTS
from fedloc.model.fix import FixBuilder
from fedloc.model.inference import run_inference
from fedloc.model.model import Model
from fedloc.radio_map.synthetic_scans import SyntheticScans

_VECTOR_COUNT = 24
_UNKNOWN_AP_RSSI_DBM = (-50, -55, -60)


def build_test_vectors(model: Model) -> bytes:
    """Return JSON lines of synthetic scans, each with the float model's fix.

    The last two scans detect no known AP: one is empty, and the other has only unknown APs.
    """
    schema = model.metadata.schema
    dbm = SyntheticScans(model).generate(np.random.default_rng(1), _VECTOR_COUNT)
    dbm = dbm[:, schema.column_ap_indexes]
    dbm[-2:] = 0
    other_dbm = np.zeros((_VECTOR_COUNT, UNKNOWN_AP_SLOTS), np.float32)
    other_dbm[-1, : len(_UNKNOWN_AP_RSSI_DBM)] = _UNKNOWN_AP_RSSI_DBM
    unknown_bssids = [f"02:ff:ff:ff:ff:{index:02x}" for index in range(UNKNOWN_AP_SLOTS)]
    ap_names = [*schema.names, *unknown_bssids]

    build_fix = FixBuilder(model.metadata)
    outputs = run_inference(model, dbm, other_dbm).tolist()
    lines = []
    for scan_dbm, output in zip(np.hstack([dbm, other_dbm]), outputs, strict=True):
        wifi = {ap_names[column]: int(scan_dbm[column]) for column in np.flatnonzero(scan_dbm)}
        lines.append(json.dumps({"wifi": wifi, "fix": build_fix(output).as_dict()}) + "\n")
    return "".join(lines).encode()
