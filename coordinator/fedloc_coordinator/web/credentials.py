"""The console's two access tokens and its TLS certificate. Each is created on first use."""

from pathlib import Path

from fedloc.web.certificate import ensure_certificate, explain_browser_warning
from fedloc.web.server import Address, ensure_token
from fedloc_coordinator.state_directory import CoordinatorDirectory


class ConsoleCredentials:
    def __init__(self, state_directory: Path) -> None:
        self._paths = CoordinatorDirectory(state_directory)

    def ensure_certificate(self, address: Address) -> Path | None:
        """Return the path of the certificate for `address`, or None if it needs no TLS."""
        if not address.needs_tls:
            return None
        return ensure_certificate(self._paths.console_credential, address.public_host)

    def ensure_token(self, read_only: bool = False) -> str:
        paths = self._paths
        return ensure_token(paths.console_read_only_token if read_only else paths.console_token)

    def format_link(self, address: Address, read_only: bool = False) -> str:
        return address.format_link(self.ensure_token(read_only))

    def explain_browser_warning(self, address: Address) -> str:
        """Return advice on the self-signed certificate, or "" if `address` needs no TLS."""
        certificate_path = self.ensure_certificate(address)
        return explain_browser_warning(certificate_path) if certificate_path else ""

    def reset_tokens(self) -> None:
        """Delete both tokens, which invalidates all earlier links."""
        self._paths.console_token.unlink(missing_ok=True)
        self._paths.console_read_only_token.unlink(missing_ok=True)
