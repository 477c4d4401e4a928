"""A phone-sized browser, and a real `edge-client page` with a fake radio."""

import shutil

import pytest

from browser import MARKUP, PHONE, launch_chromium
from fake_radio import FakeRadio
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_edge.storage.surveys import DeviceStore
from support import is_listening, wait_until

SITE = f"""
[[floors]]
building = "A"
floor = 0
name = "Ground floor"
plan = {{ image = "plan.svg", width_m = 32 }}
rooms = [{{ name = "{MARKUP}", polygon = [[0, 0], [32, 0], [32, 16], [0, 16]] }}]

[[floors]]
building = "A"
floor = 1
name = "Upstairs"
plan = {{ image = "plan.svg", width_m = 32 }}
"""
PLAN = '<svg xmlns="http://www.w3.org/2000/svg" width="320" height="160"/>'


class Device:
    """A Pi on the ground floor."""

    def __init__(self, phone, processes, directory, get_model_path, scans):
        self._phone = phone
        self._processes = processes
        self._get_model_path = get_model_path
        self._state_directory = directory / "state"
        self._site_path = directory / "site.toml"
        self._site_path.write_text(SITE)
        (directory / "plan.svg").write_text(PLAN)
        self.scans = scans
        self.port = find_free_port()
        self.radio = FakeRadio(directory / "radio", scans)
        self.store = DeviceStore(self._state_directory)
        self.process = None

    def start(self, *source_options, has_model=True, has_site=True):
        """Start the process, and open its page on the phone."""
        if has_model:
            shutil.copy(self._get_model_path(), self._state_directory)
        options = ["--state", self._state_directory, "--page", self.port]
        options += source_options or self.radio.arguments
        if has_site:
            options += ["--site", self._site_path]
        self.process = self._processes.start("edge-client", "page", *options, env=self.radio.env)
        wait_until(lambda: is_listening(self.port))
        self._phone.open(f"http://127.0.0.1:{self.port}/", PHONE)
        self._phone.wait_for_text("#where", "Ground floor" if has_model else "No fix yet")

    def edit_site(self, old_text, new_text):
        next_path = self._site_path.with_suffix(".next")
        next_path.write_text(self._site_path.read_text().replace(old_text, new_text))
        next_path.replace(self._site_path)


@pytest.fixture(scope="module")
def phone():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def device(phone, processes, tmp_path, survey, request):
    def get_model_path():  # on demand, because `files` trains the model
        return request.getfixturevalue("files") / "model.tflite"

    device = Device(phone, processes, tmp_path, get_model_path, list(survey)[:3])
    yield device
    phone.block_requests()
    phone.driver.get("about:blank")
    # A later test may get the same port, and with it this page's storage.
    origin = f"http://127.0.0.1:{device.port}"
    phone.run_cdp_command("Storage.clearDataForOrigin", origin=origin, storageTypes="all")
