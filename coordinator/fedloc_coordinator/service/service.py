"""`coordinator serve`: starts the service's components and runs its event loop."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedloc.errors import CorruptionError, FedlocError
from fedloc.federation.topics import Topics
from fedloc.federation.uplink import ENCRYPTION_OVERHEAD_BITS, MIN_BUDGET_BITS
from fedloc.model.model import Model
from fedloc.mqtt.broker import Broker
from fedloc.mqtt.connection import MqttConnection
from fedloc.storage.files import lock_state_directory
from fedloc.surveys.site import Site
from fedloc_coordinator.config import CoordinatorConfig
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.pki.registry import MemberRegistry
from fedloc_coordinator.rounds.machine import RoundStateMachine
from fedloc_coordinator.rounds.pipeline import Policy
from fedloc_coordinator.rounds.state import Checkpoint
from fedloc_coordinator.service.authenticator import DeviceAuthenticator
from fedloc_coordinator.service.broker_supervisor import BrokerSupervisor
from fedloc_coordinator.service.embedded_broker import run_embedded_broker
from fedloc_coordinator.service.event_loop import EventLoop, RoundCallback
from fedloc_coordinator.service.releases import ReleasePublisher
from fedloc_coordinator.service.site_source import SiteSource
from fedloc_coordinator.service.state_writer import StateWriter
from fedloc_coordinator.service.status_reporter import StatusReporter
from fedloc_coordinator.storage.settings import save_settings
from fedloc_coordinator.storage.startup import load_initial_checkpoint
from fedloc_coordinator.storage.status_socket import serve_status
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.recorder import Recorder

log = logging.getLogger(__name__)

_MAX_DRAIN_TIMEOUT_S = 20.0
_DRAIN_DEADLINE_COUNT = 3
"""After the last round, devices get this many round deadlines to receive the model."""
_CONNECT_POLL_INTERVAL_S = 0.01


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The options of `coordinator serve`. `state` is the state directory."""

    state: Path
    config: CoordinatorConfig
    settings_content: bytes | None = None
    """The TOML of `config`, which is stored for later starts."""
    broker_url: str | None = None
    embedded_port: int = 1883
    allow_plain: bool = False
    rounds: int | None = None
    seed: int | None = None
    policy: Policy = field(default_factory=Policy)
    site_file: Path | None = None
    replace_model: bool = False
    output: Path | None = None
    console: str | None = None
    run_broker: bool = False


def serve(model: Model | None, options: ServeOptions, on_round: RoundCallback) -> Model:
    """Run `options.rounds` rounds, or until interrupted. Return the published model."""
    registry = MemberRegistry.load(options.state)
    pki = FleetPki(options.state)
    broker = _select_broker(options, registry, pki)
    if registry:
        _check_secured_fleet(pki, options.config)
    store = CoordinatorStore(options.state, create=True)
    with lock_state_directory(options.state), ExitStack() as stack:
        store.check_integrity()
        is_first_start = not store.load_digests()
        site_source = SiteSource(options.state, options.site_file)
        site = site_source.load(model if options.replace_model else None)
        if site_source.error_message and is_first_start and not site:
            raise FedlocError(site_source.error_message)
        checkpoint = _load_checkpoint(store, model, site, registry, options)
        site_id = checkpoint.model.metadata.site_id
        authenticator = DeviceAuthenticator(options.state) if registry else None

        supervisor = None
        if options.run_broker:
            supervisor = stack.enter_context(BrokerSupervisor(options.state))
        broker = broker or stack.enter_context(run_embedded_broker(options.embedded_port))
        connection = MqttConnection(broker, Topics(site_id).uplinks, quiet=is_first_start)
        stack.enter_context(connection)
        if is_first_start:
            _wait_for_first_connection(connection, supervisor)
        if options.settings_content:
            save_settings(options.state, options.settings_content)
        log.info("Serving site %s on %s, from round %d.", site_id, broker, checkpoint.state.round)

        is_allowed = authenticator.may_publish_fixes if authenticator else lambda device_id: True
        recorder = Recorder(
            options.state,
            broker,
            site_id,
            options.config.history,
            is_allowed,
            has_working_radio=lambda device_id: loop.has_working_radio(device_id),
        )
        reporter = StatusReporter(options.state, connection, recorder, supervisor, site_source)
        stack.enter_context(serve_status(options.state, reporter.get_status))
        sign = pki.load_signing_key().sign if registry else None
        loop = EventLoop(
            create_rounds=lambda start, current_site: RoundStateMachine(
                start, options.config, current_site, options.policy, sign=sign
            ),
            checkpoint=checkpoint,
            site=site or checkpoint.model.metadata.site,
            site_source=site_source,
            connection=connection,
            authenticator=authenticator,
            releases=ReleasePublisher(options.state if registry else None),
            store=store,
            writer=StateWriter(store, checkpoint, options.output),
            reporter=reporter,
            on_round=on_round,
        )
        stack.enter_context(recorder)
        if is_first_start:
            store.save(checkpoint)  # the console reads it
        if options.console:
            from fedloc_coordinator.web.app import serve_console

            console = serve_console(options.console, options.state, site_source.path)
            address = stack.enter_context(console)
            reporter.set_console_address(address.host, address.port)
        loop.set_round_limit(options.rounds)
        drain_timeout_s = _DRAIN_DEADLINE_COUNT * options.config.federation.deadline_s
        return loop.run(min(drain_timeout_s, _MAX_DRAIN_TIMEOUT_S))


def _select_broker(
    options: ServeOptions, registry: MemberRegistry | None, pki: FleetPki
) -> Broker | None:
    """Return the broker to connect to, or None if an embedded one is needed."""
    if options.broker_url:
        url = options.broker_url
    elif options.run_broker:
        url = pki.load_registry().local_url
    elif registry:
        url = registry.url
    else:
        return None
    if registry:
        return pki.get_broker(url, options.allow_plain)
    return Broker.parse(url, options.allow_plain)


def _check_secured_fleet(pki: FleetPki, config: CoordinatorConfig) -> None:
    """Raise if the budget cannot hold an encrypted update. Log a corrupt signing key."""
    min_bits = MIN_BUDGET_BITS + ENCRYPTION_OVERHEAD_BITS
    uplink_bits = config.federation.uplink_bits
    if uplink_bits and uplink_bits < min_bits:
        raise FedlocError(
            f"Encrypted messages need at least {min_bits:,} bits, but the limit is "
            f"{uplink_bits:,}. Raise --uplink-bits."
        )
    try:
        pki.check_signing_key()
    except CorruptionError as error:
        log.error("%s", error)


def _load_checkpoint(
    store: CoordinatorStore,
    model: Model | None,
    site: Site | None,
    registry: MemberRegistry | None,
    options: ServeOptions,
) -> Checkpoint:
    site_id = registry.site_id if registry else None
    checkpoint = load_initial_checkpoint(
        store, model, site_id, options.replace_model, site or Site()
    )
    if options.seed is None:
        return checkpoint
    return replace(checkpoint, state=replace(checkpoint.state, seed=options.seed))


def _wait_for_first_connection(
    connection: MqttConnection, supervisor: BrokerSupervisor | None
) -> None:
    """Block until `connection` has connected. Raises FedlocError if it or Mosquitto fails."""
    while not connection.has_connected:
        if supervisor and supervisor.error_message:
            raise FedlocError(supervisor.error_message)
        connection.check_first_connection()
        time.sleep(_CONNECT_POLL_INTERVAL_S)
