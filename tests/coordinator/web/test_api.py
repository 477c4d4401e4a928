"""The path of a fix from the broker to the commands and the API, and access control."""

import base64
import csv
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import partial
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from browser import LAPTOP, launch_chromium, send_request
from fedloc.federation.topics import Topics
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.message import Publish
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.storage.service_status import ServiceStatus
from support import Processes, run_cli, run_failing, run_json, subscribe_to, wait_until

FIX = {"status": "ok", "building": "A", "floor": 0, "x": 1.5, "y": 2, "radius_m": 3, "room": "Lab"}
PATHS = "/ /console.js /shared/map.js /metrics /api/where /api/status /api/site /api/coverage"
WRITE_ROUTES = [
    ("DELETE", "/api/history/wall"),
    ("PUT", "/api/site"),
    *(("POST", f"/api/{name}") for name in ("rollback", "relearn", "enrol")),
]


FORMULA_ROOM = '=1+1, "Secret" ward'


@dataclass(frozen=True)
class Console:
    state_directory: Path
    token: str
    read_only_token: str
    request_anonymously: Callable
    request: Callable
    """Sends a request with `token`."""
    publish_fix: Callable
    link: str

    @property
    def state_option(self):
        return "--state", self.state_directory


@pytest.fixture(scope="module")
def console(tmp_path_factory, files, model):
    """A running console that has one fix, from the device "wall"."""
    state_directory = tmp_path_factory.mktemp("console") / "c"
    state_option = ("--state", state_directory)
    broker = Broker("127.0.0.1", find_free_port(), tls=False)
    with Processes(state_directory.parent) as processes:
        processes.start_mosquitto(broker.port)
        serve_command = ("coordinator", "serve", files / "model.tflite", *state_option)
        service = processes.start(*serve_command, "--broker", broker, "--console", 0)
        host, port = wait_until(lambda: ServiceStatus.load(state_directory).console).split(":")
        console_command = ("coordinator", "console", *state_option)
        (access,) = run_json(*console_command)
        token = access["token"]
        link = access["link"]
        read_only_token = run_json(*console_command, "--read-only")[0]["token"]
        assert host == "127.0.0.1"
        assert token not in service.output
        request_anonymously = partial(send_request, int(port))
        request = partial(request_anonymously, Authorization=f"Bearer {token}")
        with subscribe_to(broker) as connection:

            def publish_fix(device_id, fix):
                topic = Topics(model.metadata.site_id).get_device_topic(device_id, "fix")
                payload = fix if isinstance(fix, bytes) else json.dumps(fix).encode()
                connection.publish(Publish(topic, payload))

            def poll_recorder():
                publish_fix("wall", FIX)
                return request("/api/where/wall").status == 200

            wait_until(poll_recorder)
            yield Console(
                state_directory,
                token,
                read_only_token,
                request_anonymously,
                request,
                publish_fix,
                link,
            )


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def cart(console):
    """Publishes two fixes of "cart-4", an hour apart, and erases them afterwards."""
    console.publish_fix("cart-4", FIX | {"room": FORMULA_ROOM, "age_s": 3600, "timestamp": 5})
    console.publish_fix("cart-4", FIX)
    wait_until(lambda: '"Lab"' in console.request("/api/where/cart-4").text)
    yield
    console.request("/api/history/cart-4", method="DELETE")


@pytest.mark.parametrize("path", PATHS.split())
def test_route_requires_token(console, path):
    assert console.request_anonymously(path).status == 403
    assert console.request_anonymously(f"{path}?token=wrong").status == 403
    assert console.request_anonymously(f"{path}?token={console.read_only_token}").status == 200


def test_token_link_sets_cookie(console):
    cookie = console.request_anonymously(f"/?token={console.token}").headers["Set-Cookie"]
    assert all(attribute in cookie for attribute in ("HttpOnly", "SameSite=Strict", "Max-Age"))
    assert console.request_anonymously("/api/status", Cookie=cookie.split(";")[0]).json[
        "may_change"
    ]


