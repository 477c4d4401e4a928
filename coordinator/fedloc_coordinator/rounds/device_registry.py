"""Tracks the devices: their presence, their rate limits, and duplicate ids."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated

from fedloc.errors import ProtocolError
from fedloc.federation.downlink import CHUNK_BYTES, PROTOCOL_VERSION
from fedloc.federation.uplink import DIGEST_PREFIX_BYTES, HEARTBEAT_S, DeviceAlert, Hello, RoundId
from fedloc.storage.serialization import Key
from fedloc_coordinator.rounds.convergence import RunProgress

MAX_DEVICE_COUNT = 20_000
ONLINE_S = 2.5 * HEARTBEAT_S
_MAX_TOKENS = 20.0
_TOKENS_PER_S = 1.0
_HELLO_COST = 1.0
_FETCH_COST = 2.0
"""In tokens, for a whole download."""
_MAX_INSTANCE_COUNT = 4
DIGEST_PREFIX_LENGTH = 2 * DIGEST_PREFIX_BYTES
"""The hex digits of a model's digest that a `DeviceRecord` holds."""


@dataclass(frozen=True)
class DeviceRecord:
    """The content of a device's last hello, and the last rounds that it took part in."""

    protocol: Annotated[int, Key("protocol")] = PROTOCOL_VERSION
    revision: Annotated[int, Key("revision")] = -1
    learned_revision: Annotated[int, Key("learned_revision")] = -1
    scan_count: Annotated[int, Key("scans")] = 0
    link_dbm: Annotated[int | None, Key("link_dbm")] = None
    digest: Annotated[str, Key("digest")] = ""
    withdrawn_version: Annotated[int, Key("withdrawn_version")] = 0
    alerts: Annotated[tuple[DeviceAlert, ...], Key("notices")] = ()
    last_invited: Annotated[int, Key("last_invited")] = 0
    last_accepted: Annotated[int, Key("last_taken")] = 0
    missed_deadline_s: Annotated[float, Key("missed_deadline_s")] = 0.0
    """The `deadline_s` setting if the device did not answer its last round in time, or else 0."""


@dataclass
class _Presence:
    last_seen_s: float
    tokens: float = _MAX_TOKENS
    last_refill_s: float = 0.0
    instances: list[bytes] = field(default_factory=list)
    """The recent values of `Hello.instance`, oldest first."""
    last_hello_s: float = 0.0
    has_timed_out: bool = False
    """It missed a round's deadline, and is not invited until its next message."""
    missed_round_id: RoundId | None = None
    """The last announcement whose phase ended without the device's response."""
    is_slow: bool = False
    """It has answered after a deadline, so waiting longer for it is worthwhile."""
    retry_key: tuple[int, bool] | None = None
    """Its data revision and `is_slow` when a training run was last restarted for it."""

    def consume_tokens(self, cost: float, now_s: float) -> bool:
        """Take `cost` from the token bucket. Return False, and take nothing, if it holds less."""
        self.tokens = min(self.tokens + (now_s - self.last_refill_s) * _TOKENS_PER_S, _MAX_TOKENS)
        self.last_refill_s = now_s
        if self.tokens < cost:
            return False
        self.tokens -= cost
        return True


