"""Downloading a model or a site description from the coordinator, one chunk at a time."""

import math

from fedloc.federation.downlink import Chunk
from fedloc.federation.uplink import Fetch

_RETRY_S = 3.0


class Download:
    def __init__(self, digest: str) -> None:
        self.digest = digest
        self._content = bytearray()
        self._request_due_s = -math.inf

    def build_request(self, now_s: float) -> Fetch | None:
        """Return a request for the next chunk, or None if one was sent within `_RETRY_S`."""
        if now_s < self._request_due_s:
            return None
        self._request_due_s = now_s + _RETRY_S
        return Fetch(bytes.fromhex(self.digest), len(self._content))

    def add_chunk(self, chunk: Chunk, body: bytes) -> bytes | None:
        """Return the whole content if `chunk` completes it.

        The download then restarts from offset 0, in case the content turns out to be invalid.
        """
        if chunk.digest != self.digest or chunk.offset != len(self._content) or not body:
            return None
        self._content += body
        if len(self._content) < chunk.total:
            self._request_due_s = -math.inf
            return None
        content = bytes(self._content)
        self._content = bytearray()
        return content
