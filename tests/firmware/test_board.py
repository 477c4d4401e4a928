import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tflite

from fedloc.errors import FedlocError
from fedloc.model.inference import predict
from fedloc.surveys.files.write import write_survey
from fedloc.surveys.site import Site
from fedloc.training.new_model import build_metadata
from fedloc_coordinator.central.flash import fit_to_flash, scale_epochs
from fedloc_export.blob import build_blob
from fedloc_export.board import export_board, fit_to_board
from fedloc_export.boards import DEFAULT_BOARD, list_other_band_aps
from fedloc_export.model_file import write_model
from fedloc_firmware.virtual_board import VirtualBoard
from support import measure_error_m, run_cli, run_failing, run_json

pytest.importorskip("tflite_micro")


def build_untrained_model(model, metadata):
    weights = metadata.network.initialize_weights(np.random.default_rng(0))
    return replace(model, metadata=metadata, weights=weights)


def get_positions(fixes):
    return np.array([(fix["x"], fix["y"]) for fix in fixes], float)


def measure_distances_m(fixes, xy):
    return np.hypot(*(get_positions(fixes) - xy).T)


def test_board_matches_float_model(exported, test_survey):
    model = exported.model
    board = VirtualBoard(exported.directory, DEFAULT_BOARD)
    expected = predict(model, test_survey)
    fixes = [board.locate(scan).as_dict() for scan in test_survey]
    assert board.interpreter.arena_used_bytes < board.requirements.arena_bytes
    assert [fix["status"] == "ok" for fix in fixes] == list(expected.status == 0)
    for key in ("building", "floor", "room"):
        names = [str("" if fix[key] is None else fix[key]) for fix in fixes]
        assert np.mean(np.array(names, object) == getattr(expected, key)) > 0.93
    if model.metadata.schema.grid_cells:
        assert np.nanmean(measure_distances_m(fixes, expected.xy)) < 0.6
    else:
        assert np.isnan(get_positions(fixes)).all()
        assert {fix["room"] for fix in fixes} >= {room.name for room in model.metadata.schema.rooms}


def test_export_drops_other_band_aps(files, tmp_path, model):
    model_path = files / "model.tflite"
    (summary,) = run_json("coordinator", "export", model_path, "--target", "board", "-o", tmp_path)
    assert summary["aps_left_out"] == len(model.metadata.schema.aps) / 2
    dropped_bssid = bytes.fromhex(list_other_band_aps(model)[0].replace(":", ""))
    assert dropped_bssid not in (tmp_path / "model.bin").read_bytes()


def test_evaluate_predicts_board_error(files, board_directory, model, test_survey):
    scans_path = files / "test.csv"
    fixes = run_json("firmware-sim", "run", board_directory, "--from", scans_path)
    (scores,) = run_json("coordinator", "evaluate", files / "model.tflite", scans_path, "--board")
    assert scores["mde_3d"] > measure_error_m(model, test_survey)
    assert np.nanmean(measure_distances_m(fixes, test_survey.xy)) == pytest.approx(
        scores["mde_3d"], rel=0.07
    )


def test_model_without_2_4_ghz_is_rejected(tmp_path, model):
    schema = model.metadata.schema
    aps = tuple(ap._replace(band=5) for ap in schema.aps)
    with pytest.raises(FedlocError, match="--both-bands"):
        export_board(model.with_metadata(schema=replace(schema, aps=aps)), tmp_path, None)


def test_loaded_model_matches_built_in_model(board_directory, tmp_path, partial_model, test_survey):
    other_directory = tmp_path / "other"
    scans_path = tmp_path / "scans.jsonl"
    export_board(partial_model, other_directory, None)
    write_survey(scans_path, replace(test_survey, bands={}))

    def run_board(*arguments):
        return run_cli("firmware-sim", "run", *arguments, "--from", scans_path, "--json").stdout

    expected = run_board(board_directory)
    assert len(expected.splitlines()) == len(test_survey)
    assert run_board(other_directory, "--model", board_directory / "model.bin") == expected
    assert run_board(other_directory) != expected


