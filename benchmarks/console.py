"""The console under load: 1,000 devices that publish every 5 s, into a store of ten million fixes.

The coordinator, Mosquitto, Chromium and three training devices are real processes. One connection
sends the fixes and heartbeats of the 1,000 devices. A run needs 1 GB of disk and five minutes.
"""

import http.client
import json
import math
import os
import shutil
import socket
import sqlite3
import ssl
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from common import (
    print_table,
    run_parts,
)

# isort: split
from browser import LAPTOP, Browser, launch_chromium, send_request
from fedloc.federation.topics import Topics
from fedloc.federation.uplink import Hello
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.connection import MqttConnection
from fedloc.mqtt.message import Publish
from fedloc.storage.serialization import to_json
from fedloc.surveys.scan import Scan
from fedloc.web.certificate import ensure_certificate
from fedloc.web.server import Address, serve_in_background
from fedloc_coordinator.demo.synthetic import SyntheticSite
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.storage.service_status import ServiceStatus
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.history import FixHistory
from fedloc_coordinator.web.app import create_console_app
from fedloc_coordinator.web.credentials import ConsoleCredentials
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_export.model_file import write_model
from releases import extract_archive
from support import Processes, run_json, subscribe_to, train_small_model, wait_until

DEVICE_COUNT = 1000
DEVICE_NAMES = [f"cart-{number}" for number in range(1, DEVICE_COUNT + 1)]
FIX_INTERVAL_S = 5
HEARTBEAT_INTERVAL_S = 60
FIXES_PER_HOUR = 3600 // FIX_INTERVAL_S
STORED_FIX_COUNT = 10**7
IDLE_CONNECTION_COUNT = 100
PHASE_S = 20
MAX_PUBLISHING_S = 600
ENDLESS_CONFIG = "[federation]\nmax_rounds = 100000\npatience_rounds = 100000\nsafeguards = false\n"
# By title: whether fixes are published, and whether the console is open.
LOAD_PHASES = {
    "no fixes": (False, False),
    "1,000 devices": (True, False),
    "1,000 devices, and a browser": (True, True),
}
_INSERT_HOUR_SQL = """
WITH RECURSIVE step(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM step WHERE n < 719)
INSERT INTO fixes SELECT id, :start_ms + 5000 * n, 'A', 0, abs(random() % 48000) / 1e3,
    abs(random() % 24000) / 1e3, 'A0.07', 4.123, NULL, 61, NULL, NULL
FROM devices CROSS JOIN step WHERE id <= :device_count
"""


def populate_history(state_directory):
    """Store about `STORED_FIX_COUNT` fixes in format 1. The first device gets 29 days of them.

    Inserting an hour at a time interleaves the devices in the file, as in normal use.
    """
    CoordinatorStore(state_directory, create=True)
    release_directory = extract_archive(2, state_directory.parent)
    shutil.copy(release_directory / "fleet" / "fixes.db", state_directory)
    now_ms = round(1000 * time.time())
    full_fleet_hours = math.ceil(STORED_FIX_COUNT / (FIXES_PER_HOUR * DEVICE_COUNT))
    with closing(sqlite3.connect(state_directory / "fixes.db")) as database, database:
        database.executescript("DELETE FROM fixes; DELETE FROM devices")
        database.executemany(
            "INSERT INTO devices (name) VALUES (?)", [(name,) for name in DEVICE_NAMES]
        )
        for hours_ago in range(29 * 24, 0, -1):
            device_count = DEVICE_COUNT if hours_ago <= full_fleet_hours else 1
            start_ms = now_ms - 3_600_000 * hours_ago
            database.execute(_INSERT_HOUR_SQL, {"start_ms": start_ms, "device_count": device_count})


def measure_migration(state_directory):
    """Migrate the history. Return the table row."""
    path = state_directory / "fixes.db"
    with closing(sqlite3.connect(path)) as database:
        database.execute("SELECT 1 FROM devices").fetchall()  # keeps the WAL, to be measured
        started_s = time.monotonic()
        FixHistory(state_directory)
        duration_s = time.monotonic() - started_s
        wal_bytes = path.with_name("fixes.db-wal").stat().st_size
    return "Migration from format 1", f"{duration_s:.1f} s, {wal_bytes / 1000:,.0f} kB written"


def count_fixes(state_directory, since_s=0):
    with closing(sqlite3.connect(state_directory / "fixes.db")) as database:
        query = "SELECT count(*) FROM devices CROSS JOIN fixes ON device = id WHERE time_ms >= ?"
        return database.execute(query, (1000 * since_s,)).fetchone()[0]


