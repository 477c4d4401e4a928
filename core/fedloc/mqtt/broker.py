"""A broker's address and the credentials for connecting to it."""

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from fedloc.addresses import format_host, is_loopback
from fedloc.clock import is_clock_unset
from fedloc.errors import FedlocError

LOCAL_BROKER = "mqtt://127.0.0.1:1883"
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_X509_V_FLAG_NO_CHECK_TIME = 0x200000
"""An OpenSSL verification flag that the `ssl` module does not export."""


@dataclass(frozen=True)
class Broker:
    host: str
    port: int
    tls: bool
    credential: Path | None = None
    """A PEM file with the client's private key and certificate."""
    authority: str | None = None
    """The PEM text of the only trusted CA. None selects the system's CAs."""
    login: tuple[str, ...] | None = field(default=None, repr=False)
    """The username and password. Empty is anonymous; None reads them from the environment."""

    @classmethod
    def parse(
        cls,
        url: str,
        allow_plain: bool = False,
        credential: Path | None = None,
        authority: str | None = None,
    ) -> "Broker":
        """Parse `url`. An mqtt:// URL with a non-loopback host requires `allow_plain`."""
        if "@" in url:
            raise FedlocError(
                "A password in the broker's URL would show in process lists. "
                "Set FEDLOC_MQTT_USERNAME and FEDLOC_MQTT_PASSWORD instead."
            )
        invalid_url = FedlocError(
            f"{url!r} is not a broker URL. Write mqtts://HOST:PORT or mqtt://HOST:PORT."
        )
        try:
            parts = urlsplit(url)
            port = parts.port
            host = parts.hostname or ""
            host.encode("idna")
        except ValueError:  # The only error type that urllib and the IDNA codec share.
            raise invalid_url from None
        if parts.scheme not in _DEFAULT_PORTS or not host:
            raise invalid_url
        tls = parts.scheme == "mqtts"
        if not (tls or allow_plain or is_loopback(host)):
            raise FedlocError(
                f"{url} is plain MQTT over a network, where anyone could read or forge updates. "
                "Use mqtts:// (see 'coordinator init'), or pass --allow-plain."
            )
        return cls(host, port or _DEFAULT_PORTS[parts.scheme], tls, credential, authority)

    def __str__(self) -> str:
        scheme = "mqtts" if self.tls else "mqtt"
        return f"{scheme}://{format_host(self.host)}:{self.port}"

    def get_login(self) -> tuple[str, ...]:
        """Return `(username, password)`, `(username,)`, or `()` for an anonymous client."""
        if self.login is not None:
            return self.login
        username = os.environ.get("FEDLOC_MQTT_USERNAME")
        password = os.environ.get("FEDLOC_MQTT_PASSWORD")
        if not username:
            return ()
        return (username,) if password is None else (username, password)

    def create_tls_context(self) -> ssl.SSLContext:
        """With a private `authority`, validity dates are ignored while the clock is unset."""
        context = ssl.create_default_context(cadata=self.authority)
        if self.credential:
            context.load_cert_chain(self.credential)
        if self.authority and is_clock_unset():
            context.verify_flags |= _X509_V_FLAG_NO_CHECK_TIME
        return context
