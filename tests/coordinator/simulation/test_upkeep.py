"""A site that keeps itself alive from daily scans."""

from dataclasses import replace

import numpy as np
import pytest

from fedloc.model.inference import predict
from fedloc.model.metrics import compute_scores
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.training.central import train
from fedloc.training.new_model import build_metadata
from fedloc.upkeep.alone import kept_up
from fedloc.upkeep.health import areas
from fedloc.upkeep.review import Sighting, review
from fedloc_coordinator.demo.synthetic import Radio, SyntheticSite
from fedloc_coordinator.rounds.pipeline import Policy
from fedloc_coordinator.simulation.simulation import Simulation
from support import build_config, measure_error_m

SITE = SyntheticSite(buildings=1, floors=2, rooms=(10, 4), aps_per_floor=16)
SURVEY = SITE.generate_survey(np.random.default_rng(0), 250, 2)
TEST = SITE.generate_survey(np.random.default_rng(1), 150)
HOTSPOT = "02:ff:00:00:00:00"


def trained(survey):
    return train(survey, build_metadata(survey, "default", Site()), epochs=200).model


@pytest.fixture(scope="module")
def surveyed():
    return trained(SURVEY)


def cart(share, seed=0, **radio):
    walk = SITE.generate_walk(np.random.default_rng(seed), 100, Radio(**radio), SITE.floors * 2)
    return SITE.replace_aps(walk, share).without_labels()


def carts(share):
    return {f"cart-{n}": cart(share, [n, int(100 * share)]) for n in range(3)}


def names(model):
    return set(model.metadata.schema.names)


def test_a_fleet_outlives_all_its_surveyed_aps_and_its_model_does_not_grow(surveyed):
    model = surveyed
    for share in (1 / 3, 2 / 3, 1):
        run = Simulation(model, carts(share), build_config(), policy=Policy(server_survey=SURVEY))
        model, test = run.run(20), SITE.replace_aps(TEST, share)
        assert measure_error_m(model, test) < measure_error_m(surveyed, test)
        assert run.compute_totals().uplink_bits_max_update <= 32_000
        assert not any(entry.rejection for entry in run.message_log)
    scores = compute_scores(predict(model, test), test)
    assert scores.mde_3d < measure_error_m(surveyed, test) / 4 and scores.floor_accuracy > 0.95
    assert scores.within_radius_rate > 0.8 and scores.unknown_rate < 0.05
    assert len(model.metadata.schema.aps) < 1.35 * len(surveyed.metadata.schema.aps)
    assert model.metadata.calibration.radius_factor > model.metadata.calibration.radius_scale
    assert np.mean([area.learned for area in areas(model)]) > 0.7


def test_where_nothing_has_changed_nothing_is_learned(surveyed):
    assert Simulation(surveyed, carts(0), build_config()).run(4).digest == surveyed.digest
    assert kept_up(surveyed, cart(0)) is surveyed


def test_daily_scans_change_no_weight_that_a_survey_taught(surveyed):
    model = kept_up(surveyed, cart(0.4))
    old, new = surveyed.metadata, model.metadata
    kept = new.schema.map_indexes_to(old.schema, "aps")
    assert (kept < 0).sum() > 10
    rows = (
        new.network.get_input_weights(model.weights),
        old.network.get_input_weights(surveyed.weights),
    )
    assert (rows[0][kept >= 0] == rows[1][kept[kept >= 0]]).all()
    assert (model.weights[rows[0].size :] == surveyed.weights[rows[1].size :]).all()
    test = SITE.replace_aps(TEST, 0.4)
    assert measure_error_m(model, test) < 0.9 * measure_error_m(surveyed, test)


def test_a_device_with_the_old_survey_does_not_bring_replaced_aps_back(surveyed):
    run = Simulation(surveyed, {"surveyor": SURVEY, **carts(0.5)}, build_config(max_rounds=14))
    model, test = run.run(None), SITE.replace_aps(TEST, 0.5)
    retired = {name for summary in run.history for name in summary.aps_retired}
    assert len(retired) > 5 and not retired & names(model)
    assert measure_error_m(model, test) < 0.9 * measure_error_m(surveyed, test)


