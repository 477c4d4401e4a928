"""Serving a Flask app: its address, its access control, and the server that runs it."""

import hmac
import re
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import uvicorn
from a2wsgi import WSGIMiddleware
from flask import Blueprint, Flask, Response, g, request
from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, UnsupportedMediaType

from fedloc.addresses import format_host, get_lan_address, is_loopback
from fedloc.errors import CorruptionError, DiskError, FedlocError, InvalidDataError
from fedloc.storage.files import read_file, write_atomically
from fedloc.storage.serialization import from_plain, get_keys, parse_json, to_json

T = TypeVar("T")

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_COOKIE_MAX_AGE_S = 365 * 86_400
_WORKER_COUNT = 6
_SHUTDOWN_TIMEOUT_S = 3
_PEER_TIMEOUT_S = 60
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    # Keepalive probes detect a peer that vanishes while the server waits for its request body.
    "TCP_KEEPIDLE": _PEER_TIMEOUT_S // 2,
    "TCP_KEEPINTVL": _PEER_TIMEOUT_S // 6,
    "TCP_KEEPCNT": 3,
    # Milliseconds for which response data may stay unacknowledged, or unsent to a zero window.
    "TCP_USER_TIMEOUT": 1000 * _PEER_TIMEOUT_S,
}
"""By name, because only Linux has them all."""


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parse HOST:PORT, or PORT for loopback."""
        host, _, port = text.rpartition(":")
        if not (re.fullmatch(r"\d{1,5}", port) and int(port) < 65536):
            raise FedlocError(f"{text!r} is not PORT or HOST:PORT, such as 8080 or 0.0.0.0:8080.")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    @property
    def needs_tls(self) -> bool:
        return not is_loopback(self.host)

    @property
    def public_host(self) -> str:
        return get_lan_address() if self.host in ("0.0.0.0", "::") else self.host

    def format_link(self, token: str | None) -> str:
        scheme = "https" if self.needs_tls else "http"
        root = f"{scheme}://{format_host(self.public_host)}:{self.port}/"
        return f"{root}?token={token}" if token else root


def ensure_token(path: Path) -> str:
    """Return the token at `path`, creating it on first use. Deleting the file revokes it."""
    # The first pass yields to a concurrent process; the second overwrites a corrupt file.
    for replace in (False, True):
        if not (path.exists() and re.fullmatch(rb"[\w-]{22}", read_file(path, "token", 10**6))):
            write_atomically(path, secrets.token_urlsafe(16).encode(), 0o600, replace)
    return read_file(path, "token", 100).decode()


def create_app(package: str, max_body_bytes: int) -> Flask:
    """Create an app that serves the `assets` of `package`, shared assets and plain-text errors."""
    app = Flask(package, static_url_path="", static_folder="assets")
    app.config["MAX_CONTENT_LENGTH"] = max_body_bytes
    app.register_blueprint(Blueprint("shared", __name__, "assets", "/shared"))

    def build_error_response(error: Exception) -> Response:
        status = 400
        text = str(error)
        if isinstance(error, HTTPException):
            status = error.code or 400
            text = str(error.description)
        elif isinstance(error, DiskError | CorruptionError):
            status = 500
        return Response(text.encode(errors="replace"), status, mimetype="text/plain")

    # Flask logs any other exception, and passes it here as an InternalServerError.
    for error_type in (FedlocError, HTTPException):
        app.register_error_handler(error_type, build_error_response)
    return app


def parse_request(record_type: type[T]) -> T:
    """Parse the request's JSON body as `record_type`. Raises BadRequest with the cause."""
    if not request.is_json:
        raise UnsupportedMediaType("The request's Content-Type must be application/json.")
    try:
        body = parse_json(request.get_data())
        if isinstance(body, dict):  # a client may send back all that it read
            body = {key: body[key] for key in get_keys(record_type) if key in body}
        return from_plain(record_type, body)
    except InvalidDataError as error:
        raise BadRequest(f"The request is invalid: {error}.") from error


