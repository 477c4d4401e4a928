"""A walk on the survey page, with dropped requests, reloads and restarts."""

import sys
import time

import numpy as np
import pytest

from browser import send_request
from support import wait_until

# Fractions of the plan, which is 32 m by 16 m.
START = (0.125, 0.25)
CORNER = (0.75, 0.25)
END = (0.75, 0.875)
WRONG_POINT = (0.25, 0.875)

RUN_AFTER_REBOOT = """
import pathlib, runpy, time
from fedloc_edge.surveying import clock
read_monotonic = time.monotonic
time.monotonic = lambda: read_monotonic() + 100_000
clock._BOOT_ID_PATH = pathlib.Path("missing-boot-id")
runpy.run_module("fedloc_edge", run_name="__main__")
"""
DROP_TWO_RESPONSES = """
const sendRequest = window.fetch;
window.droppedCount = 0;
window.fetch = async (url, options) => {
  const response = await sendRequest(url, options);
  if (url.endsWith("waypoint") && window.droppedCount < 2) {
    window.droppedCount += 1;
    throw new TypeError("The response was dropped.");
  }
  return response;
};
"""
SET_HIDDEN = """
Object.defineProperty(document, "hidden", { value: arguments[0], configurable: true });
document.dispatchEvent(new Event("visibilitychange"));
"""


@pytest.fixture(autouse=True)
def _start_walk(phone, device):
    device.start(has_model=False)
    phone.click("#walk")
    phone.tap("#map", *START)
    wait_for_scans(device)


def get_recording(device):
    return send_request(device.port, "/api/live").json["recording"]


def wait_for_scans(device, scan_count=4):
    """Wait until the walk has `scan_count` more scans, and return its total."""
    expected_count = wait_until(lambda: get_recording(device))["taken"] + scan_count
    wait_until(lambda: get_recording(device)["taken"] >= expected_count)
    return expected_count


def finish_at_end(phone, device):
    """Tap the end, press Finish, and return the stored positions."""
    wait_for_scans(device)
    phone.tap("#map", *END)
    phone.click("#survey")
    # On a busy machine the tap can be too long before Finish to count as the end tap.
    wait_until(lambda: "has ended" in phone.get_text("#notice") or phone["#discard"].is_displayed())
    if phone["#discard"].is_displayed():
        discard_pending_scans(phone)
    return device.store.load().xy


def discard_pending_scans(phone):
    time.sleep(0.75)  # the page ignores a press that follows Finish at once
    phone.click("#discard")
    phone.wait_for_text("#notice", "has ended")


def assert_follows_corner(xy):
    x, y = xy.T
    is_on_first_leg = abs(y - 4) < 0.3
    is_on_second_leg = abs(x - 24) < 0.3
    assert (is_on_first_leg | is_on_second_leg).all()
    assert (np.diff(x + y) >= 0).all()
    assert (~is_on_second_leg).sum() >= 2
    assert (~is_on_first_leg).sum() >= 2


def test_offline_tap_survives_reload(phone, device):
    phone.block_requests("*/api/waypoint")
    phone.tap("#map", *CORNER)
    first_leg_count = get_recording(device)["taken"]
    phone.wait_for_text("#spot", "keeps 1 tap")
    phone.driver.refresh()
    phone.wait_for_text("#spot", "keeps 1 tap")
    wait_for_scans(device)
    phone.block_requests()
    xy = finish_at_end(phone, device)
    assert_follows_corner(xy)
    assert (xy[:, 0] < 23.7).sum() <= first_leg_count + 1  # one scan may have been in progress


def test_repeated_tap_is_applied_once(phone, device):
    phone.execute_script(DROP_TWO_RESPONSES)
    phone.tap("#map", *CORNER)
    wait_until(lambda: phone.execute_script("return droppedCount") == 2)
    wait_until(lambda: phone.execute_script("return localStorage.walkActions") == "[]")
    assert len(get_recording(device)["waypoints"]) == 2


@pytest.mark.parametrize("is_reboot", [False, True], ids=["restart", "reboot"])
def test_walk_survives(phone, device, is_reboot):
    first_leg_count = wait_for_scans(device, 7)
    device.process.kill()
    phone.tap("#map", *CORNER)
    if is_reboot:
        arguments = device.process.arguments
        page_arguments = arguments[arguments.index("page") :]
        device.process.arguments = [sys.executable, "-c", RUN_AFTER_REBOOT, *page_arguments]
    device.process.start()
    phone.wait_for_text("#notice", "The device restarted")
    xy = finish_at_end(phone, device)
    assert_follows_corner(xy)
    assert (abs(xy[:, 1] - 4) < 0.3).sum() >= first_leg_count


def test_tap_time_ignores_phone_clock(phone, device):
    """performance.now() stops while the phone is suspended, and the wall clock may jump."""
    phone.block_requests("*/api/*")
    phone.wait_for_text("#message", "There is no answer")
    phone.execute_script(SET_HIDDEN, True)
    phone.execute_script("window.suspendedMs = performance.now()")
    wait_for_scans(device, 10)
    phone.execute_script(
        "const readNow = performance.now.bind(performance), lostMs = readNow() - suspendedMs;"
        "performance.now = () => readNow() - lostMs;" + SET_HIDDEN,
        False,
    )
    phone.execute_script("const readNow = Date.now; Date.now = () => readNow() + 3600e3")
    earliest_s = send_request(device.port, "/api/live").json["clock"]["time_s"]
    phone.tap("#map", *CORNER)
    latest_s = send_request(device.port, "/api/live").json["clock"]["time_s"]
    wait_for_scans(device, 10)
    phone.block_requests()
    wait_until(lambda: len(get_recording(device)["waypoints"]) == 2)
    _, corner = get_recording(device)["waypoints"]
    assert earliest_s - 0.5 <= corner["time_s"] <= latest_s + 0.5


def test_finish_asks_for_end_tap(phone, device):
    scan_count = get_recording(device)["taken"]
    wait_for_scans(device)
    phone.click("#survey")
    phone.wait_for_text("#spot", "Tap the map where you were")
    phone.driver.refresh()
    phone.wait_for_text("#discard", "Discard")
    phone.tap("#map", *CORNER)
    phone.wait_for_text("#notice", "has ended")
    assert len(device.store.load()) >= scan_count


def test_discarding_every_scan_leaves_no_survey(phone, device):
    phone.click("#survey")
    discard_pending_scans(phone)
    assert device.store.list_surveys() == []


def test_wrong_taps_are_corrected(phone, device):
    phone.tap("#map", *WRONG_POINT)
    wait_until(lambda: len(device.store.load()))
    phone.click("#undo")
    wait_until(lambda: not len(device.store.load()))
    phone.tap("#map", *WRONG_POINT)
    phone.click("#move")
    phone.tap("#map", *CORNER)
    assert_follows_corner(finish_at_end(phone, device))
    assert phone.get_console_errors() == []
