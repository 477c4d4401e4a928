"""A corrupt or truncated state file gives a recovery or an error, and no valid data is lost."""

import random
import shutil
import subprocess

import pytest

from fedloc.errors import FedlocError
from fedloc_coordinator.monitoring.status import read_status
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.storage.backup import write_backup
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_export.model_file import read_model
from support import Processes, run_cli, run_failing

TRIAL_COUNT = 24


@pytest.fixture(scope="module")
def intact_directory(tmp_path_factory, files):
    """A secured fleet that has run two rounds, and its backup."""
    directory = tmp_path_factory.mktemp("intact")
    port = find_free_port()
    fleet_option = ("--state", directory / "fleet")
    device_option = ("--state", directory / "pi")
    (directory / "site.toml").write_text('id = "clinic"\nname = "The clinic"')
    assert (
        "Site clinic"
        in run_cli(
            "coordinator", "init", *fleet_option, "--port", port, "--site", directory / "site.toml"
        ).stdout
    )
    run_cli("coordinator", "enroll", "pi", *fleet_option, "-o", directory / "pi.fedloc")
    run_cli("edge-client", "join", directory / "pi.fedloc", *device_option)
    run_cli("edge-client", "survey", "import", files / "pi-0.csv", *device_option)
    with Processes(directory) as processes:
        processes.start_mosquitto(port, directory / "fleet/broker/mosquitto.conf")
        processes.start("edge-client", "run", "--no-scan", *device_option)
        run_cli("coordinator", "serve", files / "seed.tflite", *fleet_option, "--rounds", 2)
    run_cli("coordinator", "backup", *fleet_option, "-o", directory / "backup.tar.gz")
    return directory


@pytest.fixture
def working_directory(intact_directory, tmp_path):
    return shutil.copytree(intact_directory, tmp_path / "working")


def generate_corruptions(path):
    """Corrupt `path` in a new way before each yield.

    Offsets favour the start of the file, where the headers are. Every fourth trial truncates.
    """
    content = path.read_bytes()
    rng = random.Random(path.name)
    for trial in range(TRIAL_COUNT):
        random_offset = int(rng.random() ** 3 * len(content))
        offset = random_offset if trial else 0
        altered = bytearray(content)
        altered[offset] ^= rng.randrange(1, 256)
        path.write_bytes(altered if trial % 4 else content[:offset])
        yield


def raises_fedloc_error(action, *arguments):
    try:
        action(*arguments)
    except FedlocError:
        return True
    return False


@pytest.mark.parametrize(
    "name",
    [
        "coordinator.db",
        "model.tflite",
        "site.json",
        "keys/registry.json",
        "keys/authority.pem",
        "keys/signing.key",
        "keys/coordinator.pem",
    ],
)
def test_backup_fails_or_restores_same_fleet(intact_directory, working_directory, name):
    expected = read_status(intact_directory / "fleet", 1e9)
    rejection_count = 0
    for _ in generate_corruptions(working_directory / "fleet" / name):
        raises_fedloc_error(read_status, working_directory / "fleet", 1e9)
        if raises_fedloc_error(
            write_backup, working_directory / "fleet", working_directory / "backup.tar.gz"
        ):
            rejection_count += 1
        shutil.rmtree(working_directory / "restored", ignore_errors=True)
        (working_directory / "restored").mkdir()
        subprocess.run(
            [
                "tar",
                "-xf",
                working_directory / "backup.tar.gz",
                "-C",
                working_directory / "restored",
            ],
            check=True,
        )
        restored = read_status(working_directory / "restored", 1e9)
        assert restored.model_digest == expected.model_digest
        assert restored.round == expected.round
        FleetPki(working_directory / "restored").check_integrity()
    assert rejection_count >= TRIAL_COUNT // 4


@pytest.mark.parametrize(
    "name", ["device.db", "model.tflite", "site.json", "enrolment.json", "credential.pem"]
)
def test_device_fails_or_loads_only_stored_scans(intact_directory, working_directory, name):
    stored_scans = {repr(scan) for scan in StateDirectory(intact_directory / "pi").store.load()}

    def load_device_state():
        state = StateDirectory(working_directory / "pi")
        state.load_client_state()
        state.store.unlabelled.load()
        state.load_model()
        state.load_site()
        assert {repr(scan) for scan in state.store.load()} <= stored_scans
        state.store.load_training_sample(state.store.list_surveys())
        state.get_broker(None, False).create_tls_context()

    for _ in generate_corruptions(working_directory / "pi" / name):
        raises_fedloc_error(load_device_state)
        assert (working_directory / "pi/credential.pem").read_bytes() == (
            intact_directory / "pi/credential.pem"
        ).read_bytes()


@pytest.mark.parametrize("emptied", [True, False], ids=["emptied", "deleted"])
def test_lost_database_preserves_model_and_backup(
    intact_directory, working_directory, files, emptied
):
    (working_directory / "fleet/coordinator.db").unlink()
    if emptied:
        (working_directory / "fleet/coordinator.db").touch()
    assert "Restore a backup" in run_failing(
        "coordinator", "serve", files / "seed.tflite", "--state", working_directory / "fleet"
    )
    run_failing(
        "coordinator",
        "backup",
        "--state",
        working_directory / "fleet",
        "-o",
        working_directory / "backup.tar.gz",
    )
    assert (working_directory / "backup.tar.gz").read_bytes() == (
        intact_directory / "backup.tar.gz"
    ).read_bytes()
    assert (
        read_model(working_directory / "fleet/model.tflite").digest
        == CoordinatorStore(intact_directory / "fleet").load_checkpoint().model.digest
    )


def test_lost_registry_preserves_keys(intact_directory, working_directory):
    (working_directory / "fleet/keys/registry.json").unlink()
    for command in (("init",), ("enroll", "other", "-o", working_directory / "other")):
        assert "Restore it from a backup" in run_failing(
            "coordinator", *command, "--state", working_directory / "fleet"
        )
    for name in ("authority.pem", "signing.key"):
        assert (working_directory / "fleet/keys" / name).read_bytes() == (
            intact_directory / "fleet/keys" / name
        ).read_bytes()
