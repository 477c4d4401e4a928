"""Runs a phone export as an app would: with an interpreter and its README, and no fedloc code."""

import importlib.util
import json

import numpy as np
import pytest

_UNKNOWN_AP_SLOTS = 32


def invoke_phone_model(directory, scans):
    """Yield `dbm`, `other_dbm` and the first row of each output, for each of `scans`."""
    package = "tflite_runtime" if importlib.util.find_spec("tflite_runtime") else "ai_edge_litert"
    runtime = pytest.importorskip(f"{package}.interpreter")
    interpreter = runtime.Interpreter(str(directory / "phone.tflite"))
    run_signature = interpreter.get_signature_runner("locate")
    ap_names = [name.lower() for name in _read_labels(directory)["aps"]]
    for scan in scans:
        wifi = {name.lower(): rssi_dbm for name, rssi_dbm in scan.items()}
        dbm = np.float32([[wifi.pop(name, 0) for name in ap_names]])
        unknown_dbm = sorted(wifi.values(), reverse=True)[:_UNKNOWN_AP_SLOTS]
        other_dbm = np.zeros((1, _UNKNOWN_AP_SLOTS), np.float32)
        other_dbm[0, : len(unknown_dbm)] = unknown_dbm
        outputs = run_signature(dbm=dbm, other_dbm=other_dbm)
        yield dbm, other_dbm, {name: output[0] for name, output in outputs.items()}


def run_phone_model(directory, scans):
    """Yield the fix for each of `scans`, as a dict."""
    labels = _read_labels(directory)
    for _, _, outputs in invoke_phone_model(directory, scans):
        status = outputs["status"][0]
        if status:
            yield {"status": "unknown", "reason": labels["statuses"][status]}
            continue
        x, y = outputs["origin_m"].astype(float) + outputs["offset_m"]
        radius_m = float(outputs["radius_m"][0])
        fix = {"status": "ok", "x": float(x), "y": float(y), "radius_m": radius_m}
        for key in ("building", "floor", "room"):
            index = outputs[key][0]
            fix[key] = labels[f"{key}s"][index] if index >= 0 else None
        yield fix


def _read_labels(directory):
    return json.loads((directory / "labels.json").read_text())
