"""The page's requests that start, change and end a survey. Each returns the live state."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

from flask import Flask, Response
from werkzeug.exceptions import Conflict

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.storage.serialization import Key, to_dict
from fedloc.surveys.files.fields import parse_scan
from fedloc.surveys.scan import Scan
from fedloc.web.server import EmptyRequest, parse_request
from fedloc_edge.locating.scan_loop import ScanLoop
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_edge.surveying.clock import Timestamp, read_clock
from fedloc_edge.surveying.live import require_floor
from fedloc_edge.surveying.page_survey import PageSurvey, WalkAction
from fedloc_edge.web.site import SiteLoader

_MAX_SCAN_COUNT = 100
_MAX_ID_LENGTH = 64


@dataclass(frozen=True)
class _LabelFields:
    x: Annotated[float | str | None, Key("x")] = None
    y: Annotated[float | str | None, Key("y")] = None
    building: Annotated[int | str | None, Key("building")] = None
    floor: Annotated[int | str | None, Key("floor")] = None
    room: Annotated[int | str | None, Key("room")] = None


@dataclass(frozen=True)
class _SurveyFields:
    plan_revision: Annotated[int | None, Key("plan_revision")] = None
    count: Annotated[int, Key("count")] = 0


@dataclass(frozen=True)
class _ActionFields:
    id: Annotated[str, Key("id")] = field(default_factory=secrets.token_hex)
    walk_id: Annotated[str, Key("walk_id")] = ""
    timestamp: Annotated[Timestamp, Key("timestamp")] = field(default_factory=read_clock)
    waypoint_id: Annotated[str, Key("waypoint_id")] = ""
    discard: Annotated[bool, Key("discard")] = False

    def __post_init__(self) -> None:
        if not 1 <= len(self.id) <= _MAX_ID_LENGTH:
            raise InvalidDataError(
                f"id has {len(self.id)} characters, expected 1 to {_MAX_ID_LENGTH}"
            )

    @property
    def action(self) -> WalkAction:
        return WalkAction(self.id, self.walk_id, self.timestamp)


@dataclass(frozen=True)
class _ClockRequest:
    previous: Annotated[Timestamp, Key("previous")]
    current: Annotated[Timestamp, Key("current")]


@dataclass(frozen=True)
class _RemoveRequest:
    id: Annotated[int | str, Key("id")]


class SurveyRoutes:
    def __init__(
        self, state: StateDirectory, loop: ScanLoop, survey: PageSurvey, site_loader: SiteLoader
    ) -> None:
        self._state = state
        self._loop = loop
        self._survey = survey
        self._site_loader = site_loader

    def add_routes(self, app: Flask, get_live_state: Callable[[], Response]) -> None:
        handlers = {
            "survey": self._start_point,
            "stop": self._stop_point,
            "resume": self._resume_recording,
            "remove": self._remove_survey,
            "waypoint": self._add_waypoint,
            "move": self._move_waypoint,
            "undo": self._undo_waypoint,
            "finish": self._finish_walk,
            "clock": self._map_clock,
        }

        def handle_request(name: str) -> Response:
            handlers[name]()
            self._loop.wake()
            return get_live_state()

        for name in handlers:
            app.post(f"/api/{name}", defaults={"name": name})(handle_request)

    def _start_point(self) -> None:
        labels = self._parse_labels()
        fields = parse_request(_SurveyFields)
        if math.isnan(labels.x) and not labels.room:
            raise FedlocError("Tap the map or name a room.")
        if not 1 <= fields.count <= _MAX_SCAN_COUNT:
            raise FedlocError(f"count is {fields.count}, expected 1 to {_MAX_SCAN_COUNT} scans.")
        self._require_scans()
        if not math.isnan(labels.x):
            self._require_current_plan(labels)
        self._survey.start_point(labels, fields.count)

    def _stop_point(self) -> None:
        parse_request(EmptyRequest)
        self._survey.stop_point()

    def _resume_recording(self) -> None:
        parse_request(EmptyRequest)
        self._require_scans()
        self._survey.resume_recording()

    def _remove_survey(self) -> None:
        id_or_name = str(parse_request(_RemoveRequest).id)
        self._survey.remove_survey(self._state.store.find_survey(id_or_name).id)

    def _add_waypoint(self) -> None:
        action = parse_request(_ActionFields).action
        if self._survey.has_applied(action):
            return
        labels = self._parse_position()
        if self._survey.recording is None:
            self._require_scans()
            self._require_current_plan(labels)
        # A later tap is accepted on an outdated plan: it still matches the tap before it.
        self._survey.add_waypoint(action, labels, self._parse_plan_revision(labels))

    def _move_waypoint(self) -> None:
        fields = parse_request(_ActionFields)
        labels = self._parse_position()
        plan_revision = self._parse_plan_revision(labels)
        self._survey.move_waypoint(fields.action, fields.waypoint_id, labels, plan_revision)

    def _undo_waypoint(self) -> None:
        fields = parse_request(_ActionFields)
        self._survey.undo_waypoint(fields.action, fields.waypoint_id)

    def _finish_walk(self) -> None:
        fields = parse_request(_ActionFields)
        self._survey.finish_walk(fields.action, fields.discard)

    def _map_clock(self) -> None:
        body = parse_request(_ClockRequest)
        self._survey.map_clock(body.previous, body.current)

    def _parse_labels(self) -> Scan:
        fields = to_dict(parse_request(_LabelFields))
        try:
            labels = parse_scan(
                {key: str(value) for key, value in fields.items() if value is not None}, {}
            )
        except InvalidDataError as error:
            raise FedlocError(f"Cannot survey there: {error}.") from error
        return labels

    def _parse_position(self) -> Scan:
        labels = self._parse_labels()
        if math.isnan(labels.x):
            raise FedlocError("Tap the map where you are.")
        return labels

    def _parse_plan_revision(self, labels: Scan) -> int:
        """Return the revision of the plan that was tapped; by default that of the current one."""
        plan_revision = parse_request(_SurveyFields).plan_revision
        return self._find_plan_revisions(labels)[0] if plan_revision is None else plan_revision

    def _find_plan_revisions(self, labels: Scan) -> list[int]:
        return self._site_loader.load_site().find_plan_revisions(labels.building, labels.floor)

    def _require_current_plan(self, labels: Scan) -> None:
        """Raise unless the position in `labels` is on a known floor, and on its current plan."""
        require_floor(labels, has_coordinates=True, model_path=self._state.model_path)
        if self._parse_plan_revision(labels) not in self._find_plan_revisions(labels):
            raise Conflict("The floor plan has just changed. Tap again.")

    def _require_scans(self) -> None:
        if self._loop.has_ended:
            raise FedlocError(self._loop.error_message)
