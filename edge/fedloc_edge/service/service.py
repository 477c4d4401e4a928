"""`edge-client run`: the main thread takes part in rounds, while another thread locates."""

import logging
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fedloc.errors import CorruptionError, DiskError
from fedloc.federation.topics import ANY_SITE_ROUND
from fedloc.home_assistant.forwarder import Forwarder
from fedloc.model.fix import Fix
from fedloc.mqtt.broker import LOCAL_BROKER, Broker
from fedloc.mqtt.connection import Connected, MqttConnection
from fedloc.mqtt.message import Publish
from fedloc.storage.files import lock_state_directory
from fedloc_edge.client.client import Client
from fedloc_edge.locating.scan_loop import FixCallback, ScanLoop
from fedloc_edge.locating.unlabelled_sampler import UnlabelledSampler
from fedloc_edge.scanning.scanner import read_link_dbm
from fedloc_edge.scanning.shared_radio import share_radio
from fedloc_edge.scanning.source import ScanSource
from fedloc_edge.service.client_driver import ClientDriver, load_client
from fedloc_edge.service.fix_publisher import FixPublisher
from fedloc_edge.service.fixed_alerts import build_moved_ap_alerts
from fedloc_edge.service.radio_monitor import RadioMonitor
from fedloc_edge.service.site_discovery import receive_site_id
from fedloc_edge.service.standalone_adaptation import run_standalone_adaptation
from fedloc_edge.service.startup import LOCATING_ONLY_WARNING, STORE_RETRY_S
from fedloc_edge.service.state_writer import StateWriter
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_export.metadata_file import read_metadata

log = logging.getLogger(__name__)

_POLL_S = 1.0
_RECEIVE_TIMEOUT_S = 0.25
_SCAN_STOP_TIMEOUT_S = 1.0


@dataclass(frozen=True, kw_only=True)
class ServiceOptions:
    broker: Broker
    device: str | None = None
    site_id: str | None = None
    source: ScanSource | None = None
    interval_s: float = 5.0
    publish_fixes: bool = False
    sample_unlabelled_scans: bool = True
    page_address: str | None = None
    site_path: Path | None = None
    link_dbm: int | None = None


