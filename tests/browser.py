"""Helpers for web tests: HTTP requests, and headless Chromium emulating a phone or a laptop."""

import http.client
import json
import os
import shutil
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pytest

from support import wait_until

# Viewport (width, height) in CSS pixels.
PHONE = (390, 760)
LAPTOP = (1366, 768)
ELEMENT_TIMEOUT_S = 30
MARKUP = "<img src=x onerror=alert(1)>"
_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking "
    "disable-component-update disable-sync no-proxy-server"
)


class Reply(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage

    @property
    def json(self):
        assert self.status == 200, self.text
        return json.loads(self.text)


def send_request(port, path, body=None, method=None, **headers):
    """Send `body` as JSON to a loopback `port`. Underscores in header names become hyphens."""
    headers = {"Content_Type": "application/json", **headers}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(
        method or ("GET" if body is None else "POST"),
        path,
        None if body is None else json.dumps(body),
        {key.replace("_", "-"): value for key, value in headers.items()},
    )
    with connection.getresponse() as reply:
        return Reply(reply.status, reply.read().decode(), reply.headers)


@contextmanager
def launch_chromium(*flags, host="127.0.0.1"):
    """Yield a `Browser` that resolves only `host`, so a page that needs the internet fails."""
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    resolver_flag = f"host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}"
    all_flags = [*_FLAGS.split(), resolver_flag, *flags]
    if os.geteuid() == 0:
        all_flags.append("no-sandbox")
    for flag in all_flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Browser(driver)


class Browser:
    def __init__(self, driver):
        self.driver = driver
        self.execute_script = driver.execute_script
        self.size = LAPTOP

    def open(self, link, size):
        self.size = size
        is_phone = size == PHONE
        self.driver.get("about:blank")
        self.get_console_errors()  # Discards the log of the previous page.
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": is_phone}
        self.run_cdp_command("Emulation.setDeviceMetricsOverride", **metrics)
        self.run_cdp_command("Emulation.setTouchEmulationEnabled", enabled=is_phone)
        self.driver.get(link)

    def run_cdp_command(self, name, **parameters):
        """Run the Chrome DevTools Protocol command `name`."""
        return self.driver.execute_cdp_cmd(name, parameters)

    def block_requests(self, *url_patterns):
        """Fail the requests that match `url_patterns`, until the next call."""
        self.run_cdp_command("Network.enable")
        self.run_cdp_command("Network.setBlockedURLs", urls=url_patterns)

    def find_all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def __getitem__(self, selector):
        return wait_until(lambda: self.find_all(selector), ELEMENT_TIMEOUT_S)[0]

    def get_text(self, selector):
        return self.execute_script(
            "return document.querySelector(arguments[0])?.innerText ?? ''", selector
        )

    def wait_for_text(self, selector, text, timeout_s=60):
        with suppress(AssertionError):
            return wait_until(lambda: text in self.get_text(selector), timeout_s)
        pytest.fail(f"{selector} lacks {text!r}. Page text:\n{self.get_text('body')}")

    def _wait_until_interactive(self, selector):
        wait_until(
            lambda: self[selector].is_displayed() and self[selector].is_enabled(), ELEMENT_TIMEOUT_S
        )

    def click(self, selector):
        self._wait_until_interactive(selector)
        self[selector].click()

    def type(self, selector, text):
        self._wait_until_interactive(selector)
        self[selector].clear()
        self[selector].send_keys(text)

    def select_option(self, selector, text):
        def find_options():
            return [option for option in self.find_all(f"{selector} option") if option.text == text]

        wait_until(find_options)[0].click()

    def get_selected(self, selector):
        return self.execute_script("return arguments[0].selectedOptions[0]?.text", self[selector])

    def accept_dialog(self):
        self.driver.switch_to.alert.accept()

    def dismiss_dialog(self):
        self.driver.switch_to.alert.dismiss()

    def get_bounding_box(self, selector):
        query = "return document.querySelector(arguments[0])?.getBoundingClientRect().toJSON()"
        return wait_until(lambda: self.execute_script(query, selector), ELEMENT_TIMEOUT_S)

    def get_plan_pixel(self, frame, right, up):
        """Return the pixel at the fractions `right` and `up` of the floor plan in `frame`."""
        self.execute_script("arguments[0].scrollIntoView({block: 'nearest'})", self[frame])
        box = self.get_bounding_box(f"{frame} image")
        return {"x": box["left"] + right * box["width"], "y": box["bottom"] - up * box["height"]}

    def touch(self, *steps):
        """Perform a touch gesture. Each of `steps` is a list of touch points."""
        for step_index, touch_points in enumerate(steps):
            event_type = "touchMove" if step_index else "touchStart"
            self.run_cdp_command(
                "Input.dispatchTouchEvent", type=event_type, touchPoints=touch_points
            )
        self.run_cdp_command("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def tap(self, frame, right, up):
        point = self.get_plan_pixel(frame, right, up)
        if self.size == PHONE:
            self.touch([point])
            return
        for event_type in ("mousePressed", "mouseReleased"):
            self.run_cdp_command(
                "Input.dispatchMouseEvent", type=event_type, button="left", clickCount=1, **point
            )

    def fits_viewport(self):
        return self.execute_script("return document.documentElement.scrollWidth") <= self.size[0]

    def get_console_errors(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]
