"""The functions that `speed.py` runs in separate processes, for the peers and for fedloc.

Usage: peers.py FUNCTION ARGUMENT... Arguments arrive as strings, and the result is printed as
JSON on the last line. Peers train fedloc's network on fedloc's batches, under XLA with many steps
per call.
"""

import json
import os
import sys
import time
from collections import deque
from dataclasses import astuple, replace
from pathlib import Path

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import numpy as np

from fedloc.federation.downlink import TrainConfig
from fedloc.federation.local.trainer import train_locally
from fedloc.model.inference import predict
from fedloc.model.metrics import compute_scores
from fedloc.model.model import Model
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.site import Site
from fedloc.training.adam import AdamConfig
from fedloc.training.batches import compute_head_weights, generate_batches
from fedloc.training.central import build_training_network
from fedloc.training.examples import Examples
from fedloc.training.new_model import build_metadata
from fedloc.training.numpy_backend import NumpyBackend
from fedloc.training.presets import PRESETS
from fedloc_coordinator.central.loading import import_keras_model
from fedloc_coordinator.config import FederationSettings, load_config
from fedloc_coordinator.rounds.convergence import RunProgress
from fedloc_coordinator.strategy.coverage import UNTRAINED_RATE_FACTOR
from fedloc_export.model_file import read_model

BATCH_SIZE = FederationSettings().batch_size
CLIENT_COUNT = 5
STEPS_PER_EXECUTION = 32


def measure_duration_s(function):
    started_s = time.perf_counter()
    function()
    return time.perf_counter() - started_s


def measure_sample_rate(step_count, train):
    """Return the samples per second in the fastest of three calls of `train`."""
    return step_count * BATCH_SIZE / min(measure_duration_s(train) for _ in range(3))


def compile_keras_model(metadata, batch_norm=False, **compile_options):
    """Return a Keras model, and a compiled model that shares its weights and outputs logits."""
    keras_model = import_keras_model()
    keras = keras_model.keras
    model = keras_model.build_model(metadata.network, batch_norm, 0)
    logits_model = keras_model.build_logits_model(model, metadata.network)
    losses = {
        head.name: "mse"
        if head.name == "xy"
        else keras.losses.CategoricalCrossentropy(from_logits=True)
        for head in metadata.network.heads
    }
    optimizer = keras.optimizers.Adam(*astuple(AdamConfig()))
    logits_model.compile(optimizer, losses, compute_head_weights(metadata), **compile_options)
    return model, logits_model


def read_metadata_without_dropout(model_path):
    """Devices train without dropout, so the peers do too."""
    model = read_model(Path(model_path))
    architecture = replace(model.metadata.architecture, trunk_dropout=(0.0, 0.0))
    return model.with_metadata(architecture=architecture).metadata


def read_examples(survey_path, metadata):
    return Examples.from_survey(read_survey(Path(survey_path)), metadata)


def build_dataset(batches):
    tf = import_keras_model().tf
    pairs = ((batch.features, batch.targets) for batch in batches)
    return tf.data.Dataset.from_tensor_slices(
        tf.nest.map_structure(lambda *arrays: np.stack(arrays), *pairs)
    )


def measure_fedloc_rate(model_path, survey_path, step_count):
    model = read_model(Path(model_path))
    rng = np.random.default_rng(0)
    examples = read_examples(survey_path, model.metadata)
    config = TrainConfig(local_steps=int(step_count))
    return measure_sample_rate(int(step_count), lambda: train_locally(model, examples, config, rng))


