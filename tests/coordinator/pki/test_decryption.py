"""The broker cannot read uplink messages, and any that it alters or repeats are rejected."""

import pytest

from fedloc.errors import ProtocolError
from fedloc.federation.encryption import MessageEncryptor
from fedloc.federation.enrolment import Enrolment
from fedloc.federation.topics import Topics
from fedloc.federation.uplink import Update
from fedloc.mqtt.message import Publish
from fedloc_coordinator.pki.decryption import MessageDecryptor
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.storage.store import CoordinatorStore
from support import drain_messages, read_alerts, run_cli, subscribe_to, wait_until

TOPICS = Topics("clinic")
UPDATE_TOPIC = TOPICS.get_device_topic("a", "update")
HELLO_TOPIC = TOPICS.get_device_topic("a", "hello")
BOOT_ID = "0123456789abcdef"
NEXT_BOOT_ID = "fedcba9876543210"
PLAINTEXT = b"a secret update"


def enroll_devices(directory):
    """Create a fleet in `directory`/c, and return the encryptors of its devices by ID."""
    pki = FleetPki(directory / "c")
    pki.initialize((), None, None, "clinic")
    encryptors = {}
    for name in "ab":
        path = directory / f"{name}.fedloc"
        pki.enroll(name, "device", path.write_bytes)
        encryptors[name] = MessageEncryptor(Enrolment.load(path))
    return encryptors


def flip_bit(payload, index):
    altered = bytearray(payload)
    altered[index] ^= 1
    return bytes(altered)


@pytest.fixture
def devices(tmp_path):
    return enroll_devices(tmp_path)


@pytest.fixture
def foreign_device(tmp_path):
    return enroll_devices(tmp_path / "other")["a"]


@pytest.fixture
def decryptor(devices, tmp_path):
    pki = FleetPki(tmp_path / "c")
    decryptor = MessageDecryptor(pki.load_authority(), pki.load_registry())
    for name, device in devices.items():
        assert decryptor.add_certificate(name, device.certificate)
    return decryptor


def test_wrong_certificate_is_rejected(decryptor, devices, foreign_device):
    for certificate in (devices["b"].certificate, foreign_device.certificate, b"nonsense"):
        with pytest.raises(ProtocolError, match="certificate"):
            decryptor.add_certificate("a", certificate)


def test_ciphertext_is_compact_and_opaque(devices):
    ciphertext = devices["a"].encrypt(UPDATE_TOPIC, PLAINTEXT, BOOT_ID)
    assert len(ciphertext) - len(PLAINTEXT) <= 48
    assert b"secret" not in ciphertext


def test_only_authentic_message_decrypts(decryptor, devices, foreign_device):
    ciphertext = devices["a"].encrypt(UPDATE_TOPIC, PLAINTEXT, BOOT_ID)
    invalid_payloads = [
        *(flip_bit(ciphertext, index) for index in range(len(ciphertext))),
        *(ciphertext[:length] for length in range(1, len(ciphertext))),
        devices["b"].encrypt(UPDATE_TOPIC, b"forged", BOOT_ID),
        foreign_device.encrypt(UPDATE_TOPIC, b"forged", BOOT_ID),
        devices["a"].encrypt(TOPICS.get_device_topic("a", "report"), b"a report", BOOT_ID),
        b"\2plaintext",
    ]
    for payload in invalid_payloads:
        with pytest.raises(ProtocolError, match=r"forged or altered|not encrypted"):
            decryptor.decrypt("a", UPDATE_TOPIC, payload, BOOT_ID)
    assert decryptor.decrypt("a", UPDATE_TOPIC, ciphertext, BOOT_ID) == PLAINTEXT


def test_outdated_hello_gives_its_version(decryptor):
    assert decryptor.decrypt("a", HELLO_TOPIC, b"\1hello", BOOT_ID) == b"\1"


def test_outdated_hello_is_rejected_after_authentication(decryptor, devices):
    ciphertext = devices["a"].encrypt(UPDATE_TOPIC, PLAINTEXT, BOOT_ID)
    decryptor.decrypt("a", UPDATE_TOPIC, ciphertext, BOOT_ID)
    with pytest.raises(ProtocolError, match="not encrypted"):
        decryptor.decrypt("a", HELLO_TOPIC, b"\1hello", BOOT_ID)


