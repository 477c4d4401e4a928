"""Helpers for the archives in tests/fixtures, which hold what earlier releases stored."""

import json
import shutil
import subprocess
from pathlib import Path

from fedloc_coordinator.service.embedded_broker import find_free_port
from support import run_cli


def extract_archive(version, directory):
    archive = Path(__file__).parent / f"fixtures/version{version}.tar.gz"
    directory.mkdir(exist_ok=True)
    subprocess.run(["tar", "-xmf", archive, "-C", directory], check=True)
    return directory


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def start_secured_broker(directory, processes):
    """Start Mosquitto with TLS for the fleet extracted to `directory`.

    The archives hold no private keys, so this writes new key material into their records,
    under the field names of the archived format.
    """
    port = find_free_port()
    new_state = ("--state", directory / "new")
    run_cli("coordinator", "init", *new_state, "--port", port, "--site-id", "synthetic")
    run_cli("coordinator", "enroll", "pi", *new_state, "-o", directory / "pi.fedloc")
    for source, target in (
        ("new/keys/registry.json", "fleet/keys/registry.json"),
        ("pi.fedloc", "pi/enrolment.json"),
    ):
        (new_record,) = read_json_lines(directory / source)
        (old_record,) = read_json_lines(directory / target)
        record = {key: new_record[key] for key in old_record} | {"format": old_record["format"]}
        (directory / target).write_text(json.dumps(record))
    for name in ("authority.pem", "coordinator.pem", "signing.key"):
        shutil.copy(directory / "new/keys" / name, directory / "fleet/keys")
    processes.start_mosquitto(port, directory / "new/broker/mosquitto.conf")
