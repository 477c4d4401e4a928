import numpy as np
import pytest

from fedloc.model.fix import Fix
from fedloc.model.room_index import RoomIndex
from fedloc.model.tracking import Track
from fedloc.surveys.site import Floor, RoomOutline, Site

FIXES = {
    "a": Fix("ok", floor=1, room="a"),
    "b": Fix("ok", floor=1, room="b"),
    "U": Fix("ok", floor=2, room="U"),
    "?": Fix("unknown", floor=1, room="a", reason="lost"),
}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("aaaaaabbbabbaa", "aaaaaaaaaaaaaa"),
        ("aaaaaabbbbbbb", "aaaaaaaaaaabb"),
        ("abbaaa", "aabbaa"),
        ("aaa?aa?a", "aaaaaaaa"),
        ("aaa??a???aa", "aaaa??????a"),
    ],
    ids=["errors", "next room", "passing through", "one failed scan", "lost"],
)
def test_label_vote(labels, expected):
    track = Track()
    assert (
        "".join(
            track.update(FIXES[label], 5.0 * index).hide_if_unknown().room or "?"
            for index, label in enumerate(labels)
        )
        == expected
    )


def measure_errors_m(truth, interval_s):
    """Return the errors of noisy fixes around `truth`, before and after tracking."""
    noise = np.random.default_rng(0).normal(0, 3, (len(truth), 2))
    track = Track()
    fixes = [
        track.update(Fix("ok", x=x, y=y, radius_m=6.5), interval_s * index)
        for index, (x, y) in enumerate((truth + noise).tolist())
    ]
    return np.hypot(*noise.T), np.hypot(*(np.array([(f.x, f.y) for f in fixes]) - truth).T)


@pytest.mark.parametrize("interval_s", [2, 6])
def test_tracking_reduces_moving_error(interval_s):
    angle = np.arange(400) * interval_s * 1.2 / 40
    raw_errors_m, tracked_errors_m = measure_errors_m(
        40 * np.column_stack([np.cos(angle), np.sin(angle)]), interval_s
    )
    assert tracked_errors_m.mean() < raw_errors_m.mean()


def test_tracking_halves_stationary_error():
    raw_errors_m, tracked_errors_m = measure_errors_m(
        np.repeat([[0.0, 0], [80, 0]], 200, axis=0), 5
    )
    assert tracked_errors_m[:200].mean() < 0.5 * raw_errors_m.mean()


def test_track_follows_jump():
    _, tracked_errors_m = measure_errors_m(np.repeat([[0.0, 0], [80, 0]], 200, axis=0), 5)
    assert tracked_errors_m[201] < 8


@pytest.mark.parametrize("time_s", [1000.0, -5.0], ids=["long gap", "backwards"])
def test_time_gap_resets_track(time_s):
    track = Track()
    for index in range(10):
        track.update(FIXES["a"], 5.0 * index)
    assert track.update(FIXES["U"], time_s).room == "U"


@pytest.mark.parametrize("step_m", [2.4, 0.8], ids=["a walker", "a slow cart"])
def test_room_follows_moving_device(step_m):
    track = Track()
    positions_m = np.abs(np.arange(300) * step_m % 60 - 30).tolist()
    rooms = [str(x // 10) for x in positions_m]
    tracked_rooms = [
        track.update(Fix("ok", x=x, y=0.0, room=room, radius_m=4.0), 2.0 * index).room
        for index, (x, room) in enumerate(zip(positions_m, rooms, strict=True))
    ]
    assert tracked_rooms[20:] == rooms[20:]


ROOM_WIDTH_M = 8
CORRIDOR = Site(
    floors=(
        Floor(
            "1",
            rooms=tuple(
                RoomOutline(str(index), ((x, -20), (x + 8, -20), (x + 8, 20), (x, 20)))
                for index, x in enumerate(range(0, 80, ROOM_WIDTH_M))
            ),
        ),
    )
)


def track_along_corridor(true_x, site, seed):
    """Track noisy estimates 2 s apart. Room n spans x from 8 n to 8 (n + 1)."""
    rng = np.random.default_rng(seed)
    track = Track()
    fixes = []
    for index, x in enumerate((true_x + rng.normal(0, 2, len(true_x))).tolist()):
        room = str(int(x // ROOM_WIDTH_M))
        estimate = Fix("ok", floor=1, x=x, y=rng.normal(0, 2), room=room, radius_m=4.3)
        fixes.append(track.update(estimate, 2.0 * index, site))
    return fixes


PARK_MOVE_PARK_X = np.concatenate([np.full(150, 12.0), np.arange(12, 60, 2), np.full(100, 60.0)])
WITH_AND_WITHOUT_OUTLINES = pytest.mark.parametrize(
    "site", [CORRIDOR, Site()], ids=["with", "without"]
)


@WITH_AND_WITHOUT_OUTLINES
@pytest.mark.parametrize("seed", range(5))
def test_radius_reaches_named_room(site, seed):
    for fix in track_along_corridor(PARK_MOVE_PARK_X, site, seed):
        centre_x = (int(fix.room) + 0.5) * ROOM_WIDTH_M
        assert abs(fix.x - centre_x) - ROOM_WIDTH_M / 2 <= fix.radius_m + 0.002


@WITH_AND_WITHOUT_OUTLINES
@pytest.mark.parametrize("seed", range(5))
def test_room_follows_move_after_long_stay(site, seed):
    fixes = track_along_corridor(PARK_MOVE_PARK_X, site, seed)
    crossing_index = np.argmax(PARK_MOVE_PARK_X >= 16)
    assert fixes[crossing_index + 5].room != "1"


def test_moving_fix_lies_in_named_room():
    fixes = track_along_corridor(PARK_MOVE_PARK_X, CORRIDOR, 0)[158:174]
    assert [fix.room for fix in fixes] == [str(int(fix.x // ROOM_WIDTH_M)) for fix in fixes]


@pytest.mark.parametrize("seed", range(5))
def test_stationary_device_near_wall_never_flips(seed):
    fixes = track_along_corridor(np.full(1800, 14.0), CORRIDOR, seed)
    assert {fix.room for fix in fixes[30:]} == {"1"}


def test_unknown_estimates_move_nothing():
    track = Track()
    for index in range(10):
        last_known = track.update(Fix("ok", floor=1, x=5.0, y=5.0, radius_m=4.0), 2.0 * index)
    unknown = Fix("unknown", floor=2, x=30.0, y=0.0, radius_m=4.0, reason="lost")
    fixes = [track.update(unknown, 2.0 * index) for index in range(10, 30)]
    assert {fix._replace(status="ok", reason=None) for fix in fixes} == {last_known}


def test_smallest_outline_wins():
    ward = RoomOutline("ward", ((0, 0), (9, 0), (9, 4), (4, 4), (4, 9), (0, 9)))
    bed = RoomOutline("bed", ((1, 1), (2, 1), (2, 2), (1, 2)))
    rooms = RoomIndex(Site(floors=(Floor("1", rooms=(ward, bed)),)))
    names = [rooms.find_room("", "1", x, y) for x, y in ((1.5, 1.5), (3, 8), (8, 8))]
    assert names == ["bed", "ward", None]
