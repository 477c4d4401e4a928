"""Scanning through the running service, which has the privilege that other commands lack."""

import json
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fedloc.surveys.scan import Scan
from fedloc.surveys.scanner_output.readings import ScanResult
from fedloc_edge.scanning.errors import NotPermittedError, ScanError
from fedloc_edge.storage.locations import StateLayout

_TIMEOUT_S = 120.0


@contextmanager
def share_radio(
    state_directory: Path, scan: Callable[[], ScanResult], get_tool: Callable[[], str | None]
) -> Iterator[None]:
    """Answer each connection with one scan. The directory is private, and so is the socket."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with suppress(OSError):
                if self.request.recv(1):
                    try:
                        response: dict[str, object] = {"reading": scan(), "tool": get_tool()}
                    except ScanError as error:
                        response = {
                            "error": str(error),
                            "denied": isinstance(error, NotPermittedError),
                        }
                    self.request.sendall(json.dumps(response, default=vars).encode())

    path = StateLayout(state_directory).radio_socket_path
    with ExitStack() as stack:
        with suppress(OSError):  # the path may be too long for a socket; commands then scan alone
            path.unlink(missing_ok=True)
            server = stack.enter_context(socketserver.ThreadingUnixStreamServer(str(path), Handler))
            server.daemon_threads = True
            path.chmod(0o600)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(path.unlink, missing_ok=True)
            stack.callback(server.shutdown)
        yield


class SharedRadio:
    """A `Radio` that requests each scan from the running service."""

    def __init__(self, state_directory: Path) -> None:
        self._path = StateLayout(state_directory).radio_socket_path
        self.tool: str | None = None

    def is_available(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
            return probe.connect_ex(str(self._path)) == 0
        return False

    def scan(self) -> ScanResult:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_TIMEOUT_S)
                connection.connect(str(self._path))
                connection.sendall(b"?")
                response = json.load(connection.makefile("rb"))
        except (OSError, ValueError):
            raise ScanError(
                "The service, which does the scanning, has stopped. Try again."
            ) from None
        if "error" in response:
            raise (NotPermittedError if response["denied"] else ScanError)(response["error"])
        self.tool = response["tool"]
        reading = response["reading"]
        return ScanResult(**reading | {"scan": Scan(**reading["scan"])})
