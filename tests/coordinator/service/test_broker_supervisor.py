from dataclasses import replace

import pytest

from fedloc_coordinator.pki import mosquitto
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.service.broker_supervisor import BrokerSupervisor
from fedloc_coordinator.service.embedded_broker import find_free_port
from secured_fleet import can_connect
from support import is_listening, wait_until


@pytest.mark.skipif(not mosquitto.find_executable(), reason="mosquitto is not installed")
def test_supervisor_applies_revocation_without_signal(tmp_path):
    state_directory = tmp_path / "with space"
    pki = FleetPki(state_directory)
    registry = pki.initialize((), find_free_port(), None, None)
    pki.enroll("a", "reader", (tmp_path / "a.pem").write_bytes)
    reader_broker = replace(pki.get_broker(registry.url, False), credential=tmp_path / "a.pem")
    with BrokerSupervisor(state_directory):
        wait_until(lambda: is_listening(registry.port))
        assert can_connect(reader_broker)
        pki.revoke("a", only_older=False)
        wait_until(lambda: not can_connect(reader_broker))
    assert not is_listening(registry.port)
