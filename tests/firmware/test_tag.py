"""fedloc_tag.c with the coordinator's releases: connected in memory, and in a real fleet."""

import hashlib
import json
import math
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from fedloc.federation.fix_messages import parse_fix
from fedloc.federation.release import build_release_messages
from fedloc.federation.topics import Topics
from fedloc.surveys.files.write import write_survey
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.service.releases import ReleasePublisher
from fedloc_export.blob import build_blob
from fedloc_export.board import export_board
from fedloc_export.boards import DEFAULT_BOARD, drop_other_band_aps
from fedloc_export.model_file import write_model
from fedloc_firmware.flash import ERASED_BYTE, Flash
from fedloc_firmware.virtual_board import VirtualBoard
from fedloc_firmware.virtual_tag import TagIdentity, VirtualTag
from support import run_cli, run_json, subscribe_to, wait_until

pytest.importorskip("tflite_micro")
SLOT_BYTES = 160_000
CHUNK_BYTES = 2048
MANIFEST_BYTES = 52
TOPICS = Topics("site")


class FailingFlash(Flash):
    """A copy of `source` that loses power during the operation after `operation_count`."""

    def __init__(self, source, operation_count=math.inf):
        super().__init__(SLOT_BYTES)
        self.slots[:] = source.slots
        self.remaining_operations = operation_count

    def erase_sector(self, slot, offset):
        if self.remaining_operations > 0:
            super().erase_sector(slot, offset)
        elif self.remaining_operations == 0:
            self.slots[slot, offset + 30 : offset + 2000] = ERASED_BYTE
        self.remaining_operations -= 1

    def write_bytes(self, slot, offset, content):
        if self.remaining_operations > 0:
            super().write_bytes(slot, offset, content)
        elif self.remaining_operations == 0:
            super().write_bytes(slot, offset, content[: len(content) // 2])
        self.remaining_operations -= 1


class FakeFleet:
    """A fleet's CA, its broker's retained messages and its clock."""

    def __init__(self, state_directory, board, model, scan):
        pki = FleetPki(state_directory)
        pki.initialize(["localhost"], None, None, "site")
        self.authority = pki.load_authority()
        self.board = board
        self.model = model
        self.scan = scan
        self.retained = {}
        self.now_s = 0

    def build_blob(self, version):
        """Return the blob of a small untrained model, which has few chunks."""
        architecture = replace(self.model.metadata.architecture, trunk=(24, 16), location_width=16)
        metadata = replace(self.model.metadata, architecture=architecture, version=version)
        weights = metadata.network.initialize_weights(np.random.default_rng(version))
        model = replace(self.model, metadata=metadata, weights=weights)
        return build_blob(drop_other_band_aps(model)).content

    def publish_blob(self, blob, serial, sign=None, site_id="site"):
        messages = build_release_messages(
            Topics(site_id), "board", blob, 0, serial, sign or self.authority.sign
        )
        self.retained |= {message.topic: message.payload for message in messages}

    def publish_version(self, version):
        self.publish_blob(self.build_blob(version), serial=version)

    def start_tag(self, flash, site_id="site", **options):
        identity = TagIdentity(site_id, "tag", self.authority.certificate_pem.decode(), **options)
        return VirtualTag(self.board, flash, identity, lambda: self.now_s)

    def deliver_retained(self, tag, actions=None, max_count=1000):
        """Serve the subscriptions in `actions`, or those of a new connection. Return the topics."""
        subscriptions = (actions or tag.handle_connect()).subscriptions
        delivered_topics = []
        while subscriptions and len(delivered_topics) < max_count:
            topic, is_subscribed = subscriptions.pop(0)
            if is_subscribed and topic in self.retained:
                delivered_topics.append(topic)
                subscriptions += tag.handle_message(topic, self.retained[topic]).subscriptions
        return delivered_topics

    def poll_version(self, tag):
        return tag.poll(self.scan).fixes[0].model_version


@pytest.fixture
def state_directory(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def fleet(state_directory, board, model, test_survey):
    return FakeFleet(state_directory, board, model, next(iter(test_survey)))


@pytest.fixture
def flash(fleet):
    """Flash with the versions 11 and 12 in its two slots."""
    flash = Flash(SLOT_BYTES)
    tag = fleet.start_tag(flash)
    for version in (11, 12):
        fleet.publish_version(version)
        fleet.deliver_retained(tag)
        assert fleet.poll_version(tag) == version
    return flash


def test_update_survives_power_loss_in_any_operation(fleet, flash):
    blob = fleet.build_blob(13)
    fleet.publish_blob(blob, serial=13)
    for operation_count in count():
        failing_flash = FailingFlash(flash, operation_count)
        fleet.deliver_retained(fleet.start_tag(failing_flash))
        has_lost_power = failing_flash.remaining_operations < 0
        failing_flash.remaining_operations = math.inf
        tag = fleet.start_tag(failing_flash)
        assert fleet.poll_version(tag) == (12 if has_lost_power else 13)
        fleet.deliver_retained(tag)
        assert fleet.poll_version(tag) == 13
        assert fleet.poll_version(fleet.start_tag(failing_flash)) == 13
        if not has_lost_power:
            break
    assert operation_count > len(blob) / CHUNK_BYTES > 5


def test_download_resumes_after_any_chunk(fleet, flash):
    blob = fleet.build_blob(13)
    fleet.publish_blob(blob, serial=13)
    chunk_count = math.ceil(len(blob) / CHUNK_BYTES)
    chunk_topics = [TOPICS.get_release_topic("board", index) for index in range(chunk_count)]
    for received_count in range(chunk_count):
        tag = fleet.start_tag(FailingFlash(flash))
        _, *topics = fleet.deliver_retained(tag, max_count=1 + received_count)
        assert topics == chunk_topics[:received_count]
        assert fleet.poll_version(tag) == 12

        fleet.publish_blob(blob, serial=14 + received_count)  # the coordinator has restarted
        fleet.now_s += 11
        if received_count % 2:  # the tag retries after a timeout
            topics = fleet.deliver_retained(tag, tag.poll(None))
        else:  # the tag reconnects, and first receives the manifest
            _, *topics = fleet.deliver_retained(tag)
        assert topics == chunk_topics[received_count:]
        assert fleet.poll_version(tag) == 13


def test_newer_release_replaces_partial_download(fleet, flash):
    fleet.publish_version(13)
    tag = fleet.start_tag(flash)
    fleet.deliver_retained(tag, max_count=4)
    fleet.publish_version(14)
    fleet.deliver_retained(tag)
    assert fleet.poll_version(tag) == 14


def publish_bad_signature(fleet):
    fleet.publish_blob(fleet.build_blob(13), 13, lambda content: fleet.authority.sign(b""))


def publish_older_serial(fleet):
    fleet.publish_blob(fleet.build_blob(13), serial=11)


def publish_phone_signature(fleet):
    fleet.publish_version(13)
    board_topic = TOPICS.get_release_topic("board", "manifest")
    phone_topic = TOPICS.get_release_topic("phone", "manifest")
    manifest = fleet.retained[board_topic][:MANIFEST_BYTES]
    signature = fleet.authority.sign(phone_topic.encode() + b"\0" + manifest)
    fleet.retained[board_topic] = manifest + signature


def publish_corrupt_chunk(fleet):
    fleet.publish_version(13)
    topic = TOPICS.get_release_topic("board", 2)
    chunk = fleet.retained[topic]
    fleet.retained[topic] = chunk[:-1] + bytes([chunk[-1] ^ 1])


def publish_oversized_blob(fleet):
    fleet.publish_blob(bytes(2 * SLOT_BYTES), serial=13)


def publish_invalid_blob(fleet):
    fleet.publish_blob(bytes(5000), serial=13)


@pytest.mark.parametrize(
    ("publish_release", "expected_rejected_serial"),
    [
        (publish_bad_signature, 0),
        (publish_older_serial, 0),
        (publish_phone_signature, 0),
        (publish_corrupt_chunk, 0),
        (publish_oversized_blob, 13),
        (publish_invalid_blob, 13),
    ],
)
def test_invalid_release_is_not_installed(fleet, flash, publish_release, expected_rejected_serial):
    publish_release(fleet)
    tag = fleet.start_tag(flash)
    fleet.deliver_retained(tag)
    assert fleet.poll_version(tag) == 12
    assert fleet.poll_version(fleet.start_tag(flash)) == 12
    assert tag.rejected_serial == expected_rejected_serial

    fleet.publish_version(14)
    fleet.deliver_retained(tag)
    assert fleet.poll_version(tag) == 14


def test_site_change_accepts_lower_serial(fleet, flash):
    site_id = "sit"  # a prefix of the previous site's id
    fleet.publish_blob(fleet.build_blob(5), serial=5, site_id=site_id)
    tag = fleet.start_tag(flash, site_id)
    assert fleet.poll_version(tag) == fleet.model.metadata.version
    fleet.deliver_retained(tag)
    assert fleet.poll_version(tag) == 5
    assert fleet.poll_version(fleet.start_tag(flash, site_id)) == 5


def test_fixes_are_not_published_without_permission(fleet, flash):
    actions = fleet.start_tag(flash, publish_fixes=False).poll(fleet.scan)
    assert actions.fixes
    assert not actions.publications


def test_coordinator_parses_published_fixes(exported, test_survey):
    board = VirtualBoard(exported.directory, DEFAULT_BOARD)
    identity = TagIdentity("s" * 64, "t" * 64)
    tag = VirtualTag(board, Flash(0), identity, count(step=1000).__next__)
    for scan in test_survey:
        ((topic, payload),) = tag.poll(scan).publications
        assert topic == Topics(identity.site_id).get_device_topic(identity.device_id, "fix")
        assert parse_fix(payload).fix == pytest.approx(board.locate(scan), abs=0.01)


def build_board_manifests(publisher, model):
    messages = publisher.build_messages(model)
    return [message.payload for message in messages if message.topic.endswith("board/manifest")]


def test_release_matches_export(fleet, state_directory, board_directory):
    (manifest,) = build_board_manifests(ReleasePublisher(state_directory), fleet.model)
    expected_digest = hashlib.sha256((board_directory / "model.bin").read_bytes()).digest()
    assert manifest[20:MANIFEST_BYTES] == expected_digest


def test_release_is_sent_once_per_connection(fleet, state_directory):
    publisher = ReleasePublisher(state_directory)
    (manifest,) = build_board_manifests(publisher, fleet.model)
    assert not build_board_manifests(publisher, fleet.model)
    publisher.reset()
    assert build_board_manifests(publisher, fleet.model) == [manifest]


def test_serials_increase_despite_clock_jumps(fleet, state_directory, monkeypatch):
    serials = []
    for now_s in (1.8e9, 0, 9e9, 9e9):
        monkeypatch.setattr("time.time", lambda now_s=now_s: now_s)
        (manifest,) = build_board_manifests(ReleasePublisher(state_directory), fleet.model)
        serials.append(int.from_bytes(manifest[4:8], "little"))
    assert serials == sorted(set(serials))


def test_missing_key_skips_release_with_warning(fleet, state_directory, caplog):
    (state_directory / "keys/authority.pem").unlink()
    assert ReleasePublisher(state_directory).build_messages(fleet.model) == []
    assert "keep their old model" in caplog.text


def test_tag_in_secured_fleet(
    tmp_path, processes, broker, model, partial_model, files, synthetic_site
):
    port = find_free_port()
    state_option = ("--state", tmp_path / "fleet")
    enrolment_path = tmp_path / "cart.fedloc"
    pki = FleetPki(tmp_path / "fleet")
    pki.initialize(["localhost"], port, None, "site")
    pki.enroll("cart", "device", enrolment_path.write_bytes, publish_fixes=True)
    processes.start_mosquitto(port, tmp_path / "fleet/broker/mosquitto.conf")
    run_cli("coordinator", "home-assistant", broker, *state_option)
    export_board(partial_model.with_metadata(version=99), tmp_path / "board", None)
    building_b_scans = synthetic_site.generate_survey(
        np.random.default_rng(0), 1, 2000, levels=[(1, 1)]
    )
    write_survey(tmp_path / "scans.jsonl", building_b_scans)
    tag_command = ("firmware-sim", "run", tmp_path / "board", "--from", tmp_path / "scans.jsonl")
    tag_command += ("--flash", tmp_path / "flash")

    def wait_for_fix(predicate):
        where_command = ("coordinator", "where", *state_option)
        return wait_until(lambda: list(filter(predicate, run_json(*where_command))))[0]

    # The tag joins, appears in Home Assistant, and installs the seed model.
    with subscribe_to(broker, "homeassistant/#") as home_assistant:
        service = processes.start("coordinator", "serve", files / "seed.tflite", *state_option)
        fleet_options = ("--enrolment", enrolment_path, "--broker", f"mqtts://localhost:{port}")
        tag = processes.start(*tag_command, *fleet_options, "--interval", 0.1)
        assert json.loads(home_assistant.receive(90).payload)["device"]["name"] == "cart"
    seed_fix = wait_for_fix(lambda fix: fix["model_version"] != 99)
    assert seed_fix["device"] == "cart"
    assert seed_fix["status"] == "unknown"  # the seed model lacks building B

    # It installs a replacement model.
    service.kill()
    full_model_path = tmp_path / "full.tflite"
    write_model(full_model_path, model)
    processes.start("coordinator", "serve", full_model_path, "--replace-model", *state_option)
    new_fix = wait_for_fix(lambda fix: fix["status"] == "ok")
    assert new_fix["model_version"] > seed_fix["model_version"]
    assert new_fix["building"] == building_b_scans.building[0]
    assert str(new_fix["floor"]) == building_b_scans.floor[0]

    # After a restart, it loads that model from flash.
    tag.kill()
    assert run_json(*tag_command)[0]["model_version"] == new_fix["model_version"]
