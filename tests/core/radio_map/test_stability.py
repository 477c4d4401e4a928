from dataclasses import replace

import numpy as np
import pytest

from fedloc.radio_map.radios import group_by_radio
from fedloc.radio_map.stability import ap_history
from fedloc.surveys.scan import Scan
from fedloc.surveys.survey import Survey


def with_ap(survey, levels_by_scan):
    return Survey.from_scans(
        replace(s, wifi={**s.wifi, "extra": levels_by_scan[n]}) if n in levels_by_scan else s
        for n, s in enumerate(survey)
    )


def verdict(survey):
    history, column = ap_history(survey), survey.aps.index("extra")
    return bool(history.lasting[column]), bool(history.gone[column])


@pytest.mark.parametrize(
    "scans",
    [range(30, 33), range(30, 60), range(720)],
    ids=["at one point", "along for a while", "in the surveyor's pocket"],
)
def test_a_hotspot_does_not_enter(survey, scans):
    assert not verdict(with_ap(survey, dict.fromkeys(scans, -45)))[0]


def test_at_a_fixed_spot_an_ap_must_last_for_hours_and_is_gone_when_it_stops(synthetic_site):
    day = synthetic_site.generate_survey(np.random.default_rng(0), 1, 288, levels=[(0, 0)])
    day = replace(day, time_s=np.arange(288) * 300.0)
    assert verdict(with_ap(day, dict.fromkeys(range(270, 288), -55))) == (False, False)
    assert verdict(with_ap(day, dict.fromkeys(range(100, 288), -55))) == (True, False)
    assert verdict(with_ap(day, dict.fromkeys(range(200), -55))) == (True, True)


def test_a_clock_that_is_a_year_behind_does_not_make_a_new_ap_look_gone(synthetic_site):
    day = synthetic_site.generate_survey(np.random.default_rng(0), 1, 288, levels=[(0, 0)])
    day = replace(day, time_s=np.arange(288) * 300.0 + 4e7 * (np.arange(288) < 100))
    assert verdict(with_ap(day, dict.fromkeys(range(100, 288), -55))) == (True, False)


def test_in_a_survey_of_rooms_a_hotspot_is_the_ap_that_the_next_room_never_hears():
    usual = {f"ap{n}": -70 - 3 * n for n in range(6)}
    rooms = [Scan(usual, room=room) for room in "abc" for _ in range(20)]
    far_away = [Scan({"own": -40, "faint": -85}, room="shed")] * 20
    survey = with_ap(Survey.from_scans(rooms + far_away), dict.fromkeys(range(20), -35))
    assert dict(zip(survey.aps, ap_history(survey).lasting, strict=True)) == dict.fromkeys(
        survey.aps, True
    ) | {"extra": False}


def test_bssids_are_one_radio_only_if_they_also_sound_alike():
    first, twin, other = (f"02:00:00:00:00:0{n}" for n in range(3))
    survey = Survey.from_scans(
        Scan({first: -40 - n, twin: -41 - n, other: -80 + n}) for n in range(30)
    )
    assert group_by_radio(survey, np.ones(3, bool)) == [[0, 1], [2]]
