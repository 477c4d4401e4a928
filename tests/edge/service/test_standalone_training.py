from dataclasses import replace

import pytest

from fedloc.surveys.files.write import write_survey
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_export.model_file import read_model
from support import measure_error_m, run_cli, run_failing, run_json


@pytest.fixture
def state(tmp_path):
    return StateDirectory(tmp_path / "pi")


def test_train_writes_device_model(state, partial_survey, tmp_path):
    write_survey(tmp_path / "walk.csv", partial_survey)
    run_cli("edge-client", "survey", "import", tmp_path / "walk.csv", "--state", state.path)
    (result,) = run_json("edge-client", "train", "--state", state.path)
    assert measure_error_m(read_model(state.model_path), partial_survey) < 2
    assert 0 < result["expected"]["mde_3d"] < 5
    assert [survey.first_model_version for survey in state.store.list_surveys()] == [1]


def test_train_requires_survey(state):
    assert "no survey" in run_failing("edge-client", "train", "--state", state.path)


def test_train_does_not_overwrite_store(state):
    message = run_failing("edge-client", "train", "--state", state.path, "-o", state.database_path)
    assert "would be lost" in message


def test_train_rejects_fleet_device(state):
    state.save_client_state(replace(state.load_client_state(), fleet="ours"))
    assert "in a fleet" in run_failing("edge-client", "train", "--state", state.path)


def test_output_option_cannot_replace_fleet_model(state):
    state.save_client_state(replace(state.load_client_state(), fleet="ours"))
    message = run_failing("edge-client", "train", "--state", state.path, "-o", state.model_path)
    assert "in a fleet" in message
