"""Honest devices with little data, and labelling mistakes, do not degrade a trained model."""

from dataclasses import replace

import numpy as np
import pytest

from fedloc.model.inference import predict
from fedloc.model.metrics import compute_scores
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.training.central import train
from fedloc.training.new_model import build_metadata
from fedloc_coordinator.demo.synthetic import Radio
from fedloc_coordinator.monitoring.alerts import collect_device_alerts
from fedloc_coordinator.rounds.pipeline import Policy
from fedloc_coordinator.simulation.simulation import Simulation
from fedloc_coordinator.simulation.splits import split_survey
from fedloc_coordinator.strategy import CoverageFedAvg
from fedloc_edge.client.local_data import LocalData
from support import build_config, measure_error_m, rename_aps, train_small_model


@pytest.fixture(scope="module")
def trained_model(synthetic_site, survey):
    return train(survey, build_metadata(survey, "default", synthetic_site.build_site())).model


def generate_fixed_survey(synthetic_site, index, scans=60):
    return synthetic_site.generate_survey(
        np.random.default_rng(index), 1, scans, levels=[synthetic_site.floors[index % 4]]
    )


def replace_collected_scans(simulation, name, *surveys):
    """Replace the device's scans without a new revision, as automatic collection does."""
    device = simulation.devices[name]
    revision = device.state.drift.surveys_revision
    data = LocalData.from_surveys([Survey.concatenate(surveys)], revision)
    data = replace(data, statuses=device.survey_statuses)
    simulation.perform_actions(device.set_surveys(data, simulation.now_s))
    simulation.advance_time(5)


@pytest.mark.parametrize("other_device_count", [0, 2])
@pytest.mark.parametrize(
    ("mistake", "expected_message"),
    [
        (
            lambda scans: replace(scans, floor=np.full(len(scans), "0", object)),
            "match building A, floor 1",
        ),
        (lambda scans: replace(scans, xy=scans.xy / 0.3048), "3.3 times too large"),
        (lambda scans: replace(scans, xy=scans.xy + 20), "off by about"),
        (
            lambda scans: replace(scans, floor=np.full(len(scans), "22", object)),
            "floor 22 is not in the site file",
        ),
    ],
    ids=["wrong floor", "feet", "shifted", "floor 22"],
)
def test_mislabelled_survey_is_quarantined(
    trained_model,
    synthetic_site,
    survey,
    test_survey,
    mistake,
    expected_message,
    other_device_count,
):
    mislabelled_survey = mistake(
        synthetic_site.generate_survey(np.random.default_rng(7), 40, 2, levels=[(0, 1)])
    )
    simulation = Simulation(
        trained_model,
        {
            "careless": mislabelled_survey,
            **(split_survey(survey, "iid", other_device_count) if other_device_count else {}),
        },
        build_config(),
    )
    assert measure_error_m(simulation.run(12), test_survey) < 1.05 * measure_error_m(
        trained_model, test_survey
    )
    (alert,) = collect_device_alerts(simulation.rounds.device_registry.records)
    assert (alert.device, alert.kind) == ("careless", "survey_held")
    assert expected_message in alert.message
    assert simulation.rounds.model.metadata.schema.floors == ("0", "1")


def test_new_floor_is_not_flagged(survey, test_survey):
    downstairs, upstairs = (survey.take(survey.floor == floor) for floor in "01")
    simulation = Simulation(
        train_small_model(downstairs),
        {"new": upstairs, **split_survey(downstairs, "iid", 5)},
        build_config(),
    )
    assert (
        compute_scores(predict(simulation.run(None), test_survey), test_survey).floor_accuracy
        > 0.95
    )
    assert not collect_device_alerts(simulation.rounds.device_registry.records)
    assert not any(entry.rejection for entry in simulation.message_log)


def test_single_band_device_preserves_model(trained_model, synthetic_site, test_survey):
    walk = synthetic_site.generate_survey(
        np.random.default_rng(5), 60, 3, Radio("zero", dual_band=False)
    )
    final = Simulation(trained_model, {"zero": walk}, build_config()).run(30)
    assert len(final.metadata.schema.aps) == len(trained_model.metadata.schema.aps)
    assert not final.metadata.trained_on.missing_aps
    assert measure_error_m(final, test_survey) < 1.03 * measure_error_m(trained_model, test_survey)


