"""The page's survey on a real store, with explicit times."""

import sqlite3
from contextlib import closing

import pytest

from fedloc.errors import FedlocError
from fedloc.surveys.scan import Scan
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_edge.survey_status import RecordingState
from fedloc_edge.surveying import page_survey
from fedloc_edge.surveying.clock import Timestamp, read_clock
from fedloc_edge.surveying.page_survey import PageSurvey, WalkAction
from releases import extract_archive

SCAN = Scan({"aa:bb:cc:dd:ee:01": -50}, bands={"aa:bb:cc:dd:ee:01": 5})
START_S = -1000.0
"""Before any real monotonic time, so that no action is in the future."""


@pytest.fixture
def store(tmp_path):
    return DeviceStore(tmp_path)


@pytest.fixture
def walk(store):
    """A walk that started at x = 0, with scans after 2 s and 4 s."""
    survey = PageSurvey(store)
    tap(survey, "start", 0, x=0)
    add_scans(survey, 2, 4)
    return survey


def build_action(action_id, elapsed_s, clock_id=None):
    timestamp = Timestamp(clock_id or read_clock().clock_id, START_S + elapsed_s)
    return WalkAction(action_id, "start", timestamp)


def tap(survey, action_id, elapsed_s, x, plan_revision=1, clock_id=None):
    action = build_action(action_id, elapsed_s, clock_id)
    survey.add_waypoint(action, Scan({}, x, 0, floor="0"), plan_revision)


def add_scans(survey, *elapsed_times_s):
    for elapsed_s in elapsed_times_s:
        survey.add_scan(survey.recording.survey_id, SCAN, START_S + elapsed_s)


def finish(survey, elapsed_s, discard_pending=False):
    survey.finish_walk(build_action(f"finish at {elapsed_s}", elapsed_s), discard_pending)


def read_xs(store):
    return [scan.x for scan in store.load()]


def count_walk_scans(store):
    with closing(sqlite3.connect(store.database.path)) as db:
        return db.execute("SELECT count(*) FROM walk_scans").fetchone()[0]


def test_late_tap_labels_only_earlier_scans(walk, store):
    add_scans(walk, 12, 200)
    tap(walk, "corner", 10, x=20)
    assert read_xs(store) == [4, 8]


def test_scan_in_progress_at_tap_is_labelled(walk, store):
    tap(walk, "corner", 10, x=20)
    add_scans(walk, 9)
    assert read_xs(store) == [4, 8, 18]


def test_restart_keeps_whole_scans(walk, store):
    tap(PageSurvey(store), "corner", 10, x=20)
    scans = store.load()
    assert [scan.wifi for scan in scans] == [SCAN.wifi] * 2
    assert scans.bands == SCAN.bands


@pytest.mark.parametrize("version", [1, 2])
def test_migrated_store_records_walk(tmp_path, version):
    store = DeviceStore(extract_archive(version, tmp_path) / "pi")
    previous_count = len(store.load())
    survey = PageSurvey(store)
    tap(survey, "start", 0, x=0)
    add_scans(survey, 2, 4)
    tap(survey, "end", 10, x=20)
    assert read_xs(store)[previous_count:] == [4, 8]


def test_repeated_tap_after_finish_starts_nothing(walk, store):
    tap(walk, "end", 10, x=20)
    finish(walk, 11)
    restarted = PageSurvey(store)
    tap(restarted, "start", 0, x=0)
    assert restarted.recording is None


def test_repeated_undo_removes_one_tap(walk, store):
    tap(walk, "corner", 3, x=3)
    tap(walk, "wrong", 5, x=50)
    for _ in range(2):
        walk.undo_waypoint(build_action("undo", 6), "wrong")
    assert read_xs(store) == [2]


def test_undoing_only_tap_removes_survey(walk, store):
    walk.undo_waypoint(build_action("undo", 6), "start")
    assert store.list_surveys() == []


def test_moving_start_renames_survey(walk, store):
    walk.move_waypoint(build_action("move", 6), "start", Scan({}, 7, 0), plan_revision=1)
    assert store.find_survey("1").name == "walk from floor 0, (7, 0)"


def test_end_tap_gets_time_of_finish(walk, store):
    finish(walk, 10)
    tap(walk, "end", 60, x=20)
    assert read_xs(store) == [4, 8]
    assert store.find_survey("1").status.recording_state is RecordingState.COMPLETE


def test_discarded_scans_are_reported(walk):
    tap(walk, "corner", 3, x=3)
    finish(walk, 10, discard_pending=True)
    assert "1 scan stored. Discarded: 1 scan" in walk.as_dict()["notice"]


def test_walk_resumes_after_finish(walk):
    finish(walk, 10)
    assert walk.get_active_recording() is None
    walk.resume_recording()
    assert walk.get_active_recording() is not None


@pytest.mark.parametrize(
    "options",
    [{"elapsed_s": 121}, {"elapsed_s": 10, "plan_revision": 2}, {"elapsed_s": 10, "clock_id": "b"}],
    ids=["too-long", "other-plan", "unmapped-clock"],
)
def test_invalid_leg_is_reported(walk, store, options):
    tap(walk, "corner", x=20, **options)
    assert read_xs(store) == []
    assert "2 scans before this tap cannot be placed" in walk.as_dict()["notice"]


def test_walk_continues_after_invalid_leg(walk, store):
    tap(walk, "corner", 200, x=20)
    add_scans(walk, 205)
    tap(walk, "end", 210, x=30)
    assert read_xs(store) == [25]


def test_mapped_clock_times_later_taps(walk, store):
    previous = Timestamp(read_clock().clock_id, START_S + 6)
    walk.map_clock(previous, Timestamp("rebooted", START_S + 500))
    tap(walk, "corner", 504, x=20, clock_id="rebooted")
    assert read_xs(store) == [4, 8]


def test_late_tap_labels_paused_walk(walk, store, monkeypatch):
    monkeypatch.setattr(page_survey, "_SCANNING_TIMEOUT_S", -1)
    assert walk.get_active_recording() is None
    tap(walk, "corner", 10, x=20)
    assert read_xs(store) == [4, 8]


def test_tap_on_other_floor_is_rejected(walk):
    with pytest.raises(FedlocError, match="on floor '0'"):
        walk.add_waypoint(build_action("corner", 10), Scan({}, 1, 1, floor="1"), 1)


def test_finish_deletes_unlabelled_scans(walk, store):
    finish(walk, 10, discard_pending=True)
    assert count_walk_scans(store) == 0


def test_removal_deletes_unlabelled_scans(walk, store):
    store.remove_survey(walk.recording.survey_id)
    add_scans(walk, 6)
    assert count_walk_scans(store) == 0
    assert "was removed" in walk.as_dict()["notice"]
