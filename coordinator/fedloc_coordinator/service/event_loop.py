"""The service's main loop: it passes MQTT events to the round logic and executes its actions."""

import logging
import time
from collections.abc import Callable, Sequence

from fedloc.errors import DiskError, ProtocolError
from fedloc.model.model import Model
from fedloc.mqtt.connection import Connected, MqttConnection
from fedloc.mqtt.message import Publish
from fedloc.surveys.site import Site
from fedloc_coordinator.evaluation.mismatches import check_site
from fedloc_coordinator.monitoring.alerts import AlertKind
from fedloc_coordinator.rounds.machine import Action, RoundStateMachine
from fedloc_coordinator.rounds.message_log import MessageLogEntry, RoundSummary
from fedloc_coordinator.rounds.state import Checkpoint
from fedloc_coordinator.service.authenticator import DeviceAuthenticator
from fedloc_coordinator.service.releases import ReleasePublisher
from fedloc_coordinator.service.site_source import SiteSource
from fedloc_coordinator.service.state_writer import StateWriter
from fedloc_coordinator.service.status_reporter import StatusReporter
from fedloc_coordinator.storage.store import CoordinatorStore

log = logging.getLogger(__name__)

_RECEIVE_TIMEOUT_S = 0.05
_MAINTENANCE_INTERVAL_S = 0.5
_WRITE_RETRY_INTERVAL_S = 1.0

RoundCallback = Callable[[RoundSummary, Model], None]
"""Called after each round, with its summary and the published model."""


