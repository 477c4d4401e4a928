"""Mosquitto's configuration and ACL, and signalling a running broker to reload them."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.federation.topics import DEFAULT_DISCOVERY_PREFIX, LOCATION_KINDS, UPLINK_KINDS, Topics
from fedloc.storage.files import write_atomically
from fedloc.systemd import get_user_name
from fedloc_coordinator.pki.registry import Member, MemberRegistry
from fedloc_coordinator.state_directory import BrokerDirectory

_PLUGIN_DIRECTORY_GLOBS = ("lib", "lib64", "lib/*-linux-*", "lib/mosquitto")


def write_config(directory: BrokerDirectory, registry: MemberRegistry) -> None:
    config = f"""\
# Written by 'coordinator init', which overwrites it.
user {get_user_name(directory.path.stat().st_uid)}
pid_file {directory.pid_file}
allow_anonymous false
{_build_acl_option(directory.acl)}
max_packet_size 2000000
max_queued_messages 20000
max_queued_bytes 100000000
set_tcp_nodelay true
persistent_client_expiration 1h
connection_messages false

listener {registry.port} {registry.listen}
cafile {directory.ca_certificate}
crlfile {directory.revocation_list}
certfile {directory.credential}
keyfile {directory.credential}
require_certificate true
use_identity_as_username true
"""
    write_atomically(directory.config, config.encode())


def find_executable() -> str | None:
    """Search PATH and the sbin directories. Debian uses /usr/sbin, which a user's PATH lacks."""
    return shutil.which("mosquitto", path=f"{os.environ.get('PATH', '')}:/usr/local/sbin:/usr/sbin")


def require_executable() -> str:
    if executable := find_executable():
        return executable
    raise FedlocError("Mosquitto is not installed. Install it: sudo apt install mosquitto")


def _build_acl_option(acl_path: Path) -> str:
    """Use the ACL plugin of Mosquitto 2.1 if it is installed, because 3.0 drops `acl_file`."""
    prefix = Path(find_executable() or "/usr/sbin/mosquitto").resolve().parents[1]
    for directory_glob in _PLUGIN_DIRECTORY_GLOBS:
        if plugin_path := next(prefix.glob(f"{directory_glob}/mosquitto_acl_file.so"), None):
            return f"global_plugin {plugin_path}\nplugin_opt_acl_file {acl_path}"
    return f"acl_file {acl_path}"


def build_acl(registry: MemberRegistry) -> str:
    """Return the ACL, with a block of rules for each enrolment that is not revoked.

    Mosquitto checks it for every message, so a revocation also affects an open connection.
    """
    topics = Topics(registry.site_id)
    members_by_username = {member.username: member for member in registry.active_members}
    blocks = []
    for username, member in members_by_username.items():
        rules = [f"topic {rule}" for rule in _list_topic_rules(member, topics)]
        blocks.append("\n".join([f"user {username}", *rules]))
    return "\n\n".join(blocks) + "\n"


def _list_topic_rules(member: Member, topics: Topics) -> list[str]:
    location_topics = [
        *(topics.get_device_topic("+", kind) for kind in LOCATION_KINDS),
        f"{DEFAULT_DISCOVERY_PREFIX}/+/+/+/config",
    ]
    if member.role == "reader":
        return [f"read {topic}" for topic in location_topics]
    release_topics = topics.get_release_topic("+", "+")
    if member.role == "coordinator":
        return [
            f"write {topics.round}",
            f"write {topics.get_inbox_topic('+')}",
            f"write {topics.get_acknowledgement_topic('+')}",
            f"write {release_topics}",
            *(f"read {topic}" for topic in (*topics.uplinks, *topics.fix_subscriptions)),
            # The coordinator deletes the retained messages of a revoked or erased device.
            *(f"readwrite {topic}" for topic in location_topics),
        ]
    name = member.name
    rules = [
        f"read {topics.round}",
        f"read {topics.get_inbox_topic(name)}",
        f"read {release_topics}",
    ]
    if not member.may_publish_fixes:
        return rules + [f"readwrite {topics.get_device_topic(name, kind)}" for kind in UPLINK_KINDS]
    return [
        *rules,
        f"read {topics.get_acknowledgement_topic(name)}",
        f"readwrite {topics.get_device_topic(name, '+')}",
        f"write {topics.get_discovery_topic(name, '+', 'sensor')}",
        f"write {topics.get_discovery_topic(name, '+', 'device_tracker')}",
    ]


def find_running_pid(directory: BrokerDirectory) -> int | None:
    """Return the PID of the local broker that uses `directory`, whose path must be resolved."""
    with suppress(OSError, ValueError):
        pid = int(directory.pid_file.read_text())
        process_directory = Path(f"/proc/{pid}")
        for argument in (process_directory / "cmdline").read_text().split("\0"):
            if (process_directory / "cwd" / argument).resolve() == directory.config:
                return pid
    return None


def reload_config(directory: BrokerDirectory) -> bool:
    """Send SIGHUP to the local broker that uses `directory`. Return whether there was one."""
    with suppress(OSError):
        if pid := find_running_pid(directory):
            os.kill(pid, signal.SIGHUP)
            return True
    return False
