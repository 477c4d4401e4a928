"""The survey that a person is taking from the page: standing at a point, or walking a line.

The page retries each action on a walk until it is acknowledged, so an action may arrive late or
twice. It therefore carries an id and its own time.
"""

import threading
import time
from dataclasses import dataclass, replace
from typing import Any

from fedloc.errors import FedlocError
from fedloc.surveys.scan import Scan
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_edge.survey_status import RecordingState
from fedloc_edge.surveying.clock import Timestamp, read_clock
from fedloc_edge.surveying.recording import Recorder, Recording, SurveyRemovedError
from fedloc_edge.surveying.walk import MAX_LEG_S, Walk, Waypoint

_SCANNING_TIMEOUT_S = 600.0
"""Scanning pauses this long after the start of a point survey, or after a walk's last tap."""
_END_TAP_TOLERANCE_S = 3.0
"""A tap at most this long before the walk is finished is its end tap."""
_UNKNOWN_GAP_S = 86_400.0
_MAX_WALK_SCANS = 5000
_MAX_WAYPOINTS = 500


@dataclass(frozen=True)
class WalkAction:
    id: str
    walk_id: str
    """The id of the walk's first tap. If empty, the action applies to any walk."""
    timestamp: Timestamp


class PageSurvey:
    """Thread-safe: the request handlers and the scanning thread share it."""

    def __init__(self, store: DeviceStore) -> None:
        self._store = store
        self._lock = threading.RLock()
        self._recorder = Recorder(store)
        self._is_paused = False
        self._resumed_s = time.monotonic()
        self._notice = ""
        self._notice_s = 0.0
        if recording := self._recorder.recording:
            self._report_restart(recording)

    @property
    def recording(self) -> Recording | None:
        return self._recorder.recording

    def get_active_recording(self) -> Recording | None:
        """Return the recording if it needs scans now."""
        with self._lock:
            self._check_limits()
            recording = self.recording
            if recording is None or self._is_paused:
                return None
            walk = recording.walk
            if walk and (walk.end_s is not None or walk.convert_time(read_clock()) is None):
                return None
            return recording

    def as_dict(self) -> dict[str, Any]:
        with self._lock:
            self._check_limits()
            recording = self.recording
            description = self._describe_recording(recording) if recording else None
            return {"recording": description, "notice": self._notice}

    def start_point(self, reference_point: Scan, scan_count: int) -> None:
        with self._lock:
            self._start_recording(Recording.from_reference_point(reference_point, scan_count))

    def add_scan(self, survey_id: int, scan: Scan, taken_s: float) -> None:
        """Add `scan`, taken at the monotonic time `taken_s`, unless `survey_id` has ended."""
        with self._lock:
            recording = self.recording
            if recording is None or recording.survey_id != survey_id:
                return
            try:
                if recording.walk:
                    self._add_walk_scan(recording.walk, scan, taken_s)
                else:
                    self._recorder.add_point_scan(scan)
            except SurveyRemovedError as error:
                self._set_notice(str(error))

    def pause_recording(self, reason: str) -> None:
        """Stop scanning, and keep the recording until the surveyor resumes or ends it."""
        with self._lock:
            if self.recording and not self._is_paused:
                self._is_paused = True
                self._set_notice(f"{reason} {_format_remedy(self.recording)}")

    def resume_recording(self) -> None:
        with self._lock:
            walk = self.recording.walk if self.recording else None
            if walk:
                self._recorder.update_walk(replace(walk, end_s=None), action_id="")
            self._resume_scanning()
            self._set_notice("")

    def stop_point(self) -> None:
        with self._lock:
            if self.recording is None:
                return
            if self.recording.walk:
                raise FedlocError("A walk is under way. Press Finish the walk.")
            state = RecordingState.UNFINISHED if self._is_paused else RecordingState.COMPLETE
            self._recorder.close_recording(state)
            self._set_notice("")

    def remove_survey(self, survey_id: int) -> None:
        with self._lock:
            self._store.remove_survey(survey_id)
            if self.recording and self.recording.survey_id == survey_id:
                self._recorder.clear_recording()
                self._set_notice("")

    def add_waypoint(self, action: WalkAction, labels: Scan, plan_revision: int) -> None:
        """Start a walk at the position in `labels`, or add that position to the current walk."""
        with self._lock:
            if self.has_applied(action):
                return
            timestamp = _clamp_to_now(action.timestamp)
            waypoint = Waypoint(action.id, (labels.x, labels.y), timestamp.time_s, plan_revision)
            is_walking = self.recording is not None and self.recording.walk is not None
            if action.walk_id == action.id or not (action.walk_id or is_walking):
                walk = Walk((waypoint,), timestamp.clock_id)
                self._start_recording(Recording.from_reference_point(labels, walk=walk), action.id)
            else:
                self._extend_walk(action, labels, waypoint)

    def move_waypoint(
        self, action: WalkAction, waypoint_id: str, labels: Scan, plan_revision: int
    ) -> None:
        """Correct the position of the last waypoint, which must be `waypoint_id`. Keep its time."""
        with self._lock:
            if not self.has_applied(action):
                walk = self._require_last_waypoint(action, waypoint_id)
                walk = walk.with_last_waypoint_moved((labels.x, labels.y), plan_revision)
                self._recorder.update_walk(walk, action.id)

    def undo_waypoint(self, action: WalkAction, waypoint_id: str) -> None:
        """Delete the last waypoint, which must be `waypoint_id`. Its leg becomes unlabelled."""
        with self._lock:
            if self.has_applied(action):
                return
            walk = self._require_last_waypoint(action, waypoint_id)
            if len(walk.waypoints) > 1:
                self._recorder.update_walk(walk.without_last_waypoint(), action.id)
                self._set_notice("")
            else:
                self._close_walk(walk, action.id)

    def finish_walk(self, action: WalkAction, discard_pending: bool) -> None:
        """End the walk. If an end tap could label more scans, wait for that tap instead.

        With `discard_pending`, end it in any case.
        """
        with self._lock:
            if self.has_applied(action):
                return
            walk, end_s = _align_clock(self._require_walk(action), action.timestamp)
            leg_s = end_s - walk.last_waypoint.time_s
            has_end_tap = len(walk.waypoints) > 1 and leg_s <= _END_TAP_TOLERANCE_S
            can_label = walk.count_pending_scans(self._recorder.scan_times_s) and leg_s <= MAX_LEG_S
            if discard_pending or has_end_tap or not can_label:
                self._close_walk(walk, action.id)
            else:
                self._recorder.update_walk(replace(walk, end_s=end_s), action.id)
                self._set_notice("")

    def map_clock(self, previous: Timestamp, current: Timestamp) -> None:
        """Continue a walk after a reboot. `previous` and `current` are the same moment."""
        with self._lock:
            walk = self.recording.walk if self.recording else None
            walk_time_s = walk.convert_time(previous) if walk else None
            if walk is None or walk_time_s is None:
                return
            # A mapping is wrong if it puts the present before a stored scan.
            if walk_time_s >= max(self._recorder.scan_times_s, default=walk_time_s):
                self._recorder.update_walk(walk.with_clock(current, walk_time_s), action_id="")

    def has_applied(self, action: WalkAction) -> bool:
        return action.id in self._recorder.action_ids

    def _start_recording(self, recording: Recording, action_id: str = "") -> None:
        if self.recording:
            raise FedlocError("A survey is under way. Stop it first.")
        self._recorder.start_recording(recording, action_id)
        self._resume_scanning()
        self._set_notice("")

    def _add_walk_scan(self, walk: Walk, scan: Scan, taken_s: float) -> None:
        walk_time_s = taken_s + walk.clock_offset_s
        if walk.end_s is None or walk_time_s <= walk.end_s:
            self._recorder.add_walk_scan(walk, scan, walk_time_s)

    def _extend_walk(self, action: WalkAction, labels: Scan, waypoint: Waypoint) -> None:
        walk = self._require_walk(action)
        assert self.recording
        if (labels.building, labels.floor) != (self.recording.building, self.recording.floor):
            raise FedlocError(
                f"This walk is on floor {self.recording.floor!r}, and the tap is on floor "
                f"{labels.floor!r}. Finish the walk first."
            )
        if len(walk.waypoints) >= _MAX_WAYPOINTS:
            raise FedlocError(
                f"A walk has {_MAX_WAYPOINTS} taps at most. Finish it, and start anew."
            )
        if walk.end_s is not None:
            self._close_walk(walk.with_waypoint(replace(waypoint, time_s=walk.end_s)), action.id)
            return
        walk, time_s = _align_clock(walk, action.timestamp)
        walk = walk.with_waypoint(replace(waypoint, time_s=time_s))
        previous_count = self._count_unlabelled_scans()
        self._recorder.update_walk(walk, action.id)
        self._resume_scanning()
        if skipped_count := self._count_unlabelled_scans() - previous_count:
            self._set_notice(
                f"{_format_scan_count(skipped_count)} before this tap cannot be placed: the leg "
                "took over two minutes, its timing was lost, or the floor plan changed. "
                "The walk goes on from here."
            )
        elif time_s > self._notice_s + walk.clock_offset_s:  # else the notice is newer than the tap
            self._set_notice("")

    def _close_walk(self, walk: Walk, action_id: str) -> None:
        scan_times_s = self._recorder.scan_times_s
        stored_count = len(walk.locate_scans(scan_times_s))
        self._recorder.update_walk(walk, action_id, is_finished=True)
        notice = f"The walk has ended with {_format_scan_count(stored_count)} stored."
        if discarded_count := len(scan_times_s) - stored_count:
            notice += f" Discarded: {_format_scan_count(discarded_count)} without a position."
        self._set_notice(notice)

    def _require_walk(self, action: WalkAction) -> Walk:
        walk = self.recording.walk if self.recording else None
        if walk is None or action.walk_id not in ("", walk.id):
            raise FedlocError("That walk is not under way. Tap the map to start another.")
        return walk

    def _require_last_waypoint(self, action: WalkAction, waypoint_id: str) -> Walk:
        walk = self._require_walk(action)
        if walk.last_waypoint.id != waypoint_id:
            raise FedlocError("Only the last tap of a walk can be changed.")
        return walk

    def _count_unlabelled_scans(self) -> int:
        """Count the scans before the last waypoint that are on no valid leg."""
        assert self.recording and self.recording.walk
        scan_times_s = self._recorder.scan_times_s
        pending_count = self.recording.walk.count_pending_scans(scan_times_s)
        return len(scan_times_s) - pending_count - self.recording.stored_count

    def _describe_recording(self, recording: Recording) -> dict[str, Any]:
        walk = recording.walk
        pending_count = walk.count_pending_scans(self._recorder.scan_times_s) if walk else 0
        return {
            "taken": recording.stored_count + pending_count,
            "pending": pending_count,
            "wanted": recording.target_count,
            "survey": recording.survey_id,
            "building": recording.building,
            "floor": recording.floor,
            "room": recording.room,
            "point": recording.point,
            "waypoints": walk.waypoints if walk else [],
            "needs_end_tap": walk is not None and walk.end_s is not None,
            "paused": self._is_paused,
        }

    def _report_restart(self, recording: Recording) -> None:
        taken_count = self._describe_recording(recording)["taken"]
        if recording.walk is None:
            self.pause_recording(
                f"The device restarted after {taken_count} of {recording.target_count} scans."
            )
        elif recording.walk.end_s is None:
            self._set_notice(
                f"The device restarted, and has kept the walk's {_format_scan_count(taken_count)}. "
                "If your pace has been even since the last tap, go on. If not, finish the walk "
                "and discard the scans since that tap."
            )

    def _check_limits(self) -> None:
        if time.monotonic() - self._resumed_s > _SCANNING_TIMEOUT_S:
            self.pause_recording(f"Scanning has paused after {_SCANNING_TIMEOUT_S / 60:g} minutes.")
        if len(self._recorder.scan_times_s) >= _MAX_WALK_SCANS:
            self.pause_recording(f"A walk has {_MAX_WALK_SCANS:,} scans at most.")

    def _resume_scanning(self) -> None:
        self._is_paused = False
        self._resumed_s = time.monotonic()

    def _set_notice(self, notice: str) -> None:
        self._notice = notice
        self._notice_s = time.monotonic()


def _clamp_to_now(timestamp: Timestamp) -> Timestamp:
    """The page's estimate of the device's clock may be slightly ahead."""
    now = read_clock()
    is_future = timestamp.clock_id == now.clock_id and timestamp.time_s > now.time_s
    return now if is_future else timestamp


def _align_clock(walk: Walk, timestamp: Timestamp) -> tuple[Walk, float]:
    """Return the walk on the clock of `timestamp`, and `timestamp` in walk time.

    If nothing relates the two clocks, `timestamp` is placed after every scan, and so late that its
    leg is invalid.
    """
    timestamp = _clamp_to_now(timestamp)
    time_s = walk.convert_time(timestamp)
    if time_s is None:
        time_s = walk.last_waypoint.time_s + _UNKNOWN_GAP_S
        walk = walk.with_clock(timestamp, time_s)
    return walk, time_s


def _format_remedy(recording: Recording) -> str:
    if recording.walk:
        return "Tap the map where you are to go on, or finish the walk."
    location = f"in {recording.room}" if recording.point is None else "at the mark"
    return f"Press Continue when you are {location}, or stop the survey."


def _format_scan_count(scan_count: int) -> str:
    return f"{scan_count:,} scan" if scan_count == 1 else f"{scan_count:,} scans"