class Service:
    def __init__(self, state: StateDirectory, options: ServiceOptions, on_fix: FixCallback) -> None:
        self._state = state
        self._options = options
        self._on_fix = on_fix
        self._device = ""
        self._site_id = ""
        self._scan_loop: ScanLoop | None = None
        self._scan_loop_error: BaseException | None = None
        self._fix_publisher: FixPublisher | None = None
        self._forwarder: Forwarder | None = None
        self._radio_monitor = RadioMonitor()
        client_state = state.load_client_state()
        source = options.source
        is_first_start = client_state.is_joining or not client_state.fleet
        has_local_work = source and (
            source.is_live or options.page_address or state.model_path.exists()
        )
        self._requires_broker = is_first_start and not has_local_work
        """Whether a failure to connect is a configuration error, which ends the service."""

    def run(self) -> None:
        state = self._state
        options = self._options
        with ExitStack() as stack:
            stack.enter_context(lock_state_directory(state.path))
            self._device, self._site_id = state.resolve_identity(options.device, options.site_id)
            writer = StateWriter(state)
            stack.callback(writer.close)
            state.apply_pending_join()
            self._start_adaptation(stack)
            if options.publish_fixes:
                self._start_fix_publisher(stack)
            if options.source:
                self._start_locating(options.source, stack)
            client = self._load_client_with_retry()
            self._site_id = client.topics.site_id
            connection = stack.enter_context(
                MqttConnection(options.broker, client.subscriptions, self._requires_broker)
            )
            log.info(
                "Running as %s at site %s, on %s.", self._device, self._site_id, options.broker
            )
            if self._fix_publisher:
                self._fix_publisher.set_site_id(self._site_id)
            self._run_event_loop(connection, ClientDriver(client, connection, state, writer))

    def _run_event_loop(self, connection: MqttConnection, driver: ClientDriver) -> None:
        poll_due_s = 0.0
        while True:
            now_s = time.monotonic()
            if now_s >= poll_due_s:
                poll_due_s = now_s + _POLL_S
                recorder = self._scan_loop.fixed_recorder if self._scan_loop else None
                alerts = build_moved_ap_alerts(recorder.moved_aps if recorder else [])
                alerts += self._radio_monitor.alerts
                driver.poll_state(self._options.link_dbm or read_link_dbm(), alerts, now_s)
            event = self._receive_event(connection, _RECEIVE_TIMEOUT_S)
            driver.handle_event(event, time.monotonic())

    def _start_adaptation(self, stack: ExitStack) -> None:
        sample = self._state.store.unlabelled
        if not self._options.sample_unlabelled_scans and sample.read_revision().segment_count:
            sample.wipe()
        stop_event = threading.Event()
        stack.callback(stop_event.set)
        threading.Thread(
            target=run_standalone_adaptation, args=(self._state, stop_event), daemon=True
        ).start()

    def _start_fix_publisher(self, stack: ExitStack) -> None:
        enrolment = self._state.load_enrolment()
        if enrolment and not enrolment.publish_fixes:
            log.warning(
                "This device was enrolled without --publish-fixes, so its fixes are dropped, "
                "unless fedloc 0.2.0 or earlier enrolled it. To allow them, run "
                "'coordinator enroll %s --renew --publish-fixes', and join again.",
                self._device,
            )
        publisher = FixPublisher(self._state.fix_queue_path, self._options.broker, self._device)
        self._fix_publisher = stack.enter_context(publisher)
        if self._site_id:
            publisher.set_site_id(self._site_id)

    def _start_locating(self, source: ScanSource, stack: ExitStack) -> None:
        if source.radio:
            source.radio = self._radio_monitor.wrap_radio(source.radio)
        state = self._state
        options = self._options
        sampler = (
            UnlabelledSampler(state.store.unlabelled) if options.sample_unlabelled_scans else None
        )
        loop = ScanLoop(
            source, state.model_path, state.store, options.interval_s, self._handle_fix, sampler
        )
        self._scan_loop = loop
        own_broker = options.broker if options.publish_fixes else None
        self._forwarder = stack.enter_context(
            Forwarder(
                state.path,
                self._get_site_id,
                self._device,
                own_broker,
                lambda _: not self._radio_monitor.alerts,
            )
        )
        if options.page_address:
            from fedloc_edge.web.app import serve_page

            stack.enter_context(serve_page(options.page_address, state, loop, options.site_path))
        # This comes last, because `setup` takes the radio socket to mean that startup succeeded.
        if radio := source.radio:
            stack.enter_context(
                share_radio(state.path, lambda: loop.request_scan().result(), lambda: radio.tool)
            )
        thread = threading.Thread(target=self._run_scan_loop, args=(loop,), daemon=True)
        thread.start()
        stack.callback(thread.join, _SCAN_STOP_TIMEOUT_S)  # so that its last fix is queued
        stack.callback(loop.stop)

    def _get_site_id(self) -> str:
        """Return the fleet's site id or, until that is known, the model's."""
        localizer = self._scan_loop.localizer if self._scan_loop else None
        return self._site_id or (localizer.metadata.site_id if localizer else "")

    def _run_scan_loop(self, loop: ScanLoop) -> None:
        try:
            loop.run()
            if loop.has_ended:
                log.info("The replay has ended. Still taking part in rounds.")
        except BaseException as error:  # the main thread raises it
            self._scan_loop_error = error

    def _handle_fix(self, fix: Fix, age_s: float) -> None:
        self._on_fix(fix, age_s)
        if self._radio_monitor.alerts:
            return  # the fix is from a cached scan
        if self._forwarder:
            self._forwarder.forward_fix(self._device, fix)
        if self._fix_publisher:
            self._fix_publisher.publish_fix(fix, age_s)

    def _receive_event(
        self, connection: MqttConnection, timeout_s: float
    ) -> Connected | Publish | None:
        if self._scan_loop_error:
            raise self._scan_loop_error
        if self._requires_broker:
            connection.check_first_connection()
        return connection.receive(timeout_s)

    def _load_client_with_retry(self) -> Client:
        has_warned = False
        while True:
            try:
                return load_client(
                    self._state, self._site_id or self._discover_site_id(), self._device
                )
            except (DiskError, CorruptionError) as error:
                if not self._options.source or self._scan_loop_error:
                    raise
                if not has_warned:
                    log.warning(LOCATING_ONLY_WARNING, error)
                has_warned = True
                time.sleep(STORE_RETRY_S)

    def _discover_site_id(self) -> str:
        """Wait for the broker's only site. A device that publishes fixes uses its model's."""
        options = self._options
        model_path = self._state.model_path
        is_standalone = str(options.broker) == LOCAL_BROKER and not options.publish_fixes
        is_quiet = self._requires_broker or is_standalone
        with MqttConnection(options.broker, [ANY_SITE_ROUND], is_quiet) as connection:
            site_id = receive_site_id(
                connection,
                self._receive_event,
                should_stop=lambda: options.publish_fixes and model_path.exists(),
            )
        if site_id is None:
            return read_metadata(model_path)[0].site_id
        self._requires_broker = False
        return self._state.resolve_identity(self._device, site_id)[1]
