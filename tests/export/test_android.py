"""The exported Java on a JVM, with a fake Android and a recording of a real interpreter."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from bare_phone import invoke_phone_model
from fedloc.surveys.files.write import write_survey
from fedloc.surveys.survey import Survey
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.service.releases import ReleasePublisher
from fedloc_export.phone import export_phone
from support import run_json

JSON_JAR = Path("/usr/share/java/json-android.jar")
# Java 8's library is close to Android's API 24: it has no Map.of and no readAllBytes.
JAVAC = ["javac", "--release", "8", "-Xlint:all,-options,-path", "-Werror", "-encoding", "UTF-8"]
JAVA = ["java", "-XX:TieredStopAtLevel=1", "-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8"]
pytestmark = pytest.mark.skipif(
    not (shutil.which("javac") and JSON_JAR.exists()),
    reason="javac or libandroid-json-org-java is not installed",
)


@pytest.fixture(scope="module")
def app_directory(tmp_path_factory, model):
    """A phone export, compiled together with the fakes and Driver.java."""
    directory = tmp_path_factory.mktemp("app")
    site = model.metadata.site
    floors = tuple(replace(floor, name=f"Étage {floor.floor}") for floor in site.floors)
    export_phone(model.with_metadata(site=replace(site, floors=floors)), directory)
    sources = [*directory.rglob("*.java"), *(Path(__file__).parent / "java").rglob("*.java")]
    subprocess.run([*JAVAC, "-cp", JSON_JAR, "-d", directory / "classes", *sources], check=True)
    return directory


@pytest.fixture(scope="module")
def vectors(app_directory):
    return list(map(json.loads, (app_directory / "test_vectors.jsonl").read_text().splitlines()))


def run_driver(directory, mode, records, *arguments, recorded_scans=None):
    """Run Driver.java on `records`, and return its parsed output lines.

    The fake interpreter accepts only `recorded_scans`, which default to the scans of `records`.
    """
    scans = recorded_scans or [record["wifi"] for record in records]
    recording = {}
    for dbm, other_dbm, outputs in invoke_phone_model(directory, scans):
        key = f"locate{[dbm.tolist(), other_dbm.tolist()]}"
        recording[key] = {name: output.tolist() for name, output in outputs.items()}
    (directory / "recording.json").write_text(json.dumps(recording))
    (directory / "scans.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    command = [*JAVA, "-cp", f"classes:{JSON_JAR}", "Driver", mode, "scans.jsonl"]
    stdout = subprocess.check_output([*command, *map(str, arguments)], cwd=directory)
    return list(map(json.loads, stdout.splitlines()))


def test_localizer_matches_vectors_in_either_case(app_directory, vectors):
    upper_case_vectors = [
        {**vector, "wifi": {bssid.upper(): dbm for bssid, dbm in vector["wifi"].items()}}
        for vector in vectors
    ]
    records = vectors + upper_case_vectors
    assert {record["fix"]["status"] for record in records} == {"ok", "unknown"}
    fixes = run_driver(app_directory, "locate", records)
    assert fixes == [pytest.approx(record["fix"], abs=0.01) for record in records]


def test_tracker_matches_python(app_directory, files, synthetic_site, tmp_path):
    rng = np.random.default_rng(0)
    long_walk = synthetic_site.generate_walk(rng, 30)
    stationary = synthetic_site.generate_survey(rng, 1, 30)
    short_walk = synthetic_site.generate_walk(rng, 10)
    scans = Survey.concatenate(
        [long_walk, stationary, synthetic_site.replace_aps(short_walk, 1.0), short_walk]
    )
    gaps_s = rng.choice([0, 2, 5, 31, 200], len(scans), p=[0.02, 0.6, 0.3, 0.07, 0.01])
    scans = replace(scans, time_s=1.8e9 + np.cumsum(gaps_s))
    scans_path = tmp_path / "walk.jsonl"
    write_survey(scans_path, scans)
    expected = run_json(
        "edge-client", "locate", "--model", files / "model.tflite", "--from", scans_path, "--track"
    )
    assert {fix["status"] for fix in expected} == {"ok", "unknown"}
    records = [{"wifi": scan.wifi, "at_s": scan.time_s} for scan in scans]
    fixes = run_driver(app_directory, "track", records)
    assert fixes == [pytest.approx(fix, abs=0.01) for fix in expected]


@pytest.fixture(scope="module")
def two_rooms(vectors):
    first = vectors[0]
    second = next(vector for vector in vectors if vector["fix"]["room"] != first["fix"]["room"])
    return first, second


@pytest.fixture(scope="module")
def activity_output(app_directory, two_rooms):
    """The displayed text after each broadcast, followed by the times of the scan requests."""
    first_scan, second_scan = (vector["wifi"] for vector in two_rooms)
    stale_bssid = "02:ff:00:00:00:01"
    opted_out_bssid = "02:ff:00:00:00:02"
    broadcasts = [
        {"wifi": second_scan, "at_s": 100, "seen_s": 20},  # cached results of a rejected scan
        {
            "wifi": first_scan | {stale_bssid: -40, opted_out_bssid: -40},
            "at_s": 105,
            "seen_s": 104,
            stale_bssid: {"seen_s": 70},
            opted_out_bssid: {"seen_s": 104, "ssid": "home_nomap"},
        },
        {"wifi": {stale_bssid: -40}, "at_s": 106, "seen_s": 104},  # no newer result
        {"wifi": second_scan, "at_s": 400, "seen_s": 399},
    ]
    return run_driver(
        app_directory, "activity", broadcasts, recorded_scans=[first_scan, second_scan]
    )


def test_activity_displays_only_fresh_scans(activity_output, two_rooms):
    first, second = (vector["fix"] for vector in two_rooms)
    expected = [f"{fix['room']}\nÉtage {fix['floor']}" for fix in (first, first, second)]
    assert activity_output[0].startswith("Waiting")
    assert activity_output[1:-1] == expected


def test_activity_requests_four_scans_in_two_minutes(activity_output):
    request_times_ms = activity_output[-1]
    assert len(request_times_ms) == 13
    assert request_times_ms[-1] <= 400_000
    assert min(np.subtract(request_times_ms[4:], request_times_ms[:-4])) > 120_000


def test_update_requires_complete_signed_newer_model(app_directory, vectors, model, tmp_path):
    for fleet_name in ("trusted", "foreign"):
        FleetPki(tmp_path / fleet_name).initialize(["localhost"], None, None, "synthetic")
    authority_pem = FleetPki(tmp_path / "trusted").load_authority().certificate_pem.decode()

    def build_release(version, fleet_name="trusted"):
        publisher = ReleasePublisher(tmp_path / fleet_name)
        return publisher.build_messages(model.with_metadata(version=version))

    def run_update(messages, max_message_count=100):
        """Return the stored version at startup, and the installed version or the error."""
        for message in messages:
            (app_directory / message.topic).parent.mkdir(parents=True, exist_ok=True)
            (app_directory / message.topic).write_bytes(message.payload)
        return run_driver(app_directory, "update", vectors[:1], authority_pem, max_message_count)

    old, new, newest = map(build_release, (5, 6, 7))
    assert run_update(new) == [None, 6]
    assert run_update(old) == [6, None]
    (tmp_path / "foreign/release-serial").write_text("4000000000")
    assert run_update(build_release(8, "foreign")) == [6, None]
    assert run_update(newest, max_message_count=3) == [6, None]
    corrupt_chunk = replace(newest[1], payload=newest[1].payload[:-9] + b"different")
    assert run_update([corrupt_chunk]) == [
        6,
        "The model is not the one that the coordinator signed.",
    ]
    assert run_update(newest) == [6, 7]


@pytest.mark.parametrize("permission", ["INTERNET", "ACCESS_LOCAL_NETWORK"])
def test_manifest_declares_network_permission(app_directory, permission):
    (manifest_path,) = app_directory.rglob("AndroidManifest.xml")
    elements = ElementTree.parse(manifest_path).iter("uses-permission")
    names = [name for element in elements for name in element.attrib.values()]
    assert f"android.permission.{permission}" in names
