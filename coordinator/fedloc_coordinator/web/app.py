"""The console's Flask app. Its routes work on the state directory, as the commands do."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flask import Flask, Response

from fedloc.surveys.site import MAX_SITE_BYTES
from fedloc.web.server import Address, create_app, require_token, serve_in_background
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.web.credentials import ConsoleCredentials
from fedloc_coordinator.web.fleet_routes import add_fleet_routes
from fedloc_coordinator.web.position_routes import add_position_routes
from fedloc_coordinator.web.query_parameters import reject_unknown_parameters
from fedloc_coordinator.web.site_editor import SiteEditor, add_site_routes

log = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = MAX_SITE_BYTES + 10**6


@contextmanager
def serve_console(address_text: str, state_directory: Path, site_path: Path) -> Iterator[Address]:
    """Serve the console on `address_text`, which is [HOST:]PORT. Yields the bound address."""
    address = Address.parse(address_text)
    credentials = ConsoleCredentials(state_directory)
    app = create_console_app(state_directory, site_path)
    certificate_path = credentials.ensure_certificate(address)
    with serve_in_background(app, address, certificate_path) as bound_address:
        if sys.stderr.isatty():
            log.info(
                "The console is at %s\n%s",
                credentials.format_link(bound_address),
                credentials.explain_browser_warning(bound_address),
            )
        else:  # keep the token out of log files
            log.info(
                "The console is on port %d. For its link: coordinator console --state %s",
                bound_address.port,
                state_directory,
            )
        yield bound_address


def create_console_app(state_directory: Path, site_path: Path) -> Flask:
    app = create_app(__package__, _MAX_REQUEST_BYTES)
    paths = CoordinatorDirectory(state_directory)
    remedy = "Open the link that 'coordinator console' prints."
    require_token(app, paths.console_token, remedy, paths.console_read_only_token)
    reject_unknown_parameters(app)

    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("console.html")

    editor = SiteEditor(state_directory, site_path)
    add_site_routes(app, editor)
    add_fleet_routes(app, state_directory, editor)
    add_position_routes(app, state_directory)
    return app
