"""No proposal may lead to a model that cannot be loaded or give a fix."""

from dataclasses import replace

import numpy as np
import pytest

from fedloc.federation.patch import apply_patch, build_patch
from fedloc.federation.uplink import Update, pack_delta
from fedloc.model.model import Model
from fedloc.model.schema import MAX_ALIASES, MAX_TABLE_SIZES, ROOM_TABLE, Ap, GridCell, Room
from fedloc.model.schema_delta import SchemaDelta, apply_delta
from fedloc_coordinator.rounds import admission
from fedloc_coordinator.rounds.admission import SchemaAdmission
from fedloc_coordinator.simulation.simulation import Simulation
from fedloc_coordinator.strategy import ClientUpdate
from support import build_config

UNLIMITED_QUOTA = 100_000


def grow_model(model, proposal):
    """Admit `proposal`, and apply it through a patch as a round does."""
    update = ClientUpdate("pi", np.ones(1), np.zeros(0, int), np.zeros(0), proposal)
    delta = SchemaAdmission(UNLIMITED_QUOTA).admit_proposals([update], model.metadata)
    patch, _ = build_patch(np.zeros_like(model.weights), delta, 10**7)
    return apply_patch(model, patch)


@pytest.mark.parametrize(
    "proposal",
    [
        SchemaDelta(floors=("1.0",)),
        SchemaDelta(buildings=("1.0",)),
        SchemaDelta(floors=("01",)),
        SchemaDelta(grid_cells=(GridCell("A", 1, 1, 0, 0, "3,"),)),
        SchemaDelta(rooms=(Room("1.0", "0", "Porch", False),)),
        SchemaDelta(aps=(Ap("AA-BB-CC-DD-EE-FF", -50),)),
        SchemaDelta(aps=(Ap("lobby", -50, ("aabb.ccdd.eeff",)),)),
    ],
)
def test_unnormalized_name_is_rejected(partial_model, partial_survey, proposal):
    def replace_proposal(message):
        if not message.topic.endswith("/update"):
            return [message]
        update = replace(Update.unpack(message.payload), delta=pack_delta(proposal), changes=b"")
        return [replace(message, payload=update.pack())]

    config = build_config(local_steps=1)
    simulation = Simulation(
        partial_model, {"pi": partial_survey}, config, transport=replace_proposal
    )
    simulation.run(1)
    (rejection,) = [entry.rejection for entry in simulation.message_log if entry.rejection]
    assert "must be written as" in rejection


def test_room_table_leaves_space_for_unnamed_room(partial_model):
    max_count = MAX_TABLE_SIZES[ROOM_TABLE]
    rooms = tuple(Room("A", "0", str(index), True) for index in range(max_count))
    grown = grow_model(partial_model, SchemaDelta(rooms=rooms))
    assert len(grown.metadata.schema.rooms) == max_count


def build_long_named_aps(ap_count):
    """Each of these control characters takes six bytes in JSON."""
    names = [
        [f"{ap_index}-{index}-" + "\x01" * 180 for index in range(MAX_ALIASES + 1)]
        for ap_index in range(ap_count)
    ]
    return tuple(Ap(name, -50, tuple(aliases)) for name, *aliases in names)


def test_long_names_fit_in_patch(partial_model):
    grown = grow_model(partial_model, SchemaDelta(aps=build_long_named_aps(300)))
    assert Model.from_bytes(grown.to_bytes()).digest == grown.digest


def test_full_schema_admits_nothing(partial_model, monkeypatch):
    model = apply_delta(partial_model, SchemaDelta(aps=build_long_named_aps(1)))
    schema = model.metadata.schema
    monkeypatch.setattr(admission, "_MAX_SCHEMA_JSON_BYTES", len(schema.digested_json))
    assert grow_model(model, SchemaDelta(aps=(Ap("lobby", -50),))).metadata.schema == schema
