"""`coordinator init` and `enroll`, and joining with the result."""

import pytest

from fedloc.federation.enrolment import Enrolment
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_edge.client.actions import ClientState
from fedloc_edge.storage.state_directory import StateDirectory
from support import run_cli, run_failing


@pytest.fixture
def state_option(tmp_path):
    """The --state option of a fleet in which "a" is enrolled, with its file in `tmp_path`."""
    pki = FleetPki(tmp_path / "c")
    pki.initialize((), None, None, None)
    pki.enroll("a", "device", (tmp_path / "a.fedloc").write_bytes, publish_fixes=True)
    return "--state", tmp_path / "c"


def test_private_keys_are_owner_only(tmp_path):
    run_cli("coordinator", "init", "--state", tmp_path / "c")
    run_cli("coordinator", "enroll", "a", "--state", tmp_path / "c", cwd=tmp_path)
    run_cli("edge-client", "join", tmp_path / "a.fedloc", "--state", tmp_path / "a")
    key_paths = [
        path
        for path in tmp_path.rglob("*")
        if path.is_file() and (b"PRIVATE KEY" in path.read_bytes() or path.suffix == ".key")
    ]
    assert len(key_paths) >= 7
    assert {path.stat().st_mode & 0o777 for path in key_paths} == {0o600}


def test_loopback_init_suggests_host_option(tmp_path):
    assert "--host" in run_cli("coordinator", "init", "--state", tmp_path / "c").stdout


def test_enroll_several_names(state_option, tmp_path):
    run_cli("coordinator", "enroll", "b", "c", "b", "--publish-fixes", *state_option, cwd=tmp_path)
    enrolments = [Enrolment.load(path) for path in sorted(tmp_path.glob("*.fedloc"))]
    assert [enrolment.device for enrolment in enrolments] == ["a", "b", "c"]
    assert all(enrolment.publish_fixes for enrolment in enrolments)
    assert FleetPki(tmp_path / "c").load_registry().device_ids == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("a", "-o", "x"), "already enrolled"),
        (("a/#", "-o", "x"), "cannot be a name"),
        (("b", "a"), "already enrolled"),
        (("b", "d", "-o", "x"), "not a directory"),
    ],
)
def test_invalid_request_enrols_nobody(state_option, tmp_path, arguments, expected_message):
    stderr = run_failing("coordinator", "enroll", *arguments, *state_option, cwd=tmp_path)
    assert expected_message in stderr
    assert [path.name for path in tmp_path.glob("*.fedloc")] == ["a.fedloc"]
    assert FleetPki(tmp_path / "c").load_registry().device_ids == {"a"}


def test_rejoin_keeps_client_state(state_option, tmp_path):
    join_command = ("edge-client", "join", tmp_path / "a.fedloc", "--state", tmp_path / "a")
    run_cli(*join_command)
    StateDirectory(tmp_path / "a").save_client_state(ClientState(fleet="ours", epoch=3))
    run_cli("coordinator", "enroll", "a", "--renew", *state_option, cwd=tmp_path)
    run_cli(*join_command)
    expected_state = ClientState(fleet="ours", epoch=3, is_joining=True)
    assert StateDirectory(tmp_path / "a").load_client_state() == expected_state
