"""A broker inside this process, on loopback only, for the demo and first steps."""

import asyncio
import logging
import socket
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from fedloc.errors import FedlocError, import_extra
from fedloc.mqtt.broker import Broker

_START_TIMEOUT_S = 30
_SHUTDOWN_TIMEOUT_S = 1
_STOP_POLL_INTERVAL_S = 0.05


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def run_embedded_broker(port: int) -> Iterator[Broker]:
    """Run an anonymous amqtt broker on 127.0.0.1:`port` while the context is open."""
    amqtt = import_extra("amqtt.broker", "coordinator")
    for name in ("amqtt", "transitions", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="amqtt")
    config = {
        "listeners": {"default": {"type": "tcp", "bind": f"127.0.0.1:{port}"}},
        "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
    }
    started: Future[None] = Future()
    stop_requested = threading.Event()

    async def run_broker() -> None:
        broker = amqtt.Broker(config)
        try:
            await broker.start()
        except amqtt.BrokerError as error:
            started.set_exception(error)
            return
        started.set_result(None)
        while not stop_requested.is_set():
            await asyncio.sleep(_STOP_POLL_INTERVAL_S)
        with suppress(TimeoutError):
            await asyncio.wait_for(broker.shutdown(), _SHUTDOWN_TIMEOUT_S)

    thread = threading.Thread(target=lambda: asyncio.run(run_broker()), daemon=True)
    thread.start()
    try:
        started.result(_START_TIMEOUT_S)
    except amqtt.BrokerError as error:
        raise FedlocError(
            f"Cannot start a broker on port {port}, which may be in use. If a broker runs there, "
            f"pass --broker mqtt://127.0.0.1:{port}; or choose another --port."
        ) from error
    try:
        yield Broker("127.0.0.1", port, tls=False)
    finally:
        stop_requested.set()
        thread.join(2 * _SHUTDOWN_TIMEOUT_S)
