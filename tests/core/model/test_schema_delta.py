from dataclasses import replace

import numpy as np

from fedloc.model.inference import predict
from fedloc.model.schema import Ap, GridCell, Room
from fedloc.model.schema_delta import SchemaDelta, apply_delta
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.training.proposals import SchemaProposer


def test_added_entries_preserve_predictions(model, test_survey):
    delta = SchemaDelta(
        buildings=("C",), floors=("B1",), rooms=(Room("C", "B1", "Lab", True),),
        grid_cells=(GridCell("C", 90, 3, 8, 8, "B1"),), aps=(Ap("new", -40),),
    )  # fmt: skip
    grown = apply_delta(model, delta)
    before = predict(model, test_survey)
    after = predict(grown, test_survey)
    assert grown.metadata.schema_version == model.metadata.schema_version + 1
    assert list(after.floor) == list(before.floor)
    assert "Lab" not in after.room
    assert np.abs(after.xy - before.xy).mean() < 0.1


def test_retired_ap_equals_undetected_ap(model, test_survey):
    ap = model.metadata.schema.aps[3]
    filtered_survey = Survey.from_scans(
        replace(scan, wifi={name: dbm for name, dbm in scan.wifi.items() if name not in ap.names})
        for scan in test_survey
    )
    smaller = apply_delta(model, SchemaDelta(retired=(ap.name,)))
    np.testing.assert_allclose(
        predict(smaller, test_survey).xy, predict(model, filtered_survey).xy, atol=1e-3
    )


def test_proposal_has_only_new_entries(partial_model, model, survey):
    proposer = SchemaProposer(survey)
    assert proposer.propose(model.metadata) == SchemaDelta()
    delta = proposer.propose(partial_model.metadata)
    assert delta.buildings == ("B",)


def test_denied_ap_is_not_proposed(partial_model, survey):
    proposer = SchemaProposer(survey)
    delta = proposer.propose(partial_model.metadata)
    metadata = replace(
        partial_model.metadata, site=Site(deny_aps=(delta.aps[-1].name.upper()[:-3],))
    )
    assert delta.aps[-1] not in proposer.propose(metadata).aps


def test_aps_with_shared_alias_merge(model):
    delta = SchemaDelta(aps=(Ap("a", -60, ("b",)), Ap("c", -50, ("b",))))
    assert apply_delta(model, delta).metadata.schema.aps[-1] == Ap("a", -50, ("b", "c"))
