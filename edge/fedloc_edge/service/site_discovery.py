"""Finding a device's site from the retained announcements on its broker."""

import logging
from collections.abc import Callable

from fedloc.errors import FedlocError
from fedloc.federation.topics import parse_site_id
from fedloc.mqtt.connection import Connected, MqttConnection
from fedloc.mqtt.message import Publish

log = logging.getLogger(__name__)

_DISCOVERY_TIMEOUT_S = 0.3
"""How long to wait for another site's retained announcement."""


def receive_site_id(
    connection: MqttConnection,
    receive_event: Callable[[MqttConnection, float], Connected | Publish | None],
    should_stop: Callable[[], bool],
) -> str | None:
    """Wait for the only site on `connection`. Raises FedlocError if there are several.

    Return None if the broker has no site and `should_stop()` is true.
    """
    site_ids: set[str] = set()
    while True:
        event = receive_event(connection, _DISCOVERY_TIMEOUT_S)
        if isinstance(event, Connected):
            log.info("Waiting for a coordinator on %s.", connection.broker)
        elif event is None:
            if site_ids:
                break
            if connection.is_connected and should_stop():
                return None
        elif event.payload and (site_id := parse_site_id(event.topic)):
            if site_id in site_ids:
                break
            site_ids.add(site_id)
    if len(site_ids) > 1:
        raise FedlocError(
            f"The broker has several sites: {', '.join(sorted(site_ids))}. "
            "Choose one with --site-id."
        )
    return site_ids.pop()
