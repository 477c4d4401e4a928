"""Who may open the survey page. On loopback it is open. Beyond, it has a token and TLS."""

import sys
from pathlib import Path

from fedloc.web.certificate import ensure_certificate, explain_browser_warning
from fedloc.web.server import Address, ensure_token
from fedloc_edge.storage.locations import StateLayout


class PageAccess:
    def __init__(self, state_directory: Path, address: str) -> None:
        self.address = Address.parse(address)
        self.token_path: Path | None = None
        self.certificate_path: Path | None = None
        if self.address.needs_tls:
            layout = StateLayout(state_directory)
            self.token_path = layout.page_token_path
            self.certificate_path = ensure_certificate(
                layout.page_certificate_path, self.address.public_host
            )

    @property
    def link(self) -> str:
        return self.address.format_link(ensure_token(self.token_path) if self.token_path else None)

    def print_link(self, qr_code: bool) -> None:
        """Only the link goes to standard output."""
        if qr_code and self.token_path:
            import segno

            segno.make(self.link, error="l", micro=False).terminal(
                sys.stderr, border=2, compact=True
            )
        print(self.link, flush=True)
        if self.certificate_path:
            print(explain_browser_warning(self.certificate_path), file=sys.stderr)
