"""Joining a fleet, and what it does to a device's other state."""

import pytest

from fedloc.federation.enrolment import Enrolment
from fedloc_edge.client.actions import ClientState
from fedloc_edge.storage.state_directory import StateDirectory


def build_enrolment(site_id):
    return Enrolment(
        site_id=site_id, device="pi", broker="", authority="", credential="", signing_key=""
    )


@pytest.fixture
def state(tmp_path):
    state = StateDirectory(tmp_path)
    state.join_fleet(build_enrolment("clinic"))
    state.fix_queue_path.touch()
    return state


def test_join_survives_save_by_running_service(state):
    state.save_client_state(ClientState(fleet="old"))
    assert state.load_client_state().is_joining


def test_applied_join_can_be_completed(state):
    state.apply_pending_join()
    assert state.load_client_state().is_joining
    state.save_client_state(ClientState(fleet="new"))
    assert not state.load_client_state().is_joining


def test_renewal_keeps_queued_fixes(state):
    state.join_fleet(build_enrolment("clinic"))
    assert state.fix_queue_path.exists()


def test_other_fleet_gets_no_queued_fixes(state):
    state.join_fleet(build_enrolment("mall"))
    assert not state.fix_queue_path.exists()