def test_ap_recovers_after_outage(trained_model, synthetic_site, test_survey):
    before = generate_fixed_survey(synthetic_site, 0, 200)
    strongest_ap = trained_model.metadata.schema.build_ap_mask(
        [max(next(iter(before)).wifi.items(), key=lambda item: item[1])[0]]
    )
    (ap,) = np.array(trained_model.metadata.schema.aps, object)[strongest_ap].tolist()
    outage_scans = before.with_readings(~np.isin(np.array(before.aps)[before.ap], [ap[0], *ap[2]]))
    simulation = Simulation(
        trained_model,
        {"fixed": Survey.concatenate([before, outage_scans.take(np.arange(40))])},
        build_config(),
    )
    final = simulation.run(None)
    assert final.metadata.trained_on.missing_aps == (ap[0],)
    assert final.metadata.schema.names[: len(trained_model.metadata.schema.aps)] == tuple(
        known.name for known in trained_model.metadata.schema.aps
    )
    assert measure_error_m(final, test_survey) < 1.03 * measure_error_m(trained_model, test_survey)
    replace_collected_scans(
        simulation, "fixed", before, outage_scans.take(np.arange(40)), before.take(np.arange(5))
    )
    assert simulation.run(None).metadata.trained_on.missing_aps == ()


def test_replaced_aps_are_relearned(synthetic_site, trained_model, test_survey):
    replaced_names = {name for ap in trained_model.metadata.schema.aps[::3] for name in ap.names}
    walks = {
        f"pi-{index}": rename_aps(
            synthetic_site.generate_survey(np.random.default_rng(index), 80, 4), replaced_names
        )
        for index in range(2)
    }
    final = Simulation(trained_model, walks, build_config()).run(40)
    assert measure_error_m(final, rename_aps(test_survey, replaced_names)) < 1.1 * measure_error_m(
        trained_model, test_survey
    )
    missing_names = set(final.metadata.trained_on.missing_aps)
    assert missing_names <= replaced_names
    assert len(missing_names) > len(trained_model.metadata.schema.aps) / 6


def test_fixed_devices_idle_until_ap_replaced(synthetic_site, trained_model, test_survey):
    simulation = Simulation(
        trained_model,
        {f"fixed-{index}": generate_fixed_survey(synthetic_site, index) for index in range(6)},
        build_config(),
    )
    assert measure_error_m(simulation.run(None), test_survey) < 1.03 * measure_error_m(
        trained_model, test_survey
    )
    round_count = len(simulation.history)
    replace_collected_scans(simulation, "fixed-0", generate_fixed_survey(synthetic_site, 0, 120))
    assert simulation.rounds.state.round == round_count
    strongest_ap = max(
        next(iter(generate_fixed_survey(synthetic_site, 0))).wifi.items(), key=lambda item: item[1]
    )[0]
    replace_collected_scans(
        simulation,
        "fixed-0",
        generate_fixed_survey(synthetic_site, 0),
        rename_aps(generate_fixed_survey(synthetic_site, 0, 120), {strongest_ap}),
    )
    assert f"new-{strongest_ap}" in simulation.run(None).metadata.schema.names


class NoDistillation(CoverageFedAvg):
    def _distil_teacher(self, updates, round):
        return None


def test_distillation_preserves_uncovered_floor(survey, test_survey):
    downstairs, upstairs = (survey.take(survey.floor == floor) for floor in "01")
    start = train(downstairs, build_metadata(downstairs, "default", Site())).model
    old_floor = test_survey.take(test_survey.floor == "0")
    finals = (
        Simulation(start, {"pi": upstairs}, build_config(), policy=Policy(strategy)).run(40)
        for strategy in (CoverageFedAvg, NoDistillation)
    )
    distilled_accuracy, undistilled_accuracy = (
        compute_scores(predict(final, old_floor), old_floor).floor_accuracy for final in finals
    )
    assert distilled_accuracy > 0.9
    assert undistilled_accuracy < 0.9


def test_site_is_relearned_after_full_replacement(trained_model, survey, test_survey):
    simulation = Simulation(
        trained_model, split_survey(rename_aps(survey, survey.aps), "iid", 3), build_config()
    )
    after = rename_aps(test_survey, test_survey.aps)
    assert measure_error_m(simulation.run(30), after) < 1.5 * measure_error_m(
        trained_model, test_survey
    )
