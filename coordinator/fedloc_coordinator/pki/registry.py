"""The registry of a fleet's certificates and its broker's address."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from fedloc.addresses import format_host
from fedloc.errors import CorruptionError, FedlocError, InvalidDataError
from fedloc.storage.files import read_file
from fedloc.storage.formats import Document, Format, migrate_document
from fedloc.storage.serialization import Key, from_plain, parse_json, to_dict, to_json
from fedloc.surveys.site import validate_id
from fedloc_coordinator.state_directory import CoordinatorDirectory

Role = Literal["coordinator", "device", "reader"]
_CHECKSUM_MEMBER_KEYS = (
    "name",
    "role",
    "username",
    "serial",
    "expires",
    "revoked",
    "publish_fixes",
)
_MAX_REGISTRY_BYTES = 10**8


def _migrate_to_version_2(registry: Document) -> None:
    registry["checksum"] = None  # the next write computes it


def _migrate_to_version_3(registry: Document) -> None:
    """Members gain `publish_fixes`. It stays absent for these, so their checksum stays valid."""


REGISTRY_FORMAT = Format("registry of keys", (_migrate_to_version_2, _migrate_to_version_3))


@dataclass(frozen=True)
class Member:
    """One issued certificate. A renewed device has several."""

    name: Annotated[str, Key("name")]
    role: Annotated[Role, Key("role")]
    username: Annotated[str, Key("username")]
    """Unique to the enrolment, so that a revoked one never inherits its successor's rights."""
    serial: Annotated[int, Key("serial")]
    expires: Annotated[str, Key("expires")]
    """An ISO 8601 date."""
    revoked: Annotated[bool, Key("revoked")] = False
    publish_fixes: Annotated[bool | None, Key("publish_fixes")] = None
    """None for an enrolment from before format 3, when every device could publish fixes."""

    @property
    def may_publish_fixes(self) -> bool:
        return self.role == "device" and self.publish_fixes is not False


@dataclass(frozen=True, kw_only=True)
class MemberRegistry:
    format: Annotated[int, Key("format")] = REGISTRY_FORMAT.version
    site_id: Annotated[str, Key("site_id")]
    hosts: Annotated[tuple[str, ...], Key("hosts")]
    port: Annotated[int, Key("port")]
    listen: Annotated[str, Key("listen")]
    members: Annotated[tuple[Member, ...], Key("members")] = ()
    signing_key: Annotated[str, Key("signing_key")] = ""
    """The public key in hex. It is used to detect a corrupt private key."""
    checksum: Annotated[int | None, Key("checksum")] = None

    @classmethod
    def load(cls, state_directory: Path) -> "MemberRegistry | None":
        """Return None if `coordinator init` has not run on `state_directory`.

        Raises CorruptionError if the registry is corrupt, or is missing although keys exist.
        """
        paths = CoordinatorDirectory(state_directory)
        if not paths.registry.exists():
            if paths.authority.exists() or paths.broker.ca_certificate.exists():
                raise CorruptionError(
                    f"{paths.registry} is missing, though this fleet has had keys. Restore it from "
                    f"a backup. To start again and re-enrol every device, move {paths.keys} and "
                    f"{paths.broker.path} away."
                )
            return None
        try:
            document = parse_json(read_file(paths.registry, "registry", _MAX_REGISTRY_BYTES))
            registry = from_plain(cls, migrate_document(REGISTRY_FORMAT, document), strict=False)
            if not registry.hosts:
                raise InvalidDataError("hosts is empty")
            if registry.checksum not in (None, registry._compute_checksum()):
                raise InvalidDataError("its checksum is wrong")
        except InvalidDataError as error:
            raise CorruptionError(
                f"{paths.registry} is corrupt ({error}). Restore it from a backup."
            ) from error
        return registry

    def to_bytes(self) -> bytes:
        return to_json(replace(self, checksum=self._compute_checksum()))

    def _compute_checksum(self) -> int:
        """Return a CRC-32 that covers only `_CHECKSUM_MEMBER_KEYS`, so Member can gain a field."""
        members = [
            {key: fields[key] for key in _CHECKSUM_MEMBER_KEYS if fields[key] is not None}
            for fields in map(to_dict, self.members)
        ]
        return zlib.crc32(
            to_json([self.site_id, self.hosts, self.port, self.listen, members, self.signing_key])
        )

    def with_member(self, member: Member) -> "MemberRegistry":
        return replace(self, members=(*self.members, member))

    def check_name_available(self, name: str, role: Role, renew: bool) -> None:
        """Raise FedlocError unless `name` can be enrolled with `role`."""
        validate_id(name, "name")
        roles = {member.role for member in self.active_members if member.name == name}
        if other_roles := roles - {role}:
            raise FedlocError(f"The name {name} is taken by a {min(other_roles)}. Choose another.")
        if roles and not renew:
            raise FedlocError(
                f"{name} is already enrolled. Pass --renew for a new certificate, "
                "or revoke it first."
            )

    @property
    def url(self) -> str:
        return f"mqtts://{format_host(self.hosts[0])}:{self.port}"

    @property
    def local_url(self) -> str:
        """The URL to use on the broker's own machine, where its public name may not resolve."""
        listens_on_loopback = self.listen in ("0.0.0.0", "127.0.0.1")
        return f"mqtts://127.0.0.1:{self.port}" if listens_on_loopback else self.url

    @property
    def active_members(self) -> list[Member]:
        """The members that are not revoked, oldest first."""
        return [member for member in self.members if not member.revoked]

    @property
    def revoked_serials(self) -> list[int]:
        return [member.serial for member in self.members if member.revoked]

    @property
    def device_ids(self) -> frozenset[str]:
        """The names of the devices that are not revoked."""
        return frozenset(member.name for member in self.active_members if member.role == "device")

    @property
    def fix_publisher_ids(self) -> frozenset[str]:
        """The names of the devices with an enrolment that may publish fixes."""
        return frozenset(member.name for member in self.active_members if member.may_publish_fixes)