@pytest.mark.parametrize(
    ("corrupt_blob", "message"),
    [
        (lambda blob: b"", "is not a model.bin"),
        (lambda blob: blob[4:], "is not a model.bin"),
        (lambda blob: blob[:4] + b"\7" + blob[5:], "another version"),
        (lambda blob: blob[:-1], "cut short or corrupt"),
        (lambda blob: blob[:-9] + bytes([blob[-9] ^ 1]) + blob[-8:], "cut short or corrupt"),
    ],
)
def test_invalid_blob_is_rejected(
    board_directory, board, tmp_path, monkeypatch, corrupt_blob, message
):
    monkeypatch.setattr("fedloc_firmware.virtual_board.compile_library", lambda _: board.library)
    (tmp_path / "m.bin").write_bytes(corrupt_blob((board_directory / "model.bin").read_bytes()))
    with pytest.raises(FedlocError, match=message):
        VirtualBoard(board_directory, DEFAULT_BOARD, tmp_path / "m.bin")


def test_corrupt_source_is_rejected(board_directory, tmp_path):
    copy = shutil.copytree(board_directory, tmp_path / "copy")
    (copy / "fedloc.c").write_text("invalid C")
    with pytest.raises(FedlocError, match=r"does not compile.*Export it again"):
        VirtualBoard(copy, DEFAULT_BOARD)


def test_board_matches_test_vectors(board_directory):
    path = board_directory / "test_vectors.jsonl"
    expected = [json.loads(line)["fix"] for line in path.read_text().splitlines()]
    fixes = run_json("firmware-sim", "run", board_directory, "--from", path)
    assert [fix["reason"] for fix in fixes] == [fix["reason"] for fix in expected]
    assert np.nanmedian(measure_distances_m(fixes, get_positions(expected))) < 0.5


def test_int8_operator_versions(board_directory):
    model = tflite.Model.GetRootAs((board_directory / "board.tflite").read_bytes(), 0)
    codes = map(model.OperatorCodes, range(model.OperatorCodesLength()))
    assert {tflite.opcode2name(code.BuiltinCode()): code.Version() for code in codes} == {
        "FULLY_CONNECTED": 4,
        "SOFTMAX": 2,
        "CONCATENATION": 2,
    }


def test_flash_budget_is_mostly_used(survey, model):
    full_metadata = build_metadata(survey, "default", Site())
    narrowed = fit_to_flash(full_metadata, survey, 40_000)
    assert (
        36_000
        < build_blob(build_untrained_model(model, narrowed)).requirements.flash_bytes
        <= 40_000
    )


def test_smaller_flash_budget_adds_epochs(survey):
    full_metadata = build_metadata(survey, "default", Site())

    def compute_epochs(flash_bytes):
        return scale_epochs(fit_to_flash(full_metadata, survey, flash_bytes), full_metadata, survey)

    assert compute_epochs(40_000) > compute_epochs(90_000)
    assert compute_epochs(10**7) is None


def test_narrowing_preserves_accuracy(model, test_survey):
    small_board = replace(
        DEFAULT_BOARD, flash_bytes=build_blob(model).requirements.flash_bytes - 12_000
    )
    narrowed = fit_to_board(model, small_board, both_bands=True)
    assert (
        small_board.flash_bytes - 1000
        < build_blob(narrowed).requirements.flash_bytes
        <= small_board.flash_bytes
    )
    assert measure_error_m(narrowed, test_survey) < 1.1 * measure_error_m(model, test_survey)


def test_fitting_model_is_not_narrowed(model):
    assert fit_to_board(model, DEFAULT_BOARD, both_bands=True) is model


def test_oversized_model_is_rejected_with_remedy(tmp_path, model, files):
    architecture = replace(model.metadata.architecture, trunk=(512, 384))
    large_model_path = tmp_path / "large.tflite"
    output_directory = tmp_path / "board"
    write_model(
        large_model_path,
        build_untrained_model(model, replace(model.metadata, architecture=architecture)),
    )
    export_command = (
        "coordinator",
        "export",
        large_model_path,
        "--target",
        "board",
        "-o",
        output_directory,
    )
    assert "--flash-kb 220" in run_failing(*export_command, "--board", "cortex-m4")
    assert not output_directory.exists()
    run_cli(*export_command)
    assert "fits: esp32, pico-w." in run_failing(
        "firmware-sim",
        "run",
        output_directory,
        "--from",
        files / "test.csv",
        "--board",
        "cortex-m4",
    )