class EventLoop:
    def __init__(
        self,
        *,
        create_rounds: Callable[[Checkpoint, Site], RoundStateMachine],
        checkpoint: Checkpoint,
        site: Site,
        site_source: SiteSource,
        connection: MqttConnection,
        authenticator: DeviceAuthenticator | None,
        releases: ReleasePublisher,
        store: CoordinatorStore,
        writer: StateWriter,
        reporter: StatusReporter,
        on_round: RoundCallback,
    ) -> None:
        self._create_rounds = create_rounds
        self._rounds = create_rounds(checkpoint, site)
        self._site = site
        self._site_source = site_source
        self._connection = connection
        self._authenticator = authenticator
        self._releases = releases
        self._store = store
        self._writer = writer
        self._reporter = reporter
        self._on_round = on_round
        self._maintenance_due_s = 0.0
        self._has_round_limit = False

    def has_working_radio(self, device_id: str) -> bool:
        """Return False while `device_id` reports a failed radio. Any thread may call this."""
        record = self._rounds.device_registry.records.get(device_id)
        alerts = record.alerts if record else ()
        return all(alert.kind != AlertKind.RADIO_FAILED for alert in alerts)

    def set_round_limit(self, round_count: int | None) -> None:
        """Make `run` return after `round_count` rounds, or never for None. Saves a checkpoint."""
        self._has_round_limit = round_count is not None
        self._rounds.set_round_limit(round_count)
        self._save_checkpoint()

    def run(self, drain_timeout_s: float) -> Model:
        """Run until the round limit, and return the published model.

        Then wait up to `drain_timeout_s` until the devices have that model, because they cannot
        get it once the service has stopped.
        """
        try:
            while not self._rounds.is_finished:
                self._process_next_event()
            self._writer.write_output()
            self._publish_release()
            self._wait_for_devices(drain_timeout_s)
            self.set_round_limit(None)
        except (KeyboardInterrupt, SystemExit):
            self._writer.save(self._rounds.device_registry.records)
            self._writer.write_output()
            raise
        return self._rounds.model

    def _wait_for_devices(self, timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s:
            self._process_next_event()
            lagging_devices = self._rounds.list_lagging_devices(time.monotonic())
            if self._connection.is_connected and not lagging_devices:
                return

    def _process_next_event(self) -> None:
        if time.monotonic() >= self._maintenance_due_s:
            self._run_maintenance()
        event = self._connection.receive(_RECEIVE_TIMEOUT_S)
        now_s = time.monotonic()
        if isinstance(event, Connected):
            self._execute_actions(self._rounds.handle_connect(now_s))
            self._releases.reset()
        elif event is not None:
            self._handle_message(event, now_s)
        elif self._connection.is_connected:
            self._execute_actions(self._rounds.tick(now_s))

    def _handle_message(self, message: Publish, now_s: float) -> None:
        uplink = self._rounds.topics.parse_uplink(message.topic)
        if not uplink:
            return
        device_id, kind = uplink
        payload = self._authenticate_message(device_id, kind, message)
        if payload is None or kind == "key":
            return
        self._execute_actions(self._rounds.receive(message.topic, payload, now_s))
        # A one-byte payload is the unauthenticated version of an outdated device.
        if self._authenticator and len(payload) > 1:
            self._execute_actions(self._authenticator.build_renewal_messages(device_id))

    def _authenticate_message(self, device_id: str, kind: str, message: Publish) -> bytes | None:
        """Return the plaintext of `message`, or None if it has none. Records a forgery."""
        if self._authenticator is None:
            return message.payload
        try:
            return self._authenticator.authenticate_message(
                device_id, kind, message, self._rounds.boot
            )
        except ProtocolError as error:
            size_bits = 8 * len(message.payload)
            round_number = self._rounds.state.round
            entry = MessageLogEntry(round_number, device_id, "forgery", size_bits, 0, str(error))
            self._writer.add_entries([entry])
            self._reporter.record_forgery(device_id, str(error))
            return None

    def _run_maintenance(self) -> None:
        """Apply the changes that other processes have made, and write pending state."""
        self._maintenance_due_s = time.monotonic() + _MAINTENANCE_INTERVAL_S
        if self._authenticator:
            self._authenticator.refresh()
        if self._site_source.needs_reload():
            self._reload_site()
        self._reporter.refresh()
        rollback_version = self._store.load_rollback_request()
        if rollback_version is not None:
            self._roll_back(rollback_version)
        if self._connection.is_connected:
            self._execute_actions(self._rounds.tick(time.monotonic()))
            if self._rounds.is_settled:
                self._publish_release()
        devices = self._rounds.device_registry.records
        if self._writer.has_device_changes(devices):
            self._save_checkpoint()
        elif self._writer.is_flush_due:
            self._retry_write(lambda: self._writer.save(devices))

    def _reload_site(self) -> None:
        site = self._site_source.reload()
        if self._site_source.error_message:
            return
        self._site = site or self._site
        metadata = self._rounds.model.metadata
        check_site(self._site, metadata.schema)
        if self._site.id not in ("", metadata.site_id):
            log.warning("The site file's id is not used: this fleet is %s.", metadata.site_id)
        self._execute_actions(self._rounds.set_site(self._site))

    def _roll_back(self, version: int) -> None:
        if version in self._store.load_digests():
            model = self._store.load_model(version)
            restored = self._rounds.build_checkpoint().switch_model(model, version)
            self._rounds = self._create_rounds(restored, self._site)
            checkpoint = self._rounds.build_checkpoint()
            self._execute_actions([checkpoint, *self._rounds.handle_connect(time.monotonic())])
            log.info("Back at version %d, as version %d.", version, restored.model.metadata.version)
        self._retry_write(self._store.clear_rollback_request)

    def _publish_release(self) -> None:
        self._execute_actions(self._releases.build_messages(self._rounds.model))

    def _save_checkpoint(self) -> None:
        self._execute_actions([self._rounds.build_checkpoint()])

    def _execute_actions(self, actions: Sequence[Action]) -> None:
        """Save before publishing, so that no device ever has a model that is not on disk."""
        entries = [action for action in actions if isinstance(action, MessageLogEntry)]
        checkpoints = [action for action in actions if isinstance(action, Checkpoint)]
        summaries = [action for action in actions if isinstance(action, RoundSummary)]
        self._writer.add_entries(entries)
        if checkpoints:
            devices = self._rounds.device_registry.records
            self._retry_write(lambda: self._writer.save(devices, checkpoints[-1], summaries))
        for action in actions:
            if isinstance(action, Publish):
                self._connection.publish(action)
        self._retry_write(lambda: self._writer.export_model(immediately=self._rounds.is_idle))
        for summary in summaries:
            self._on_round(summary, self._rounds.model)

    def _retry_write(self, write: Callable[[], None]) -> None:
        """Call `write` until it raises no DiskError. The console and the recorder keep running.

        With a round limit the error is raised instead, because the caller is waiting for an exit.
        """
        while True:
            try:
                write()
            except DiskError as error:
                if self._has_round_limit:
                    raise
                message = f"{error} Rounds are paused until the write succeeds."
                if message != self._reporter.disk_error_message:
                    log.warning("%s", message)
                self._reporter.disk_error_message = message
                self._reporter.refresh()
                time.sleep(_WRITE_RETRY_INTERVAL_S)
            else:
                self._reporter.disk_error_message = ""
                return
