"""The console's routes for the latest fixes and the fix history."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from flask import Flask, Response, request
from werkzeug.exceptions import BadRequest

from fedloc.storage.serialization import to_json
from fedloc.web.server import to_json_response
from fedloc_coordinator.device_erasure import erase_device
from fedloc_coordinator.device_lookup import NoFixesError, find_device_id
from fedloc_coordinator.tracking.csv_export import format_fixes_csv
from fedloc_coordinator.tracking.history import FixHistory, Gap
from fedloc_coordinator.tracking.times import parse_time, parse_time_range
from fedloc_coordinator.web.query_parameters import accept_parameters


def add_position_routes(app: Flask, state_directory: Path) -> None:
    @app.errorhandler(NoFixesError)
    def handle_no_fixes(error: NoFixesError) -> Response:
        return Response(str(error), 404, mimetype="text/plain")

    @app.get("/api/where")
    @app.get("/api/where/<name>")
    @accept_parameters("at")
    def get_last_fixes(name: str | None = None) -> Response:
        history = FixHistory(state_directory)
        at_s = parse_time(request.args.get("at"), history.get_time_s())
        device_id = find_device_id(state_directory, history, name) if name else None
        fixes_json = history.load_latest_json(device_id, at_s)
        body = f'{{"now":{history.get_time_s()},"fixes":[{fixes_json}]}}'
        return Response(body, mimetype="application/json")

    @app.get("/api/history/<name>")
    @accept_parameters("from", "to", "format")
    def get_history(name: str) -> Response:
        output_format = request.args.get("format", "json")
        if output_format not in ("json", "csv"):
            raise BadRequest(f"The format is {output_format[:40]!r}, expected json or csv.")
        history = FixHistory(state_directory)
        device_id = find_device_id(state_directory, history, name)
        start_s, end_s = _parse_period(history)
        if output_format == "csv":
            chunks = format_fixes_csv(history.iterate_fixes(device_id, start_s, end_s))
            headers = {"Content-Disposition": f"attachment; filename={device_id}.csv"}
            return Response(chunks, headers=headers, mimetype="text/csv")
        gaps = history.find_gaps(device_id, start_s, end_s)
        pages = history.iterate_json_pages(device_id, start_s, end_s)
        return Response(_stream_history(pages, gaps), mimetype="application/json")

    @app.get("/api/gaps/<name>")
    @accept_parameters("from", "to")
    def get_gaps(name: str) -> Response:
        history = FixHistory(state_directory)
        device_id = find_device_id(state_directory, history, name)
        return to_json_response({"gaps": history.find_gaps(device_id, *_parse_period(history))})

    @app.delete("/api/history/<name>")
    def erase_history(name: str) -> Response:
        return to_json_response(erase_device(state_directory, name))


def _parse_period(history: FixHistory) -> tuple[float | None, float | None]:
    return parse_time_range(request.args.get("from"), request.args.get("to"), history.get_time_s())


def _stream_history(pages: Iterator[str], gaps: Sequence[Gap]) -> Iterator[str]:
    """Yield one JSON object from `gaps` and `pages`, each of which holds comma-separated fixes."""
    yield '{"fixes":['
    for page_index, page in enumerate(pages):
        yield f",{page}" if page_index else page
    yield f'],"gaps":{to_json(gaps).decode()}}}'
