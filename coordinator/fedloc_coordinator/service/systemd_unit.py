"""`coordinator unit`: one systemd service for the coordinator, its console and its broker."""

from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from fedloc import systemd
from fedloc.addresses import require_free_port
from fedloc.errors import FedlocError
from fedloc.model.model import Model
from fedloc.storage.files import is_service_running, lock_state_directory
from fedloc.surveys.site import Site, load_site
from fedloc.web.server import Address
from fedloc_coordinator.config import load_config
from fedloc_coordinator.pki import apparmor, mosquitto
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.storage.service_status import ServiceStatus
from fedloc_coordinator.storage.startup import load_initial_checkpoint
from fedloc_coordinator.storage.store import CoordinatorStore

UNIT_NAME = "fedloc-coordinator.service"
_DEFAULT_CONSOLE_PORT = 8443


def uninstall_unit() -> None:
    systemd.uninstall_unit(UNIT_NAME)
    apparmor.remove_rules()


class SystemdUnit:
    """The service runs as the owner of the state directory, so that their commands can reach it."""

    def __init__(
        self,
        state_directory: Path,
        site_path: Path | None,
        config_path: Path | None,
        console: str | None,
    ) -> None:
        self._paths = CoordinatorDirectory(state_directory.resolve())
        self._registry = FleetPki(state_directory).load_registry()
        console = console or f"{self._registry.listen}:{_DEFAULT_CONSOLE_PORT}"
        self.console_address = Address.parse(console)
        # Validate both files now, so that an error appears here and not in the journal.
        load_site(site_path)
        load_config(config_path, "default")
        self._writable_paths = [self._paths.path]
        self._arguments: list[object] = ["serve", "--state", self._paths.path, "--run-broker"]
        self._arguments += ["--console", console]
        if site_path:
            self._arguments += ["--site", site_path.resolve()]
            self._writable_paths.append(site_path.resolve().parent)
        if config_path:
            self._arguments += ["--config", config_path.resolve()]

    def render(self) -> str:
        template = (files(__package__) / "assets" / UNIT_NAME).read_text()
        return template.format(
            command=systemd.format_command_line("fedloc_coordinator", *self._arguments),
            user=systemd.get_user_name(self._paths.path.stat().st_uid),
            writable=" ".join(map(systemd.quote_word, self._writable_paths)),
        )

    def install(self, model: Model | None, replace_model: bool) -> None:
        """Install and start the unit, and wait until it serves the console.

        `model` is stored in the state directory, so the unit does not depend on its file.
        """
        systemd.require_systemd()
        mosquitto.require_executable()
        was_installed = systemd.stop_unit(UNIT_NAME)
        try:
            self._prepare_state(model, replace_model)
        except FedlocError:
            if was_installed:
                with suppress(FedlocError):
                    systemd.run_system_command("systemctl", "start", UNIT_NAME)
            raise
        apparmor.install_rules(self._paths.broker)
        systemd.install_unit(UNIT_NAME, self.render(), self._is_ready)

    def _is_ready(self) -> bool:
        path = self._paths.path
        return is_service_running(path) and bool(ServiceStatus.load(path).console)

    def _prepare_state(self, model: Model | None, replace_model: bool) -> None:
        registry = self._registry
        with lock_state_directory(self._paths.path):
            require_free_port(self.console_address.host, self.console_address.port, "--console")
            if not mosquitto.find_running_pid(self._paths.broker):
                require_free_port(registry.listen, registry.port, "'coordinator init --port'")
            if model:
                store = CoordinatorStore(self._paths.path)
                store.save(
                    load_initial_checkpoint(store, model, registry.site_id, replace_model, Site())
                )
            self._paths.service_status.unlink(missing_ok=True)