@pytest.mark.parametrize(("dbm", "always"), [(-40, True), (-78, True), (-45, False)])
def test_a_hotspot_on_the_cart_is_not_proposed(surveyed, dbm, always):
    rng = np.random.default_rng(0)
    scans = [
        replace(scan, wifi=scan.wifi | {HOTSPOT: round(rng.normal(dbm, 3))})
        if always or n // 100 % 2
        else scan
        for n, scan in enumerate(cart(0.4))
    ]
    proposed = {ap.name for ap in review(surveyed, Survey.from_scans(scans)).proposals}
    assert len(proposed) > 10 and HOTSPOT not in proposed


def test_a_device_that_is_lost_parked_or_in_an_unsurveyed_wing_proposes_nothing(surveyed):
    lost = review(surveyed, cart(1))
    assert lost.lost and not lost.proposals
    parked = SITE.replace_aps(
        SITE.generate_survey(np.random.default_rng(0), 1, 300, levels=[(0, 0)]), 0.4
    )
    assert not review(surveyed, parked.without_labels()).proposals
    west = trained(SURVEY.take(SURVEY.xy[:, 0] < 25))
    walk = SITE.generate_walk(np.random.default_rng(0), 400)
    assert not review(west, walk.take(walk.xy[:, 0] > 45).without_labels()).proposals


def test_a_radio_with_one_band_misses_no_ap(surveyed):
    for scans in (is_single_band := cart(0, dual_band=False), replace(is_single_band, bands={})):
        assert not (review(surveyed, scans).sightings == Sighting.MISSED).any()


def test_moved_aps_are_noticed_and_relearned(surveyed):
    ap = np.random.default_rng(1).choice(32, 2, replace=False)  # two APs 44 m apart
    first, second = ([f"02:00:00:{2 * n + band:02x}:00:00" for band in (0, 1)] for n in ap)
    swap = dict(zip(first + second, second + first, strict=True))

    def moved(scans):
        radio = {name[:-2]: other[:-2] for name, other in swap.items()}
        return replace(scans, aps=tuple(radio.get(n[:-2], n[:-2]) + n[-2:] for n in scans.aps))

    run = Simulation(surveyed, {name: moved(s) for name, s in carts(0).items()}, build_config())
    model = run.run(14)
    noticed = {name[:-2] for summary in run.history for name in summary.aps_moved}
    assert noticed and noticed <= {name[:-2] for name in swap}
    assert set(swap) <= names(model)
    assert measure_error_m(model, moved(TEST)) < measure_error_m(surveyed, moved(TEST))


def test_a_model_of_rooms_is_kept_up_too():
    def rooms(scans):
        names = [
            f"{f}-{x // 16:.0f}-{y // 16:.0f}"
            for f, (x, y) in zip(scans.floor, scans.xy, strict=True)
        ]
        return replace(scans.without_labels(), room=np.array(names, object))

    frozen, test = trained(rooms(SURVEY)), rooms(SITE.replace_aps(TEST, 0.5))
    model = Simulation(frozen, carts(0.5), build_config()).run(14)
    before, after = (compute_scores(predict(m, test), test).room_accuracy for m in (frozen, model))
    assert after > before + 0.05


def test_an_area_whose_aps_are_gone_is_to_be_surveyed_again(surveyed):
    gone = [name for floor in (0, 1) for name in SITE.find_aps_near(0, floor, 0, 16, 30)]
    silent = tuple(ap.name for ap in surveyed.metadata.schema.aps if {*ap.names} & {*gone})
    model = surveyed.with_metadata(
        trained_on=replace(surveyed.metadata.trained_on, missing_aps=silent)
    )
    again = [area.x for area in areas(model) if area.state == "survey_again"]
    assert len(again) > 4 and max(again) < 40
    assert not any(area.state == "survey_again" for area in areas(surveyed))


def test_a_cart_that_comes_back_with_nothing_new_starts_no_run(surveyed):
    simulation = Simulation(surveyed, {"cart": cart(0)}, build_config(patience_rounds=2))
    simulation.run(None)
    rounds, device = len(simulation.history), simulation.devices["cart"]
    simulation.now_s += 1000
    simulation.perform_actions(device.handle_connect(simulation.now_s))
    simulation.advance_time(30)
    assert len(simulation.history) == rounds
