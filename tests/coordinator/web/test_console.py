"""The console in a browser, against real processes and Mosquitto."""

import struct
import time

import numpy as np
import pytest

from browser import LAPTOP, MARKUP, PHONE, launch_chromium
from fake_radio import FakeRadio
from fedloc.model.fix import Fix
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.files.write import write_survey
from fedloc.surveys.site import load_site, load_stored_site
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.storage.service_status import ServiceStatus
from fedloc_coordinator.tracking.history import FixHistory, FixRecord
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_export.model_file import write_model
from support import (
    MOSQUITTO,
    get_shared_path,
    is_listening,
    run_cli,
    run_json,
    train_small_model,
    wait_until,
)

PLAN_WITH_A_SCRIPT = """<svg xmlns="http://www.w3.org/2000/svg" width="320" height="160"
  onload="top.document.title = 'ran'"><script>top.document.title = 'ran'</script>
  <path d="M2 2h316v156H2z" fill="#fffde7" stroke="#555"/></svg>"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


def get_console_link(state_directory, *options):
    wait_until(lambda: ServiceStatus.load(state_directory).console)
    return run_cli("coordinator", "console", "--state", state_directory, *options).stdout.strip()


def add_floor(browser, label, plan, width_m):
    browser.type("#new-floor", label)
    browser.click("#add-floor button")
    browser["#plan"].send_keys(str(plan))
    browser.wait_for_text("#tool-hint", "Tap two points")
    use_tool(browser, [(0.1, 0.5), (0.9, 0.5)], f"{0.8 * width_m}")


def use_tool(browser, points, text):
    for point in points:
        browser.tap("#edit-map", *point)
    browser.type("#tool-value", text + "\n")


def save_site(browser):
    browser.click("#save")
    browser.wait_for_text("#message", "Saved")


@pytest.mark.skipif(not MOSQUITTO, reason="mosquitto is not installed")
def test_phone_workflow_locates_drawn_room(browser, processes, tmp_path, synthetic_site):
    state_directory = tmp_path / "c"
    device_directory = tmp_path / "pi"
    page_port = find_free_port()
    port = find_free_port()
    run_cli("coordinator", "init", "--state", state_directory, "--port", port)
    processes.start_mosquitto(port, state_directory / "broker/mosquitto.conf")
    processes.start("coordinator", "serve", "--state", state_directory, "--console", 0)
    link = get_console_link(state_directory)
    browser.open(link, PHONE)
    browser.wait_for_text("#devices-note", "No device has published a fix yet")

    browser.click("[href='#site']")
    (tmp_path / "plan.svg").write_text(PLAN_WITH_A_SCRIPT)
    add_floor(browser, "2", tmp_path / "plan.svg", 32)
    browser.click("#draw")
    use_tool(browser, [(0.01, 0.02), (0.5, 0.98)], "Ward 3")
    use_tool(browser, [(0.5, 0.02), (0.99, 0.02), (0.99, 0.98), (0.5, 0.98)], MARKUP)
    save_site(browser)
    (floor,) = load_site(state_directory / "site.toml").floors
    assert floor.plan.width_m == pytest.approx(32, rel=0.01)
    assert [room.area_m2 for room in floor.rooms] == pytest.approx([241, 241], rel=0.03)
    assert browser.driver.title == "fedloc console"
    assert not browser.find_all("img")
    assert browser.fits_viewport()

    browser.run_cdp_command(
        "Browser.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path)
    )
    browser.click("[href='#fleet']")
    browser.click("#enrol-publish")
    browser.type("#enrol-name", "cart-4\n")
    wait_until((tmp_path / "cart-4.fedloc").exists)
    assert browser.get_console_errors() == []
    run_cli("edge-client", "join", tmp_path / "cart-4.fedloc", "--state", device_directory)

    def get_scans_at(x, y):
        return list(dense_survey.take(np.argsort(np.hypot(*(dense_survey.xy - (x, y)).T))[:12]))

    dense_survey = synthetic_site.generate_survey(np.random.default_rng(0), 3000, levels=[(0, 0)])
    radio = FakeRadio(tmp_path / "radio", get_scans_at(4, 8))
    processes.start(
        "edge-client",
        "run",
        "--state",
        device_directory,
        "--page",
        page_port,
        *radio.arguments,
        env=radio.env,
    )
    wait_until(lambda: is_listening(page_port))
    browser.open(f"http://127.0.0.1:{page_port}/", PHONE)
    browser.wait_for_text("#map", "Ward 3")
    browser.select_option("#count", "10 scans")
    for point_count, x in enumerate((4, 28), 1):
        radio.set_scans(get_scans_at(x, 8))
        time.sleep(0.75)
        browser.tap("#map", x / 32, 0.5)
        browser.click("#survey")
        wait_until(
            lambda count=10 * point_count: len(DeviceStore(device_directory).load()) == count
        )
        browser.wait_for_text("#survey", "Survey here")
    assert browser.driver.title == "fedloc survey"

    browser.open(link, PHONE)
    for x, room in ((28, MARKUP), (4, "Ward 3")):
        radio.set_scans(get_scans_at(x, 8))
        browser.wait_for_text("#devices", f"{room}, Floor 2", 180)
    (fix,) = run_json("coordinator", "where", "Cart 4", "--state", state_directory)
    assert (fix["device"], fix["room"], fix["floor"]) == ("cart-4", "Ward 3", 2)
    assert browser.find_all("#live-map .radius")
    assert not browser.find_all("img")
    assert browser.fits_viewport()
    assert browser.get_console_errors() == []


def test_laptop_workflow_locates_mall_shop(browser, processes, broker, tmp_path):
    mall = get_shared_path("data/mall")
    state_directory = tmp_path / "c"
    train, test = (read_survey(mall / f"{name}.jsonl.gz") for name in ("train", "test"))
    test = test.take(test.floor == "F2")
    walk = max(
        (test.take(test.device == name) for name in sorted(set(test.device))),
        key=lambda walk: np.ptp(walk.xy[:, 0]),
    )
    nearby_mask = np.hypot(*(train.xy - walk.xy.mean(axis=0)).T) < 50
    write_model(tmp_path / "m.tflite", train_small_model(train.take(nearby_mask), steps=200))
    write_survey(tmp_path / "walk.jsonl", walk.without_labels())
    processes.start(
        *("coordinator", "serve", tmp_path / "m.tflite", "--state", state_directory),
        *("--broker", broker, "--console", 0),
    )
    browser.open(get_console_link(state_directory) + "#site", LAPTOP)
    expected_floors = load_site(mall / "site.toml").floors
    for floor in expected_floors:
        add_floor(browser, floor.floor, mall / f"plans/{floor.floor}.png", floor.plan.width_m)
    browser.select_option("#edit-level", "Floor F2")
    width_px, height_px = struct.unpack(">II", (mall / "plans/F2.png").read_bytes()[16:24])
    size_m = expected_floors[2].plan.width_m * np.array([1, height_px / width_px])
    low = (walk.xy.min(axis=0) - 20) / size_m
    high = (walk.xy.max(axis=0) + 20) / size_m
    middle = (low[0] + high[0]) / 2
    low = low.clip(0.01)
    high = high.clip(max=0.99)
    browser.click("#draw")
    use_tool(browser, [low, (middle, high[1])], "Shoes")
    use_tool(browser, [(middle, low[1]), high], "Books")
    save_site(browser)
    drawn_site = load_site(state_directory / "site.toml")
    for actual, expected in zip(drawn_site.floors, expected_floors, strict=True):
        assert actual.floor == expected.floor
        assert actual.plan.image == expected.plan.image
        assert actual.plan.width_m == pytest.approx(expected.plan.width_m, rel=0.005)

    browser.click("[href='#map']")
    processes.start(
        *("edge-client", "run", "--state", tmp_path / "pi", "--broker", broker, "--id", "cart"),
        *("--from", tmp_path / "walk.jsonl", "--interval", 0.1, "--publish-fixes"),
    )
    is_eastbound = walk.xy[0, 0] < walk.xy[-1, 0]
    first_room, last_room = ("Shoes", "Books") if is_eastbound else ("Books", "Shoes")
    browser.wait_for_text("#devices", f"{last_room}, Floor F2")
    browser.click("#devices button")
    wait_until(lambda: browser.get_selected("#level") == "Floor F2")
    wait_until(lambda: browser.find_all("#live-map .fix"))
    rooms = [
        fix["room"]
        for fix in run_json("coordinator", "history", "cart", "--state", state_directory)
    ]
    assert rooms.index(first_room) < rooms.index(last_room)
    assert load_stored_site(tmp_path / "pi/site.json").floors == drawn_site.floors
    assert browser.get_console_errors() == []


def test_operator_workflow(browser, processes, broker, files, tmp_path):
    state_directory = tmp_path / "c"
    run_cli("edge-client", "survey", "import", files / "pi-0.csv")
    device = processes.start("edge-client", "run", "--no-scan", "--broker", broker, "--id", "pi")
    serve_command = (
        "coordinator",
        "serve",
        files / "model.tflite",
        "--state",
        state_directory,
        "--broker",
        broker,
    )
    run_cli(*serve_command, "--rounds", 2)
    device.kill()
    lab_fix = Fix("ok", "A", 0, 4.0, 4.0, "Lab", 3.0)
    now_s = time.time()
    FixHistory(state_directory).add(
        [
            FixRecord("cart-4", now_s - 7200, lab_fix),
            FixRecord("cart-4", now_s - 600, Fix("ok", "B", 1, 70.0, 8.0, "Store", 3.0)),
            FixRecord("pump", now_s - 300, lab_fix),
            FixRecord("pump", now_s - 5, Fix("unknown", reason="it is outside")),
        ]
    )
    service = processes.start(*serve_command, "--console", 0)
    link = get_console_link(state_directory)
    browser.open(link, LAPTOP)
    browser.wait_for_text("#devices", "last known: Lab")
    browser.type("#search", "Cart 4\n")
    browser.wait_for_text("#chosen", "Store, Building B, Floor 1 · 10 min ago")
    assert browser.get_selected("#level") == "Building B, Floor 1"
    assert browser.find_all("#live-map .fix.off")
    browser["#time"].send_keys("\ue011")  # Home, which is an hour ago
    browser.wait_for_text("#chosen", "Lab, Building A, Floor 0")
    assert browser.get_selected("#level") == "Building A, Floor 0"
    browser.click("#live")
    browser.click("#show-coverage")
    wait_until(lambda: browser.find_all("#live-map .area.surveyed"))
    browser.click("#erase")
    browser.accept_dialog()
    browser.wait_for_text("#devices-note", "No device matches")
    assert FixHistory(state_directory).list_device_ids() == ["pump"]

    FixHistory(state_directory).add(
        [FixRecord(f"tag-{index}", now_s, lab_fix._replace(x=index / 5)) for index in range(150)]
    )
    browser.select_option("#level", "Building A, Floor 0")
    browser.type("#search", "tag")
    browser.wait_for_text("#devices-note", "And 50 others")
    assert browser.find_all("#live-map .crowd")
    assert browser.get_console_errors() == []

    browser.click("[href='#fleet']")
    browser.wait_for_text("#fleet-table", " of ")
    browser.click("[href='#rounds']")
    browser.wait_for_text("#rounds-table", "1 of 1")
    browser.select_option("#versions", "Version 1")
    browser.click("#rollback")
    browser.accept_dialog()
    browser.wait_for_text("#model", "which is version 1 again")
    browser.click("#relearn")
    browser.accept_dialog()
    wait_until(lambda: service.output.count("Back at version") == 2)

    browser.click("[href='#site']")
    browser.type("#edit-name", "Mine")
    (state_directory / "site.toml").write_text('name = "Theirs"')
    browser.click("#save")
    browser.wait_for_text("#message", "Someone has changed the site")
    browser.wait_for_text("#site-name", "Theirs")
    browser.click("#discard")
    site_text = (
        "[[floors]]\nfloor = 0\nrooms = [{ name = 'Lab', polygon = [[0, 0], [9, 0], [9, 5]] }]"
    )
    (state_directory / "site.toml").write_text(site_text)
    browser.wait_for_text("#edit-map", "Lab")
    (tmp_path / "plan.svg").write_text(PLAN_WITH_A_SCRIPT)
    browser["#plan"].send_keys(str(tmp_path / "plan.svg"))
    browser.click("#tool-cancel")
    browser.click("#save")
    browser.wait_for_text("#message", "Set the scale of Floor 0 first")
    browser.click("#scale")
    use_tool(browser, [(0.1, 0.5), (0.6, 0.5)], "16 m")
    browser.click("#align")
    use_tool(browser, [(0.5, 0.5)], "10, 5")
    save_site(browser)
    (floor,) = load_site(state_directory / "site.toml").floors
    assert floor.plan.origin == pytest.approx((-6, -3), abs=0.2)
    assert floor.rooms[0].polygon == ((0, 0), (9, 0), (9, 5))
    (state_directory / "site.toml").write_text("name = ")
    browser.wait_for_text("#site-trouble", "not TOML")

    browser.open(get_console_link(state_directory, "--read-only"), LAPTOP)
    browser.wait_for_text("#summary", "read-only")
    browser.wait_for_text("#devices", "pump")
    assert not any(control.is_displayed() for control in browser.find_all(".changes"))
    assert link != get_console_link(state_directory, "--reset")
    browser.wait_for_text("#message", "This link is no longer valid")
    service.kill()
    browser.wait_for_text("#message", "There is no answer")
