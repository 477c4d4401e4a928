"""Rejecting the query parameters that a route of the API does not know."""

from collections.abc import Callable
from typing import Any, TypeVar

from flask import Flask, request
from werkzeug.exceptions import BadRequest

View = TypeVar("View", bound=Callable[..., Any])

_API_PATH_PREFIXES = ("/api/", "/metrics")
_NAMES_ATTRIBUTE = "query_parameter_names"


def accept_parameters(*names: str) -> Callable[[View], View]:
    """Declare the query parameters of a view. Every view also accepts `token`."""

    def declare_names(view: View) -> View:
        setattr(view, _NAMES_ATTRIBUTE, names)
        return view

    return declare_names


def reject_unknown_parameters(app: Flask) -> None:
    """Answer with status 400 if an API request has an undeclared or repeated query parameter."""

    @app.before_request
    def check_parameters() -> None:
        if request.endpoint in (None, "static") or not request.path.startswith(_API_PATH_PREFIXES):
            return
        view = app.view_functions[str(request.endpoint)]
        known_names = (*getattr(view, _NAMES_ATTRIBUTE, ()), "token")
        for name, values in request.args.lists():
            if name not in known_names:
                raise BadRequest(
                    f"The parameter {name[:40]!r} is unknown. "
                    f"This request accepts: {', '.join(known_names)}."
                )
            if len(values) > 1:
                raise BadRequest(f"The parameter {name!r} is given {len(values)} times.")
