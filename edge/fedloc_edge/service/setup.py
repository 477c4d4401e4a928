"""`edge-client setup`: making this machine a device that runs by itself, and undoing that."""

import os
import pwd
import shutil
import sys
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import click
import tomlkit

from fedloc import systemd
from fedloc.addresses import require_free_port
from fedloc.errors import FedlocError
from fedloc.federation.enrolment import Enrolment
from fedloc.storage.files import is_service_running, make_private_directory, write_atomically
from fedloc.storage.settings import read_toml
from fedloc.surveys.site import load_site
from fedloc.web.server import Address
from fedloc_edge.scanning.scanner import Scanner
from fedloc_edge.scanning.shared_radio import SharedRadio
from fedloc_edge.storage.locations import (
    HOME_STATE_DIRECTORY,
    SERVICE_STATE_DIRECTORY,
    STATE_LINK,
    StateLayout,
)
from fedloc_edge.storage.state_directory import StateDirectory

UNIT_NAME = "fedloc-edge.service"
_DEFAULT_PAGE_ADDRESS = "0.0.0.0:8080"
_SYSTEM_USER = "fedloc"
_FLEET_SETTINGS = ("broker", "allow_plain", "id", "site_id", "site")
"""The settings that would override what an enrolment and its coordinator say."""


class Step(NamedTuple):
    description: str
    run: Callable[[], object]


def render_unit(user: str = _SYSTEM_USER, site: str = "") -> str:
    required_paths = (sys.executable, os.path.realpath(sys.executable), __file__, site)
    is_under_home = any(path.startswith(("/home/", "/root/")) for path in required_paths)
    return (
        (files("fedloc_edge") / "assets" / UNIT_NAME)
        .read_text()
        .format(
            command=systemd.format_command_line("fedloc_edge", "run"),
            user=user,
            protect_home="read-only" if is_under_home else "yes",
        )
    )


class Setup:
    """A plan of idempotent steps. Constructing it changes nothing."""

    def __init__(
        self, user: str | None, enrolment: Enrolment | None, page: str | None, site: Path | None
    ) -> None:
        self.user = user or _get_default_user()
        self._enrolment = enrolment
        self._previous_directory = (
            None if os.path.exists(SERVICE_STATE_DIRECTORY) else _find_caller_directory()
        )
        config = StateLayout(self._previous_directory or SERVICE_STATE_DIRECTORY).config_path
        old_settings = read_toml(config, "config file") if os.path.exists(config) else {}
        self._removed_keys = [key for key in _FLEET_SETTINGS if enrolment and key in old_settings]
        self.is_scanning = not is_enabled(old_settings.get("no_scan"))
        if page and not self.is_scanning:
            raise FedlocError(f"The page needs scans. Remove no_scan from {config}.")
        self.page = (
            str(page or old_settings.get("page") or _DEFAULT_PAGE_ADDRESS)
            if self.is_scanning
            else ""
        )
        self._new_settings = (
            {"page": self.page} if self.page not in ("", str(old_settings.get("page"))) else {}
        )
        if self.page:
            Address.parse(self.page)
        if site:
            load_site(site)
            self._new_settings["site"] = str(site.resolve())
        self.settings = {
            key: value for key, value in old_settings.items() if key not in self._removed_keys
        } | self._new_settings
        self._current_port = (
            Address.parse(str(old_settings["page"])).port if "page" in old_settings else None
        )

    def check_prerequisites(self) -> None:
        """Raise FedlocError for what would keep the service from starting."""
        systemd.require_systemd()
        if self._previous_directory and is_service_running(self._previous_directory):
            raise FedlocError(
                f"'edge-client run' is using {self._previous_directory}. Stop it first."
            )
        if self.is_scanning:
            Scanner(str(self.settings.get("scanner", "auto")))
            address = Address.parse(self.page)
            if not (
                address.port == self._current_port and is_service_running(SERVICE_STATE_DIRECTORY)
            ):
                require_free_port(*address, "--page")

    def build_steps(self) -> list[Step]:
        user = self.user
        steps = []
        if (systemd.UNIT_DIRECTORY / UNIT_NAME).exists():
            steps.append(Step(f"Stop {UNIT_NAME} meanwhile", lambda: systemd.stop_unit(UNIT_NAME)))
        if not _find_account(user):
            steps.append(Step(f"Create the system user {user}", lambda: _create_user(user)))
        if self._previous_directory:
            description = f"Copy the surveys and settings in {self._previous_directory}"
            steps.append(Step(description, self._copy_previous_directory))
        description = f"Keep the device's data in {SERVICE_STATE_DIRECTORY}, for {user} alone"
        steps.append(Step(description, self._create_state_directory))
        if self._removed_keys:
            keys = ", ".join(self._removed_keys)
            description = f"Remove from config.toml what the fleet now decides: {keys}"
            steps.append(Step(description, lambda: _update_config({}, self._removed_keys)))
        site = self.settings.get("site")
        if self.page or site:
            description = f"Serve the survey page on {self.page}"
            if site:
                description += f", with the site file {site}"
            steps.append(Step(description, lambda: _update_config(self._new_settings, [])))
        if enrolment := self._enrolment:
            description = f"Join {enrolment.site_id} as {enrolment.device}"
            if enrolment.publish_fixes:
                description += ", and publish its fixes"
            steps.append(
                Step(
                    description,
                    lambda: StateDirectory(SERVICE_STATE_DIRECTORY).join_fleet(enrolment),
                )
            )
        description = f"Point edge-client's commands at that directory, with the link {STATE_LINK}"
        steps.append(Step(description, _create_state_link))
        steps.append(
            Step(f"Install {UNIT_NAME}, and start it now and at each boot", self._install_service)
        )
        return steps

    def _copy_previous_directory(self) -> None:
        assert self._previous_directory
        staging_directory = SERVICE_STATE_DIRECTORY.with_suffix(".partial")
        shutil.rmtree(staging_directory, ignore_errors=True)
        ignored = shutil.ignore_patterns(
            StateLayout(self._previous_directory).radio_socket_path.name
        )
        shutil.copytree(self._previous_directory, staging_directory, symlinks=True, ignore=ignored)
        staging_directory.rename(SERVICE_STATE_DIRECTORY)

    def _create_state_directory(self) -> None:
        make_private_directory(SERVICE_STATE_DIRECTORY)
        SERVICE_STATE_DIRECTORY.chmod(0o700)
        account = pwd.getpwnam(self.user)
        for path in (SERVICE_STATE_DIRECTORY, *SERVICE_STATE_DIRECTORY.rglob("*")):
            os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)

    def _install_service(self) -> None:
        def has_started() -> bool:
            if self.is_scanning:  # it shares the radio once all else has started
                return SharedRadio(SERVICE_STATE_DIRECTORY).is_available()
            return is_service_running(SERVICE_STATE_DIRECTORY)

        systemd.install_unit(
            UNIT_NAME, render_unit(self.user, str(self.settings.get("site", ""))), has_started
        )


