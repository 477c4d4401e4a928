"""The production round logic on both sides, joined in memory."""

from dataclasses import replace

import numpy as np
import pytest

from fedloc.federation.channel import Channel
from fedloc.federation.uplink import Update, pack_delta
from fedloc.model.inference import predict
from fedloc.model.metrics import compute_scores
from fedloc.model.schema import GridCell
from fedloc.model.schema_delta import SchemaDelta
from fedloc.surveys.scan import Scan
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.training.new_model import build_untrained_model
from fedloc_coordinator.simulation.simulation import Simulation
from fedloc_edge.client.local_data import LocalData
from support import build_config, measure_error_m, train_small_model


@pytest.fixture(scope="module")
def finished_simulation(partial_model, walks):
    simulation = Simulation(partial_model, walks, build_config())
    simulation.run(30)
    return simulation


def test_missing_building_is_learned(finished_simulation, test_survey):
    final = finished_simulation.rounds.model
    scores = compute_scores(predict(final, test_survey), test_survey)
    assert final.metadata.schema.buildings == ("A", "B")
    assert scores.mde_3d < 4.5
    assert scores.unknown_rate < 0.02
    assert 0.8 < scores.within_radius_rate < 0.99


def test_patches_keep_devices_bit_identical(finished_simulation):
    digests = {device.model.digest for device in finished_simulation.devices.values()}
    assert digests == {finished_simulation.rounds.model.digest}
    assert {
        entry.round for entry in finished_simulation.message_log if entry.kind == "snapshot"
    } == {0}


def test_broadcast_is_small_fraction_of_model(finished_simulation):
    model_bits = 32 * len(finished_simulation.rounds.model.weights)
    for summary in finished_simulation.history:
        assert summary.downlink_bits <= min(summary.downlink_budget_bits, 0.03 * model_bits)


def test_untrained_model_learns_grid(walks, test_survey):
    model = build_untrained_model("default", Site(), 0)
    final = Simulation(model, walks, build_config()).run(40)
    assert measure_error_m(final, test_survey) < 6


def test_broadcast_fits_narrow_downlink(partial_model, walks):
    simulation = Simulation(
        partial_model, walks, replace(build_config(), channel=Channel(downlink_airtime_s=0.003))
    )
    simulation.run(6)
    assert all(
        0.5 * summary.downlink_budget_bits < summary.downlink_bits <= summary.downlink_budget_bits
        for summary in simulation.history
    )


def test_rooms_without_coordinates_federate(synthetic_site):
    def survey_room(name, index):
        scans = synthetic_site.generate_survey(
            np.random.default_rng(index),
            6,
            10,
            levels=[synthetic_site.floors[index]],
            part=(0, 0.2),
        )
        return Survey.from_scans(Scan(scan.wifi, room=name) for scan in scans)

    rooms = [survey_room(name, index) for index, name in enumerate("abc")]
    final = Simulation(
        train_small_model(Survey.concatenate(rooms[:2])), {"pi": rooms[2]}, build_config()
    ).run(25)
    all_scans = Survey.concatenate(rooms)
    assert compute_scores(predict(final, all_scans), all_scans).room_accuracy > 0.95


def test_oversized_update_is_rejected(partial_model, walks):
    def pad_update(message):
        return [
            replace(message, payload=message.payload + bytes(200))
            if "pi-0/update" in message.topic
            else message
        ]

    simulation = Simulation(partial_model, walks, build_config(), transport=pad_update)
    simulation.run(1)
    (rejection,) = [entry for entry in simulation.message_log if entry.rejection]
    assert rejection.device == "pi-0"
    assert simulation.history[0].updates == 4
    assert "over budget" in rejection.rejection


def test_duplicate_stale_and_foreign_messages_are_ignored(partial_model, walks):
    previous_messages = {}

    def add_invalid_messages(message):
        stale = previous_messages.get(message.topic)
        previous_messages[message.topic] = message
        foreign = replace(message, payload=message.payload[:1] + b"\x09" + message.payload[2:])
        noisy = (
            [stale, foreign, message, message]
            if message.topic.endswith(("update", "report", "round"))
            else [message]
        )
        return filter(None, noisy)

    clean = Simulation(partial_model, walks, build_config()).run(4)
    assert (
        Simulation(partial_model, walks, build_config(), transport=add_invalid_messages)
        .run(4)
        .digest
        == clean.digest
    )


