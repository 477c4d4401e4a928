"""The local AppArmor rules that let Mosquitto use a fleet's broker directory.

Ubuntu's profile confines /usr/sbin/mosquitto to /etc/mosquitto, and includes `local/mosquitto`
for additions. That file may hold an administrator's rules too, so ours carry a marker.
"""

import os
import re
from pathlib import Path

from fedloc import systemd
from fedloc.storage.files import write_atomically
from fedloc_coordinator.state_directory import BrokerDirectory

PROFILE_PATH = Path("/etc/apparmor.d/mosquitto")
_LOCAL_RULES_PATH = Path("/etc/apparmor.d/local/mosquitto")
_MARKER = "  # added by 'coordinator unit --install'"


def install_rules(broker_directory: BrokerDirectory) -> None:
    """Replace our rules by those for `broker_directory`. Does nothing without the profile."""
    if PROFILE_PATH.exists():
        _replace_rules(_build_rules(broker_directory))


def remove_rules() -> None:
    _replace_rules([])


def is_rule_missing(broker_directory: BrokerDirectory) -> bool:
    """Return whether the profile exists, and lacks our rules for `broker_directory`."""
    return PROFILE_PATH.exists() and not set(_build_rules(broker_directory)) <= set(_read_lines())


def _build_rules(broker_directory: BrokerDirectory) -> list[str]:
    # Octal escapes keep quotes, glob characters and variables in a path literal.
    escaped_path = re.sub(
        rb"[^\w/.-]", lambda match: b"\\%03o" % match[0][0], os.fsencode(broker_directory.path)
    ).decode()
    rules = (f'"{escaped_path}/*" r,', f'"{escaped_path}/{broker_directory.pid_file.name}" rw,')
    return [rule + _MARKER for rule in rules]


def _read_lines() -> list[str]:
    return _LOCAL_RULES_PATH.read_text().splitlines() if _LOCAL_RULES_PATH.exists() else []


def _replace_rules(rules: list[str]) -> None:
    old_lines = _read_lines()
    new_lines = [line for line in old_lines if not line.endswith(_MARKER)] + rules
    if new_lines == old_lines:
        return
    _LOCAL_RULES_PATH.parent.mkdir(exist_ok=True)
    write_atomically(_LOCAL_RULES_PATH, "".join(f"{line}\n" for line in new_lines).encode())
    _LOCAL_RULES_PATH.chmod(0o644)
    # This does nothing where AppArmor is disabled.
    systemd.run_system_command("systemctl", "try-reload-or-restart", "apparmor.service")
