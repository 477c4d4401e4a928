"""A slow device is learned from, and one that cannot answer raises an alert."""

import sys
from itertools import count

import numpy as np
import pytest

from fedloc.federation.local.time_limit import TimeLimit
from fedloc.model.inference import predict
from fedloc.surveys.scan import Scan
from fedloc.surveys.survey import Survey
from fedloc.training.trainer import Trainer
from fedloc_coordinator.monitoring.alerts import collect_device_alerts
from fedloc_coordinator.simulation.simulation import Simulation
from fedloc_edge.client.actions import ClientState
from fedloc_edge.client.client import Client
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_export.model_file import write_model
from support import build_config, read_alerts, train_small_model, wait_until

DEADLINE_S = 3
MEAN_RSSI_DBM = {
    "Kitchen": (-82, -72, -84, -80, -82, -66),
    "Study": (-70, -74, -71, -69, -68, -54),
    "Porch": (-57, -66, -54, -55, -53, -70),
}
"""Porch is unlike the other rooms, but no AP's peak in the model reveals that."""


def build_survey(*rooms):
    rng = np.random.default_rng(0)
    scans = []
    for room in rooms:
        for rssi_dbm in rng.normal(MEAN_RSSI_DBM[room], 2, (15, 6)).astype(int).tolist():
            scans.append(Scan({f"ap{index}": dbm for index, dbm in enumerate(rssi_dbm)}, room=room))
    return Survey.from_scans(scans)


SURVEYS = {"fast": build_survey("Kitchen", "Study"), "slow": build_survey("Porch")}


@pytest.fixture(scope="module")
def seed_model():
    return train_small_model(SURVEYS["fast"], steps=100)


class DelayedFleet:
    """A simulation in which each `kind` of message from the device "slow" takes `delay_s`."""

    def __init__(self, model, delay_s, kind="update", surveys=SURVEYS, **settings):
        self.delay_s = delay_s
        self.offline_devices = set()
        self._topic_suffix = f"/slow/{kind}"
        self._delayed_messages = []
        config = build_config(deadline_s=DEADLINE_S, **settings)
        self.simulation = Simulation(model, surveys, config, transport=self._transmit)

    def _transmit(self, message):
        if self.offline_devices.intersection(message.topic.split("/")):
            return []
        if not message.topic.endswith(self._topic_suffix) or not self.delay_s:
            return [message]
        self._delayed_messages.append((self.simulation.now_s + self.delay_s, message))
        return []

    def advance_time(self, seconds):
        simulation = self.simulation
        for _ in range(seconds):
            simulation.advance_time(1)
            while self._delayed_messages and self._delayed_messages[0][0] <= simulation.now_s:
                _, message = self._delayed_messages.pop(0)
                actions = simulation.rounds.receive(
                    message.topic, message.payload, simulation.now_s
                )
                simulation.perform_actions(actions)

    @property
    def alerts(self):
        return collect_device_alerts(self.simulation.rounds.device_registry.records)


def build_short_fleet(model, delay_s, **options):
    return DelayedFleet(model, delay_s, max_rounds=3, local_steps=1, **options)


@pytest.fixture(scope="module")
def delayed_fleet(seed_model):
    fleet = DelayedFleet(seed_model, delay_s=5, max_rounds=16)
    fleet.advance_time(100)
    return fleet


@pytest.mark.parametrize("room", MEAN_RSSI_DBM)
def test_room_is_learned_despite_delay(delayed_fleet, room):
    predictions = predict(delayed_fleet.simulation.rounds.model, build_survey(room))
    assert np.mean(predictions.room == room) > 0.8


def test_slow_device_in_time_has_no_alert(delayed_fleet):
    assert not delayed_fleet.alerts


def test_restart_needs_only_quorum(seed_model):
    surveys = {**SURVEYS, "offline": SURVEYS["fast"]}
    fleet = build_short_fleet(seed_model, 5, surveys=surveys, min_clients=3)
    fleet.advance_time(1)
    fleet.offline_devices.add("offline")
    fleet.advance_time(30)
    assert fleet.simulation.rounds.device_registry.records["slow"].last_accepted


def test_late_report_extends_check_phase(seed_model):
    fleet = build_short_fleet(seed_model, 4, kind="report", surveys={"slow": SURVEYS["slow"]})
    fleet.advance_time(60)
    assert fleet.simulation.history[-1].outcome == "published"


@pytest.mark.parametrize("delay_s", [20, 10**6])
def test_too_slow_device_raises_alert(seed_model, delay_s):
    fleet = build_short_fleet(seed_model, delay_s)
    fleet.advance_time(100)
    assert [(alert.kind, alert.device) for alert in fleet.alerts] == [("deadline_missed", "slow")]


def test_too_slow_device_lets_training_end(seed_model):
    fleet = build_short_fleet(seed_model, 20)
    fleet.advance_time(100)
    round_count = len(fleet.simulation.history)
    fleet.advance_time(300)
    assert len(fleet.simulation.history) == round_count


def test_new_survey_retries_and_clears_alert(seed_model):
    fleet = build_short_fleet(seed_model, 10**6)
    fleet.advance_time(100)
    fleet.delay_s = 0
    fleet.simulation.set_device_surveys("slow", SURVEYS["slow"])
    fleet.advance_time(10)
    assert not fleet.alerts


@pytest.mark.parametrize(("step_s", "expected_count"), [(0, 12), (1, 5), (3, 1), (60, 1)])
def test_steps_fit_half_of_deadline(step_s, expected_count):
    time_limit = TimeLimit(count(0, step_s).__next__, deadline_s=10)
    assert list(time_limit.limit_batches(range(12))) == list(range(expected_count))


def test_client_stops_training_in_time(seed_model, monkeypatch):
    step_counts = []
    monkeypatch.setattr(
        Trainer, "fit", lambda _, batches, *__: step_counts.append(len(list(batches)))
    )
    simulation = Simulation(seed_model, {}, build_config(deadline_s=8, safeguards=False))
    site_id = simulation.rounds.topics.site_id
    client = Client(site_id, "pi", None, ClientState(), clock=count().__next__)
    simulation.devices["pi"] = client
    simulation.advance_time(1)
    simulation.set_device_surveys("pi", SURVEYS["fast"])
    simulation.run(1)
    assert step_counts == [4]


BLOCKED_DEVICE = """
import runpy, threading
from fedloc.training.trainer import Trainer
Trainer.fit = lambda *arguments: threading.Event().wait()
runpy.run_module("fedloc_edge", run_name="__main__")
"""


def test_status_names_blocked_device(processes, broker, seed_model, tmp_path):
    DeviceStore(tmp_path / "pi").add_survey("walk", "import", Scan({}), SURVEYS["fast"])
    write_model(tmp_path / "seed.tflite", seed_model)
    (tmp_path / "config.toml").write_text("[federation]\ndeadline_s = 0.5\n")
    device_options = ["--no-scan", "--state", tmp_path / "pi", "--broker", str(broker)]
    processes.spawn([sys.executable, "-c", BLOCKED_DEVICE, "run", *device_options, "--id", "pi-7"])
    options = ["--state", tmp_path / "c", "--broker", broker, "--config", tmp_path / "config.toml"]
    service = processes.start("coordinator", "serve", tmp_path / "seed.tflite", *options)
    wait_until(lambda: "from pi-7" in service.output)
    message = wait_until(lambda: read_alerts(tmp_path / "c").get("deadline_missed"))
    assert "pi-7" in message
    assert "deadline_s = 0.5" in message
