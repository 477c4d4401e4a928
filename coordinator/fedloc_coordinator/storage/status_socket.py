"""A Unix socket on which the running service reports its status.

Unlike a file, it works on a full disk, and it shows whether the process still responds. Its
address is in Linux's abstract namespace, so a crash leaves nothing in the state directory.
"""

import logging
import os
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fedloc.errors import InvalidDataError
from fedloc.storage.files import LOCK_FILE_NAME
from fedloc.storage.serialization import from_json, to_json
from fedloc_coordinator.storage.service_status import ServiceStatus

log = logging.getLogger(__name__)

RESPONSE_TIMEOUT_S = 10.0
_SHUTDOWN_POLL_INTERVAL_S = 0.1
_PEER_CREDENTIALS = struct.Struct("iII")
"""`struct ucred`: the PID, UID and GID."""


class _StatusServer(socketserver.UnixStreamServer):
    request_queue_size = 128
    """Concurrent queries must not fill the listen backlog, which would be reported as a hang."""


@contextmanager
def serve_status(state_directory: Path, get_status: Callable[[], ServiceStatus]) -> Iterator[None]:
    """Answer each connection with `get_status()`. The caller must hold the directory's lock."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with suppress(OSError):
                if _is_peer_trusted(self.request, state_directory):
                    self.request.settimeout(RESPONSE_TIMEOUT_S)
                    self.request.sendall(to_json(get_status()))

    with ExitStack() as stack:
        try:
            server = stack.enter_context(_StatusServer(_get_address(state_directory), Handler))
        except OSError as error:
            log.warning("Cannot open the status socket, so a hang raises no alert: %s.", error)
        else:
            threading.Thread(
                target=server.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_S,), daemon=True
            ).start()
            stack.callback(server.shutdown)
        yield


def query_status(state_directory: Path) -> ServiceStatus:
    """Return the running service's status, or its last saved status if nothing is listening."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(RESPONSE_TIMEOUT_S)
            connection.connect(_get_address(state_directory))
            if _is_peer_trusted(connection, state_directory):
                with connection.makefile("rb") as response:
                    return from_json(ServiceStatus, response.read())
    except (TimeoutError, BlockingIOError):  # the second means that the listen backlog is full
        return replace(ServiceStatus.load(state_directory), is_hung=True)
    except (OSError, InvalidDataError) as error:
        log.debug("Cannot query the service: %s", error)
    return ServiceStatus.load(state_directory)


def _get_address(state_directory: Path) -> str:
    """Derive the address from the lock file's inode, which is unique while a service holds it."""
    lock = (state_directory / LOCK_FILE_NAME).stat()
    return f"\0fedloc-coordinator-{lock.st_dev}-{lock.st_ino}"


def _is_peer_trusted(connection: socket.socket, state_directory: Path) -> bool:
    """An abstract socket has no permissions, so accept only root, this user and the owner."""
    content = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    _, peer_uid, _ = _PEER_CREDENTIALS.unpack(content)
    return peer_uid in (0, os.geteuid(), state_directory.stat().st_uid)
