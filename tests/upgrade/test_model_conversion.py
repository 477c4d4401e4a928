"""Models whose grid cells span all floors are converted when they are loaded."""

import sqlite3
import zlib
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from fedloc.errors import InvalidDataError
from fedloc.model import conversion
from fedloc.model.inference import predict
from fedloc.model.model import Model
from fedloc.model.schema import MAX_TABLE_SIZES
from fedloc.storage.serialization import to_json
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.site import Site
from fedloc_coordinator.storage.startup import load_initial_checkpoint
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_export.metadata_file import read_model_file
from fedloc_export.model_file import read_model
from releases import extract_archive, read_json_lines
from support import run_json


@pytest.fixture
def release_directory(tmp_path):
    return extract_archive(1, tmp_path)


def assert_same_fixes(model, release_directory):
    predictions = predict(model, read_survey(release_directory / "walk.jsonl"))
    actual = np.column_stack([predictions.xy, predictions.radius_m])
    expected = [
        (fix["x"], fix["y"], fix["radius_m"])
        for fix in read_json_lines(release_directory / "fixes.jsonl")
    ]
    np.testing.assert_allclose(actual, expected, atol=0.005)


def load_spanning_model(metadata, weights):
    """Load `metadata` and `weights` as a stored model whose grid cells span all floors."""
    header = zlib.compress(to_json(metadata).replace(b'"by_floor":true', b'"by_floor":false'))
    return Model.from_bytes(len(header).to_bytes(4, "little") + header + weights.tobytes())


def test_each_cell_is_copied_to_each_floor(release_directory):
    metadata, _ = read_model_file(release_directory / "pi/model.tflite")
    expected = {
        cell._replace(floor=floor) for cell in metadata.stored.schema.grid_cells for floor in "01"
    }
    assert set(metadata.current.schema.grid_cells) == expected


def test_fixes_are_unchanged(release_directory):
    assert_same_fixes(read_model(release_directory / "pi/model.tflite"), release_directory)


def test_model_rewritten_as_format_2_is_converted(release_directory):
    rewritten = extract_archive(2, release_directory / "version2") / "rewritten.tflite"
    assert b'"by_floor":false' in rewritten.read_bytes()
    assert read_model(rewritten).digest == read_model(release_directory / "pi/model.tflite").digest


def test_device_and_coordinator_get_the_same_digest(release_directory):
    assert (
        read_model(release_directory / "pi/model.tflite").digest
        == CoordinatorStore(release_directory / "fleet").load_checkpoint().model.digest
    )


def test_support_is_split_among_floors(release_directory):
    metadata, _ = read_model_file(release_directory / "fleet/model.tflite")
    before = metadata.stored.support[metadata.stored.get_group_slice("places")]
    after = metadata.current.support[metadata.current.get_group_slice("places")]
    assert before.any()
    np.testing.assert_allclose(after.reshape(-1, 2).sum(axis=1), before, atol=0.011)


@pytest.mark.parametrize("limit", ["cells", "weights"])
def test_model_at_a_size_limit_keeps_its_fixes(release_directory, monkeypatch, limit):
    stored = read_model_file(release_directory / "pi/model.tflite")[0].stored
    if limit == "cells":
        monkeypatch.setitem(MAX_TABLE_SIZES, "places", len(stored.schema.grid_cells) + 1)
    else:
        monkeypatch.setattr(conversion, "_MAX_WEIGHT_COUNT", stored.network.size // 2)
    model = read_model(release_directory / "pi/model.tflite")
    assert len(model.metadata.schema.grid_cells) == len(stored.schema.grid_cells)
    assert_same_fixes(model, release_directory)


@pytest.mark.parametrize("location", ["places", "linear"])
def test_model_without_floors_keeps_its_positions(release_directory, location):
    stored = read_model_file(release_directory / "pi/model.tflite")[0].stored
    metadata = replace(
        stored,
        architecture=replace(stored.architecture, location=location),
        schema=replace(stored.schema, floors=()),
        trained_on=replace(stored.trained_on, support=()),
    )
    weights = metadata.network.initialize_weights(np.random.default_rng(0))
    survey = read_survey(release_directory / "walk.jsonl")
    actual = predict(load_spanning_model(metadata, weights), survey).xy
    np.testing.assert_allclose(actual, predict(Model(metadata, weights), survey).xy, atol=0.005)


def test_support_of_wrong_length_is_rejected(release_directory):
    stored = read_model_file(release_directory / "pi/model.tflite")[0].stored
    metadata = replace(stored, trained_on=replace(stored.trained_on, support=(1.0,)))
    with pytest.raises(InvalidDataError, match="support has 1 entries"):
        load_spanning_model(metadata, np.zeros(stored.network.size, np.float32))


def test_residual_and_momentum_are_converted(release_directory):
    with closing(sqlite3.connect(release_directory / "fleet/coordinator.db")) as database:
        (carry_bytes,) = database.execute("SELECT carry FROM checkpoint").fetchone()
    stored = read_model_file(release_directory / "fleet/model.tflite")[0].stored
    checkpoint = CoordinatorStore(release_directory / "fleet").load_checkpoint()
    parts = (
        checkpoint.parts["Broadcast"]["residual"],
        checkpoint.parts["CoverageFedAvg"]["momentum"],
    )
    for part, vector in zip(parts, np.frombuffer(carry_bytes, "<f4").reshape(2, -1), strict=True):
        assert vector.any()
        assert part.metadata.schema == checkpoint.model.metadata.schema
        before = stored.network.get_matrices(vector)
        after = part.metadata.network.get_matrices(part.weights)
        np.testing.assert_array_equal(after["trunk0"], before["trunk0"])
        np.testing.assert_array_equal(after["places"][:, 1::2], before["places"])


def test_stored_digests_are_updated(release_directory):
    store = CoordinatorStore(release_directory / "fleet")
    assert store.load_digests() == {
        version: store.load_model(version).digest for version in (1, 2, 3, 4)
    }


def test_status_keeps_the_device_model_version(release_directory):
    (before,) = read_json_lines(release_directory / "status.json")
    (after,) = run_json("coordinator", "status", "--state", release_directory / "fleet")
    assert after["devices"][0]["model_version"] == before["devices"][0]["model_version"] > 0


@pytest.mark.parametrize("replace_model", [False, True])
def test_source_model_is_recognised_after_it_was_pruned(release_directory, replace_model):
    with closing(sqlite3.connect(release_directory / "fleet/coordinator.db")) as database, database:
        database.execute("DELETE FROM models WHERE version = 1")
    source = read_model(release_directory / "first.tflite")
    checkpoint = load_initial_checkpoint(
        CoordinatorStore(release_directory / "fleet"), source, None, replace_model, Site()
    )
    assert checkpoint.model.digest == read_model(release_directory / "fleet/model.tflite").digest
    assert checkpoint.state.source_digest == source.digest