def measure_keras_rate(model_path, survey_path, step_count):
    """Return Keras's samples per second on precomputed batches.

    The time includes fedloc's cost of generating the batches. A real input pipeline costs more.
    """
    step_count = int(step_count)
    metadata = read_metadata_without_dropout(model_path)
    _, logits_model = compile_keras_model(
        metadata, jit_compile=True, steps_per_execution=STEPS_PER_EXECUTION
    )
    examples = read_examples(survey_path, metadata)
    rng = np.random.default_rng(0)
    dataset = build_dataset(
        generate_batches(examples, rng, BATCH_SIZE, STEPS_PER_EXECUTION)
    ).cache()
    logits_model.fit(dataset, verbose=0)

    def train():
        deque(generate_batches(examples, rng, BATCH_SIZE, step_count), maxlen=0)
        logits_model.fit(dataset.repeat(step_count // STEPS_PER_EXECUTION), verbose=0)

    return measure_sample_rate(step_count, train)


def train_from_scratch(backend_name, model_path, survey_path, test_path, step_count):
    """Return the means over three seeds of [error in metres, seconds, steady samples per second].

    Keras's time includes compiling, but not importing TensorFlow.
    """
    backend = import_keras_model().KerasBackend if backend_name == "keras" else NumpyBackend
    step_count = int(step_count)
    metadata = read_model(Path(model_path)).metadata
    survey = read_survey(Path(survey_path))
    test = read_survey(Path(test_path))
    examples = Examples.from_survey(survey, metadata)
    schedule = PRESETS["default"].build_schedule(survey, None)
    batch_size = schedule.batch_size
    # Fills the caches that all seeds share.
    deque(generate_batches(examples, np.random.default_rng(0), batch_size, 1), maxlen=0)

    def measure_seed(seed):
        progress = []
        started_s = time.perf_counter()
        trainer = backend(build_training_network(metadata, schedule), schedule, seed)
        rng = np.random.default_rng(seed)
        trainer.fit(
            generate_batches(examples, rng, batch_size, step_count, backend.takes_local_batches),
            schedule.compute_learning_rates(step_count),
            lambda completed_steps: progress.append((completed_steps, time.perf_counter())),
        )
        warmup_steps, warmed_up_s = progress[0]
        _, finished_s = progress[-1]
        sample_rate = (step_count - warmup_steps) * batch_size / (finished_s - warmed_up_s)
        error_m = compute_error_m(Model(metadata, trainer.get_weights()), test)
        return error_m, finished_s - started_s, sample_rate

    return np.mean([measure_seed(seed) for seed in range(3)], axis=0).tolist()


def time_stock_keras(survey_path, epoch_count):
    """Return seconds for 1,000 epochs of the paper's recipe, extrapolated from `epoch_count`."""
    epoch_count = int(epoch_count)
    started_s = time.perf_counter()
    survey = read_survey(Path(survey_path))
    metadata = build_metadata(survey, "paper", Site())
    examples = Examples.from_survey(survey, metadata)
    (batch,) = generate_batches(examples, np.random.default_rng(0), len(examples), 1)
    _, logits_model = compile_keras_model(metadata, batch_norm=True)

    def fit(epochs):
        logits_model.fit(batch.features, batch.targets, batch_size=64, epochs=epochs, verbose=0)

    fit(1)
    first_epoch_s = time.perf_counter() - started_s
    return first_epoch_s + measure_duration_s(lambda: fit(epoch_count)) * 999 / epoch_count


def run_flower_client(model_path, survey_path, step_count, address):
    import flwr

    step_count = int(step_count)
    keras_model = import_keras_model()
    metadata = read_metadata_without_dropout(model_path)
    rng = np.random.default_rng()
    model, logits_model = compile_keras_model(
        metadata, jit_compile=True, steps_per_execution=step_count
    )
    examples = read_examples(survey_path, metadata)

    class FlowerClient(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            keras_model.set_weights(model, metadata.network, parameters[0])
            logits_model.optimizer.learning_rate = config["learning_rate"]
            batches = generate_batches(examples, rng, BATCH_SIZE, step_count)
            logits_model.fit(build_dataset(batches), verbose=0)
            return [keras_model.export_weights(model, metadata.network)], len(examples), {}

    flwr.client.start_client(
        server_address=address, client=FlowerClient().to_client(), insecure=True, max_retries=60
    )


def run_flower_server(model_path, test_path, round_count, address):
    """Run FedAvgM with fedloc's learning rates and server momentum. See `score_history`."""
    import flwr

    initial_model = read_model(Path(model_path))
    test = read_survey(Path(test_path))
    history = []

    def record_round(round_number, parameters, config):
        total_uplink_bytes = round_number * CLIENT_COUNT * parameters[0].nbytes
        history.append(
            (Model(initial_model.metadata, parameters[0]), total_uplink_bytes, time.time())
        )

    def build_fit_config(round_number):
        decay = RunProgress(goal_round=int(round_count)).compute_decay(
            round_number, FederationSettings()
        )
        return {"learning_rate": UNTRAINED_RATE_FACTOR * AdamConfig().learning_rate * decay}

    strategy = flwr.server.strategy.FedAvgM(
        server_momentum=FederationSettings().momentum,
        fraction_evaluate=0,
        min_fit_clients=CLIENT_COUNT,
        min_available_clients=CLIENT_COUNT,
        evaluate_fn=record_round,
        on_fit_config_fn=build_fit_config,
        initial_parameters=flwr.common.ndarrays_to_parameters([initial_model.weights]),
    )
    server_config = flwr.server.ServerConfig(int(round_count))
    flwr.server.start_server(server_address=address, config=server_config, strategy=strategy)
    return score_history(history, test)


def run_fedloc_server(model_path, test_path, round_count, config_path, broker_url, state_directory):
    """Run the coordinator. See `score_history`."""
    from fedloc_coordinator.service.service import ServeOptions, serve

    test = read_survey(Path(test_path))
    history = []
    total_uplink_bytes = 0

    def record_round(summary, model):
        nonlocal total_uplink_bytes
        total_uplink_bytes += summary.uplink_bits // 8
        history.append((model, total_uplink_bytes, time.time()))

    config = load_config(Path(config_path), min_clients=CLIENT_COUNT)
    options = ServeOptions(
        state=Path(state_directory), config=config, broker_url=broker_url, rounds=int(round_count)
    )
    serve(read_model(Path(model_path)), options, record_round)
    return score_history(history, test)


def compute_error_m(model, test):
    return compute_scores(predict(model, test), test).mde_3d


def score_history(history, test):
    """Return (error in metres, total uplink bytes, Unix time) for each round of `history`.

    Scoring happens after the run, so that it delays no round.
    """
    return [
        (compute_error_m(model, test), uplink_bytes, time_s)
        for model, uplink_bytes, time_s in history
    ]


def time_fedloc_reading(path):
    return measure_duration_s(lambda: read_survey(Path(path)))


def time_pandas_reading(path):
    import pandas

    return measure_duration_s(lambda: pandas.read_csv(path))


if __name__ == "__main__":
    function_name, *arguments = sys.argv[1:]
    print(json.dumps(globals()[function_name](*arguments)))
