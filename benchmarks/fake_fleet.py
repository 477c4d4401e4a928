"""A fleet of lightweight fake devices, for load tests of the coordinator.

Each has its own MQTT connection and key and uses the real protocol, but sends one of a few
precomputed updates.
"""

import resource
import selectors
import time
from dataclasses import replace

import numpy as np
from paho.mqtt.client import CallbackAPIVersion, Client

from common import (
    BUDGET_OPTIONS,
)

# isort: split
from fedloc.federation.downlink import Announcement, TrainConfig, unpack_signed
from fedloc.federation.encryption import MessageEncryptor
from fedloc.federation.enrolment import Enrolment
from fedloc.federation.local.trainer import LocalTrainer
from fedloc.federation.local.update import UpdateTask, build_update
from fedloc.federation.topics import Topics
from fedloc.federation.uplink import FloorScore, Hello, Report, RoundId, Update
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.simulation.splits import split_survey
from fedloc_export.model_file import read_model
from support import run_cli
from timing import read_peak_mb

ROUND_COUNT = 4
TIMEOUT_S = 300


class FakeFleet:
    """Replies to the coordinator's announcements for each device in `encryptors`."""

    def __init__(self, topics: Topics, encryptors: dict[str, MessageEncryptor], updates):
        self._topics = topics
        self._encryptors = encryptors
        self._updates = updates
        self._selector = selectors.DefaultSelector()
        self._messages_by_payload = {}
        # When each (round, phase) was first announced.
        self.announced_s = {}

    def connect(self, port):
        for name, encryptor in self._encryptors.items():
            client = Client(CallbackAPIVersion.VERSION2, userdata=name)
            client.on_message = self._handle_message
            client.connect("127.0.0.1", port, keepalive=600)
            client.publish(
                self._topics.get_device_topic(name, "key"), encryptor.certificate, retain=True
            )
            client.subscribe(self._topics.round)
            self._selector.register(client.socket(), selectors.EVENT_READ, client)

    def poll(self):
        for key, _ in self._selector.select(1):
            key.data.loop_read()
            key.data.loop_write()

    def close(self):
        for key in self._selector.get_map().values():
            key.fileobj.close()
        self._selector.close()

    def _handle_message(self, client, name, message):
        if message.payload not in self._messages_by_payload:
            self._messages_by_payload[message.payload] = unpack_signed(
                message.topic, message.payload, None
            )[0]
        announcement = self._messages_by_payload[message.payload]
        if not isinstance(announcement, Announcement):
            return
        self.announced_s.setdefault((announcement.round, announcement.phase), time.monotonic())
        if announcement.phase == "idle" or name in announcement.invited:
            kind, reply = self._build_reply(name, announcement)
            topic = self._topics.get_device_topic(name, kind)
            client.publish(
                topic, self._encryptors[name].encrypt(topic, reply.pack(), announcement.boot)
            )

    def _build_reply(self, name, announcement: Announcement):
        """Return the topic suffix and the message with which device `name` replies."""
        if announcement.phase == "idle":
            digest_prefix = bytes.fromhex(announcement.digest)[:8]
            return "hello", Hello(bytes(8), bytes(4), digest_prefix, 1, 1024, -60)
        round_id = RoundId.from_announcement(announcement)
        if announcement.phase == "train":
            device_index = int(name.removeprefix("d"))
            update: Update = self._updates[device_index % len(self._updates)]
            return "update", replace(update, round_id=round_id)
        return "report", Report(round_id, True, 1.0, (FloorScore(0, 0, 5, 7.0, 6.9, 0, 0),))


def precompute_updates(model, survey):
    """Return the updates of 16 random partitions of `survey`, without schema proposals."""
    task = UpdateTask(model, TrainConfig(), RoundId(0, 0, 0, 0, b""), 0, 31_000)
    updates = []
    for partition in split_survey(survey, "iid", 16).values():
        payload = build_update(task, LocalTrainer(partition, ())).payload
        updates.append(replace(Update.unpack(payload), delta=b""))
    return updates


def enroll_devices(directory, state_directory, site_id, device_count):
    """Create a secured fleet, and return each device's encryptor by name."""
    names = [f"d{index}" for index in range(device_count)]
    run_cli("coordinator", "init", "--state", state_directory, "--site-id", site_id)
    run_cli("coordinator", "enroll", *names, "--state", state_directory, cwd=directory)
    return {name: MessageEncryptor(Enrolment.load(directory / f"{name}.fedloc")) for name in names}


def run_fake_fleet(processes, model_path, survey, device_count, invited_count):
    """Run a coordinator that invites `invited_count` of `device_count` fake devices a round.

    Return the median seconds from a round's announcement to its candidate, and the
    coordinator's peak memory in MB.
    """
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 8 * device_count), hard_limit))
    model = read_model(model_path)
    site_id = model.metadata.site_id
    state_directory = processes.directory / "c"
    encryptors = enroll_devices(processes.directory, state_directory, site_id, device_count)
    fleet = FakeFleet(Topics(site_id), encryptors, precompute_updates(model, survey))
    config_path = processes.directory / "config.toml"
    config_path.write_text(
        f"[channel]\nbandwidth_hz = 4e7\n[federation]\nmax_clients = {invited_count}\n"
    )
    port = find_free_port()
    processes.start_mosquitto(port)
    options = ("--state", state_directory, "--broker", f"mqtt://127.0.0.1:{port}")
    round_options = ("--config", config_path, "--min-clients", device_count, *BUDGET_OPTIONS)
    coordinator = processes.start("coordinator", "serve", model_path, *options, *round_options)

    fleet.connect(port)
    deadline_s = time.monotonic() + TIMEOUT_S
    while (ROUND_COUNT + 1, "train") not in fleet.announced_s:
        assert time.monotonic() < deadline_s, coordinator.output
        fleet.poll()
    peak_mb = read_peak_mb(coordinator)
    assert coordinator.output.count("published, version") >= ROUND_COUNT - 1, coordinator.output
    assert f"{invited_count} of {invited_count} updates" in coordinator.output, coordinator.output
    fleet.close()
    durations_s = [
        fleet.announced_s[number, "check"] - fleet.announced_s[number, "train"]
        for number in range(1, ROUND_COUNT + 1)
    ]
    return float(np.median(durations_s)), peak_mb
