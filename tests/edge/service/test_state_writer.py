from fedloc.surveys.site import Site
from fedloc.training.new_model import build_untrained_model
from fedloc_edge.client.actions import ClientState, SaveModel
from fedloc_edge.client.client import Client
from fedloc_edge.service import state_writer
from fedloc_edge.service.data_loader import DataLoader
from fedloc_edge.storage.state_directory import StateDirectory


def test_corrupt_store_blocks_no_model_write(tmp_path, model, monkeypatch):
    monkeypatch.setattr(state_writer, "_RETRY_S", 0.0)
    state = StateDirectory(tmp_path)
    writer = state_writer.StateWriter(state)
    (tmp_path / "device.db").write_bytes(b"")
    writer.perform_action(ClientState())
    writer.perform_action(SaveModel(model, True))
    loader = DataLoader(state.store)
    loader.load_changes(Client("site", "pi", model, ClientState()), 0)
    assert state.load_model().digest == model.digest
    assert [alert.kind for alert in [*writer.alerts, *loader.alerts]] == ["store_damaged"]


def test_models_of_run_are_throttled(tmp_path, model):
    state = StateDirectory(tmp_path)
    writer = state_writer.StateWriter(state)
    stored_versions = []
    for version, is_final in [(1, False), (2, False), (3, True), (4, False)]:
        writer.perform_action(SaveModel(model.with_metadata(version=version), is_final))
        stored_versions.append(state.load_model().metadata.version)
    writer.close()
    assert stored_versions == [1, 1, 3, 3]
    assert state.load_model().metadata.version == 4


def test_run_from_scratch_writes_only_final_model(tmp_path, model):
    state = StateDirectory(tmp_path)
    writer = state_writer.StateWriter(state)
    writer.perform_action(SaveModel(build_untrained_model("default", Site(), 0), True))
    writer.perform_action(SaveModel(model, False))
    assert state.load_model() is None
    writer.perform_action(SaveModel(model, True))
    assert state.load_model().digest == model.digest
