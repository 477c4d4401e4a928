import contextlib
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloc.errors import FedlocError, ProtocolError
from fedloc.federation.downlink import Announcement, TrainConfig, pack_signed, unpack_signed
from fedloc.federation.local.trainer import LocalTrainer
from fedloc.federation.local.update import UpdateTask, build_update
from fedloc.federation.patch import apply_patch, build_patch
from fedloc.federation.topics import Topics
from fedloc.federation.uplink import (
    DeviceAlert,
    Fetch,
    FloorScore,
    Hello,
    Report,
    RoundId,
    Update,
    unpack_delta,
)
from fedloc.model.metadata import Calibration
from fedloc.model.schema import Ap, GridCell, Schema
from fedloc.model.schema_delta import SchemaDelta, apply_delta
from fedloc.mqtt.broker import Broker
from fedloc_coordinator.rounds.admission import SchemaAdmission
from fedloc_coordinator.strategy import ClientUpdate

ROUND_ID = RoundId(1, 2, 3, 4, b"abcd")
TRAIN_CONFIG = TrainConfig(local_steps=5)
ANNOUNCEMENT = Announcement(
    fleet="f", takeover=False, boot="b", sequence=1, phase="train", digest="00" * 32,
    calibration=Calibration(), site_digest="00" * 32, train_config=TRAIN_CONFIG,
    invited={"pi": (8000, 0)},
)  # fmt: skip
UPLINKS = [
    Hello(bytes(8), bytes(4), bytes(8), 1, 64, -60),
    Hello(bytes(8), bytes(4), bytes(8), 1, 64, -60, 7, (DeviceAlert("disk_full", "Free some."),)),
    Fetch(bytes(32), 7),
    Update(ROUND_ID, 2.0, b"a", b"bc", b"def", b"ghij"),
    Report(ROUND_ID, True, 1.5, (FloorScore(0, 1, 3, 4.5, 2.25, 1.0, 0.0),)),
]
CORRUPTIONS = st.tuples(st.integers(0, 1000), st.integers(0, 4), st.binary(max_size=5))


def corrupt_payload(payload, corruption):
    offset, deleted_bytes, noise = corruption
    offset %= len(payload)
    return payload[:offset] + noise + payload[offset + deleted_bytes :]


@pytest.fixture(scope="module")
def update(partial_model, walks):
    return build_update(
        UpdateTask(partial_model, TRAIN_CONFIG, ROUND_ID, 0, 8000), LocalTrainer(walks["pi-1"], ())
    ).payload


@pytest.mark.parametrize("message", UPLINKS, ids=lambda message: type(message).__name__)
def test_uplink_messages_round_trip(message):
    assert type(message).unpack(message.pack()) == message


@pytest.mark.parametrize("message", UPLINKS, ids=lambda message: type(message).__name__)
def test_other_protocol_version_is_rejected(message):
    with pytest.raises(ProtocolError, match="version 9"):
        type(message).unpack(b"\x09" + message.pack()[1:])


@given(st.sampled_from(UPLINKS), CORRUPTIONS)
def test_corrupt_uplink_parses_or_is_rejected(message, corruption):
    payload = corrupt_payload(message.pack(), corruption)
    try:
        parsed = type(message).unpack(payload)
    except ProtocolError:
        assert payload != message.pack()
    else:
        assert type(message).unpack(parsed.pack()) == parsed
        if isinstance(message, Fetch | Update):  # these have only one encoding
            assert parsed.pack() == payload


def test_announcement_round_trip():
    payload = pack_signed("topic", ANNOUNCEMENT, b"patch", None)
    assert unpack_signed("topic", payload, None) == (ANNOUNCEMENT, b"patch")


@given(CORRUPTIONS)
def test_corrupt_announcement_parses_or_is_rejected(corruption):
    payload = pack_signed("topic", ANNOUNCEMENT, b"patch", None)
    with contextlib.suppress(ProtocolError):
        unpack_signed("topic", corrupt_payload(payload, corruption), None)


@given(CORRUPTIONS)
def test_corrupt_update_is_valid_or_rejected(partial_model, update, corruption):
    with contextlib.suppress(ProtocolError):
        decoded = ClientUpdate.decode(
            "pi", corrupt_payload(update, corruption), partial_model.metadata
        )
        assert np.isfinite(decoded.values).all()
        delta = SchemaAdmission(3000).admit_proposals([decoded], partial_model.metadata)
        apply_delta(partial_model, delta).metadata.validate()


@given(CORRUPTIONS)
def test_corrupt_patch_is_valid_or_rejected(partial_model, corruption):
    delta = SchemaDelta(aps=(Ap("new", -50),), grid_cells=(GridCell("A", 9, 1, 0, 0, "0"),))
    patch, _ = build_patch(partial_model.weights * np.float32(0.01), delta, 300)
    with contextlib.suppress(ProtocolError):
        apply_patch(partial_model, corrupt_payload(patch, corruption)).metadata.validate()


def test_compression_bomb_is_rejected():
    with pytest.raises(ProtocolError, match="too large"):
        unpack_delta(zlib.compress(b" " * 50_000_000, wbits=-15), Schema())


def test_parse_uplink_requires_device_topic():
    topics = Topics("site")
    assert topics.parse_uplink("fedloc/site/devices/pi/update") == ("pi", "update")
    for topic in (
        "fedloc/other/devices/pi/update",
        "fedloc/site/devices/a/b/update",
        "fedloc/site/devices/+/update",
        "x",
    ):
        assert topics.parse_uplink(topic) is None


def test_remote_plain_mqtt_requires_flag():
    assert Broker.parse("mqtt://localhost").port == 1883
    with pytest.raises(FedlocError, match="--allow-plain"):
        Broker.parse("mqtt://broker.invalid")
    assert not Broker.parse("mqtt://broker.invalid", allow_plain=True).tls


def test_broker_error_omits_password():
    with pytest.raises(FedlocError) as rejection:
        Broker.parse("mqtts://me:hunter2@broker.invalid")
    assert "hunter2" not in str(rejection.value)
