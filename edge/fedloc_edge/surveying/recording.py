"""The state of the page's survey, and how each change of it reaches the store."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Annotated

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.storage.serialization import Key, from_json, to_json
from fedloc.surveys.scan import Scan
from fedloc.surveys.site import Point
from fedloc_edge.storage.survey_info import SurveyKind
from fedloc_edge.storage.survey_recording import RecordingStore, RecordingTransaction
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_edge.survey_status import RecordingState
from fedloc_edge.surveying.live import format_labels
from fedloc_edge.surveying.walk import Walk

log = logging.getLogger(__name__)

_MAX_ACTION_IDS = 200


class SurveyRemovedError(FedlocError):
    """Another command has removed the survey that was being recorded."""


@dataclass(frozen=True)
class Recording:
    building: Annotated[str, Key("building")]
    floor: Annotated[str, Key("floor")]
    room: Annotated[str, Key("room")]
    point: Annotated[Point | None, Key("point")]
    """The reference point, or the start of a walk. None for a room without coordinates."""
    target_count: Annotated[int, Key("target_count")] = 0
    """0 for a walk."""
    walk: Annotated[Walk | None, Key("walk")] = None
    survey_id: Annotated[int, Key("survey_id")] = 0
    """0 until it is stored."""
    stored_count: Annotated[int, Key("stored_count")] = 0
    """How many of its scans are labelled."""

    @classmethod
    def from_reference_point(
        cls, labels: Scan, target_count: int = 0, walk: Walk | None = None
    ) -> "Recording":
        point = None if math.isnan(labels.x) else (labels.x, labels.y)
        return cls(labels.building, labels.floor, labels.room, point, target_count, walk)

    @property
    def reference_point(self) -> Scan:
        x, y = self.point or (math.nan, math.nan)
        return Scan({}, x, y, self.building, self.floor, self.room)

    @property
    def name(self) -> str:
        labels = format_labels(self.reference_point)
        return f"walk from {labels}" if self.walk else labels

    def label_scan(self, scan: Scan, point: Point | None) -> Scan:
        labels = replace(self, point=point).reference_point
        return replace(labels, wifi=scan.wifi, time_s=scan.time_s, bands=scan.bands)


@dataclass(frozen=True)
class _StoredState:
    recording: Annotated[Recording | None, Key("recording")] = None
    action_ids: Annotated[tuple[str, ...], Key("action_ids")] = ()


class Recorder:
    """Each method is one transaction. If it fails, the attributes keep their values."""

    def __init__(self, store: DeviceStore) -> None:
        self._store = RecordingStore(store)
        self.recording: Recording | None = None
        self.action_ids: tuple[str, ...] = ()
        """The latest walk actions that were applied, also of walks that have ended."""
        self.scan_times_s: tuple[float, ...] = ()
        """The walk time of each scan of the walk, labelled or not."""
        try:
            self._load_state()
        except (FedlocError, InvalidDataError) as error:
            log.warning("Cannot restore the page's survey in progress. %s", error)

    def _load_state(self) -> None:
        state = from_json(_StoredState, self._store.load_state() or b"{}")
        self.action_ids = state.action_ids
        with self._store.transaction(write=False) as transaction:
            if state.recording and transaction.has_survey(state.recording.survey_id):
                self.scan_times_s = transaction.read_walk_times(state.recording.survey_id)
                self.recording = state.recording

    def start_recording(self, recording: Recording, action_id: str = "") -> None:
        with self._store.transaction() as transaction:
            kind: SurveyKind = "walk" if recording.walk else "point"
            survey_id = transaction.add_survey(recording.name, kind, recording.reference_point)
            state = self._save_state(
                transaction, replace(recording, survey_id=survey_id), action_id
            )
        self._apply_state(state, ())

    def add_point_scan(self, scan: Scan) -> None:
        with self._open_recording() as (transaction, recording):
            labelled_scan = recording.label_scan(scan, recording.point)
            transaction.append_scans(recording.survey_id, "point", [labelled_scan])
            recording = replace(recording, stored_count=recording.stored_count + 1)
            if recording.stored_count < recording.target_count:
                state = self._save_state(transaction, recording)
            else:
                transaction.close_survey(recording.survey_id, RecordingState.COMPLETE)
                state = self._save_state(transaction, None)
        self._apply_state(state, ())

    def add_walk_scan(self, walk: Walk, scan: Scan, walk_time_s: float) -> None:
        scan_times_s = (*self.scan_times_s, walk_time_s)
        with self._open_recording() as (transaction, recording):
            transaction.add_walk_scan(recording.survey_id, walk_time_s, scan)
            recording = self._update_labels(transaction, recording, walk, scan_times_s)
            state = self._save_state(transaction, recording)
        self._apply_state(state, scan_times_s)

    def update_walk(self, walk: Walk, action_id: str, is_finished: bool = False) -> None:
        """Replace the walk, and relabel the scans whose position has changed."""
        with self._open_recording() as (transaction, recording):
            recording = self._update_labels(transaction, recording, walk, self.scan_times_s)
            start_point = walk.waypoints[0].point
            if start_point != recording.point:
                recording = replace(recording, point=start_point)
                labels = recording.reference_point
                transaction.relabel_survey(recording.survey_id, recording.name, labels)
            if is_finished:
                transaction.close_survey(recording.survey_id, RecordingState.COMPLETE)
            state = self._save_state(transaction, None if is_finished else recording, action_id)
        self._apply_state(state, self.scan_times_s)

    def close_recording(self, recording_state: RecordingState) -> None:
        with self._open_recording() as (transaction, recording):
            transaction.close_survey(recording.survey_id, recording_state)
            state = self._save_state(transaction, None)
        self._apply_state(state, ())

    def clear_recording(self) -> None:
        """Call this once the survey has been removed. It writes nothing."""
        self._apply_state(_StoredState(None, self.action_ids), ())

    @contextmanager
    def _open_recording(self) -> Iterator[tuple[RecordingTransaction, Recording]]:
        with self._store.transaction() as transaction:
            if not (self.recording and transaction.has_survey(self.recording.survey_id)):
                self.clear_recording()
                raise SurveyRemovedError("The survey was removed, so it has stopped.")
            yield transaction, self.recording

    def _update_labels(
        self,
        transaction: RecordingTransaction,
        recording: Recording,
        walk: Walk,
        scan_times_s: tuple[float, ...],
    ) -> Recording:
        """Rewrite the survey's scans from the first one that `walk` labels differently."""
        assert recording.walk
        previous = list(recording.walk.locate_scans(self.scan_times_s).items())
        current = list(walk.locate_scans(scan_times_s).items())
        pairs = zip(previous, current, strict=False)
        unchanged_count = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        transaction.delete_last_scans(recording.survey_id, len(previous) - unchanged_count)
        scans = [
            recording.label_scan(transaction.read_walk_scan(recording.survey_id, index), point)
            for index, point in current[unchanged_count:]
        ]
        transaction.append_scans(recording.survey_id, "walk", scans)
        return replace(recording, walk=walk, stored_count=len(current))

    def _save_state(
        self, transaction: RecordingTransaction, recording: Recording | None, action_id: str = ""
    ) -> _StoredState:
        action_ids = (*self.action_ids, action_id) if action_id else self.action_ids
        state = _StoredState(recording, action_ids[-_MAX_ACTION_IDS:])
        transaction.save_state(to_json(state))
        return state

    def _apply_state(self, state: _StoredState, scan_times_s: tuple[float, ...]) -> None:
        self.recording = state.recording
        self.action_ids = state.action_ids
        self.scan_times_s = scan_times_s if state.recording else ()