@pytest.mark.parametrize("name", ["console-token", "console-read-only-token", "fixes.db"])
def test_secret_file_is_owner_only(console, name):
    assert (console.state_directory / name).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("method", "path"), WRITE_ROUTES)
def test_write_requires_full_token_and_same_origin(console, method, path):
    for response in (
        console.request_anonymously(path, {}, method),
        console.request_anonymously(
            path, {}, method, Authorization=f"Bearer {console.read_only_token}"
        ),
        console.request(path, {}, method, Origin="http://127.0.0.1:1"),
        console.request(path, {}, method, Origin="null"),
        console.request(path, {}, method, Sec_Fetch_Site="same-site"),
        console.request("/api/where", Sec_Fetch_Site="cross-site"),
    ):
        assert response.status == 403
        assert "Access-Control-Allow-Origin" not in response.headers
    assert console.request("/api/where/wall").json["fixes"]


def test_invalid_fixes_are_ignored(console):
    for payload in (b"\xff", b"[]", b"[" * 3000, FIX | {"x": 1e30}, FIX | {"y": None}):
        console.publish_fix("invalid", payload)
    console.publish_fix("invalid-then-valid", FIX)
    wait_until(lambda: console.request("/api/where/invalid-then-valid").status == 200)
    assert console.request("/api/where/invalid").status == 404


def test_where_returns_latest_fix(console, cart):
    (fix,) = run_json("coordinator", "where", "Cart 4", *console.state_option)
    assert fix.items() >= FIX.items()
    assert fix["timestamp"] == pytest.approx(time.time(), abs=120)
    assert console.request("/api/where/cart-4").json["fixes"] == [fix]
    assert "Lab, building A" in run_cli("coordinator", "where", *console.state_option).stdout


def test_where_at_returns_earlier_fix(console, cart):
    (fix,) = run_json("coordinator", "where", "--at", "30 min ago", *console.state_option)
    assert fix["room"] == FORMULA_ROOM
    assert console.request("/api/where?at=30m").json["fixes"] == [fix]


def test_where_unknown_device_names_remedy(console):
    assert "--publish-fixes" in run_failing("coordinator", "where", "cart-5", *console.state_option)


def test_history_filters_by_time(console, cart):
    (earlier_fix,) = console.request("/api/where?at=30m").json["fixes"]
    (latest_fix,) = console.request("/api/where/cart-4").json["fixes"]
    assert console.request("/api/history/cart-4").json["fixes"] == [earlier_fix, latest_fix]
    assert console.request("/api/history/cart-4?from=1m").json["fixes"] == [latest_fix]
    assert console.request("/api/history/cart-4?to=2h").json["fixes"] == []
    assert console.request("/api/history/cart-4?to=soon").status == 400


def test_history_has_gap_between_distant_fixes(console, cart):
    body = console.request("/api/history/cart-4").json
    earlier_s, later_s = (fix["timestamp"] for fix in body["fixes"])
    assert body["gaps"][0] == {"from": earlier_s, "to": later_s}


def test_unescaped_offset_is_a_zone(console, cart):
    half_hour_ago = datetime.now(timezone(timedelta(hours=2))) - timedelta(minutes=30)
    (fix,) = console.request(f"/api/where/cart-4?at={half_hour_ago.isoformat()}").json["fixes"]
    assert fix["room"] == FORMULA_ROOM


@pytest.mark.parametrize(
    ("method", "path"),
    [
        *(("GET", f"{path}?since=1h") for path in PATHS.split()[3:]),
        *((method, f"{path}?to=1h") for method, path in WRITE_ROUTES),
        ("GET", "/api/history/wall?at=1h"),
        ("GET", "/api/gaps/wall?format=csv"),
    ],
)
def test_unknown_parameter_is_rejected(console, method, path):
    response = console.request(path, None if method == "GET" else {}, method)
    assert response.status == 400
    assert "is unknown" in response.text


@pytest.mark.parametrize("query", ["format=xml", "from=1h&from=2h", "from=1h&to=2h"])
def test_invalid_history_query_is_rejected(console, query):
    assert console.request(f"/api/history/wall?{query}").status == 400


def test_erase_rejects_loose_id(console):
    assert console.request("/api/history/Wall", method="DELETE").status == 404
    assert console.request("/api/where/Wall").json["fixes"]


