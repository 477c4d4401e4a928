"""`coordinator demo --console`: the demo's fleet again, with moving carts."""

import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedloc.surveys.files.write import write_survey
from fedloc.terminal import suppress_stop_signals
from fedloc.web.server import Address
from fedloc_coordinator.config import load_config
from fedloc_coordinator.demo.devices import run_device
from fedloc_coordinator.demo.synthetic import SyntheticSite
from fedloc_coordinator.service.embedded_broker import find_free_port, run_embedded_broker
from fedloc_coordinator.service.service import ServeOptions, serve
from fedloc_coordinator.storage.service_status import ServiceStatus
from fedloc_coordinator.web.credentials import ConsoleCredentials

_POLL_INTERVAL_S = 0.2


@dataclass(frozen=True)
class _Cart:
    name: str
    building: int
    floor: int
    scan_count: int = 3600
    """One scan is replayed each second."""


_CARTS = (
    _Cart("cart-1", building=0, floor=0),
    _Cart("cart-2", building=0, floor=0),
    _Cart("cart-3", building=0, floor=0),
    _Cart("cart-4", building=0, floor=1),
    _Cart("cart-5", building=1, floor=0),
    _Cart("pump-7", building=0, floor=0, scan_count=10),  # stops, to show a last known position
)


def run_live(directory: Path, site: SyntheticSite, console: str, rng: np.random.Generator) -> None:
    """Serve the console on `console` for the demo in `directory`, until interrupted."""
    state_directory = directory / "coordinator"
    with suppress_stop_signals(), ExitStack() as stack:
        broker_url = str(stack.enter_context(run_embedded_broker(find_free_port())))
        for device_directory in (directory / "devices").iterdir():
            stack.enter_context(run_device(device_directory, broker_url, "--no-scan"))
        for cart in _CARTS:
            cart_directory = directory / "carts" / cart.name
            cart_directory.mkdir(parents=True)
            walk_path = cart_directory / "walk.jsonl"
            walk = site.generate_walk(rng, cart.scan_count, levels=[(cart.building, cart.floor)])
            write_survey(walk_path, walk.without_labels())
            cart_options = ("--from", walk_path, "--interval", 1, "--publish-fixes")
            stack.enter_context(run_device(cart_directory, broker_url, *cart_options))
        threading.Thread(target=_print_console_link, args=(state_directory,), daemon=True).start()
        options = ServeOptions(
            state=state_directory,
            config=load_config(directory / "config.toml"),
            broker_url=broker_url,
            site_file=directory / "site.toml",
            console=console,
        )
        serve(None, options, lambda summary, model: None)


def _print_console_link(state_directory: Path) -> None:
    """Wait until the console is served, and print its link."""
    while not (address_text := ServiceStatus.load(state_directory).console):
        time.sleep(_POLL_INTERVAL_S)
    address = Address.parse(address_text)
    credentials = ConsoleCredentials(state_directory)
    print(
        "\nFive carts are moving. Open the console, and press Ctrl-C here to stop.\n"
        f"{credentials.format_link(address)}\n{credentials.explain_browser_warning(address)}",
        flush=True,
    )
