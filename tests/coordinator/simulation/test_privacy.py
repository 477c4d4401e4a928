"""What the proposals and the published model reveal about a survey of one reference point."""

import numpy as np

from fedloc.federation.uplink import Update, unpack_delta
from fedloc.model.schema import UNKNOWN_PEAK_DBM
from fedloc.surveys.scan import Scan
from fedloc.surveys.survey import Survey
from fedloc_coordinator.simulation.simulation import Simulation
from support import build_config

NEW_APS = [f"02:00:00:{n:02x}:77:01" for n in range(24)]


def simulate_new_point(model, rssi_dbm, xy_m):
    """Return the proposals sent, and the schema after three rounds."""
    schema = model.metadata.schema
    proposals = []
    wifi = dict(zip(NEW_APS, rssi_dbm.tolist(), strict=True))
    cell = schema.grid_cells[0]
    scans = (Scan(wifi, *xy_m, cell.building, cell.floor) for _ in range(20))

    def record_proposals(message):
        if message.topic.endswith("/update"):
            proposals.append(unpack_delta(Update.unpack(message.payload).delta, schema))
        return (message,)

    published = Simulation(
        model, {"pi": Survey.from_scans(scans)}, build_config(), transport=record_proposals
    ).run(3)
    return proposals, published.metadata.schema


def test_schema_hides_rssi_and_position_in_cell(partial_model):
    before = partial_model.metadata.schema
    rng = np.random.default_rng(0)
    (proposals, schema), other_result = (
        simulate_new_point(
            partial_model,
            rng.integers(-85, -40, 24),
            (np.array([60, 2]) + cell_offset) * before.cell_m,
        )
        for cell_offset in (0.1, 0.8)
    )
    assert (proposals, schema) == other_result
    assert len(schema.grid_cells) > len(before.grid_cells)
    assert [schema.aps[schema.input_columns[name]].peak_dbm for name in NEW_APS] == [
        UNKNOWN_PEAK_DBM
    ] * 24
