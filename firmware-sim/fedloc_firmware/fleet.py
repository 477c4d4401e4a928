"""Running a virtual tag against a real MQTT broker."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedloc.federation.enrolment import Enrolment
from fedloc.model.fix import Fix
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.connection import Connected, MqttConnection
from fedloc.mqtt.message import Publish
from fedloc.surveys.scan import Scan
from fedloc_firmware.virtual_tag import TagActions, VirtualTag

log = logging.getLogger(__name__)

_MIN_RECEIVE_TIMEOUT_S = 0.01
_MAX_RECEIVE_TIMEOUT_S = 1.0


@contextmanager
def connect_to_broker(
    url: str, allow_plain: bool, enrolment: Enrolment | None
) -> Iterator[MqttConnection]:
    """Connect to `url`, with the client certificate of `enrolment` if there is one."""
    with tempfile.NamedTemporaryFile("w") as credential_file:  # `ssl` loads keys only from files
        if enrolment:
            credential_file.write(enrolment.credential)
            credential_file.flush()
            broker = Broker.parse(url, allow_plain, Path(credential_file.name), enrolment.authority)
        else:
            broker = Broker.parse(url, allow_plain, None, None)
        with MqttConnection(broker, [], quiet=True) as connection:
            yield connection


def run_tag(
    tag: VirtualTag,
    connection: MqttConnection,
    scans: Iterator[Scan],
    interval_s: float,
    on_fix: Callable[[Fix], None],
) -> None:
    """Give `tag` a scan every `interval_s`, and relay its messages, until interrupted.

    The tag still installs new models after `scans` is exhausted.
    """
    next_scan_s = 0.0
    logged_serial = 0
    while True:
        connection.check_first_connection()
        timeout_s = max(next_scan_s - time.monotonic(), _MIN_RECEIVE_TIMEOUT_S)
        event = connection.receive(min(timeout_s, _MAX_RECEIVE_TIMEOUT_S))
        actions = TagActions()
        if isinstance(event, Connected):
            actions = tag.handle_connect()
        elif event:
            actions = tag.handle_message(event.topic, event.payload)
        elif connection.has_connected and time.monotonic() >= next_scan_s:
            next_scan_s = time.monotonic() + interval_s
            actions = tag.poll(next(scans, None))
        for topic, is_subscribed in actions.subscriptions:
            connection.subscribe(topic, is_subscribed)
        for topic, payload in actions.publications:
            connection.publish(Publish(topic, payload), qos=0)
        for fix in actions.fixes:
            on_fix(fix)
        if tag.rejected_serial != logged_serial:
            logged_serial = tag.rejected_serial
            log.warning("The fleet's new model does not fit this board. Keeping the old one.")