@dataclass(frozen=True)
class EmptyRequest:
    """The body of an action without parameters. Requiring JSON keeps other sites' forms out."""


def to_json_response(record: object) -> Response:
    return Response(to_json(record), mimetype="application/json")


def require_token(
    app: Flask,
    token_path: Path | None,
    rejection_message: str,
    read_only_token_path: Path | None = None,
) -> None:
    """Reject requests without a valid token, with status 403 and `rejection_message`.

    A request carries its token in the query string, as a bearer token or in the cookie set here.
    If `token_path` is None, only a loopback Host is accepted: another site can point its own name
    at 127.0.0.1, but cannot forge the Host header.
    """
    token_paths = [path for path in (token_path, read_only_token_path) if path]

    @app.before_request
    def check_access() -> None:
        g.token, matched_path = _find_valid_token(token_paths)
        g.may_change = matched_path == token_path
        is_authorized = matched_path is not None if token_path else _has_loopback_host()
        if not is_authorized:
            raise Forbidden(rejection_message)
        if _is_cross_site():
            raise Forbidden("Requests from other sites are rejected.")
        if request.method not in ("GET", "HEAD") and not g.may_change:
            raise Forbidden("This link is read-only.")

    app.after_request(_add_security_headers)


def _get_cookie_name() -> str:
    return f"fedloc{request.environ['SERVER_PORT']}"  # cookies do not tell ports apart


def _find_valid_token(token_paths: list[Path]) -> tuple[str, Path | None]:
    """Return the request's token and the file that holds it, or "" and None."""
    candidates = (
        request.args.get("token", ""),
        request.headers.get("Authorization", "").removeprefix("Bearer "),
        request.cookies.get(_get_cookie_name(), ""),
    )
    for candidate in filter(None, candidates):
        for path in token_paths:
            if hmac.compare_digest(candidate.encode(), ensure_token(path).encode()):
                return candidate, path
    return "", None


def _has_loopback_host() -> bool:
    host = re.sub(r":\d*$", "", request.host)
    return is_loopback(host.strip("[]"))


def _is_cross_site() -> bool:
    """Return whether another site sent the request. A link to the root page is allowed."""
    if origin := request.headers.get("Origin"):
        is_foreign = origin.partition("://")[2] != request.host
    else:
        is_foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
    return is_foreign and (request.method, request.path) != ("GET", "/")


def _add_security_headers(response: Response) -> Response:
    response.headers.update(_SECURITY_HEADERS)
    if g.get("token") and request.path == "/" and response.status_code == 200:
        response.set_cookie(
            _get_cookie_name(),
            g.token,
            _COOKIE_MAX_AGE_S,
            httponly=True,
            samesite="Strict",
            secure=request.is_secure,
        )
    return response


@contextmanager
def serve_in_background(
    app: Flask, address: Address, certificate: Path | None = None
) -> Iterator[Address]:
    """Serve `app` in a thread. Yields the bound address, which has the actual port for port 0."""
    # Connections and TLS handshakes wait in an event loop, so an idle one occupies no thread.
    config = uvicorn.Config(
        WSGIMiddleware(cast(Any, app), workers=_WORKER_COUNT),
        http="h11",
        ws="none",
        loop="asyncio",
        lifespan="off",
        proxy_headers=False,
        server_header=False,
        log_config=None,
        log_level="error",
        access_log=False,
        timeout_graceful_shutdown=1,
        ssl_certfile=certificate,
    )
    server = uvicorn.Server(config)
    with _create_listener(address) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield address._replace(port=listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join(_SHUTDOWN_TIMEOUT_S)


def _create_listener(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, dualstack_ipv6=address.host == "::")
    except OSError as error:
        raise FedlocError(
            f"Cannot serve a page on {address.host}:{address.port}. Choose another port, or one of "
            "this machine's addresses."
        ) from error
    # Accepted connections inherit these options. Closing a dead connection frees its worker.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener
