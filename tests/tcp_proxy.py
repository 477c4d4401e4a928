"""A loopback TCP proxy whose link can be cut or stalled."""

import socket
import threading
from contextlib import suppress

_CHUNK_BYTES = 65_536


class TcpProxy:
    """A context manager that forwards 127.0.0.1:`port` to 127.0.0.1:`target_port`."""

    def __init__(self, target_port):
        self._target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = set()
        self._is_cut = False
        self._flowing = threading.Event()
        self._flowing.set()

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut_link()
        self._flowing.set()
        _shut_down(self._listener)
        self._listener.close()

    def cut_link(self):
        """Close every connection, and each new one until `restore_link`."""
        self._is_cut = True
        for connection in list(self._sockets):
            _shut_down(connection)

    def stall_link(self):
        """Hold all data in both directions until `restore_link`."""
        self._flowing.clear()

    def restore_link(self):
        self._is_cut = False
        self._flowing.set()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve_client, args=(client,), daemon=True).start()

    def _serve_client(self, client):
        with (
            client,
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self._target_port)) as server,
        ):
            self._sockets |= {client, server}
            if not self._is_cut:
                downlink = threading.Thread(target=self._copy_data, args=(server, client))
                downlink.daemon = True
                downlink.start()
                self._copy_data(client, server)
                downlink.join()
            self._sockets -= {client, server}

    def _copy_data(self, source, destination):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(_CHUNK_BYTES):
                self._flowing.wait()
                destination.sendall(data)
        _shut_down(source)
        _shut_down(destination)


def _shut_down(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
