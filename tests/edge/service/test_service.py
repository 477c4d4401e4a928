"""Real processes on a real broker."""

import json
import re
import resource
import shutil
import zlib

import numpy as np

from fedloc.federation.uplink import Update, unpack_delta
from fedloc.mqtt.broker import Broker
from fedloc.storage.serialization import to_json
from fedloc.surveys.files.write import write_survey
from fedloc.surveys.survey import Survey
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_export.model_file import read_model
from support import (
    build_resource_limiter,
    drain_messages,
    measure_error_m,
    read_alerts,
    run_cli,
    run_failing,
    run_json,
    subscribe_to,
    wait_until,
)

MIN_IDENTIFYING_READINGS = 6
"""Fewer bytes could occur in a payload by chance."""


def start_fleet(processes, files, directory, broker, names, *options):
    for name in names:
        run_cli(
            "edge-client", "survey", "import", files / f"{name}.csv", "--state", directory / name
        )
    return [
        processes.start(
            "edge-client",
            "run",
            "--state",
            directory / name,
            "--broker",
            broker,
            "--id",
            name,
            *options,
        )
        for name in names
    ]


def assert_update_has_no_readings(payload, schema, survey):
    """Check that an update holds only its declared sections, and no scan of the device's `survey`.

    The schema delta is the only section with AP names. It may give one peak RSSI for each AP.
    """
    update = Update.unpack(payload)
    assert update.pack() == payload
    assert not update.sightings
    delta = unpack_delta(update.delta, schema)
    delta_json = zlib.decompress(update.delta, wbits=-15) if update.delta else b"{}"
    # Parsing skips unknown keys and extra list items, so equality proves that there are none.
    assert json.loads(delta_json) == {
        key: value for key, value in json.loads(to_json(delta)).items() if value
    }
    assert len({ap.name for ap in delta.aps}) == len(delta.aps)
    assert json.loads(delta_json).keys() <= {
        "cell_m",
        "buildings",
        "floors",
        "rooms",
        "places",
        "aps",
        "silent",
    }
    for scan in survey:
        for ap, rssi_dbm in scan.wifi.items():
            assert f'"{ap}":{rssi_dbm}'.encode() not in delta_json
            assert ap.encode() not in payload
        if len(scan.wifi) >= MIN_IDENTIFYING_READINGS:
            for dtype in ("i1", "<i2", "<f2", "<f4"):
                assert np.array(list(scan.wifi.values()), dtype).tobytes() not in payload


def test_fleet_learns_within_budgets(
    processes, broker, files, tmp_path, walks, partial_model, test_survey
):
    snrs = "\n".join(f"{name} = {6 * n}" for n, name in enumerate(walks))
    (tmp_path / "config.toml").write_text(
        f"[channel]\nuplink_airtime_s = 0.03\n[channel.device_snr_db]\n{snrs}"
    )
    devices = start_fleet(
        processes, files, tmp_path, broker, walks, "--from", files / "test.csv", "--no-daily-scans"
    )
    with subscribe_to(broker, "#") as subscriber:
        run_cli(
            "coordinator",
            "serve",
            files / "seed.tflite",
            "--state",
            tmp_path / "c",
            "--broker",
            broker,
            "--rounds",
            12,
            "--min-clients",
            5,
            "--config",
            tmp_path / "config.toml",
            "-o",
            tmp_path / "out.tflite",
        )
        messages = drain_messages(subscriber)
    for device in devices:
        device.kill()
    final_model = read_model(tmp_path / "out.tflite")
    assert (
        measure_error_m(final_model, test_survey) < measure_error_m(partial_model, test_survey) / 3
    )
    (status,) = run_json("coordinator", "status", "--state", tmp_path / "c")
    budgets = {device["id"]: device["budget_bits"] for device in status["devices"]}
    assert budgets["pi-0"] == 15_509  # 30,000 / 5 · log2(1 + 5 · 1)
    assert len(set(budgets.values())) == 5
    for name, budget_bits in budgets.items():
        sizes = [
            8 * len(message.payload)
            for message in messages
            if message.topic.endswith(f"/{name}/update")
        ]
        assert len(sizes) >= 12
        assert 0.9 * budget_bits < max(sizes) <= budget_bits
        assert read_model(tmp_path / name / "model.tflite").digest == final_model.digest
    assert {message.topic.split("/")[-1] for message in messages} == {
        "round",
        "hello",
        "fetch",
        "update",
        "report",
        *walks,
    }
    assert "floor" in devices[0].output  # it was locating throughout
    for message in messages:
        if message.topic.endswith("/update"):
            assert_update_has_no_readings(
                message.payload, final_model.metadata.schema, walks[message.topic.split("/")[-2]]
            )
        elif "/devices/" in message.topic:
            assert len(message.payload) < 50
    fixes = run_json(
        "edge-client", "locate", "--state", tmp_path / "pi-0", "--from", files / "test.csv"
    )
    assert {fix["model_version"] for fix in fixes} == {final_model.metadata.version}
    assert (
        run_json("edge-client", "survey", "list", "--state", tmp_path / "pi-0")[0][0][
            "first_model_version"
        ]
        == 2
    )


