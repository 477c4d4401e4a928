"""Keras, the folded NumPy network, our .tflite and TensorFlow'scan converter must all agree."""

from importlib.util import find_spec

import numpy as np
import pytest

from fedloc.model.inference import get_input_columns, to_dense_readings
from fedloc.model.model import Model
from fedloc.surveys.files.write import write_survey
from fedloc.surveys.scan import Scan
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.training.adam import AdamConfig, AdamOptimizer
from fedloc.training.batches import generate_batches
from fedloc.training.central import train
from fedloc.training.examples import Examples
from fedloc.training.new_model import build_metadata
from fedloc.training.presets import PRESETS
from fedloc.training.trainer import Trainer
from fedloc_coordinator.central.loading import import_keras_model
from fedloc_export.model_file import read_model, serialize_model
from support import measure_error_m, run_cli, run_failing, run_json

pytestmark = pytest.mark.skipif(not find_spec("tensorflow"), reason="tensorflow is not installed")


@pytest.fixture(scope="module")
def keras_model():
    return import_keras_model()


@pytest.fixture(scope="module")
def mixed_survey(survey):
    """Some scans name a room and some lack coordinates, so that every head and mask is used."""
    return Survey.from_scans(
        Scan(scan.wifi, room="Lift")
        if n % 7 == 0
        else Scan(
            scan.wifi, scan.x, scan.y, scan.building, scan.floor, "West" if scan.x < 9 else ""
        )
        for n, scan in enumerate(survey)
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_four_forward_passes_agree(keras_model, mixed_survey, preset):
    from ai_edge_litert.interpreter import Interpreter

    metadata = build_metadata(mixed_survey, preset, Site())
    rng = np.random.default_rng(0)
    trainer = keras_model.KerasBackend(
        metadata.network, PRESETS["paper"].build_schedule(mixed_survey, 1), 0
    )
    trainer.fit(
        generate_batches(Examples.from_survey(mixed_survey, metadata), rng, 64, 40),
        np.full(40, 0.003),
        lambda *_: None,
    )
    model = Model(metadata, keras_model.export_weights(trainer.model, metadata.network))
    dbm, other_dbm = to_dense_readings(
        mixed_survey.take(np.array([5])),
        get_input_columns(mixed_survey, metadata.schema),
        len(metadata.schema.names),
    )
    features = metadata.features.transform(
        np.where(dbm < 0, dbm, -999)[:, metadata.schema.ap_columns].max(2)
    )
    converted = Interpreter(
        model_content=keras_model.tf.lite.TFLiteConverter.from_keras_model(trainer.model).convert()
    )
    outputs = [
        metadata.network.forward(model.weights, features),
        Interpreter(model_content=serialize_model(model)).get_signature_runner("locate")(
            dbm=dbm, other_dbm=other_dbm
        ),
        converted.get_signature_runner()(aps=features),
    ]
    expected = trainer.model(features)
    assert len(expected) == 4
    for name, value in expected.items():
        for output in outputs:
            np.testing.assert_allclose(output[name], value, atol=2e-5)


@pytest.mark.parametrize("preset", PRESETS)
def test_gradients_match_tensorflow(keras_model, mixed_survey, preset):
    metadata = build_metadata(mixed_survey, preset, Site())
    rng = np.random.default_rng(0)
    tf = keras_model.tf
    network = metadata.network
    weights = network.initialize_weights(rng)
    (batch,) = generate_batches(Examples.from_survey(mixed_survey, metadata), rng, 32, 1)
    model = keras_model.build_model(network, False, 0)
    keras_model.set_weights(model, network, weights)
    with tf.GradientTape() as tape:
        loss = keras_model.compute_loss(
            keras_model.build_logits_model(model, network)(batch.features),
            batch.targets,
            batch.weights,
        )
    gradients = tape.gradient(
        loss, {layer.name: model.get_layer(layer.name).weights for layer in network.layers}
    )
    actual = Trainer(network, weights, 32, None)
    actual.backpropagate(batch)
    for name, matrix in network.get_matrices(actual.gradient).items():
        assert np.abs(matrix).max() > 1e-4
        np.testing.assert_allclose(matrix, np.vstack(gradients[name]), atol=1e-6)


def test_adam_matches_keras(keras_model):
    rng = np.random.default_rng(0)
    keras = keras_model.keras
    weights, gradient = np.zeros((2, 60_000), np.float32)
    actual = AdamOptimizer(AdamConfig(0.01, 0.9, 0.99, 1e-12), len(weights))
    keras_adam = keras.optimizers.Adam(0.01, 0.9, 0.99, 1e-12)
    variable = keras.Variable(weights.copy())
    for _ in range(20):
        gradient[:] = np.exp(rng.normal(-6, 2, len(gradient)))
        keras_adam.apply([keras.ops.array(gradient.copy())], [variable])
        actual.step(0.01, weights, gradient)
    np.testing.assert_allclose(weights, variable.numpy(), rtol=1e-4)


def test_hierarchy_matches_paper(survey):
    def get_layer_inputs(preset):
        return {
            layer.name: layer.inputs
            for layer in build_metadata(survey, preset, Site()).network.layers
        }

    assert get_layer_inputs("paper")["floor_branch"] == ("trunk1", "buildings")
    assert get_layer_inputs("paper")["location_branch"] == ("trunk1", "buildings", "floors")
    assert all(len(sources) == 1 for sources in get_layer_inputs("paper-flat").values())


def test_train_evaluate_and_report(files, tmp_path):
    assert (
        "Expect a mean error of"
        in run_cli("coordinator", "train", files / "survey.csv", "-o", tmp_path / "m.tflite").stdout
    )
    (scores,) = run_json(
        "coordinator",
        "evaluate",
        tmp_path / "m.tflite",
        files / "test.csv",
        "--report",
        tmp_path / "r.html",
        "--survey",
        files / "survey.csv",
    )
    assert scores["mde_3d"] < min(3.6, scores["knn"]["mde_3d"])
    assert scores["floor_accuracy"] > 0.95
    assert 0.8 < scores["within_radius_rate"] < 0.99
    page = (tmp_path / "r.html").read_text()
    assert page.count("data:image/png") == 5  # the distribution of errors, and four floors
    assert all(
        text in page
        for text in ("k-NN, k = 13", "Where to survey next", "Floor confusion", "visitor")
    )


def test_small_room_survey_with_special_names(synthetic_site, tmp_path):
    names = ["<script>x</script>", "$a_$", "Café"]
    scans_by_room = [
        list(
            synthetic_site.generate_survey(
                np.random.default_rng(n), 1, 30, levels=[(0, 0)], part=(n / 3, n / 3 + 0.1)
            )
        )
        for n in range(3)
    ]
    for name, part in (("train", slice(10)), ("test", slice(10, 30))):
        write_survey(
            tmp_path / f"{name}.csv",
            Survey.from_scans(
                Scan(scan.wifi, room=room)
                for room, scans in zip(names, scans_by_room, strict=True)
                for scan in scans[part]
            ),
        )
    run_cli("coordinator", "train", tmp_path / "train.csv", "-o", tmp_path / "m.tflite")
    (scores,) = run_json(
        "coordinator",
        "evaluate",
        tmp_path / "m.tflite",
        tmp_path / "test.csv",
        "--report",
        tmp_path / "r.html",
    )
    assert scores["room_accuracy"] >= 0.95
    assert scores["unknown_rate"] == 0
    assert "<script>" not in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("preset", ["paper", "paper-flat"])
def test_paper_presets_train_and_federate(
    keras_model, survey, files, tmp_path, test_survey, preset
):
    from fedloc_export.model_file import write_model

    start = train(
        survey.take(survey.point_hashes % 4 == 1),
        build_metadata(survey, preset, Site()),
        keras_model.KerasBackend,
        epochs=100,
    ).model
    write_model(tmp_path / "start.tflite", start)
    run_cli(
        "coordinator",
        "simulate",
        files / "survey.csv",
        "--test",
        files / "test.csv",
        "--model",
        tmp_path / "start.tflite",
        "--rounds",
        8,
        "-o",
        tmp_path / "end.tflite",
    )
    assert measure_error_m(
        read_model(tmp_path / "end.tflite"), test_survey
    ) < 0.8 * measure_error_m(start, test_survey)


def test_missing_extra_reports_remedy(files, tmp_path, monkeypatch):
    (tmp_path / "keras.py").write_text(
        "raise ModuleNotFoundError(\"No module mixed_survey 'keras'\")"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "pip install '.[train]'" in run_failing(
        "coordinator", "train", files / "survey.csv", "-o", tmp_path / "m.tflite"
    )


def test_input_is_not_overwritten(files):
    assert "also an input" in run_failing(
        "coordinator", "train", files / "survey.csv", "-o", files / "survey.csv"
    )


def test_demo_reduces_error(tmp_path, test_survey):
    output = run_cli("coordinator", "demo", "-o", tmp_path / "demo").stdout
    assert "synthetic" in output
    errors = [
        run_json(
            "coordinator", "evaluate", tmp_path / f"demo/{name}.tflite", tmp_path / "demo/test.csv"
        )[0]["mde_3d"]
        for name in ("seed", "federated")
    ]
    assert errors[1] < 0.75 * errors[0]
    assert (tmp_path / "demo/demo.png").read_bytes().startswith(b"\x89PNG")