def test_replay_is_rejected(decryptor, devices):
    older, newer = (devices["a"].encrypt(UPDATE_TOPIC, PLAINTEXT, BOOT_ID) for _ in range(2))
    assert decryptor.decrypt("a", UPDATE_TOPIC, newer, BOOT_ID) == PLAINTEXT
    for payload in (newer, older):
        with pytest.raises(ProtocolError, match="replay"):
            decryptor.decrypt("a", UPDATE_TOPIC, payload, BOOT_ID)


def test_restart_distinguishes_late_message_from_replay(decryptor, devices):
    encrypt = devices["a"].encrypt
    accepted = encrypt(UPDATE_TOPIC, PLAINTEXT, BOOT_ID)
    assert decryptor.decrypt("a", UPDATE_TOPIC, accepted, BOOT_ID) == PLAINTEXT
    in_flight = encrypt(UPDATE_TOPIC, b"in flight", BOOT_ID)
    assert decryptor.decrypt("a", UPDATE_TOPIC, in_flight, NEXT_BOOT_ID) is None
    hello = encrypt(HELLO_TOPIC, b"\2hello", NEXT_BOOT_ID)
    assert decryptor.decrypt("a", HELLO_TOPIC, hello, NEXT_BOOT_ID) == b"\2hello"
    late = encrypt(UPDATE_TOPIC, b"before the welcome", BOOT_ID)
    assert decryptor.decrypt("a", UPDATE_TOPIC, late, NEXT_BOOT_ID) is None
    with pytest.raises(ProtocolError, match="replay"):
        decryptor.decrypt("a", UPDATE_TOPIC, accepted, NEXT_BOOT_ID)


@pytest.mark.parametrize(
    ("build_payload", "expected_reason"),
    [
        (lambda ciphertext, plaintext: ciphertext, "replay"),
        (lambda ciphertext, plaintext: flip_bit(ciphertext, -1), "forged or altered"),
        (lambda ciphertext, plaintext: plaintext, "not encrypted"),
    ],
    ids=["replayed", "altered", "forged"],
)
def test_invalid_update_raises_alert(
    processes, broker, files, tmp_path, devices, build_payload, expected_reason
):
    broker_option = ("--broker", f"mqtt://127.0.0.1:{broker.port}")
    device_option = ("--state", tmp_path / "a")
    state_directory = tmp_path / "c"
    run_cli("edge-client", "join", tmp_path / "a.fedloc", *device_option)
    run_cli("edge-client", "survey", "import", files / "pi-0.csv", *device_option)
    (tmp_path / "config.toml").write_text("[federation]\nmax_rounds = 2\n")
    with subscribe_to(broker, UPDATE_TOPIC) as subscriber:
        processes.start("edge-client", "run", "--no-scan", *device_option, *broker_option)
        service = processes.start(
            *("coordinator", "serve", files / "seed.tflite", "--state", state_directory),
            *(*broker_option, "--uplink-bits", 8000, "--config", tmp_path / "config.toml"),
        )
        wait_until(lambda: "Round 2:" in service.output)
        ciphertext = drain_messages(subscriber)[0].payload
        plaintext = devices["a"].key.decrypt(UPDATE_TOPIC, ciphertext).payload
        assert Update.unpack(plaintext).weight > 0
        fragments = [plaintext[start : start + 6] for start in range(len(plaintext) - 6)]
        assert not any(fragment in ciphertext for fragment in fragments)
        first_round = CoordinatorStore(state_directory).load_history()[0]
        assert 8 * len(ciphertext) < first_round.uplink_bits <= 8000
        alerts = read_alerts(state_directory)
        assert "message_forged" not in alerts
        assert "b. It has never connected" in alerts["device_silent"]

        subscriber.publish(Publish(UPDATE_TOPIC, build_payload(ciphertext, plaintext)))
        message = wait_until(lambda: read_alerts(state_directory).get("message_forged"))
        assert expected_reason in message