def test_broker_run_matches_simulation(processes, broker, files, tmp_path, walks):
    write_survey(tmp_path / "all.csv", Survey.concatenate(list(walks.values())))
    shared_options = (
        "--rounds",
        6,
        "--uplink-bits",
        16_000,
        "--seed",
        7,
        "--survey",
        files / "survey.csv",
    )
    start_fleet(processes, files, tmp_path, broker, walks, "--no-scan")
    run_cli(
        "coordinator",
        "serve",
        files / "seed.tflite",
        "--state",
        tmp_path / "c",
        "--broker",
        broker,
        "--min-clients",
        5,
        *shared_options,
    )
    (result,) = run_json(
        "coordinator",
        "simulate",
        tmp_path / "all.csv",
        "--test",
        files / "test.csv",
        "--model",
        files / "seed.tflite",
        *shared_options,
    )
    assert result["model_version"] > 3
    assert result["model_digest"] == read_model(tmp_path / "c/model.tflite").digest


def test_service_recovers_from_broker_outage(processes, files, tmp_path):
    port = find_free_port()
    state = tmp_path / "pi"
    site = tmp_path / "site.toml"
    state.mkdir()
    shutil.copy(files / "model.tflite", state)
    (state / "config.toml").write_text(
        f'broker = "mqtt://127.0.0.1:{port}"\nid = "overridden"\npublish_fixes = true\n'
        "interval = 0.2\n"
    )
    device = processes.start(
        "edge-client",
        "run",
        "--state",
        state,
        "--from",
        files / "survey.csv",
        "--id",
        "pi.3",
        "--json",
    )
    wait_until(
        lambda: (
            device.output.count('"status": "ok"') > 3 and "Cannot reach the broker" in device.output
        )
    )
    assert "Another service" in run_failing(
        "edge-client", "run", "--state", state, "--from", files / "test.csv"
    )
    processes.start_mosquitto(port)
    outline = (
        "[[floors]]\nfloor = {}\n"
        'rooms = [{{ name = "{}", polygon = [[-9, -9], [999, -9], [-9, 999]] }}]\n'
    )
    site.write_text(outline.format(0, "Old") + outline.format(1, "Old"))
    processes.start(
        "coordinator",
        "serve",
        files / "model.tflite",
        "--state",
        tmp_path / "c",
        "--broker",
        f"mqtt://127.0.0.1:{port}",
        "--site",
        site,
    )
    wait_until(lambda: '"room": "Old"' in device.output)
    site.write_text(site.read_text().replace("Old", "Ward 3"))
    wait_until(lambda: '"room": "Ward 3"' in device.output)
    broker = Broker("127.0.0.1", port, False)
    with subscribe_to(
        broker, "homeassistant/sensor/fedloc-synthetic-pi_-3/room/config"
    ) as subscriber:
        discovery = json.loads(subscriber.receive(30).payload)
    with subscribe_to(broker, discovery["state_topic"]) as subscriber:
        wait_until(lambda: json.loads(subscriber.receive(30).payload)["room"] == "Ward 3")