class DeviceRegistry:
    def __init__(self, records: Mapping[str, DeviceRecord]) -> None:
        self._records = dict(records)
        self.last_arrival_s = -ONLINE_S
        self._presences: dict[str, _Presence] = {}

    @property
    def records(self) -> Mapping[str, DeviceRecord]:
        return self._records

    def handle_hello(self, device: str, hello: Hello, is_converged: bool, now_s: float) -> bool:
        """Record `hello`, and return whether it calls for a new training run.

        Raises ProtocolError to reject it.
        """
        is_arrival = self._register_device(device, now_s)
        presence = self._presences[device]
        # A restart has a new instance. Only a second device brings an earlier instance back.
        if hello.instance in presence.instances[:-1] and now_s - presence.last_hello_s <= ONLINE_S:
            raise ProtocolError("two devices use this id, as cloned SD cards would")
        if hello.instance not in presence.instances[-1:]:
            recent = presence.instances[1 - _MAX_INSTANCE_COUNT :]
            presence.instances = [instance for instance in recent if instance != hello.instance]
            presence.instances.append(hello.instance)
            is_arrival = True
        presence.last_hello_s = now_s
        presence.has_timed_out = False
        previous = self._records[device]
        self._records[device] = replace(
            previous,
            protocol=PROTOCOL_VERSION,
            revision=hello.revision,
            scan_count=hello.scan_count,
            digest=hello.digest.hex(),
            link_dbm=hello.link_dbm or None,
            withdrawn_version=hello.withdrawn_version,
            alerts=hello.alerts,
        )
        has_new_revision = hello.revision != previous.revision
        if not hello.scan_count:  # if it removed its last survey, the others retrain without it
            return bool(previous.scan_count) and has_new_revision
        has_missed_run = is_converged and is_arrival and hello.revision != previous.learned_revision
        return has_new_revision or not previous.scan_count or has_missed_run

    def record_version_mismatch(self, device: str, protocol: int, now_s: float) -> None:
        """Record a device that cannot take part, so that `status` can give the reason."""
        self._register_device(device, now_s)
        self._records[device] = replace(self._records[device], protocol=protocol)

    def record_activity(self, device: str, now_s: float) -> None:
        if presence := self._presences.get(device):
            presence.last_seen_s = now_s
            presence.has_timed_out = False

    def authorize_fetch(self, device: str, total_bytes: int, now_s: float) -> bool:
        """Charge one chunk of a download to the rate limit, as a fetch is far smaller than it."""
        if device not in self._presences:
            return False
        self.record_activity(device, now_s)
        cost = _FETCH_COST * min(CHUNK_BYTES / total_bytes, 1)
        return self._presences[device].consume_tokens(cost, now_s)

    def record_invitations(self, devices: Iterable[str], round: int) -> None:
        for device in devices:
            self._records[device] = replace(self._records[device], last_invited=round)

    def record_model_digest(self, device: str, digest: str) -> None:
        self._records[device] = replace(self._records[device], digest=digest[:DIGEST_PREFIX_LENGTH])

    def record_missing_responses(self, devices: Iterable[str], round_id: RoundId) -> None:
        """Record that the phase of `round_id` has ended without a response from `devices`."""
        for device in self._presences.keys() & devices:
            self._presences[device].missed_round_id = round_id

    def record_timeouts(self, devices: Iterable[str]) -> None:
        """Invite `devices` to no further round until their next message."""
        for device in self._presences.keys() & devices:
            self._presences[device].has_timed_out = True

    def set_missed_deadline(self, devices: Iterable[str], deadline_s: float) -> None:
        for device in devices:
            self._records[device] = replace(self._records[device], missed_deadline_s=deadline_s)

    def detect_late_response(self, device: str, payload: bytes) -> bool:
        """Return whether `payload` answers a phase that `device` missed. If so, mark it as slow."""
        presence = self._presences.get(device)
        if presence is None or presence.missed_round_id is None:
            return False
        is_late = payload.startswith(presence.missed_round_id.pack())
        presence.is_slow |= is_late
        return is_late

    def has_slow_device(self, devices: Iterable[str]) -> bool:
        return any(self._presences[device].is_slow for device in self._presences.keys() & devices)

    def claim_retry(self, device: str, progress: RunProgress, round_number: int) -> bool:
        """Return whether to restart the training run, because it went on without `device`.

        That is so if it missed a deadline, and the run has ended or has not accepted an update from
        it for half of its rounds. A device gets one retry for each revision of its data, and one
        more once it is known to be slow, so an unreliable device cannot keep the fleet training.
        """
        record = self._records[device]
        presence = self._presences[device]
        retry_key = (record.revision, presence.is_slow)
        if not record.missed_deadline_s or not record.scan_count or presence.retry_key == retry_key:
            return False
        run_midpoint = (progress.run_start + round_number) / 2
        if not progress.is_converged and record.last_accepted > run_midpoint:
            return False
        presence.retry_key = retry_key
        return True

    def record_accepted_updates(self, devices: Iterable[str], round: int) -> None:
        for device in devices:
            self._records[device] = replace(self._records[device], last_accepted=round)
            self.mark_revision_learned(device)

    def mark_revision_learned(self, device: str) -> None:
        """Record that a round has trained on the current data of `device`."""
        record = self._records[device]
        self._records[device] = replace(record, learned_revision=record.revision)

    def list_online_devices(self, now_s: float) -> list[str]:
        return [
            device
            for device, presence in self._presences.items()
            if now_s - presence.last_seen_s <= ONLINE_S
            and not presence.has_timed_out
            and self._records[device].protocol == PROTOCOL_VERSION
        ]

    def list_eligible_devices(self, now_s: float) -> list[str]:
        """Return the devices that are online and have scans."""
        online = self.list_online_devices(now_s)
        return [device for device in online if self._records[device].scan_count]

    def _register_device(self, device: str, now_s: float) -> bool:
        """Charge a hello to the rate limit, and return whether `device` was offline until now."""
        if device not in self._records and len(self._records) >= MAX_DEVICE_COUNT:
            self._evict_stalest_device(now_s)
        self._records.setdefault(device, DeviceRecord())
        presence = self._presences.get(device)
        is_arrival = presence is None or now_s - presence.last_seen_s > ONLINE_S
        if is_arrival:
            self.last_arrival_s = now_s
        presence = self._presences.setdefault(device, _Presence(now_s))
        presence.last_seen_s = now_s
        if not presence.consume_tokens(_HELLO_COST, now_s):
            raise ProtocolError(f"it sends hello too often, max {_TOKENS_PER_S:g} a second")
        return is_arrival

    def _evict_stalest_device(self, now_s: float) -> None:
        records = self._records
        last_round = max(record.last_invited for record in records.values())
        invited = {
            name for name, record in records.items() if record.last_invited == last_round > 0
        }
        evictable = records.keys() - self.list_online_devices(now_s) - invited
        if not evictable:
            raise ProtocolError(f"the fleet already has {MAX_DEVICE_COUNT:,} devices")
        device = min(evictable, key=lambda name: (records[name].last_invited, name))
        del records[device]
        self._presences.pop(device, None)
