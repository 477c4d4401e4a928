"""The page for a phone's browser: tap the floor plan to survey, train, and watch the fix."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flask import Flask, Response

from fedloc.model.floor_map import describe_floors
from fedloc.web.server import (
    EmptyRequest,
    create_app,
    parse_request,
    require_token,
    serve_in_background,
    to_json_response,
)
from fedloc_edge.locating.scan_loop import ScanLoop
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_edge.surveying.clock import read_clock
from fedloc_edge.surveying.page_survey import PageSurvey
from fedloc_edge.web.access import PageAccess
from fedloc_edge.web.site import SiteLoader
from fedloc_edge.web.survey_routes import SurveyRoutes
from fedloc_edge.web.training import TrainingProcess

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 4096
_REPEATING_MESSAGE = "The radio is repeating an old scan. Waiting for a new one."


@contextmanager
def serve_page(
    address: str, state: StateDirectory, loop: ScanLoop, site_path: Path | None
) -> Iterator[int]:
    """Serve in the background, and yield the port. `site_path` overrides the coordinator's site."""
    access = PageAccess(state.path, address)
    with serve_in_background(
        create_page_app(state, loop, site_path, access.token_path),
        access.address,
        access.certificate_path,
    ) as bound_address:
        if access.token_path:
            log.info(
                "The page is on port %d. For its link: edge-client page --link", bound_address.port
            )
        else:
            log.info("The page is at %s", bound_address.format_link(None))
        yield bound_address.port


def create_page_app(
    state: StateDirectory, loop: ScanLoop, site_path: Path | None, token_path: Path | None
) -> Flask:
    app = create_app(__package__, _MAX_BODY_BYTES)
    require_token(app, token_path, "Open the link that 'edge-client page --link' prints.")
    survey = PageSurvey(state.store)
    loop.page_survey = survey
    site_loader = SiteLoader(state, loop, site_path)
    training = TrainingProcess(state, site_path)

    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("page.html")

    @app.get("/api/site")
    def get_site() -> Response:
        current = site_loader.load_site()
        metadata = loop.localizer.metadata if loop.localizer else None
        revisions = {"edition": current.revision, "plan_revisions": current.plan_revisions}
        return to_json_response(describe_floors(current.site, metadata) | revisions)

    @app.get("/api/surveys")
    def get_surveys() -> dict[str, Any]:
        return {
            "surveys": [info.as_dict() for info in state.store.list_surveys()],
            "coverage": state.store.compute_coverage(),
            "may_train": not state.is_in_fleet(),
        }

    @app.get("/api/live")
    def get_live_state() -> Response:
        is_waiting = loop.is_repeating and survey.get_active_recording()
        live_state = {
            **survey.as_dict(),
            "fix": loop.fix.as_dict() if loop.fix else None,
            "age_s": round(loop.age_s),
            "trouble": loop.error_message or (_REPEATING_MESSAGE if is_waiting else ""),
            "training": training.as_dict(),
            "edition": site_loader.load_site().revision,
            "has_model": loop.localizer is not None,
            "surveys_edition": state.database_path.stat().st_mtime,
            "clock": read_clock(),
        }
        return to_json_response(live_state)

    @app.post("/api/train")
    def start_training() -> Response:
        parse_request(EmptyRequest)
        training.start()
        return get_live_state()

    SurveyRoutes(state, loop, survey, site_loader).add_routes(app, get_live_state)
    return app