class FixPublisher:
    """Publishes the fixes and heartbeats of all `DEVICE_NAMES` on one connection."""

    def __init__(self, connection: MqttConnection, site_id):
        self._connection = connection
        self._topics = Topics(site_id)
        self._rng = np.random.default_rng(0)
        self.fix_count = 0

    def publish_hello(self, name):
        payload = Hello(bytes(8), bytes(8), bytes(8), 0, 0, -60).pack()
        self._connection.publish(Publish(self._topics.get_device_topic(name, "hello"), payload))

    def publish_fix(self, name, room="A0.07"):
        x, y = (self._rng.random(2) * (48, 24)).round(3).tolist()
        fix = {"status": "ok", "building": "A", "floor": 0, "x": x, "y": y, "room": room}
        payload = to_json(fix | {"radius_m": 4.0, "model_version": 1, "age_s": 0.0})
        self._connection.publish(
            Publish(self._topics.get_device_topic(name, "fix"), payload), qos=0
        )
        self.fix_count += 1

    @contextmanager
    def publish_in_background(self):
        stop_event = threading.Event()
        thread = threading.Thread(target=self._publish_until, args=(stop_event,))
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def _publish_until(self, stop_event):
        fixes_per_heartbeat = HEARTBEAT_INTERVAL_S // FIX_INTERVAL_S
        started_s = time.monotonic()
        for fix_index in range(MAX_PUBLISHING_S * DEVICE_COUNT // FIX_INTERVAL_S):
            due_s = started_s + fix_index * FIX_INTERVAL_S / DEVICE_COUNT
            if stop_event.wait(due_s - time.monotonic()):
                return
            self.publish_fix(DEVICE_NAMES[fix_index % DEVICE_COUNT])
            if fix_index % fixes_per_heartbeat == 0:
                self.publish_hello(DEVICE_NAMES[fix_index // fixes_per_heartbeat % DEVICE_COUNT])


def read_cpu_time_s(process):
    user_and_system_ticks = Path(f"/proc/{process.popen.pid}/stat").read_text().split()[13:15]
    return sum(map(int, user_and_system_ticks)) / os.sysconf("SC_CLK_TCK")


def measure_cpu_fraction(process):
    """Return the fraction of one core that `process` uses during the next `PHASE_S`."""
    initial_s = read_cpu_time_s(process)
    time.sleep(PHASE_S)
    return (read_cpu_time_s(process) - initial_s) / PHASE_S


def format_durations(durations_s):
    return (
        f"median {1000 * np.median(durations_s):,.0f} ms, worst {1000 * max(durations_s):,.0f} ms"
    )


def measure_display_latency_s(publisher: FixPublisher, browser: Browser, probe_id):
    """Return the time from publishing a fix until the console shows it."""
    room = f"probe {probe_id}."
    started_s = time.monotonic()
    publisher.publish_fix("a-probe", room)
    browser.wait_for_text("#devices li", room)
    return time.monotonic() - started_s


def measure_history_queries(port, token):
    """Query 20 days of the first device's history, one at a time. Return the table row."""
    durations_s = []
    replies = []
    for days_ago in range(1, 21):
        query = f"from={days_ago + 1}d&to={days_ago}d&token={token}"
        started_s = time.monotonic()
        replies.append(send_request(port, f"/api/history/{DEVICE_NAMES[0]}?{query}"))
        durations_s.append(time.monotonic() - started_s)
    fix_count = len(replies[0].json["fixes"])
    return f"A day of one device ({fix_count:,} fixes)", format_durations(durations_s)


def start_training_devices(processes, broker, site: SyntheticSite, rng):
    for name in ("pi-1", "pi-2", "pi-3"):
        state_directory = processes.directory / name
        DeviceStore(state_directory).add_survey(
            "walk", "import", Scan({}), site.generate_survey(rng, 60, 2)
        )
        options = ("--state", state_directory, "--id", name, "--broker", broker)
        processes.start("edge-client", "run", "--no-scan", *options)


def measure_round_times(service, publisher: FixPublisher, browser: Browser, console_url):
    """Return a table row with the mean round time in each of `LOAD_PHASES`."""
    round_counts = dict.fromkeys(LOAD_PHASES, 0)
    # Each phase runs twice, in mirrored order, so that drift affects all phases equally.
    for title in [*LOAD_PHASES, *reversed(LOAD_PHASES)]:
        is_publishing, is_console_open = LOAD_PHASES[title]
        with ExitStack() as stack:
            if is_publishing:
                stack.enter_context(publisher.publish_in_background())
            browser.open(console_url if is_console_open else "about:blank", LAPTOP)
            initial_count = service.output.count("updates,")
            time.sleep(PHASE_S)
            round_counts[title] += service.output.count("updates,") - initial_count
    return [
        (f"A round, with {title}", f"{1000 * 2 * PHASE_S / count:,.0f} ms")
        for title, count in round_counts.items()
    ]


def start_coordinator(processes, state_directory, model):
    """Start Mosquitto and a coordinator with a console. Return the broker and the process."""
    model_path = processes.directory / "model.tflite"
    write_model(model_path, model)
    config_path = processes.directory / "config.toml"
    config_path.write_text(ENDLESS_CONFIG)
    broker = Broker("127.0.0.1", find_free_port(), tls=False)
    processes.start_mosquitto(broker.port)
    options = (
        "--state",
        state_directory,
        "--broker",
        broker,
        "--console",
        0,
        "--config",
        config_path,
    )
    return broker, processes.start("coordinator", "serve", model_path, *options)


def report_under_load():
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = stack.enter_context(Processes(directory))
        state_directory = directory / "coordinator"
        populate_history(state_directory)
        migration_row = measure_migration(state_directory)
        stored_count = count_fixes(state_directory)
        bytes_per_fix = (state_directory / "fixes.db").stat().st_size / stored_count
        site = SyntheticSite()
        rng = np.random.default_rng(0)
        model = train_small_model(site.generate_survey(rng, 40, 2), site=site.build_site())
        broker, service = start_coordinator(processes, state_directory, model)
        console_address = wait_until(lambda: ServiceStatus.load(state_directory).console)
        (access,) = run_json("coordinator", "console", "--state", state_directory)
        publisher = FixPublisher(stack.enter_context(subscribe_to(broker)), model.metadata.site_id)
        browser = stack.enter_context(launch_chromium())
        started_s = time.time()
        for name in DEVICE_NAMES:
            publisher.publish_hello(name)

        with publisher.publish_in_background():
            browser.open(access["link"], LAPTOP)
            measure_display_latency_s(publisher, browser, "first")
            cpu_fraction = measure_cpu_fraction(service)
            latencies_s = []
            for probe_index in range(30):
                time.sleep(rng.random())
                latencies_s.append(measure_display_latency_s(publisher, browser, probe_index))
            history_row = measure_history_queries(
                int(console_address.split(":")[1]), access["token"]
            )
        browser.open("about:blank", LAPTOP)

        start_training_devices(processes, broker, site, rng)
        wait_until(lambda: "Round 3:" in service.output)
        round_rows = measure_round_times(service, publisher, browser, access["link"])
        summaries = CoordinatorStore(state_directory).load_history()
        incomplete_count = sum(summary.updates < summary.invited for summary in summaries)
        rows = [
            ("Store", f"{stored_count:,} fixes, {bytes_per_fix:.0f} bytes each"),
            migration_row,
            ("From publishing a fix to seeing it in Chromium", format_durations(latencies_s)),
            history_row,
            ("The coordinator's fraction of a core, between rounds", f"{cpu_fraction:.0%}"),
            (
                "Fixes stored",
                f"{count_fixes(state_directory, started_s):,} of {publisher.fix_count:,}",
            ),
            *round_rows,
            ("Rounds that missed an update", incomplete_count),
            ("Load average over the last 5 minutes", f"{os.getloadavg()[1]:.1f}"),
        ]
        print_table([f"On {os.cpu_count()} cores", "Measured"], rows)


def measure_https_request_s(port, context, token):
    """Return the duration of one request on a new connection, including its handshake."""
    started_s = time.monotonic()
    with closing(http.client.HTTPSConnection("127.0.0.1", port, context=context)) as connection:
        connection.request("GET", f"/api/where?token={token}")
        assert json.load(connection.getresponse())["fixes"] == []
    return time.monotonic() - started_s


def report_idle_connections():
    """Time requests to the console over TLS, while other connections send nothing."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        CoordinatorStore(directory, create=True)
        token = ConsoleCredentials(directory).ensure_token(False)
        certificate_path = ensure_certificate(directory / "console.pem", "127.0.0.1")
        context = ssl.create_default_context(cafile=certificate_path)
        app = create_console_app(directory, directory / "site.toml")
        server = serve_in_background(app, Address("127.0.0.1", 0), certificate_path)
        address = stack.enter_context(server)
        connections = [
            stack.enter_context(socket.create_connection(address))
            for _ in range(IDLE_CONNECTION_COUNT)
        ]

        def measure_requests():
            durations_s = [measure_https_request_s(address.port, context, token) for _ in range(20)]
            return format_durations(durations_s)

        rows = [("before their handshakes", measure_requests())]
        for connection in connections:
            stack.enter_context(context.wrap_socket(connection, server_hostname=address.host))
        rows.append(("after their handshakes", measure_requests()))
        print_table([f"With {IDLE_CONNECTION_COUNT} idle connections", "A request"], rows)


if __name__ == "__main__":
    run_parts(under_load=report_under_load, idle_connections=report_idle_connections)
