"""`coordinator init`, `enroll` and `revoke`: a fleet's keys and its broker's files."""

import fcntl
import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedloc.addresses import is_loopback
from fedloc.clock import RENEWAL_MARGIN, get_plausible_now
from fedloc.errors import CorruptionError, FedlocError, InvalidDataError
from fedloc.federation.enrolment import Enrolment, get_expiry
from fedloc.mqtt.broker import Broker
from fedloc.storage.files import make_private_directory, read_file, write_atomically
from fedloc.storage.serialization import to_json
from fedloc.surveys.site import validate_id
from fedloc_coordinator.pki import mosquitto
from fedloc_coordinator.pki.certificates import Authority, create_authority_pem
from fedloc_coordinator.pki.registry import Member, MemberRegistry, Role
from fedloc_coordinator.state_directory import CoordinatorDirectory

log = logging.getLogger(__name__)
T = TypeVar("T")

_PRIVATE_MODE = 0o600
_SIGNING_KEY_BYTES = 32
_MAX_KEY_FILE_BYTES = 100_000
_MAX_USERNAME_PREFIX_LENGTH = 47
"""With a dot and 16 hex digits, a username fits the 64 characters of a common name."""
_DEFAULT_PORT = 8883


class FleetPki:
    def __init__(self, state_directory: Path) -> None:
        self._paths = CoordinatorDirectory(state_directory.resolve())
        self.broker_directory = self._paths.broker

    def initialize(
        self, hosts: Sequence[str], port: int | None, listen: str | None, site_id: str | None
    ) -> MemberRegistry:
        """Create the keys and the broker's files. An empty argument keeps its current value.

        On an initialized directory, keep the authority and the members and renew everything else.
        """
        old_registry = MemberRegistry.load(self._paths.path)
        registry = _configure_registry(old_registry, hosts, port, listen, site_id)
        for directory in (self._paths.path, self._paths.keys, self.broker_directory.path):
            make_private_directory(directory)
        with self._lock_keys():
            if MemberRegistry.load(self._paths.path) != old_registry:
                raise FedlocError("Another command has just changed the keys. Try again.")
            if old_registry is None:
                self._create_keys(registry)
            self.check_signing_key()
            self._renew_broker_credential(registry)
            mosquitto.write_config(self.broker_directory, registry)
            pem, new_member = self._issue_credential("coordinator", "coordinator")
            write_atomically(self._paths.coordinator_credential, pem, _PRIVATE_MODE)
            superseded = [member for member in registry.members if member.role == "coordinator"]
            self._save_registry(_revoke_members(registry, superseded).with_member(new_member))
        return registry

    def enroll(
        self,
        name: str,
        role: Role,
        deliver: Callable[[bytes], object],
        renew: bool = False,
        publish_fixes: bool = False,
    ) -> None:
        """Issue a credential and pass it to `deliver`. If that raises, `name` is not enrolled.

        A device gets an enrolment file. A reader gets PEM, which any MQTT client accepts.
        """
        with self._lock_keys():
            registry = self.load_registry()
            self.check_signing_key()
            registry.check_name_available(name, role, renew)
            pem, member = self._issue_credential(name, role, publish_fixes)
            enrolment = Enrolment(
                site_id=registry.site_id,
                device=name,
                broker=registry.url,
                authority=self.load_authority().certificate_pem.decode(),
                credential=pem.decode(),
                signing_key=self._load_public_key_hex(),
                publish_fixes=publish_fixes,
            )
            deliver(to_json(enrolment) if role == "device" else pem)
            self._save_registry(registry.with_member(member))

    def record_renewal(self, member: Member, certificate: x509.Certificate) -> None:
        """Register `certificate` as a renewal of `member`, unless it is already registered."""
        with self._lock_keys():
            registry = self.load_registry()
            serials = {registered.serial for registered in registry.members}
            if certificate.serial_number not in serials and member in registry.members:
                renewed = _renew_member(member, certificate)
                self._save_registry(registry.with_member(renewed))

    def refresh_credentials(self) -> None:
        """Renew the authority's, broker's and coordinator's certificates if they expire soon.

        Also rewrite an ACL that differs from the one that this release generates.
        """
        with self._lock_keys():
            registry = self.load_registry()
            renewal_cutoff = get_plausible_now() + RENEWAL_MARGIN
            coordinator = next(
                member for member in reversed(registry.members) if member.role == "coordinator"
            )
            is_expiring = (
                coordinator.expires < renewal_cutoff.date().isoformat()
                or self.load_authority().expires < renewal_cutoff
            )
            if is_expiring:
                self._renew_broker_credential(registry)
                registry = registry.with_member(self._renew_coordinator_credential(coordinator))
            elif not self._is_acl_outdated(registry):
                return
            self._save_registry(registry)
            if not mosquitto.reload_config(self.broker_directory):
                log.info(
                    "If the broker runs elsewhere, copy %s to it and send it SIGHUP.",
                    self.broker_directory.path,
                )

    def revoke(self, name: str, only_older: bool) -> None:
        """Revoke the certificates of `name`. With `only_older`, keep its newest enrolment."""
        with self._lock_keys():
            registry = self.load_registry()
            members = [
                member
                for member in registry.members
                if member.name == name and member.role != "coordinator"
            ]
            if not members:
                raise FedlocError(
                    f"Nobody is enrolled as {name!r}. 'coordinator status' lists the devices."
                )
            if only_older:
                # The last member may be an older enrolment's renewal, so order by first appearance.
                usernames = list(dict.fromkeys(member.username for member in members))
                members = [member for member in members if member.username != usernames[-1]]
            self._save_registry(_revoke_members(registry, members))

    def load_registry(self) -> MemberRegistry:
        """Return the registry. Raises FedlocError if the directory is not initialized."""
        path = self._paths.path
        registry = MemberRegistry.load(path)
        if registry is None:
            raise FedlocError(f"{path} has no keys. Run 'coordinator init --state {path}' first.")
        return registry

    def load_authority(self) -> Authority:
        return _load_key_file(self._paths.authority, Authority)

    def load_signing_key(self) -> Ed25519PrivateKey:
        return _load_key_file(self._paths.signing_key, _parse_signing_key)

    def get_broker(self, url: str, allow_plain: bool) -> Broker:
        """Return the broker at `url`, with the coordinator's credential."""
        authority_pem = self.load_authority().certificate_pem
        path = self._paths.coordinator_credential
        try:
            get_expiry(read_file(path, "key", _MAX_KEY_FILE_BYTES), authority_pem)
        except InvalidDataError as error:
            raise CorruptionError(
                f"{path} is corrupt. Run 'coordinator init' again to renew it."
            ) from error
        return Broker.parse(url, allow_plain, path, authority_pem.decode())

    def check_signing_key(self) -> None:
        """Raise CorruptionError unless the signing key matches the registry's public key."""
        if self.load_registry().signing_key not in ("", self._load_public_key_hex()):
            raise CorruptionError(
                f"{self._paths.signing_key} is not the key that devices were given, so they will "
                "reject what it signs. Restore it from a backup."
            )

    def check_integrity(self) -> None:
        """Raise CorruptionError if any key is corrupt."""
        self.check_signing_key()
        self.get_broker(self.load_registry().url, allow_plain=False)

    def _create_keys(self, registry: MemberRegistry) -> None:
        signing_key = secrets.token_bytes(_SIGNING_KEY_BYTES)
        write_atomically(self._paths.signing_key, signing_key, _PRIVATE_MODE)
        authority_pem = create_authority_pem(f"fedloc {registry.site_id}")
        write_atomically(self._paths.authority, authority_pem, _PRIVATE_MODE)
        write_atomically(self._paths.registry, registry.to_bytes(), _PRIVATE_MODE)

    def _renew_broker_credential(self, registry: MemberRegistry) -> None:
        """Issue the broker a new credential, after renewing the authority if it expires soon."""
        authority = self.load_authority()
        if authority.expires < get_plausible_now() + RENEWAL_MARGIN:
            write_atomically(self._paths.authority, authority.create_renewed_pem(), _PRIVATE_MODE)
            log.warning(
                "The fleet's authority had a certificate only until %s, and now has a new one. "
                "A device that does not connect before then needs "
                "'coordinator enroll NAME --renew'.",
                authority.expires.date(),
            )
            authority = self.load_authority()
        hosts = list(dict.fromkeys([*registry.hosts, "localhost", "127.0.0.1"]))
        pem, _ = authority.issue_credential("broker", hosts)
        write_atomically(self.broker_directory.credential, pem, _PRIVATE_MODE)
        write_atomically(self.broker_directory.ca_certificate, authority.certificate_pem)

    def _renew_coordinator_credential(self, member: Member) -> Member:
        pem, certificate = self.load_authority().issue_credential(member.username)
        write_atomically(self._paths.coordinator_credential, pem, _PRIVATE_MODE)
        return _renew_member(member, certificate)

    def _is_acl_outdated(self, registry: MemberRegistry) -> bool:
        path = self.broker_directory.acl
        return path.exists() and path.read_bytes() != mosquitto.build_acl(registry).encode()

    def _load_public_key_hex(self) -> str:
        return self.load_signing_key().public_key().public_bytes_raw().hex()

    def _issue_credential(
        self, name: str, role: Role, publish_fixes: bool = False
    ) -> tuple[bytes, Member]:
        """Return the PEM and the registry entry of a new enrolment."""
        username = f"{name[:_MAX_USERNAME_PREFIX_LENGTH]}.{secrets.token_hex(8)}"
        pem, certificate = self.load_authority().issue_credential(username)
        serial = certificate.serial_number
        expires = _format_expiry(certificate)
        return pem, Member(name, role, username, serial, expires, publish_fixes=publish_fixes)

    def _save_registry(self, registry: MemberRegistry) -> None:
        """Write `registry`, and the broker's revocation list and ACL that derive from it."""
        if not registry.signing_key:
            registry = replace(registry, signing_key=self._load_public_key_hex())
        write_atomically(self._paths.registry, registry.to_bytes(), _PRIVATE_MODE)
        revocation_list = self.load_authority().build_revocation_list(registry.revoked_serials)
        write_atomically(self.broker_directory.revocation_list, revocation_list)
        acl = mosquitto.build_acl(registry)
        write_atomically(self.broker_directory.acl, acl.encode(), _PRIVATE_MODE)

    @contextmanager
    def _lock_keys(self) -> Iterator[None]:
        if not self._paths.keys.is_dir():
            self.load_registry()  # raises the error that names the remedy
        with open(self._paths.keys_lock, "a") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield


def _load_key_file(path: Path, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(read_file(path, "key", _MAX_KEY_FILE_BYTES))
    except InvalidDataError:  # not chained, because the cause could quote the key
        raise CorruptionError(f"{path} is corrupt. Restore it from a backup.") from None


def _parse_signing_key(content: bytes) -> Ed25519PrivateKey:
    if len(content) != _SIGNING_KEY_BYTES:
        raise InvalidDataError(f"the key has {len(content)} bytes, expected {_SIGNING_KEY_BYTES}")
    return Ed25519PrivateKey.from_private_bytes(content)


def _format_expiry(certificate: x509.Certificate) -> str:
    return certificate.not_valid_after_utc.date().isoformat()


def _renew_member(member: Member, certificate: x509.Certificate) -> Member:
    return replace(member, serial=certificate.serial_number, expires=_format_expiry(certificate))


def _revoke_members(registry: MemberRegistry, revoked: Sequence[Member]) -> MemberRegistry:
    members = tuple(
        replace(member, revoked=True) if member in revoked else member
        for member in registry.members
    )
    return replace(registry, members=members)


def _configure_registry(
    registry: MemberRegistry | None,
    hosts: Sequence[str],
    port: int | None,
    listen: str | None,
    site_id: str | None,
) -> MemberRegistry:
    """Return `registry`, or a default one, with each non-empty argument applied."""
    if registry is None:
        site_id = validate_id(site_id or f"site-{secrets.token_hex(4)}", "site id")
        registry = MemberRegistry(
            site_id=site_id, hosts=("localhost",), port=_DEFAULT_PORT, listen="127.0.0.1"
        )
    elif site_id not in (None, registry.site_id):
        raise FedlocError(
            f"This fleet's site id is {registry.site_id}, and cannot change to {site_id}."
        )
    if hosts and not listen:
        listen = "127.0.0.1" if all(map(is_loopback, hosts)) else "0.0.0.0"
    registry = replace(
        registry,
        hosts=tuple(hosts) or registry.hosts,
        port=port or registry.port,
        listen=listen or registry.listen,
    )
    for host in (*registry.hosts, registry.listen):
        if not host or any(character.isspace() or character in "/#?" for character in host):
            raise FedlocError(f"{host!r} is not a host name or an address.")
        Broker.parse(replace(registry, hosts=(host,)).url)  # raises if the URL is invalid
    return registry
