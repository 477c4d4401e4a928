"""A device accepts only models that its coordinator has signed for the current session."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedloc.federation.enrolment import Enrolment
from fedloc.mqtt.message import Publish
from fedloc_coordinator.config import CoordinatorConfig
from fedloc_coordinator.rounds.machine import RoundStateMachine
from fedloc_coordinator.rounds.state import Checkpoint, FleetState
from fedloc_edge.client.actions import ClientState
from fedloc_edge.client.client import Client
from secured_fleet import SecuredFleet
from support import wait_until

SIGNING_KEY = Ed25519PrivateKey.generate()
MIN_SNAPSHOT_BYTES = 60_000


def create_device():
    public_key = SIGNING_KEY.public_key().public_bytes_raw().hex()
    enrolment = Enrolment(
        site_id="s", device="pi", broker="", authority="", credential="", signing_key=public_key
    )
    return Client("s", "pi", None, ClientState(), enrolment.build_verifier())


def run_session(device, model, sign=SIGNING_KEY.sign, transform=bytes):
    """Connect `device` to a new coordinator, and return the coordinator's messages."""
    model = model.with_metadata(site_id="s")
    checkpoint = Checkpoint(FleetState("fleet", ""), model)
    rounds = RoundStateMachine(checkpoint, CoordinatorConfig(), model.metadata.site, sign=sign)
    queue = [*rounds.handle_connect(0), *device.handle_connect(0)]
    downlink_messages = []
    while queue:
        message = queue.pop(0)
        if not isinstance(message, Publish):
            continue
        if rounds.topics.parse_uplink(message.topic):
            queue += rounds.receive(message.topic, message.payload, 0)
        else:
            downlink_messages.append(message)
            queue += device.receive(message.topic, transform(message.payload), 0)
    return downlink_messages


def flip_snapshot_bit(payload):
    if len(payload) <= MIN_SNAPSHOT_BYTES:
        return payload
    return payload[:-70] + bytes([payload[-70] ^ 1]) + payload[-69:]


@pytest.mark.parametrize(
    "options",
    [{"sign": None}, {"sign": Ed25519PrivateKey.generate().sign}, {"transform": flip_snapshot_bit}],
    ids=["unsigned", "foreign", "altered"],
)
def test_invalid_signature_is_rejected(model, options):
    device = create_device()
    run_session(device, model, **options)
    assert device.model is None


def test_replayed_session_is_rejected(model, partial_model):
    device = create_device()
    recording = run_session(device, partial_model)
    run_session(device, model)
    restarted_device = create_device()
    for message in recording * 2:
        device.receive(message.topic, message.payload, 0)
        restarted_device.receive(message.topic, message.payload, 0)
    assert device.model.digest == model.digest
    assert restarted_device.model is None


def test_live_coordinator_can_restore_earlier_model(model, partial_model):
    device = create_device()
    for published_model in (partial_model, model, partial_model):
        run_session(device, published_model)
        assert device.model.digest == published_model.digest


def test_wrong_signing_key_is_rejected_over_mqtt(processes, files, tmp_path):
    fleet = SecuredFleet(processes, tmp_path)
    fleet.join_device("a")
    (tmp_path / "c/keys/signing.key").write_bytes(bytes(32))
    device = fleet.start_device("a")
    processes.start("coordinator", "serve", files / "seed.tflite", *fleet.state_option)
    wait_until(lambda: "not signed by this fleet's coordinator" in device.output)
    assert not (tmp_path / "a/model.tflite").exists()
