"""The site editor, in Chromium and through its API, against a running coordinator."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from browser import LAPTOP, PHONE, launch_chromium, send_request
from fedloc.mqtt.broker import Broker
from fedloc.surveys.site import load_site, to_data_url
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.storage.service_status import ServiceStatus
from fedloc_coordinator.web.credentials import ConsoleCredentials
from support import Processes, wait_until

PLAN = '<svg xmlns="http://www.w3.org/2000/svg" width="400" height="200"/>'
UPLOADED_PLAN = PLAN.replace("200", "300")
SITE_TEXT = """# The clinic.
[[floors]]
floor = 2  # as in the lift
building = "Esat"  # the new wing
plan = { image = "plan.svg", width_m = 40 }  # measured twice
rooms = [
  # Self-intersecting, which a site file may be.
  { name = "Ward 3", polygon = [[0, 0], [4, 4], [4, 0], [0, 4]] },
]

[[floors]]
floor = 3  # offices
"""
CROSSING_TAPS = [(0.2, 0.3), (0.6, 0.8), (0.6, 0.3), (0.2, 0.8)]
RECTANGLE_TAPS = CROSSING_TAPS[:2]
TRIANGLE = [[0, 0], [5, 0], [5, 5]]


@dataclass(frozen=True)
class Console:
    site_path: Path
    port: int
    token: str

    @property
    def link(self):
        return f"http://127.0.0.1:{self.port}/?token={self.token}#site"

    def request_site(self, body=None):
        method = "PUT" if body else "GET"
        authorization = f"Bearer {self.token}"
        return send_request(self.port, "/api/site", body, method, Authorization=authorization)

    def edit_floor(self, index, **changes):
        body = self.request_site().json
        body["site"]["floors"][index] |= changes
        return self.request_site(body)

    def load_floors(self):
        return load_site(self.site_path).floors

    def list_plan_files(self):
        return list(self.site_path.parent.glob("plans/*"))


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def running_console(tmp_path_factory):
    directory = tmp_path_factory.mktemp("editor")
    state_directory = directory / "state"
    site_path = directory / "site.toml"
    site_path.touch()
    broker = Broker("127.0.0.1", find_free_port(), tls=False)
    with Processes(directory) as processes:
        processes.start_mosquitto(broker.port)
        processes.start(
            *("coordinator", "serve", "--state", state_directory, "--site", site_path),
            *("--broker", broker, "--console", 0),
        )
        address = wait_until(lambda: ServiceStatus.load(state_directory).console)
        token = ConsoleCredentials(state_directory).ensure_token()
        yield Console(site_path, int(address.rpartition(":")[2]), token)


@pytest.fixture
def console(running_console):
    """The console, with its site directory reset."""
    site_path = running_console.site_path
    site_path.with_name("plan.svg").write_text(PLAN)
    site_path.write_text(SITE_TEXT)
    site_path.with_name("copy.toml").unlink(missing_ok=True)
    for plan_path in running_console.list_plan_files():
        plan_path.unlink()
    return running_console


@pytest.fixture
def editor(browser, console):
    """The browser at phone size, with the site loaded."""
    browser.open(console.link, PHONE)
    browser.wait_for_text("#tool-hint", "40 m wide")
    return browser


def draw_room(editor, taps, name):
    editor.click("#draw")
    for tap in taps:
        editor.tap("#edit-map", *tap)
    editor.type("#tool-value", name)


def save_site(editor):
    editor.click("#save")
    editor.wait_for_text("#message", "Saved")


def get_room_names(console):
    return [[room.name for room in floor.rooms] for floor in console.load_floors()]


def list_comments(text):
    return [line.partition("#")[2] for line in text.splitlines() if "#" in line]


def upload_plan(console, floor_index):
    plan = {"image": to_data_url(UPLOADED_PLAN.encode(), "The plan"), "width_m": 30}
    assert console.edit_floor(floor_index, plan=plan).status == 200


def test_save_includes_draft_room(editor, console):
    draw_room(editor, RECTANGLE_TAPS, "Lab")
    save_site(editor)
    assert get_room_names(console) == [["Ward 3", "Lab"], []]


def test_unnamed_draft_blocks_save(editor, console):
    draw_room(editor, RECTANGLE_TAPS, " ")
    editor.click("#save")
    editor.wait_for_text("#message", "Give the room a name")
    assert len(editor.find_all("#edit-map .pin")) == 2
    assert console.site_path.read_text() == SITE_TEXT


def test_floor_switch_retains_draft_room(editor, console):
    draw_room(editor, RECTANGLE_TAPS, "Lab")
    editor.select_option("#edit-level", "Floor 3")
    save_site(editor)
    assert get_room_names(console) == [["Ward 3", "Lab"], []]


def test_undo_corrects_crossing_outline(editor, console):
    draw_room(editor, CROSSING_TAPS, "Lab\n")
    editor.wait_for_text("#message", "crosses itself")
    editor.click("#tool-undo")
    save_site(editor)
    assert len(console.load_floors()[0].rooms[1].polygon) == 3


def test_closing_tap_is_not_a_crossing(editor, console):
    draw_room(editor, [(0.2, 0.3), (0.6, 0.3), (0.6, 0.8), (0.2, 0.8), (0.21, 0.28)], "Lab")
    save_site(editor)
    assert len(console.load_floors()[0].rooms[1].polygon) == 4


@pytest.mark.parametrize(
    ("field", "button", "label", "expected"),
    [
        ("#new-floor", "#add-floor button", " ", "Give the floor a label"),
        ("#floor-label", "#save", " ", "Give the floor a label"),
        ("#new-floor", "#add-floor button", "3", "such a floor already"),
    ],
)
def test_invalid_label_is_rejected(editor, field, button, label, expected):
    editor.type(field, label)
    editor.click(button)
    editor.wait_for_text("#message", expected)
    assert len(editor.find_all("#edit-level option")) == 2


def test_floor_correction_preserves_content(editor, console):
    old_floor = console.load_floors()[0]
    editor.type("#floor-label", "3")
    editor.type("#floor-building", " ")
    editor.type("#floor-name", "Wards")
    editor.select_option("#edit-level", "Floor 3")
    editor.type("#floor-label", "4")
    save_site(editor)
    floor = console.load_floors()[0]
    assert (floor.floor, floor.building, floor.name) == ("3", "", "Wards")
    assert (floor.plan, floor.rooms) == (old_floor.plan, old_floor.rooms)
    assert list_comments(console.site_path.read_text()) == list_comments(SITE_TEXT)
    assert console.list_plan_files() == []


@pytest.mark.parametrize("button", ["#remove-plan", "#remove-floor"])
def test_removed_plan_is_deleted(browser, console, button):
    upload_plan(console, 0)
    assert len(console.list_plan_files()) == 1
    browser.open(console.link, LAPTOP)
    browser.execute_script("window.confirm = () => true")
    browser.click(button)
    save_site(browser)
    assert console.list_plan_files() == []


def test_controls_are_disabled_until_site_loads(browser, console):
    browser.block_requests("*/api/site")
    try:
        browser.open(console.link, PHONE)
        browser.wait_for_text("#message", "There is no answer")
        assert browser.find_all("#site-view :is(input, button, select):enabled") == []
    finally:
        browser.block_requests()
    wait_until(browser["#new-floor"].is_enabled)


def test_save_can_be_retried_after_lost_response(editor, console):
    editor.execute_script(
        """const realFetch = fetch;
        window.fetch = async (url, options) => {
          const response = await realFetch(url, options);
          if (options.method !== "PUT") return response;
          window.fetch = realFetch;
          throw new TypeError("Connection reset");
        };"""
    )
    draw_room(editor, RECTANGLE_TAPS, "Lab")
    editor.click("#save")
    editor.wait_for_text("#message", "There is no answer")
    save_site(editor)
    assert get_room_names(console) == [["Ward 3", "Lab"], []]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"floor": " "}, "is blank"),
        ({"floor": "\N{ZERO WIDTH SPACE}"}, "is blank"),
        ({"rooms": [{"name": " ", "polygon": TRIANGLE}]}, "blank name"),
        ({"rooms": [{"name": "A", "polygon": [[0, 0], [5, 5], [5, 0], [0, 9]]}]}, "crosses itself"),
        ({"rooms": [{"name": "A", "polygon": [[0, 0], [1, 1], [2, 2]]}]}, "no area"),
    ],
)
def test_api_rejects_invalid_edit(console, changes, expected):
    reply = console.edit_floor(1, **changes)
    assert reply.status == 400
    assert expected in reply.text
    assert console.site_path.read_text() == SITE_TEXT


@pytest.mark.parametrize("previous_indexes", [[0], [0, 0], [0, 2], [-1, 0]])
def test_api_rejects_invalid_previous_indexes(console, previous_indexes):
    body = console.request_site().json | {"previous_indexes": previous_indexes}
    assert console.request_site(body).status == 400


def test_api_relabel_preserves_comments(console):
    assert console.edit_floor(0, floor="B1").status == 200
    assert console.site_path.read_text() == SITE_TEXT.replace("floor = 2", 'floor = "B1"')


def test_user_plan_file_is_retained(console):
    assert console.edit_floor(0, plan=None).status == 200
    assert (console.site_path.parent / "plan.svg").exists()


def test_plan_of_another_floor_is_retained(console):
    upload_plan(console, 0)
    upload_plan(console, 1)
    assert console.edit_floor(0, plan=None).status == 200
    assert len(console.list_plan_files()) == 1


def test_plan_of_another_site_file_is_retained(console):
    upload_plan(console, 0)
    console.site_path.with_name("copy.toml").write_text(console.site_path.read_text())
    assert console.edit_floor(0, plan=None).status == 200
    assert len(console.list_plan_files()) == 1
