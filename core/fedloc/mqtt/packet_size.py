"""Query of a broker's packet size limit, which only an MQTT 5 CONNACK states (3.2.2.3.6)."""

import time
from contextlib import suppress
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import MQTTErrorCode, MQTTProtocolVersion

from fedloc.mqtt.broker import Broker
from fedloc.mqtt.clients import ClientFactory

PUBLISH_OVERHEAD_BYTES = 256
"""Reserved in each packet for the PUBLISH header and the topic."""
_CONNACK_TIMEOUT_S = 3.0


def query_max_packet_bytes(broker: Broker, client_factory: ClientFactory) -> int | None:
    """Connect once with MQTT 5. Return None if `broker` states no limit or supports only 3.1.1.

    Raise OSError if `broker` is unreachable.
    """
    max_packet_bytes: int | None = None

    def on_connect(client: Client, userdata: Any, flags: Any, code: Any, properties: Any) -> None:
        nonlocal max_packet_bytes
        max_packet_bytes = getattr(properties, "MaximumPacketSize", None)
        client.disconnect()

    client = client_factory.create_client(MQTTProtocolVersion.MQTTv5)
    client.on_connect = on_connect
    client.connect(broker.host, broker.port)
    deadline_s = time.monotonic() + _CONNACK_TIMEOUT_S
    # paho 2.1 raises these for a 3.1.1 return code that is not an MQTT 5 reason code.
    with suppress(KeyError, ValueError):
        while time.monotonic() < deadline_s:
            if client.loop(0.1) != MQTTErrorCode.MQTT_ERR_SUCCESS:
                break
    return max_packet_bytes
