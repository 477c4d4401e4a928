from pathlib import Path

import numpy as np
import pytest

from fedloc.model.metadata import TrainingCoverage
from fedloc_coordinator.config import FederationSettings
from fedloc_coordinator.rounds.pipeline import Policy
from fedloc_coordinator.simulation.simulation import Simulation
from fedloc_coordinator.strategy import ClientUpdate, CoverageFedAvg, FedAvg, Round
from fedloc_export.model_file import read_model
from support import build_config, run_cli, run_failing, run_json

EXAMPLE = Path(__file__).parents[3] / "examples/trimmed_mean.py"
CUSTOM_STRATEGIES = """
import numpy as np
from fedloc_coordinator.strategy import FedAvg

class Frozen(FedAvg):
    def aggregate(self, updates, round):
        self.state["calls"] = self.state.get("calls", np.zeros(1)) + 1
        print("calls", int(self.state["calls"][0]), flush=True)
        return super().aggregate(updates, round) * 0

class Broken(FedAvg):
    def aggregate(self, updates, round):
        return [1.0]
"""


def build_client_update(metadata, shared_count, first_ap_count, change):
    """A device that changes one weight of the first AP, and one shared weight, by `change`."""
    coverage = np.full(metadata.group_offsets["end"], float(shared_count))
    coverage[metadata.group_offsets["aps"]] = first_ap_count
    index = np.array([0, np.flatnonzero(metadata.weight_groups == 0)[0]])
    return ClientUpdate("pi", coverage, index, np.full(2, change, np.float32))


@pytest.mark.parametrize(
    ("strategy", "support", "expected"),
    [
        (FedAvg, 80, (4.0, 4.0)),  # the paper: (10 · 1 + 30 · 5) / 40
        (CoverageFedAvg, 0, (2.0, 4.0)),  # by coverage: (6 · 1 + 2 · 5) / 8
        (CoverageFedAvg, 80, (0.02, 1.0)),  # and times (8 / 80)² and (40 / 80)²
    ],
)
def test_weighted_average(model, strategy, support, expected):
    model = model.with_metadata(
        trained_on=TrainingCoverage((support,) * model.metadata.group_offsets["end"])
    )
    updates = [
        build_client_update(model.metadata, 10, 6, 1),
        build_client_update(model.metadata, 30, 2, 5),
    ]
    change = strategy(FederationSettings(safeguards=False)).aggregate(updates, Round(1, model))
    assert change[updates[0].index] == pytest.approx(expected)
    assert np.count_nonzero(change) == 2


def test_paper_settings_match_fedavg(partial_model, walks):
    settings = build_config(weighting="samples", momentum=0.0, safeguards=False)
    default, plain = (
        Simulation(partial_model, walks, settings, policy=Policy(strategy)).run(3)
        for strategy in (CoverageFedAvg, FedAvg)
    )
    assert default.digest == plain.digest
    assert plain.digest != partial_model.digest


@pytest.mark.parametrize(
    ("strategy", "split", "clients"),
    [
        (f"{EXAMPLE}:TrimmedMean", "iid", 5),
        ("fedloc_coordinator.strategy:FedAvg", "floor", 4),
        (None, "building", 2),
    ],
)
def test_strategy_reduces_error(files, strategy, split, clients):
    options = ["--model", files / "seed.tflite", "--rounds", 15, "--split", split]
    if strategy:
        options += ["--strategy", strategy]
    (result,) = run_json(
        "coordinator", "simulate", files / "survey.csv", "--test", files / "test.csv", *options
    )
    assert result["clients"] == clients
    assert result["mde_3d"] < result["initial"]["mde_3d"] * (0.9 if split == "floor" else 0.5)


def test_example_is_under_40_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 40


def test_custom_strategy_state_survives_restart(processes, broker, files, tmp_path, model):
    (tmp_path / "custom.py").write_text(CUSTOM_STRATEGIES)
    run_cli("edge-client", "survey", "import", files / "survey.csv")
    processes.start("edge-client", "run", "--no-scan", "--broker", broker)
    serve = (
        "coordinator",
        "serve",
        files / "model.tflite",
        "--state",
        tmp_path / "c",
        "--broker",
        broker,
    )
    outputs = [
        run_cli(*serve, "--rounds", 2, "--strategy", f"{tmp_path}/custom.py:Frozen").stdout
        for _ in range(2)
    ]
    assert outputs == ["calls 1\ncalls 2\n", "calls 3\ncalls 4\n"]
    published = read_model(tmp_path / "c/model.tflite")
    assert published.metadata.version == 5
    assert np.array_equal(published.weights, model.weights)


@pytest.mark.parametrize(
    ("strategy", "expected_message"),
    [
        ("custom.py:Other", "it has FedAvg, Frozen, Broken"),
        ("none.py:Frozen", "no strategy file"),
        ("custom.py:Broken", "one finite number for each"),
    ],
)
def test_invalid_strategy_is_reported(files, tmp_path, strategy, expected_message):
    (tmp_path / "custom.py").write_text(CUSTOM_STRATEGIES)
    command = ("coordinator", "simulate", files / "survey.csv", "--test", files / "test.csv")
    assert expected_message in run_failing(*command, "--strategy", tmp_path / strategy)
