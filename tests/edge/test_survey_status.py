from fedloc_edge.survey_status import RecordingState, SurveyStatus, SurveyStatuses


def test_ended_survey_cannot_resume():
    ended = SurveyStatus(RecordingState.ENDED)
    assert ended.with_recording_state(RecordingState.ACTIVE) == ended


def test_confirmed_survey_cannot_be_quarantined():
    assert not SurveyStatus().with_confirmation().with_quarantine("wrong floor").is_quarantined


def test_first_learned_version_is_final():
    assert SurveyStatuses().with_learned([1], 2).with_learned([1], 3).learned_versions == {1: 2}


def test_withdrawal_records_learned_version():
    statuses = SurveyStatuses().with_learned([1], 2).with_withdrawal(1)
    assert statuses == SurveyStatuses({1: SurveyStatus()}, frozenset({2}))


def test_rollback_forgets_later_versions():
    statuses = SurveyStatuses(withdrawn_versions=frozenset({2, 3}))
    statuses = statuses.with_learned([1], 2).with_learned([2], 3).with_rollback(2)
    assert statuses.learned_versions == {1: 2}
    assert statuses.withdrawn_versions == {2}
