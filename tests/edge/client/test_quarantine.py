"""A client's quarantines follow those in its store."""

from dataclasses import replace

import pytest

from fedloc.federation.topics import Topics
from fedloc_edge.client.actions import ClientState, MarkQuarantined, Outbox
from fedloc_edge.client.local_data import LocalData
from fedloc_edge.client.session import HelloContent, Session
from fedloc_edge.client.training_data import TrainingData


@pytest.fixture
def outbox():
    return Outbox(ClientState())


@pytest.fixture
def training_data(outbox):
    content = HelloContent(bytes(8), 0, 0, 0, 0, ())
    return TrainingData(Session(Topics("site"), "pi", None, outbox, lambda: content), outbox)


@pytest.fixture
def quarantined_data(survey):
    data = LocalData.from_surveys([survey])
    return replace(data, statuses=data.statuses.with_quarantines({1: "wrong floor"}))


def test_reload_excludes_quarantined_scans(training_data, quarantined_data, model):
    training_data.set_surveys(quarantined_data)
    assert not len(training_data.get_trainer(model).survey)


def test_passed_survey_is_released_in_store(training_data, outbox, quarantined_data, survey, model):
    training_data.set_surveys(LocalData.from_surveys([survey]))
    training_data.check_labels(model, 0)
    outbox.drain()
    training_data.set_surveys(quarantined_data)
    training_data.check_labels(model, 0)
    assert MarkQuarantined({}) in outbox.drain()
