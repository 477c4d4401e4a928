from dataclasses import replace

import numpy as np

from fedloc.model.schema import Ap, GridCell
from fedloc.model.schema_delta import SchemaDelta, apply_delta
from fedloc_coordinator.rounds.admission import SchemaAdmission
from fedloc_coordinator.rounds.training_coverage import select_retired_aps
from fedloc_coordinator.strategy import ClientUpdate

PROPOSAL = SchemaDelta(
    aps=tuple(Ap(f"new{index}", -50) for index in range(9)),
    grid_cells=(GridCell("A", 5, 30, 0, 0, "0"), GridCell("A", 9000, 0, 0, 0, "0")),
)
UPDATES = [ClientUpdate("pi", np.ones(1), np.zeros(0, int), np.zeros(0), PROPOSAL)]


def test_quota_limits_new_entries(model):
    admission = SchemaAdmission(4)
    delta = admission.admit_proposals(UPDATES, model.metadata)
    assert len(delta.aps) == 4
    grown = apply_delta(model, delta).metadata
    admission.charge_quotas(grown.schema)
    assert all(
        grown.schema.find_ap_index(ap) is not None
        for ap in admission.admit_proposals(UPDATES, grown).aps
    )


def test_distant_grid_cell_is_not_admitted(model):
    assert (
        SchemaAdmission(100).admit_proposals(UPDATES, model.metadata).grid_cells
        == PROPOSAL.grid_cells[:1]
    )


def test_new_aps_retire_longest_missing(model):
    missing_names = tuple(ap.name for ap in model.metadata.schema.aps)[::-2]
    metadata = replace(
        model.metadata, trained_on=replace(model.metadata.trained_on, missing_aps=missing_names)
    )
    assert select_retired_aps((), metadata) == ()
    assert select_retired_aps(PROPOSAL.aps[:2], metadata) == missing_names[:2]
