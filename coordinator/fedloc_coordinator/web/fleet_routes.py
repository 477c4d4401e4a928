"""The console's routes for status, metrics, rollback and enrolment."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from flask import Flask, Response, g

from fedloc.storage.serialization import Key, to_dict
from fedloc.web.server import EmptyRequest, parse_request, to_json_response
from fedloc_coordinator.monitoring import metrics
from fedloc_coordinator.monitoring.status import FleetStatus, read_status
from fedloc_coordinator.pki import mosquitto
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.storage import rollback
from fedloc_coordinator.tracking.history import FixHistory
from fedloc_coordinator.web.site_editor import SiteEditor

_MAX_HISTORY_ROUNDS = 200
_OMITTED_STATUS_KEYS = ("ledger", "refusals", "areas", "problems")
_MAX_STATUS_TIME_FRACTION = 0.05
"""The maximum fraction of time spent reading the status, however many clients poll it."""
_MAX_STATUS_AGE_S = 10


@dataclass(frozen=True)
class _RollbackRequest:
    version: Annotated[int | None, Key("version")] = None


@dataclass(frozen=True)
class _EnrolmentRequest:
    name: Annotated[str, Key("name")]
    publish_fixes: Annotated[bool, Key("publish_fixes")] = False


class _StatusCache:
    """Caches the status for a time proportional to how long it took to read."""

    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory
        self._lock = threading.Lock()
        self._expires_at_s = 0.0

    def get(self) -> FleetStatus:
        with self._lock:
            start_s = time.monotonic()
            if start_s >= self._expires_at_s:
                self._status = read_status(self._state_directory, brief=True)
                lifetime_s = (time.monotonic() - start_s) / _MAX_STATUS_TIME_FRACTION
                self._expires_at_s = start_s + min(lifetime_s, _MAX_STATUS_AGE_S)
            return self._status

    def invalidate(self) -> None:
        self._expires_at_s = 0.0


def add_fleet_routes(app: Flask, state_directory: Path, editor: SiteEditor) -> None:
    status_cache = _StatusCache(state_directory)

    def finish_rollback(result: rollback.RollbackResult) -> dict[str, int]:
        status_cache.invalidate()
        return {"restored": result.restored_version, "model_version": result.new_version}

    @app.get("/api/status")
    def get_status() -> Response:
        body = to_dict(status_cache.get())
        for key in _OMITTED_STATUS_KEYS:
            del body[key]
        body["history"] = body["history"][-_MAX_HISTORY_ROUNDS:]
        body["site_edition"] = editor.compute_revision()
        body["may_change"] = g.may_change
        body["may_enrol"] = CoordinatorDirectory(state_directory).registry.exists()
        return to_json_response(body)

    @app.get("/api/coverage")
    def get_coverage() -> Response:
        return to_json_response(status_cache.get().areas)

    @app.get("/metrics")
    def get_metrics() -> Response:
        history = FixHistory(state_directory)
        last_fixes = history.load_latest_fixes()
        content = metrics.render_metrics(status_cache.get(), last_fixes, history.get_time_s())
        return Response(content, content_type=metrics.CONTENT_TYPE)

    @app.post("/api/rollback")
    def roll_back() -> dict[str, int]:
        body = parse_request(_RollbackRequest)
        return finish_rollback(rollback.roll_back(state_directory, body.version))

    @app.post("/api/relearn")
    def relearn() -> dict[str, int]:
        parse_request(EmptyRequest)
        return finish_rollback(rollback.relearn(state_directory))

    @app.post("/api/enrol")
    def enroll_device() -> Response:
        body = parse_request(_EnrolmentRequest)
        pki = FleetPki(state_directory)
        response = Response(mimetype="application/json")
        pki.enroll(body.name, "device", response.set_data, publish_fixes=body.publish_fixes)
        mosquitto.reload_config(pki.broker_directory)
        return response