def test_offline_device_catches_up(partial_model, walks):
    offline_names = set()
    simulation = Simulation(
        partial_model,
        walks,
        build_config(local_steps=2),
        transport=lambda message: (
            [] if offline_names & set(message.topic.split("/")) else [message]
        ),
    )
    simulation.run(1)
    offline_names |= {"pi-0", "pi-1"}
    offline_device = simulation.devices.pop("pi-0")
    final = simulation.run(50)
    assert {summary.outcome for summary in simulation.history[1:10]} <= {"published", "rejected"}
    assert offline_device.model.digest != final.digest
    offline_names.clear()
    simulation.devices["pi-0"] = offline_device
    simulation.set_device_surveys("pi-0", walks["pi-0"])
    simulation.run(1)
    assert offline_device.model.digest == simulation.rounds.model.digest


def test_reconnect_with_unlearned_survey_starts_run(partial_model, walks):
    offline_names = set()
    simulation = Simulation(
        partial_model,
        {"home": walks["pi-0"], "walker": walks["pi-2"]},
        build_config(max_rounds=3, local_steps=2),
        transport=lambda message: (
            []
            if offline_names & set(message.topic.split("/")) and message.topic.endswith("update")
            else [message]
        ),
    )
    offline_names.add("walker")
    assert simulation.run(None).metadata.schema.buildings == ("A",)
    offline_names.clear()
    walker = simulation.devices.pop("walker")
    simulation.advance_time(200)
    simulation.devices["walker"] = walker
    simulation.advance_time(5)
    assert simulation.run(None).metadata.schema.buildings == ("A", "B")


def test_run_ends_when_all_updates_are_rejected(partial_model, walks):
    def pad_update(message):
        extra = bytes(900) if message.topic.endswith("update") else b""
        return [replace(message, payload=message.payload + extra)]

    simulation = Simulation(
        partial_model,
        {"pi": walks["pi-0"]},
        build_config(max_rounds=4, local_steps=1),
        transport=pad_update,
    )
    simulation.run(None)
    assert [summary.outcome for summary in simulation.history] == ["no quorum"] * 4


def test_malformed_proposal_is_rejected(partial_model, walks):
    def inject_invalid_proposal(message):
        if not message.topic.endswith("pi-0/update"):
            return [message]
        delta = pack_delta(SchemaDelta(grid_cells=(GridCell("a\0b", 1, 1, 0, 0, "0"),)))
        return [
            replace(
                message,
                payload=replace(Update.unpack(message.payload), delta=delta, changes=b"").pack(),
            )
        ]

    simulation = Simulation(
        partial_model, walks, build_config(local_steps=1), transport=inject_invalid_proposal
    )
    simulation.run(1).metadata.validate()
    assert [entry.device for entry in simulation.message_log if "malformed" in entry.rejection] == [
        "pi-0"
    ]


def test_survey_removal_drops_residual_and_starts_run(partial_model, walks):
    simulation = Simulation(
        partial_model, {name: walks[name] for name in ("pi-0", "pi-1")}, build_config(max_rounds=3)
    )
    simulation.run(None)
    device = simulation.devices["pi-1"]
    assert device._feedback
    device.set_surveys(LocalData.from_surveys([], revision=9), simulation.now_s)
    assert device._feedback is None
    simulation.advance_time(5)
    assert [summary.invited for summary in simulation.history] == [2, 2, 2, 1, 1, 1]


def test_second_device_adds_room():
    rng = np.random.default_rng(1)
    rooms_m = {"Kitchen": 2, "Study": 17, "Attic": 32}

    def survey_rooms(*rooms):
        return Survey.from_scans(
            Scan(
                {
                    f"00:11:22:3{ap}:00:00": int(
                        -38 - 1.4 * abs(rooms_m[room] + step_m - 5 * ap) - 5 * rng.random()
                    )
                    for ap in range(8)
                },
                room=room,
            )
            for room in rooms
            for step_m in np.linspace(-2, 2, 50)
        )

    test = survey_rooms(*rooms_m)
    devices = {"a": survey_rooms("Kitchen", "Study"), "b": survey_rooms("Attic")}
    after = Simulation(train_small_model(devices["a"]), devices, build_config()).run(None)
    assert compute_scores(predict(after, test), test).room_accuracy > 0.9
