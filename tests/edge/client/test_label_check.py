import re
from dataclasses import replace

import numpy as np
import pytest

from fedloc.surveys.site import Floor, Site
from fedloc_coordinator.demo.synthetic import Radio
from fedloc_edge.client.label_check import find_contradiction
from support import rename_aps


@pytest.fixture(scope="module")
def walk(synthetic_site):
    return synthetic_site.generate_survey(np.random.default_rng(7), 40, 2, Radio("pi", 3), [(0, 1)])


def relabel_floor(survey, floor):
    return replace(survey, floor=np.full(len(survey), floor, object))


MISTAKES = {
    "80 scans of building A, floor 0 match building A, floor 1": lambda survey: relabel_floor(
        survey, "0"
    ),
    r"about 3\.[2-4] times too large": lambda survey: replace(survey, xy=survey.xy / 0.3048),
    "off by about (19|20|21) m in x and (19|20|21) m in y": lambda survey: replace(
        survey, xy=survey.xy + 20
    ),
    "x and y are swapped": lambda survey: replace(survey, xy=survey.xy[:, ::-1]),
    "y axis is reversed": lambda survey: replace(survey, xy=survey.xy * (1, -1)),
    "m from their labels": lambda survey: replace(
        survey, xy=np.random.default_rng(0).permutation(survey.xy)
    ),
    "floor 22 is not in the site file": lambda survey: relabel_floor(survey, "22"),
}


@pytest.mark.parametrize("pattern", MISTAKES)
def test_mistake_is_described(model, walk, pattern):
    assert re.search(pattern, find_contradiction(MISTAKES[pattern](walk), model))


def test_single_point_on_wrong_floor_is_detected(model, synthetic_site):
    point = synthetic_site.generate_survey(np.random.default_rng(1), 1, 10, levels=[(0, 1)])
    assert not find_contradiction(point, model)
    assert "match building" in find_contradiction(relabel_floor(point, "0"), model)


def test_correct_survey_passes(model, synthetic_site, walk):
    is_single_band = synthetic_site.generate_survey(
        np.random.default_rng(8), 40, 2, Radio("zero", dual_band=False)
    )
    for survey in (
        walk,
        is_single_band,
        rename_aps(walk, synthetic_site.aps[::3]),
        rename_aps(walk, synthetic_site.aps),
    ):
        assert find_contradiction(survey, model) == ""


def test_new_area_passes(partial_model, synthetic_site, walks):
    new_area = synthetic_site.generate_survey(
        np.random.default_rng(9), 40, 2, levels=[(0, 0)], part=(0.5, 1)
    )
    for survey in (new_area, relabel_floor(new_area, "7"), *walks.values()):
        assert find_contradiction(survey, partial_model) == ""


def test_partial_site_file_forbids_no_floor(model, walk):
    assert (
        find_contradiction(
            relabel_floor(walk, "2"), model.with_metadata(site=Site(floors=(Floor("0"),)))
        )
        == ""
    )