def build_undo_steps(purge: bool) -> list[Step]:
    steps = [
        Step(f"Stop and remove {UNIT_NAME}", lambda: systemd.uninstall_unit(UNIT_NAME)),
        Step(f"Remove the link {STATE_LINK}", lambda: STATE_LINK.unlink(missing_ok=True)),
    ]
    if purge and SERVICE_STATE_DIRECTORY.exists():
        description = f"Delete {SERVICE_STATE_DIRECTORY}, with its surveys, model and enrolment"
        steps.append(Step(description, lambda: shutil.rmtree(SERVICE_STATE_DIRECTORY)))
    if purge and (account := _find_account(_SYSTEM_USER)) and account.pw_shell.endswith("nologin"):
        description = f"Delete the system user {_SYSTEM_USER}"
        steps.append(Step(description, lambda: systemd.run_system_command("userdel", _SYSTEM_USER)))
    return steps


def is_enabled(setting: object) -> bool:
    """Parse a boolean setting, which a config file may give in quotes."""
    return bool(setting and click.BOOL(str(setting)))


def _find_account(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        return None


def _find_caller() -> pwd.struct_passwd | None:
    """Return the account that called sudo, or is about to."""
    uid = os.getuid() or int(os.environ.get("SUDO_UID", 0))
    return _find_account(systemd.get_user_name(uid)) if uid else None


def _get_default_user() -> str:
    """Return the state directory's owner or else the caller, whose commands can then use it."""
    owner = SERVICE_STATE_DIRECTORY.stat().st_uid if SERVICE_STATE_DIRECTORY.exists() else 0
    account = (_find_account(systemd.get_user_name(owner)) if owner else None) or _find_caller()
    return account.pw_name if account else _SYSTEM_USER


def _find_caller_directory() -> Path | None:
    """Return the state directory that the caller's commands have used so far, if any."""
    directory = Path(account.pw_dir) / HOME_STATE_DIRECTORY if (account := _find_caller()) else None
    return directory if directory and os.path.exists(StateLayout(directory).database_path) else None


def _create_user(name: str) -> None:
    options = ("--system", "--no-create-home", "--shell", "/usr/sbin/nologin")
    systemd.run_system_command("useradd", *options, "--", name)


def _update_config(changes: dict[str, str], removed_keys: list[str]) -> None:
    if changes or removed_keys:
        path = StateLayout(SERVICE_STATE_DIRECTORY).config_path
        document = tomlkit.parse(path.read_text("utf-8-sig") if path.exists() else "")
        for key in removed_keys:
            del document[key]
        document.update(changes)
        write_atomically(path, tomlkit.dumps(document).encode())


def _create_state_link() -> None:
    STATE_LINK.unlink(missing_ok=True)
    STATE_LINK.symlink_to(SERVICE_STATE_DIRECTORY)
