"""A device's session with the coordinator: the handshake, heartbeats and replay protection.

Only announcements from a boot of the coordinator that has echoed the device's nonce are followed,
in rising sequence. That rejects replayed messages, yet follows a coordinator that was restarted or
restored from a backup.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedloc.errors import ProtocolError
from fedloc.federation.downlink import Announcement, Invitation, Welcome
from fedloc.federation.topics import Topics
from fedloc.federation.uplink import HEARTBEAT_S, DeviceAlert, Hello
from fedloc.mqtt.message import Publish
from fedloc_edge.client.actions import Outbox

if TYPE_CHECKING:
    from fedloc.federation.encryption import MessageEncryptor

_FIRST_RETRY_S = 3.0
_MAX_RETRY_DOUBLINGS = 8
_REMINDER_INTERVAL_S = 15.0
_INSTANCE_BYTES = 4
_NONCE_BYTES = 8
_MAX_UNVERIFIED_BOOTS = 2


@dataclass(frozen=True)
class HelloContent:
    """The fields of a `Hello` that describe the device rather than the session."""

    digest_prefix: bytes
    revision: int
    scan_count: int
    link_dbm: int
    withdrawn_version: int
    alerts: tuple[DeviceAlert, ...]


@dataclass(frozen=True)
class ReceivedAnnouncement:
    announcement: Announcement
    patch: bytes
    """In the check phase, the difference from the published model to the candidate."""


class Session:
    def __init__(
        self,
        topics: Topics,
        device: str,
        encryptor: "MessageEncryptor | None",
        outbox: Outbox,
        build_hello_content: Callable[[], HelloContent],
    ) -> None:
        self.topics = topics
        self.device = device
        self.encryptor = encryptor
        self.hello_topic = topics.get_device_topic(device, "hello")
        self._outbox = outbox
        self._build_hello_content = build_hello_content
        self._instance = secrets.token_bytes(_INSTANCE_BYTES)
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        self._verified_boot = ""
        self._latest_boot = ""
        self._min_sequence = 0
        self._announcements_by_boot: dict[str, ReceivedAnnouncement] = {}
        self._is_answered = False
        self._hello_sent_s = 0.0
        self._hello_due_s = 0.0
        self._retry_count = 0

    @property
    def latest_announcement(self) -> Announcement | None:
        received = self._announcements_by_boot.get(self._verified_boot)
        return received.announcement if received else None

    @property
    def pending_announcement(self) -> ReceivedAnnouncement | None:
        """The latest announcement, unless it is answered or predates the handshake."""
        received = self._announcements_by_boot.get(self._verified_boot)
        if received is None or self._is_answered:
            return None
        return received if received.announcement.sequence >= self._min_sequence else None

    def mark_answered(self) -> None:
        self._is_answered = True

    def get_invitation(self, announcement: Announcement) -> Invitation:
        """Return this device's invitation, or one with a budget of 0 if it has none."""
        return announcement.invited.get(self.device, Invitation(0, 0))

    def handle_connect(self, now_s: float) -> None:
        self._is_answered = False
        self._start_handshake(now_s)

    def handle_announcement(self, announcement: Announcement, patch: bytes, now_s: float) -> bool:
        """Record `announcement`. Return whether it is new and from the verified boot."""
        previous = self._announcements_by_boot.get(announcement.boot)
        if previous and previous.announcement.sequence >= announcement.sequence:
            return False
        self._announcements_by_boot[announcement.boot] = ReceivedAnnouncement(announcement, patch)
        self._latest_boot = announcement.boot
        if announcement.boot == self._verified_boot:
            self._is_answered = False
            return True
        if previous is None:
            boots = [boot for boot in self._announcements_by_boot if boot != self._verified_boot]
            for boot in boots[:-_MAX_UNVERIFIED_BOOTS]:
                del self._announcements_by_boot[boot]
            self._start_handshake(now_s)
        return False

    def handle_welcome(self, welcome: Welcome, now_s: float) -> bool:
        """Complete the handshake if `welcome` echoes the nonce. Return whether it does."""
        if welcome.nonce != self._nonce.hex():
            return False
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        if welcome.boot != self._verified_boot:
            self._is_answered = False
        self._verified_boot = welcome.boot
        self._min_sequence = welcome.sequence
        self._hello_due_s = now_s + HEARTBEAT_S
        self._retry_count = 0
        return True

    def check_hello_echo(self, payload: bytes) -> None:
        """Raise ProtocolError if another device sent `payload` on this device's hello topic."""
        if self.encryptor:
            payload = self.encryptor.key.decrypt(self.hello_topic, payload).payload
        if Hello.unpack(payload).instance != self._instance:
            raise ProtocolError(
                "another device uses this id, as a cloned SD card would; give one of them "
                "its own with --id, or enrol it"
            )

    def tick(self, now_s: float) -> None:
        if now_s >= self._hello_due_s:
            self.send_hello(now_s)

    def schedule_hello(self, due_s: float = 0.0) -> None:
        """Send a hello at the first tick from `due_s` on."""
        self._hello_due_s = due_s

    def schedule_reminder(self) -> None:
        """Bring the next hello forward, but send no more than one in `_REMINDER_INTERVAL_S`."""
        self._hello_due_s = min(self._hello_due_s, self._hello_sent_s + _REMINDER_INTERVAL_S)

    def send_hello(self, now_s: float) -> None:
        """Send a hello, and retry with exponential backoff until a welcome arrives."""
        content = self._build_hello_content()
        hello = Hello(
            self._nonce,
            self._instance,
            content.digest_prefix,
            content.revision,
            content.scan_count,
            content.link_dbm,
            content.withdrawn_version,
            content.alerts,
        )
        self._publish(self.hello_topic, hello.pack(), self._latest_boot)
        backoff_s = _FIRST_RETRY_S * 2 ** min(self._retry_count, _MAX_RETRY_DOUBLINGS)
        self._hello_due_s = now_s + min(backoff_s, HEARTBEAT_S)
        self._hello_sent_s = now_s
        self._retry_count += 1

    def send_message(self, kind: str, payload: bytes) -> None:
        self._publish(self.topics.get_device_topic(self.device, kind), payload, self._verified_boot)

    def _publish(self, topic: str, payload: bytes, boot: str) -> None:
        if self.encryptor:
            payload = self.encryptor.encrypt(topic, payload, boot)
        self._outbox.append(Publish(topic, payload))

    def _start_handshake(self, now_s: float) -> None:
        self._retry_count = 0
        if self.encryptor:
            # The certificate that the broker retains may be that of an earlier SD card.
            topic = self.topics.get_device_topic(self.device, "key")
            self._outbox.append(Publish(topic, self.encryptor.certificate, retain=True))
        self.send_hello(now_s)