def test_slider_marks_gap(console, cart, browser):
    browser.open(console.link, LAPTOP)
    browser.wait_for_text("#devices", "cart-4")
    browser.type("#search", "cart-4\n")
    wait_until(lambda: browser["#gaps"].get_attribute("title") == "Gaps in the history: 1")
    assert browser.get_console_errors() == []


def test_trail_breaks_at_gap(console, browser):
    for age_s in (105, 100, 5, 0):
        console.publish_fix("trolley", FIX | {"x": age_s / 10, "age_s": age_s})
    browser.open(console.link, LAPTOP)
    browser.wait_for_text("#devices", "trolley")
    browser.type("#search", "trolley\n")
    wait_until(lambda: len(browser.find_all("#live-map .trail")) == 2)
    console.request("/api/history/trolley", method="DELETE")


def test_history_csv_escapes_formulas(console, cart, tmp_path):
    run_cli("coordinator", "history", "cart-4", "-o", tmp_path / "out.csv", *console.state_option)
    text = console.request("/api/history/cart-4?format=csv").text
    assert text.encode() == (tmp_path / "out.csv").read_bytes()
    assert [row["room"] for row in csv.DictReader(text.splitlines())] == [f"'{FORMULA_ROOM}", "Lab"]


def test_metrics_give_fix_age_but_no_position(console, cart):
    text = console.request("/metrics").text
    samples = {family.name: family.samples for family in text_string_to_metric_families(text)}
    age_samples = samples["fedloc_device_fix_age_seconds"]
    ages_s = {sample.labels["device"]: sample.value for sample in age_samples}
    assert ages_s["cart-4"] < 120
    assert [sample.value for sample in samples["fedloc_alerts"]] == [0]
    assert "Lab" not in text


def test_erase_overwrites_fixes(console, cart):
    assert console.request("/api/history/cart-4", method="DELETE").json["erased"] == 2
    assert console.request("/api/where/cart-4").status == 404
    assert not any(
        b"Secret" in path.read_bytes() for path in console.state_directory.glob("fixes.db*")
    )


def put_floor(console, **floor):
    site = {"name": "", "floors": [{"floor": "0", **floor}]}
    revision = console.request("/api/site").json["edition"]
    return console.request("/api/site", {"site": site, "edition": revision}, "PUT")


def build_html_plan(content):
    return {"image": f"data:text/html;base64,{base64.b64encode(content).decode()}", "width_m": 9}


@pytest.mark.parametrize(
    ("floor", "expected_reason"),
    [
        ({"plan": build_html_plan(b"<script></script>")}, "not a PNG"),
        ({"plan": {"image": "console-token", "width_m": 9}}, "not a PNG"),
        ({"rooms": [{"name": "", "polygon": []}]}, "needs a name"),
    ],
)
def test_invalid_floor_is_not_saved(console, floor, expected_reason):
    response = put_floor(console, **floor)
    assert response.status == 400
    assert expected_reason in response.text
    assert not (console.state_directory / "site.toml").exists()


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_reason"),
    [
        ("PUT", "/api/site", {}, "site is missing"),
        ("POST", "/api/rollback", {"version": 77}, "no such earlier model"),
        ("POST", "/api/enrol", {"name": "pi"}, "coordinator init"),
    ],
)
def test_bad_request_gives_reason(console, method, path, body, expected_reason):
    response = console.request(path, body, method)
    assert response.status == 400
    assert expected_reason in response.text


def test_plan_is_never_served_as_page(console):
    plan = build_html_plan(b"<svg><script>alert(1)</script></svg>")
    assert put_floor(console, plan=plan).status == 200
    (floor,) = console.request("/api/site").json["site"]["floors"]
    (console.state_directory / "site.toml").unlink()  # other tests share the console
    assert floor["plan"]["image"].startswith("data:image/svg+xml;")
    (path,) = (console.state_directory / "plans").iterdir()
    assert console.request(f"/plans/{path.name}").status == 404
    assert "default-src 'self'" in console.request("/").headers["Content-Security-Policy"]
