"""The layout of the coordinator's state directory."""

from pathlib import Path


class BrokerDirectory:
    """The files that Mosquitto uses. The directory can be copied to another machine."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "mosquitto.conf"
        self.pid_file = path / "mosquitto.pid"
        self.acl = path / "acl"
        self.ca_certificate = path / "ca.crt"
        self.revocation_list = path / "revoked.crl"
        self.credential = path / "broker.pem"


class CoordinatorDirectory:
    """The path of each file in the state directory `path`. Does no I/O."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "coordinator.db"
        self.fix_database = path / "fixes.db"
        self.model = path / "model.tflite"
        self.service_status = path / "service.json"
        self.settings = path / "settings.toml"
        self.last_broker = path / "last-broker.json"
        self.release_serial = path / "release-serial"
        self.home_assistant_settings = path / "home-assistant.json"

        self.site_file = path / "site.toml"
        self.invalid_site_file = path / "site.invalid.toml"
        """Only in a backup that was made while the site file was invalid."""
        self.imported_site_digest = path / "imported-site-digest"
        """The digest of `site_file` as `init --site` wrote it."""
        self.plans = path / "plans"
        self.stored_site = path / "site.json"
        """The last valid site, with its floor plans embedded."""

        self.console_credential = path / "console.pem"
        self.console_token = path / "console-token"
        self.console_read_only_token = path / "console-read-only-token"

        self.keys = path / "keys"
        self.keys_lock = self.keys / "lock"
        self.registry = self.keys / "registry.json"
        self.authority = self.keys / "authority.pem"
        self.signing_key = self.keys / "signing.key"
        self.coordinator_credential = self.keys / "coordinator.pem"

        self.broker = BrokerDirectory(path / "broker")
