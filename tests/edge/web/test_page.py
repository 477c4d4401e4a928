"""The survey page in a phone-sized browser, against a real process."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from browser import MARKUP, send_request
from fedloc.surveys.files.write import write_survey
from fedloc.surveys.scan import Scan
from support import wait_until


def press_survey_button(phone):
    """The survey button, which ignores a second press that follows at once."""
    time.sleep(0.75)
    phone.click("#survey")


def read_labels(store):
    return [(scan.floor, scan.room, scan.x, scan.y) for scan in store.load()]


def test_tap_labels_only_its_own_survey(phone, device):
    device.start()
    phone.wait_for_text("#map", MARKUP)
    assert phone.find_all("#map .radius")
    assert not phone.find_all("img")
    phone.tap("#map", 0.25, 0.25)
    phone.type("#room", MARKUP)
    phone.select_option("#count", "3 scans")
    phone.click("#survey")
    phone.wait_for_text("#surveys", f"{MARKUP}, floor 0")
    wait_until(lambda: phone.get_text("#survey") == "Survey here")

    phone.select_option("#level", "Upstairs")
    phone.tap("#map", 0.75, 0.5)
    device.edit_site("= 32", "= 64")
    phone.wait_for_text("#spot", "your mark was removed")  # that tap was at the old scale
    phone.tap("#map", 0.75, 0.5)
    press_survey_button(phone)
    wait_until(lambda: len(device.store.load()) == 6 and phone.get_text("#survey") == "Survey here")
    stored_labels = read_labels(device.store)
    first, *_, last = stored_labels
    assert stored_labels == [first] * 3 + [last] * 3
    assert first[:2] == ("0", MARKUP)
    assert last[:2] == ("1", "")
    assert (*first[2:], *last[2:]) == pytest.approx((8, 4, 48, 16), abs=0.4)

    assert phone.get_selected("#level") == "Upstairs"  # though the fix says otherwise
    phone.click("#follow")
    wait_until(lambda: phone.get_selected("#level") == "Ground floor")
    assert phone.fits_viewport()
    assert phone.get_console_errors() == []


def test_pin_survives_site_edit_and_reload(phone, device):
    device.start()
    phone.tap("#map", 0.25, 0.25)
    phone.type("#room", "Lab")
    device.edit_site(MARKUP, "Renamed hall")
    phone.wait_for_text("#map", "Renamed hall")
    phone.driver.refresh()
    phone.wait_for_text("#spot", "You stand at")
    phone.click("#survey")
    (floor, room, *point), *_ = wait_until(lambda: read_labels(device.store))
    assert (floor, room) == ("0", "Lab")
    assert point == pytest.approx([8, 4], abs=0.3)


def test_lost_pin_needs_confirmation(phone, device):
    device.start()
    phone.tap("#map", 0.25, 0.25)
    phone.type("#room", "Lab")
    phone.select_option("#level", "Upstairs")
    phone.click("#survey")
    assert "without coordinates" in phone.driver.switch_to.alert.text
    phone.dismiss_dialog()
    phone.tap("#map", 0.5, 0.5)
    press_survey_button(phone)
    (floor, room, *point), *_ = wait_until(lambda: read_labels(device.store))
    assert (floor, room) == ("1", "Lab")
    assert point == pytest.approx([16, 8], abs=0.3)


def test_room_survey_continues_after_restart(phone, device):
    device.radio.fail()
    device.start(has_model=False)
    phone.type("#room", "Kitchen")
    phone.click("#survey")
    phone.wait_for_text("#survey", "0 of 5")
    device.process.kill()
    device.radio.set_scans(device.scans)
    device.process.start()
    phone.wait_for_text("#notice", "restarted after 0 of 5 scans. Press Continue")
    phone.wait_for_text("#surveys", "0 scans, cut short")
    phone.click("#resume")
    phone.wait_for_text("#survey", "Survey here")
    assert list(device.store.load().room) == ["Kitchen"] * 5


def test_survey_interruptions(phone, device):
    device.start()
    device.radio.set_scans(device.scans[:1])
    wait_until(lambda: send_request(device.port, "/api/live").json["age_s"])
    phone.select_option("#level", "Upstairs")
    phone.tap("#map", 0.5, 0.5)
    box = phone.get_bounding_box("#map")
    phone.execute_script("arguments[0].click(); arguments[0].click()", phone["#survey"])
    phone.wait_for_text("#message", "repeating an old scan")
    assert phone.get_text("#survey") == "0 of 5. Stop"
    assert phone.get_bounding_box("#map") == box
    phone.execute_script("sessionStorage.clear()")
    phone.driver.refresh()
    phone.wait_for_text("#survey", "0 of 5")
    assert phone.get_selected("#level") == "Upstairs"
    phone.click("#survey")
    phone.wait_for_text("#survey", "Survey here")
    assert not device.store.list_surveys()
    assert not device.store.compute_coverage()

    def record_one_scan(scan):
        phone.tap("#map", 0.5, 0.5)
        press_survey_button(phone)
        phone.wait_for_text("#survey", "0 of 5")
        device.radio.set_scans([scan])
        phone.wait_for_text("#surveys", ": 1 scan, recording")

    record_one_scan(device.scans[1])
    phone.click("#surveys button")
    phone.accept_dialog()
    phone.wait_for_text("#survey", "Survey here")
    assert not device.store.list_surveys()
    assert not device.store.compute_coverage()

    record_one_scan(device.scans[2])
    device.process.kill()
    phone.wait_for_text("#message", "There is no answer")
    device.radio.fail()
    device.process.start()
    phone.wait_for_text("#surveys", "1 scan, cut short")
    phone.wait_for_text("#message", "Is WiFi on?")
    assert [floor for floor, *_ in read_labels(device.store)] == ["1"]


def test_zoom_keeps_its_centre(phone, device):
    device.start()
    point = phone.get_plan_pixel("#map", 0.5, 0.5)
    width = phone.get_bounding_box("#map image")["width"]
    phone.touch(*([point, point | {"x": point["x"] + 20 * n}] for n in (1, 2, 4, 8)))
    wait_until(
        lambda: phone.get_bounding_box("#map image")["width"] == pytest.approx(8 * width, rel=0.05)
    )
    time.sleep(1.5)
    assert phone.get_plan_pixel("#map", 0.5, 0.5) == pytest.approx(point, abs=2)
    assert not phone.find_all("#map .pin")

    phone["#map svg"].send_keys("\n")
    assert "You stand at" in phone.get_text("#spot")
    phone["#map svg"].send_keys("\n")
    assert not phone.find_all("#map .pin")
    assert phone["#follow"].get_attribute("aria-pressed") == "true"


def test_offline_device_is_reported_and_retried(phone, device):
    device.start()
    device.process.popen.send_signal(signal.SIGSTOP)
    phone.wait_for_text("#message", "There is no answer")
    device.process.popen.send_signal(signal.SIGCONT)
    phone.block_requests("*/api/site")
    phone.driver.refresh()
    phone.wait_for_text("#message", "There is no answer")
    phone.block_requests()
    phone.wait_for_text("#where", "Ground floor")
    wait_until(lambda: not phone.get_text("#message"))


def test_rooms_work_without_floor_plan(phone, device, survey):
    for n in range(60):
        device.store.add_survey(f"empty {n}", "point", Scan({}, room="Lab"))
    device.start(has_model=False, has_site=False)
    wait_until(lambda: len(phone.find_all("#surveys button")) == 60)
    assert not phone["#map"].is_displayed()
    phone.select_option("#count", "10 scans")
    rooms = {"Ward " * 14 + "A": list(survey)[:3], "Ward " * 14 + "B": list(survey)[-3:]}
    for n, (room, scans) in enumerate(rooms.items(), 1):
        device.radio.set_scans(scans)
        phone.type("#room", room)
        press_survey_button(phone)
        wait_until(lambda n=n: len(device.store.load()) == 10 * n)
        phone.wait_for_text("#survey", "Survey here")
    stored_scans = device.store.load()
    assert set(stored_scans.room) == set(rooms)
    assert np.isnan(stored_scans.xy).all()
    phone.click("#train")
    phone.wait_for_text("#trained", "Trained.", 240)
    for room, scans in rooms.items():
        device.radio.set_scans(scans)
        phone.wait_for_text("#where", room)
    assert phone.fits_viewport()
    phone.click("#surveys button")
    phone.accept_dialog()
    phone.wait_for_text("#trained", "The surveys have changed")


def test_quarantine_is_listed(phone, device):
    survey_id, _ = device.store.add_survey("Lab", "point", Scan({}, room="Lab"), device.scans)
    device.store.quarantine_survey(survey_id, "it matches floor 1")
    device.start(has_model=False)
    phone.wait_for_text("#surveys", "3 scans, quarantined: it matches floor 1")


def test_replay_end_is_reported(phone, device, tmp_path, survey):
    write_survey(tmp_path / "two.csv", survey.take(np.arange(2)))
    device.start("--from", tmp_path / "two.csv", "--interval", 0.1, has_model=False)
    phone.tap("#map", 0.5, 0.5)
    phone.click("#survey")
    phone.wait_for_text("#message", "The replayed file has ended")
    phone.wait_for_text("#surveys", "2 scans, cut short")


def test_invalid_requests_change_nothing(device):
    device.store.add_survey("retained", "point", Scan({}, room="Lab"))
    device.start()
    request = {"x": 1, "y": 2, "building": "A", "floor": 0, "count": 3}
    for path, body, headers, status in [
        ("live", None, {"Host": "other.invalid"}, 403),
        ("remove", {"id": 1}, {"Origin": "http://other.invalid"}, 403),
        ("remove", {"id": 1}, {"Content_Type": "text/plain"}, 415),
        ("remove", [], {}, 400),
        ("survey", request | {"count": 10**6}, {}, 400),
        ("survey", request | {"floor": None}, {}, 400),
        ("survey", request | {"room": "x" * 1000}, {}, 400),
        ("survey", request | {"plan_revision": 1}, {}, 409),
        ("waypoint", {"room": "Lab"}, {}, 400),
        ("waypoint", request | {"plan_revision": 1}, {}, 409),
        ("waypoint", request | {"timestamp": {"clock_id": "", "time_s": 1e300}}, {}, 400),
        ("waypoint", request | {"id": "x" * 100}, {}, 400),
        ("undo", {}, {}, 400),
    ]:
        assert send_request(device.port, f"/api/{path}", body, **headers).status == status, (
            path,
            body,
        )
    assert [info.name for info in device.store.list_surveys()] == ["retained"]


def test_pages_in_network_namespace(tmp_path):
    """Runs the tests that need an address other than 127.0.0.1, where nothing else can reach it."""
    pytest.importorskip("selenium")
    unshare = ["unshare", "--net"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    if not shutil.which("ip") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace here")
    inner = os.path.join(os.path.dirname(__file__), "beyond_loopback.py")
    script = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"'
    tests = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}/inner", inner]
    result = subprocess.run(
        [*unshare, "sh", "-c", script, "sh", *tests], capture_output=True, text=True, timeout=600
    )
    if "1 skipped" in result.stdout:
        pytest.skip("chromium and chromedriver are not installed")
    assert result.returncode == 0, result.stdout + result.stderr
