from dataclasses import replace

from fedloc.surveys.site import Floor, Site
from fedloc_coordinator.evaluation.mismatches import check_site, check_test_survey


def test_unsurveyed_floor_is_accepted(model, caplog):
    check_site(Site(floors=(Floor("0"), Floor("1"), Floor("2"))), model.metadata.schema)
    assert not caplog.text


def test_misspelt_floor_warns(model, caplog):
    check_site(Site(floors=(Floor("G"), Floor("1"))), model.metadata.schema)
    assert "site file's floors 'G'" in caplog.text


def test_matching_survey_is_accepted(model, test_survey, caplog):
    check_test_survey(test_survey, model.metadata.schema)
    assert not caplog.text


def test_unknown_aps_warn(model, test_survey, caplog):
    aps = tuple(f"other-{ap}" for ap in test_survey.aps)
    check_test_survey(replace(test_survey, aps=aps), model.metadata.schema)
    assert "only 0% of the readings" in caplog.text


def test_unknown_floors_warn(model, test_survey, caplog):
    check_test_survey(replace(test_survey, floor="L" + test_survey.floor), model.metadata.schema)
    assert "lacks the floors 'L0', 'L1'" in caplog.text
