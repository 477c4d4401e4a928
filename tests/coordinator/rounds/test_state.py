from fedloc.surveys.site import Site
from fedloc.training.new_model import build_untrained_model
from fedloc_coordinator.rounds.device_registry import DeviceRecord
from fedloc_coordinator.rounds.server_survey import ServerSurvey
from fedloc_coordinator.rounds.state import Checkpoint, FleetState
from fedloc_coordinator.strategy.base import Round


def test_rollback_clears_later_withdrawals(model):
    devices = {
        "undone": DeviceRecord(withdrawn_version=5),
        "earlier": DeviceRecord(withdrawn_version=2),
    }
    checkpoint = Checkpoint(FleetState("fleet", model.digest), model, devices=devices)
    records = checkpoint.switch_model(model, 3).devices
    assert records["undone"].withdrawn_version == 0
    assert records["earlier"].withdrawn_version == 2


def test_rollback_restarts_server_ap_proposals(survey):
    empty_model = build_untrained_model("default", Site(), 0)
    server = ServerSurvey(survey, empty_model)
    aps = server.compute_update([], Round(1, empty_model), None).proposal.aps
    assert aps
    assert not server.compute_update([], Round(30, empty_model), None).proposal.aps
    checkpoint = Checkpoint(
        FleetState("fleet", empty_model.digest), empty_model, parts={"ServerSurvey": server.state}
    )
    server.state = dict(checkpoint.switch_model(empty_model, 1).parts["ServerSurvey"])
    assert set(server.compute_update([], Round(31, empty_model), None).proposal.aps) == set(aps)
