"""The location and layout of a device's state directory. Every command imports this module."""

from pathlib import Path

HOME_STATE_DIRECTORY = ".local/state/fedloc"
"""Relative to a user's home directory."""
SERVICE_STATE_DIRECTORY = Path("/var/lib/fedloc")
STATE_LINK = Path("/etc/fedloc-state")
"""`edge-client setup` points this symlink at `SERVICE_STATE_DIRECTORY`."""


def get_default_state_directory() -> Path:
    return STATE_LINK.readlink() if STATE_LINK.is_symlink() else Path.home() / HOME_STATE_DIRECTORY


class StateLayout:
    """The file names of a state directory. Unlike `StateDirectory`, it does no I/O."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.toml"
        self.credential_path = path / "credential.pem"
        self.database_path = path / "device.db"
        self.enrolment_path = path / "enrolment.json"
        self.fix_queue_path = path / "fix-queue.db"
        self.model_path = path / "model.tflite"
        self.page_certificate_path = path / "page.pem"
        self.page_token_path = path / "page-token"
        self.radio_socket_path = path / "radio.socket"
        self.site_path = path / "site.json"
