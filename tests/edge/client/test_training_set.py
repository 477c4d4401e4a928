from dataclasses import replace

import numpy as np
import pytest

from fedloc_edge.client.local_data import LocalData
from fedloc_edge.client.training_set import TrainingSet
from fedloc_edge.survey_status import SurveyStatuses

LEARNED = SurveyStatuses().with_learned([1], 2)


@pytest.fixture
def mislabelled(survey):
    upstairs = survey.take(survey.floor == "1")
    return replace(upstairs, floor=np.full(len(upstairs), "0", object))


@pytest.fixture
def one_scan_set(mislabelled):
    return TrainingSet(LocalData.from_surveys([mislabelled.take(np.arange(1))]))


def test_short_survey_is_not_quarantined(model, one_scan_set):
    assert not one_scan_set.check_labels(model, SurveyStatuses()).quarantine_reasons


def test_survey_learned_while_short_is_rechecked(model, mislabelled, one_scan_set):
    one_scan_set.check_labels(model, SurveyStatuses())
    training_set = TrainingSet(LocalData.from_surveys([mislabelled]), one_scan_set)
    statuses = training_set.check_labels(model, LEARNED)
    assert not len(training_set.get_trainer(model, statuses).survey)


def test_quarantine_survives_restart(model, mislabelled):
    stored = LEARNED.with_quarantines({1: "wrong floor"})
    training_set = TrainingSet(replace(LocalData.from_surveys([mislabelled]), statuses=stored))
    assert training_set.check_labels(model, LEARNED).quarantine_reasons.keys() == {1}
