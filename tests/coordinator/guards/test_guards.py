"""Each guard contains a fault that degrades the model when the guard is disabled."""

import numpy as np
import pytest

from faults import MISLABELLINGS, TAMPERINGS, build_tampering_transport, mislabel_survey
from fedloc.federation.uplink import FloorScore, Report, RoundId
from fedloc.model.schema import Schema
from fedloc_coordinator.guards import AgreementGuard, PlausibilityGuard, RegressionGuard
from fedloc_coordinator.guards.report_pooling import pool_reports
from fedloc_coordinator.monitoring.alerts import collect_device_alerts
from fedloc_coordinator.rounds.pipeline import Policy
from fedloc_coordinator.simulation.simulation import Simulation
from support import build_config, measure_error_m, train_small_model

GUARDS = (PlausibilityGuard, AgreementGuard, RegressionGuard)


@pytest.fixture(scope="module")
def fleet_surveys(synthetic_site):
    rng = np.random.default_rng(5)
    return {
        f"pi-{index}": synthetic_site.generate_survey(
            rng,
            40,
            2,
            levels=[synthetic_site.floors[index % 4], synthetic_site.floors[(index + 1) % 4]],
        )
        for index in range(8)
    }


@pytest.fixture(scope="module")
def sparse_model(synthetic_site):
    return train_small_model(synthetic_site.generate_survey(np.random.default_rng(6), 14, 3))


@pytest.fixture(scope="module")
def run_faulty_fleet(sparse_model, fleet_surveys, test_survey):
    """Run a fleet in which pi-0 has a fault, and return the final error and the flagged devices."""

    def run_faulty_fleet(kind, *disabled_guards, device_count=8):
        fleet = dict(list(fleet_surveys.items())[:device_count])
        if kind == "absent":
            del fleet["pi-0"]
        if kind in MISLABELLINGS:
            fleet["pi-0"] = mislabel_survey(fleet_surveys["pi-0"], test_survey, kind)
        transport = build_tampering_transport(
            {"pi-0"} if kind in TAMPERINGS else (), kind, lambda: simulation.rounds.model.metadata
        )
        policy = Policy(guards=[guard for guard in GUARDS if guard not in disabled_guards])
        simulation = Simulation(
            sparse_model, fleet, build_config(), policy=policy, transport=transport
        )
        error_m = measure_error_m(simulation.run(20), test_survey)
        flagged_devices = {
            alert.device
            for alert in collect_device_alerts(simulation.rounds.device_registry.records)
        }
        return error_m, flagged_devices | {
            entry.device for entry in simulation.message_log if entry.rejection
        }

    return run_faulty_fleet


@pytest.fixture(scope="module")
def baseline_error_m(run_faulty_fleet):
    error_m, flagged_devices = run_faulty_fleet("absent")
    assert not flagged_devices
    return error_m


@pytest.mark.parametrize("kind", [*TAMPERINGS, *MISLABELLINGS])
def test_faulty_device_is_contained(run_faulty_fleet, baseline_error_m, kind):
    error_m, flagged_devices = run_faulty_fleet(kind)
    assert flagged_devices == {"pi-0"}
    assert error_m < 1.1 * baseline_error_m


@pytest.mark.parametrize(
    ("guard", "kind"), [(PlausibilityGuard, "scaled"), (AgreementGuard, "flipped")]
)
def test_unguarded_fault_increases_error(run_faulty_fleet, guard, kind):
    guarded_error_m, flagged_devices = run_faulty_fleet(kind, device_count=4)
    unguarded_error_m, unguarded_flagged_devices = run_faulty_fleet(kind, guard, device_count=4)
    assert unguarded_error_m > 1.1 * guarded_error_m
    assert flagged_devices == {"pi-0"}
    assert not unguarded_flagged_devices


@pytest.mark.parametrize("kind", ["scaled", "inflated"])
def test_implausible_update_rejected_with_two_devices(run_faulty_fleet, kind):
    assert run_faulty_fleet(kind, device_count=2)[1] == {"pi-0"}


def test_regression_guard_bounds_error(run_faulty_fleet, sparse_model, test_survey):
    guarded_error_m, _ = run_faulty_fleet("scaled", PlausibilityGuard, device_count=2)
    unguarded_error_m, _ = run_faulty_fleet(
        "scaled", PlausibilityGuard, RegressionGuard, device_count=2
    )
    assert guarded_error_m < 2 * measure_error_m(sparse_model, test_survey) < unguarded_error_m


def build_evaluation(errors_m):
    floors = tuple(FloorScore(0, index, 30, *pair, 0, 0) for index, pair in enumerate(errors_m))
    schema = Schema(buildings=("A",), floors=("0", "1"), cell_m=4.0)
    return pool_reports([Report(RoundId(0, 0, 0, 0, b""), True, 1.0, floors)], schema)


def test_floor_regression_rejects_candidate():
    assert "building A, floor 1" in RegressionGuard().review_candidate(
        build_evaluation([(30, 10), (5, 11)])
    )


def test_floor_noise_is_tolerated():
    assert not RegressionGuard().review_candidate(build_evaluation([(30, 10), (5, 5.5)]))


def test_small_regressions_accumulate():
    guard = RegressionGuard()
    assert not guard.review_candidate(build_evaluation([(5, 5.3), (5, 5.3)]))
    assert any(guard.review_candidate(build_evaluation([(5, 5.3), (5, 5.3)])) for _ in range(6))


def test_regression_state_uses_released_area_names():
    guard = RegressionGuard()
    guard.review_candidate(build_evaluation([(5, 5), (5, 5)]))
    assert guard.state["regression"].keys() == {
        "the site",
        "building A, floor 0",
        "building A, floor 1",
    }


def test_rejection_halves_step():
    guard = RegressionGuard()
    assert guard.review_candidate(build_evaluation([(30, 10), (5, 11)]))
    assert guard.limit_change(np.ones(1)) == 0.5