def test_fixes_are_published_without_coordinator(processes, broker, files, tmp_path):
    shutil.copy(files / "model.tflite", tmp_path)
    options = ("--state", tmp_path, "--broker", broker, "--publish-fixes", "--interval", 0.3)
    with subscribe_to(broker, "fedloc/+/devices/+/fix") as subscriber:
        processes.start("edge-client", "run", *options, "--from", files / "survey.csv")
        assert json.loads(subscriber.receive(60).payload)["status"] == "ok"


def test_first_start_without_broker_fails(processes, files, tmp_path):
    url = f"mqtt://127.0.0.1:{find_free_port()}"
    services = [
        processes.start("edge-client", "run", "--no-scan", "--broker", url),
        processes.start(
            "coordinator",
            "serve",
            files / "seed.tflite",
            "--state",
            tmp_path / "c",
            "--broker",
            url,
        ),
    ]
    for process in services:
        assert process.popen.wait(120) == 1
        assert process.output.startswith("Error: Cannot reach the broker")
        assert process.output.count("\n") == 1


def test_cloned_device_is_reported(processes, broker, files, tmp_path):
    coordinator = processes.start(
        "coordinator", "serve", files / "seed.tflite", "--state", tmp_path / "c", "--broker", broker
    )
    clones = [
        processes.start(
            "edge-client",
            "run",
            "--no-scan",
            "--state",
            tmp_path / name,
            "--broker",
            broker,
            "--id",
            "pi",
        )
        for name in "ab"
    ]
    wait_until(
        lambda: any("cloned SD card" in process.output for process in (*clones, coordinator))
    )


def test_update_fits_small_broker_packets(processes, files, tmp_path):
    port = find_free_port()
    (tmp_path / "m.conf").write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nmax_packet_size 70000\n"
    )
    processes.start_mosquitto(port, tmp_path / "m.conf")
    url = f"mqtt://127.0.0.1:{port}"
    (device,) = start_fleet(processes, files, tmp_path, url, ["pi-0"], "--no-scan")
    served = run_cli(
        "coordinator",
        "serve",
        files / "model.tflite",
        "--state",
        tmp_path / "c",
        "--broker",
        url,
        "--rounds",
        2,
    )
    assert "Round 2: published" in served.stderr
    assert "max_packet_size" in device.output
    assert "the address" not in device.output


def test_full_disk_raises_alert_and_keeps_locating(processes, broker, files, tmp_path):
    state = ("--state", tmp_path / "pi")
    run_cli("edge-client", "survey", "import", files / "pi-0.csv", *state)
    shutil.copy(files / "seed.tflite", tmp_path / "pi/model.tflite")
    StateDirectory(tmp_path / "pi").resolve_identity(
        "pi", read_model(files / "seed.tflite").metadata.site_id
    )
    options = (
        "--broker",
        broker,
        "--from",
        files / "survey.csv",
        "--interval",
        0.2,
        "--publish-fixes",
    )
    device = processes.start(
        "edge-client",
        "run",
        *state,
        *options,
        preexec_fn=build_resource_limiter(resource.RLIMIT_FSIZE, 20_000),
    )
    processes.start(
        "coordinator", "serve", files / "seed.tflite", "--state", tmp_path / "c", "--broker", broker
    )
    wait_until(lambda: "Still locating" in device.output)
    wait_until(lambda: "disk_full" in read_alerts(tmp_path / "c"))
    with subscribe_to(broker, "fedloc/+/devices/+/fix") as subscriber:
        assert json.loads(subscriber.receive(30).payload)["model_version"] == 1


def test_empty_store_keeps_locating(processes, files, tmp_path):
    shutil.copy(files / "model.tflite", tmp_path)
    (tmp_path / "device.db").touch()
    result = run_cli(
        "edge-client", "run", "--state", tmp_path, "--from", files / "test.csv", "--json", ok=False
    )
    assert re.search(r"device\.db is \w+ \(it is empty\)", result.stderr)
    assert len(result.stdout.splitlines()) == 240
    assert (tmp_path / "device.db").stat().st_size == 0
