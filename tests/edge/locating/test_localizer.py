import importlib.util
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from fedloc.model.inference import predict
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.files.write import write_survey
from fedloc.surveys.geography import Origin
from fedloc.surveys.site import Site
from fedloc_edge import FedlocError, Localizer, Tracker
from fedloc_edge.locating import localizer
from fedloc_export.model_file import write_model
from support import get_shared_path, run_failing, run_json, split_by_time, train_small_model

HAS_INTERPRETER = any(
    importlib.util.find_spec(module.partition(".")[0]) for module in localizer.INTERPRETERS
)
requires_interpreter = pytest.mark.skipif(
    not HAS_INTERPRETER, reason="no TFLite interpreter is installed"
)


@pytest.mark.parametrize("interpreter", [pytest.param(True, marks=requires_interpreter), False])
def test_fixes_match_numpy_inference(files, model, test_survey, monkeypatch, interpreter):
    if not interpreter:
        monkeypatch.setattr(localizer, "INTERPRETERS", ())
    loaded = Localizer.load(files / "model.tflite")
    assert (loaded.backend != "numpy") == interpreter
    fixes = loaded.locate_many(scan.wifi for scan in test_survey)
    expected = predict(model, test_survey)
    np.testing.assert_allclose([(fix.x, fix.y) for fix in fixes], expected.xy, atol=0.002)
    np.testing.assert_allclose([fix.radius_m for fix in fixes], expected.radius_m, atol=0.002)
    assert [(fix.building, fix.floor, fix.room) for fix in fixes] == list(
        zip(expected.building, map(int, expected.floor), expected.room, strict=True)
    )
    assert np.hypot(*(expected.xy - test_survey.xy).T).mean() < 4


def test_ap_spelling_does_not_change_fix(files, test_survey):
    loaded = Localizer.load(str(files / "model.tflite"))
    wifi = next(iter(test_survey)).wifi
    undetected = {ap: 100 for ap in test_survey.aps if ap not in wifi}
    respelled = {ap.upper().replace(":", "-"): rssi_dbm + 0.2 for ap, rssi_dbm in wifi.items()}
    assert loaded.locate({**respelled, **undetected}) == loaded.locate(wifi)


def test_positive_rssi_is_rejected(files):
    loaded = Localizer.load(files / "model.tflite")
    with pytest.raises(FedlocError, match="dBm"):
        loaded.locate({"aa:bb:cc:dd:ee:ff": 55})


def test_locate_answers_each_scan(files):
    assert (
        len(
            run_json(
                "edge-client",
                "locate",
                "--model",
                files / "model.tflite",
                "--from",
                files / "test.csv",
            )
        )
        == 240
    )


def test_unknown_fix_has_no_position(files, tmp_path):
    (tmp_path / "scans").write_text('{"wifi": {}}\n{"wifi": {"a": -50, "b": -52}}\n')
    for fix in run_json(
        "edge-client", "locate", "--model", files / "model.tflite", "--from", tmp_path / "scans"
    ):
        assert fix.pop("reason")
        assert fix == dict.fromkeys(["building", "floor", "x", "y", "room", "radius_m"]) | {
            "status": "unknown",
            "model_version": 1,
        }


def test_invalid_file_gives_one_message(files, tmp_path):
    (tmp_path / "cut.tflite").write_bytes((files / "model.tflite").read_bytes()[:9000])
    locate = ("edge-client", "locate", "--from")
    assert "no model" in run_failing(*locate, files / "test.csv")
    assert "cut short" in run_failing(
        *locate, files / "test.csv", "--model", tmp_path / "cut.tflite"
    )
    assert "No such file" in run_failing(
        *locate, tmp_path / "none.csv", "--model", files / "model.tflite"
    )
    assert "binary file" in run_failing(
        *locate, files / "model.tflite", "--model", files / "model.tflite"
    )


def test_locating_imports_nothing_heavy(files):
    code = (
        "import sys, fedloc_edge; "
        f"fedloc_edge.Localizer.load({str(files / 'model.tflite')!r}).locate({{}}); "
        "print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "numpy" in modules
    assert not modules & {"tensorflow", "rich", "paho", "sqlite3"}
    if HAS_INTERPRETER:  # NumPy inference needs `tflite` to read the weights
        assert "tflite" not in modules


def test_find3_room_accuracy(tmp_path):
    early, late = split_by_time(read_survey(get_shared_path("data/find3/three-rooms.jsons")), 0.7)
    write_model(tmp_path / "m.tflite", train_small_model(early))
    fixes = Localizer.load(tmp_path / "m.tflite").locate_many(scan.wifi for scan in late)
    assert np.mean([fix.room for fix in fixes] == late.room) >= 0.95
    assert {(fix.x, fix.floor, fix.radius_m) for fix in fixes} == {(None, None, None)}


def test_all_interfaces_track_identically(files, model, synthetic_site, tmp_path):
    stationary = synthetic_site.generate_survey(
        np.random.default_rng(3), 1, 400, levels=[(0, 0)], part=(0.36, 0.39)
    )
    stationary = replace(stationary, time_s=5.0 * np.arange(400))
    write_survey(tmp_path / "still.jsonl", stationary)
    tracker = Tracker(Localizer.load(files / "model.tflite"))
    fixes = [tracker.update(scan.wifi, scan.time_s).as_dict() for scan in stationary]
    locate = (
        "edge-client",
        "locate",
        "--model",
        files / "model.tflite",
        "--from",
        tmp_path / "still.jsonl",
    )
    assert run_json(*locate, "--track") == fixes
    assert [fix | {"age_s": 0} for fix in fixes] == run_json(*locate, "--watch")
    (scores,) = run_json(
        "coordinator", "evaluate", files / "model.tflite", tmp_path / "still.jsonl", "--track"
    )
    errors_m = np.hypot(*(np.array([(fix["x"], fix["y"]) for fix in fixes]) - stationary.xy).T)
    assert scores["mde_3d"] == pytest.approx(errors_m.mean(), abs=0.01)
    assert len({(fix["floor"], fix["room"]) for fix in fixes[5:]}) == 1
    assert len(set(predict(model, stationary).room)) > 1


def test_origin_gives_latitude_and_longitude(model, test_survey, tmp_path):
    write_model(tmp_path / "m.tflite", model.with_metadata(site=Site(origin=Origin(48, 11))))
    fix = Localizer.load(tmp_path / "m.tflite").locate(next(iter(test_survey)).wifi)
    assert Origin(48, 11).to_metres(fix.latitude, fix.longitude) == pytest.approx(
        (fix.x, fix.y), abs=0.01
    )
