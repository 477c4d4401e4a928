"""Status fields and AP alerts that are derived from the stored checkpoint."""

import time
from dataclasses import replace

import pytest

from fedloc.errors import FedlocError
from fedloc.model.fix import Fix
from fedloc.storage.files import lock_state_directory
from fedloc.surveys.site import Site
from fedloc_coordinator.monitoring.device_status import load_last_fixes
from fedloc_coordinator.monitoring.status import read_status
from fedloc_coordinator.rounds.convergence import RunProgress
from fedloc_coordinator.rounds.message_log import RoundSummary
from fedloc_coordinator.rounds.state import Checkpoint, FleetState
from fedloc_coordinator.storage.rollback import roll_back
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.history import FixHistory, FixRecord

MOVED_AP_SUMMARY = RoundSummary(
    round=3,
    outcome="published",
    model_version=1,
    invited=1,
    updates=1,
    uplink_bits=0,
    uplink_bits_max_update=0,
    downlink_bits=0,
    downlink_budget_bits=0,
    aps=1,
    grid_cells=1,
    aps_moved=("aa:bb:cc:dd:ee:01",),
)


@pytest.fixture
def store(tmp_path):
    return CoordinatorStore(tmp_path, create=True)


@pytest.fixture
def checkpoint(store, partial_model):
    first = Checkpoint(FleetState("fleet", partial_model.digest), partial_model)
    store.save(first)
    return first


def publish_version(store, weight_change):
    latest = store.load_checkpoint()
    model = replace(latest.model, weights=latest.model.weights + weight_change)
    store.save(replace(latest, model=model.with_metadata(version=model.metadata.version + 1)))


def read_alert_kinds(state_directory):
    return {alert.kind for alert in read_status(state_directory).alerts}


def test_fix_age_uses_history_clock(store, tmp_path, monkeypatch):
    fix_time_s = round(time.time())
    FixHistory(tmp_path).add([FixRecord("tag", fix_time_s, Fix("ok", room="Ward"))])
    monkeypatch.setattr(FixHistory, "get_time_s", lambda history: fix_time_s + 500)
    assert load_last_fixes(tmp_path)["tag"].age_s == 500


def test_unchanged_weights_are_no_rollback(store, checkpoint, tmp_path):
    publish_version(store, 0)
    assert read_status(tmp_path).rolled_back_to is None


def test_rollback_is_reported_until_weights_change(store, checkpoint, tmp_path):
    publish_version(store, 1)
    roll_back(tmp_path, None)
    assert read_status(tmp_path).rolled_back_to == 1
    publish_version(store, 2)
    assert read_status(tmp_path).rolled_back_to is None


def test_dropped_rollback_request_is_an_error(store, checkpoint, tmp_path, monkeypatch):
    publish_version(store, 1)
    # The service clears a request for a version that it has pruned.
    monkeypatch.setattr("time.sleep", lambda duration_s: store.clear_rollback_request())
    with lock_state_directory(tmp_path), pytest.raises(FedlocError, match="pruned"):
        roll_back(tmp_path, 1)


@pytest.mark.parametrize(
    ("progress", "is_expected"),
    [
        (RunProgress(), True),
        (RunProgress(is_converged=True), False),
        (RunProgress(run_start=3), False),
    ],
    ids=["relearning", "converged", "next run"],
)
def test_moved_ap_alert_ends_with_run(store, checkpoint, tmp_path, progress, is_expected):
    store.save(replace(checkpoint, progress=progress), summaries=[MOVED_AP_SUMMARY])
    assert ("ap_moved" in read_alert_kinds(tmp_path)) == is_expected


@pytest.mark.parametrize(("is_denied", "is_expected"), [(False, True), (True, False)])
def test_missing_ap_alert_lasts_until_denied(store, checkpoint, tmp_path, is_denied, is_expected):
    metadata = checkpoint.model.metadata
    missing_aps = (metadata.schema.aps[0].name,)
    model = checkpoint.model.with_metadata(
        trained_on=replace(metadata.trained_on, missing_aps=missing_aps),
        site=Site(deny_aps=missing_aps if is_denied else ()),
    )
    store.save(replace(checkpoint, model=model))
    assert ("ap_silent" in read_alert_kinds(tmp_path)) == is_expected
