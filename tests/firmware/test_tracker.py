"""The C tracker with a real model, whose room outlines it uses."""

import ctypes

import numpy as np
import pytest

from fedloc.model.fix import Fix
from fedloc.model.tracking import Track
from fedloc_firmware.c_library import CFix
from fedloc_firmware.virtual_board import READING_BYTES


def estimate_c_fix(board, scan):
    readings = board.pack_readings(scan)
    model_pointer = ctypes.byref(board.model)
    reading_count = ctypes.c_size_t(len(readings) // READING_BYTES)
    input_pointer = ctypes.c_void_p(board.interpreter.input.ctypes.data)
    status = board.library.fedloc_prepare(model_pointer, readings, reading_count, input_pointer)
    addresses = board.interpreter.invoke()
    c_fix = CFix()
    outputs = (ctypes.c_void_p * len(addresses))(*addresses)
    board.library.fedloc_guess(model_pointer, status, outputs, ctypes.byref(c_fix))
    return c_fix


def to_fix(c_fix):
    labels = (c_fix.building, c_fix.floor, c_fix.room)
    building, floor, room = (label and label.decode() for label in labels)
    reason = "unknown" if c_fix.status else None
    return Fix("ok", building, floor, c_fix.x_m, c_fix.y_m, room, c_fix.radius_m, reason)


def test_tracked_room_matches_python(board, model, synthetic_site):
    track = Track()
    c_track = ctypes.create_string_buffer(1000)
    corrected_count = 0
    for index, scan in enumerate(synthetic_site.generate_walk(np.random.default_rng(0), 100)):
        c_fix = estimate_c_fix(board, scan)
        estimate = to_fix(c_fix)
        expected = track.update(estimate, 2.0 * index, model.metadata.site)
        board.library.fedloc_track_update(c_track, ctypes.c_double(2), ctypes.byref(c_fix))
        if not expected.reason:
            assert to_fix(c_fix) == pytest.approx(expected, abs=0.002)
            corrected_count += expected.room != estimate.room
    assert corrected_count > 10
