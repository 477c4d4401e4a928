"""Host names and addresses."""

import fcntl
import ipaddress
import socket
from contextlib import suppress

from fedloc.errors import FedlocError

_SIOCGIFADDR = 0x8915


def is_loopback(host: str) -> bool:
    """Return whether `host` is loopback. Names are not resolved, as DNS answers can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def format_host(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def require_free_port(host: str, port: int, option: str) -> None:
    """Raise FedlocError unless a server could listen. `option` is the flag that sets the port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise FedlocError(
            f"Cannot listen on {format_host(host)}:{port}. Another program has that port, or the "
            f"address is not this machine's. Choose another with {option}."
        ) from error


def get_lan_address() -> str:
    """Return this machine's first non-loopback IPv4 address, or else its mDNS name."""
    names = sorted(
        (name for _, name in socket.if_nameindex()), key=lambda name: name[0] not in "we"
    )
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for name in names:
            with suppress(OSError):
                ifreq = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if not is_loopback(address := socket.inet_ntoa(ifreq[20:24])):
                    return address
    return f"{socket.gethostname()}.local"
