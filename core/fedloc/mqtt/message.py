"""The MQTT message type, separate from the client so that I/O-free logic can import it."""

from dataclasses import dataclass, field

MAX_PAYLOAD_BYTES = 1_900_000
"""Below Mosquitto 2.1's default `max_packet_size` of 2,000,000 bytes."""


@dataclass(frozen=True)
class Publish:
    topic: str
    payload: bytes
    retain: bool = False
    received_s: float = field(default=0.0, compare=False, repr=False)
    """For a received message, the monotonic time of its arrival."""
