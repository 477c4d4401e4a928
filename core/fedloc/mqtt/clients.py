"""Construction of paho clients. Each client serves one connection attempt."""

import secrets
import socket
import ssl
from contextlib import suppress
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from fedloc.mqtt.broker import Broker


class ErrorRecordingSocket(ssl.SSLSocket):
    """Stores the first TLS error, which paho reports only as a lost connection.

    In TLS 1.3, the alert that rejects a client certificate arrives after the handshake.
    """

    tls_error: ssl.SSLError | None = None

    def do_handshake(self, block: bool = False) -> None:
        try:
            super().do_handshake(block)
        except OSError:
            self.close()  # paho drops a socket whose handshake fails, without closing it
            raise

    def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
        try:
            return super().recv(buflen, flags)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise
        except ssl.SSLError as error:
            self.tls_error = self.tls_error or error
            raise

    def send(self, data: Any, flags: int = 0) -> int:
        try:
            return super().send(data, flags)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise
        except (ssl.SSLError, ConnectionError):
            # The broker may close before the first write. Its alert is then still unread.
            with suppress(OSError):
                self.recv(1)
            raise


class ClientFactory:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        # Random, so that no device can evict another by reusing its client id.
        self._client_id = f"fedloc-{secrets.token_hex(8)}"
        self._tls_context = broker.create_tls_context() if broker.tls else None
        if self._tls_context:
            self._tls_context.sslsocket_class = ErrorRecordingSocket

    def create_client(self, protocol: MQTTProtocolVersion) -> Client:
        """Return an unconnected client. The caller drives it with `Client.loop`."""
        client = Client(CallbackAPIVersion.VERSION2, self._client_id, protocol=protocol)
        if self._tls_context:
            if self._broker.credential:
                # Load a renewed certificate. If the file is unreadable, use the previous one.
                with suppress(OSError):
                    self._tls_context.load_cert_chain(self._broker.credential)
            client.tls_set_context(self._tls_context)
        if login := self._broker.get_login():
            client.username_pw_set(*login)
        client.max_inflight_messages_set(0)
        client.on_socket_open = _disable_nagle
        # With this callback set, `publish` only enqueues, and only `loop` writes to the socket.
        client.on_socket_register_write = lambda *_: None
        return client


def _disable_nagle(client: Client, userdata: Any, client_socket: Any) -> None:
    """Nagle's algorithm would delay each small message by 40 ms."""
    client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
