"""Which enrolments may publish fixes."""

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from fedloc.errors import CorruptionError
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.pki.registry import MemberRegistry
from releases import extract_archive


@pytest.fixture
def pki(tmp_path):
    pki = FleetPki(tmp_path)
    pki.initialize((), None, None, None)
    pki.enroll("private", "device", len)
    pki.enroll("cart", "device", len, publish_fixes=True)
    pki.enroll("dashboard", "reader", len, publish_fixes=True)
    return pki


def test_only_flagged_devices_may_publish(pki):
    assert pki.load_registry().fix_publisher_ids == {"cart"}


def test_automatic_renewal_keeps_the_flag(pki):
    public_key = ec.generate_private_key(ec.SECP256R1()).public_key()
    for member in pki.load_registry().active_members:
        certificate = pki.load_authority().issue_certificate(member.username, public_key)
        pki.record_renewal(member, certificate)
    assert pki.load_registry().fix_publisher_ids == {"cart"}


def test_revoking_older_enrolment_ends_permission(pki):
    pki.enroll("cart", "device", len, renew=True)
    pki.revoke("cart", only_older=True)
    assert pki.load_registry().fix_publisher_ids == set()


def test_checksum_covers_the_flag(pki, tmp_path):
    path = tmp_path / "keys/registry.json"
    path.write_text(path.read_text().replace('"publish_fixes":false', '"publish_fixes":null'))
    with pytest.raises(CorruptionError, match="checksum"):
        pki.load_registry()


@pytest.mark.parametrize("version", [1, 2])
def test_devices_of_earlier_releases_may_publish(tmp_path, version):
    registry = MemberRegistry.load(extract_archive(version, tmp_path) / "fleet")
    assert registry.fix_publisher_ids == {"pi"}
