"""Shared test helpers: small models, subprocesses and a Mosquitto broker."""

import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fedloc.model.inference import predict
from fedloc.model.metadata import TrainingCoverage
from fedloc.model.metrics import compute_scores
from fedloc.model.model import Model
from fedloc.mqtt.connection import Connected, MqttConnection
from fedloc.mqtt.message import Publish
from fedloc.surveys.site import Site
from fedloc.training.adam import AdamConfig
from fedloc.training.batches import generate_batches
from fedloc.training.examples import Examples
from fedloc.training.holdout import hash_trained_blocks
from fedloc.training.new_model import build_metadata
from fedloc.training.trainer import Trainer
from fedloc_coordinator.config import CoordinatorConfig, FederationSettings

SHARED = Path(os.environ.get("FEDLOC_DATA", Path(__file__).parents[2] / "shared"))
MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
MODULES = {
    "coordinator": "fedloc_coordinator",
    "edge-client": "fedloc_edge",
    "firmware-sim": "fedloc_firmware",
}
BATCH_SIZE = 64
POLL_INTERVAL_S = 0.05


def get_shared_path(name):
    """Return the path of the external data file `name`. Skip the test if it is absent."""
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not in ../shared or FEDLOC_DATA")
    return SHARED / name


def train_small_model(survey, preset="default", site=None, steps=400):
    """Train a model on `survey` with the NumPy trainer, so that tests need no TensorFlow."""
    metadata = build_metadata(survey, preset, site or Site())
    rng = np.random.default_rng(0)
    examples = Examples.from_survey(survey, metadata)
    initial_weights = metadata.network.initialize_weights(rng)
    trainer = Trainer(metadata.network, initial_weights, BATCH_SIZE, None)
    for learning_rate in (0.004, 0.0005):
        batches = generate_batches(examples, rng, BATCH_SIZE, steps // 2)
        trainer.fit(batches, AdamConfig(learning_rate, 0.9, epsilon=1e-6))
    trained_on = TrainingCoverage(tuple(examples.coverage.tolist()), hash_trained_blocks(survey))
    return Model(replace(metadata, trained_on=trained_on), trainer.weights)


def build_config(**settings):
    """Return a simulation config whose default uplink budget forces compression."""
    return CoordinatorConfig(federation=FederationSettings(**{"uplink_bits": 32_000, **settings}))


def rename_aps(survey, names):
    """Return `survey` with a new name for each AP in `names`, to simulate AP replacement."""
    return replace(survey, aps=tuple(f"new-{ap}" if ap in names else ap for ap in survey.aps))


def build_resource_limiter(kind, size):
    """Return a `preexec_fn` that sets the resource limit `kind` to `size`."""
    return lambda: resource.setrlimit(kind, (size, size))


def measure_error_m(model, survey):
    return compute_scores(predict(model, survey), survey).mde_3d


def split_by_time(survey, share):
    """Return the earliest fraction `share` of each room's scans, and the remaining scans."""
    early_mask = np.zeros(len(survey), bool)
    for room in set(survey.room):
        room_mask = survey.room == room
        cutoff_s = np.quantile(survey.time_s[room_mask], share)
        early_mask |= room_mask & (survey.time_s <= cutoff_s)
    return survey.take(early_mask), survey.take(~early_mask)


def build_command(program, *arguments):
    return [sys.executable, "-m", MODULES[program], *map(str, arguments)]


def run_cli(program, *arguments, ok=True, timeout=300, **options):
    """Run `program`, and assert that it prints no traceback and succeeds if and only if `ok`."""
    result = subprocess.run(
        build_command(program, *arguments),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == ok, result.stderr
    return result


def run_json(program, *arguments, **options):
    """Run `program` with `--json`, and return one object for each line of stdout."""
    result = run_cli(program, *arguments, "--json", **options)
    return [json.loads(line) for line in result.stdout.splitlines()]


def run_failing(program, *arguments, **options):
    """Assert that `program` fails with exactly one error message, and return its stderr."""
    result = run_cli(program, *arguments, ok=False, **options)
    assert result.stdout == ""
    assert len(re.findall(r"\bError:", result.stderr)) == 1, result.stderr
    return result.stderr


def read_alerts(state):
    """Return {kind: message} from `coordinator status`. Empty until `serve` has used `state`."""
    result = subprocess.run(
        build_command("coordinator", "status", "--state", state, "--json"), capture_output=True
    )
    status = json.loads(result.stdout or "{}")
    return {alert["kind"]: alert["message"] for alert in status.get("alerts", ())}


def wait_until(condition, timeout_s=90):
    """Poll `condition` and return its first truthy result. Fail after `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"condition is still false after {timeout_s} s"
        time.sleep(POLL_INTERVAL_S)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    """A restartable subprocess. The stdout and stderr of every run are appended to `log`."""

    def __init__(self, arguments, log, **options):
        self.arguments = arguments
        self.log = log
        self.options = options
        self.start()

    def start(self):
        with open(self.log, "a") as file:
            self.popen = subprocess.Popen(self.arguments, stdout=file, stderr=file, **self.options)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def finish(self, timeout_s=240):
        assert self.popen.wait(timeout_s) == 0, self.output

    @property
    def output(self):
        return self.log.read_text()


class Processes:
    """Starts subprocesses. On exit, kills them and asserts that none printed a traceback."""

    def __init__(self, directory):
        self.directory = directory
        self.all = []

    def spawn(self, arguments, **options):
        log_path = self.directory / f"process-{len(self.all)}.log"
        process = Process(arguments, log_path, **options)
        self.all.append(process)
        return process

    def start(self, program, *arguments, **options):
        return self.spawn(build_command(program, *arguments), **options)

    def start_mosquitto(self, port, configuration=None):
        if not MOSQUITTO:
            pytest.skip("mosquitto is not installed")
        if configuration is None:
            configuration = self.directory / f"mosquitto-{port}.conf"
            configuration.write_text(
                f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
                "max_queued_messages 20000\n"
            )
        process = self.spawn([MOSQUITTO, "-c", str(configuration)])
        wait_until(lambda: is_listening(port))
        return process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.all:
            process.kill()
            assert "Traceback" not in process.output, process.output


@contextmanager
def subscribe_to(broker, *topics):
    with MqttConnection(broker, topics, quiet=True) as connection:
        assert isinstance(connection.receive(30), Connected), connection.error_message
        yield connection


def drain_messages(link, idle_timeout_s=0.5):
    """Return the messages that `link` receives until it has been idle for `idle_timeout_s`."""
    events = iter(lambda: link.receive(idle_timeout_s), None)
    return [event for event in events if isinstance(event, Publish)]
