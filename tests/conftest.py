"""Fixtures for all tests: a synthetic site, its surveys and models, and a broker."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.path.join(os.path.dirname(__file__), "startup")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from fedloc.mqtt.broker import Broker
from fedloc.surveys.files.write import write_survey
from fedloc_coordinator.demo.synthetic import Radio, SyntheticSite
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_export.model_file import write_model
from support import Processes, train_small_model

_HYPOTHESIS_SETTINGS = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=60, derandomize=True, **_HYPOTHESIS_SETTINGS)
settings.register_profile("fuzz", max_examples=5000, **_HYPOTHESIS_SETTINGS)
settings.load_profile(os.environ.get("FEDLOC_TEST_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOC_STATE", str(tmp_path / "default-state"))


@pytest.fixture(scope="session")
def synthetic_site():
    return SyntheticSite(buildings=2, floors=2, rooms=(4, 2), aps_per_floor=4)


@pytest.fixture(scope="session")
def survey(synthetic_site):
    return synthetic_site.generate_survey(np.random.default_rng(1), 60, 3)


@pytest.fixture(scope="session")
def test_survey(synthetic_site):
    return synthetic_site.generate_survey(np.random.default_rng(2), 60, 1, Radio("visitor"))


@pytest.fixture(scope="session")
def model(synthetic_site, survey):
    return train_small_model(survey, site=synthetic_site.build_site())


@pytest.fixture(scope="session")
def partial_survey(synthetic_site):
    """A survey that covers only half of building A."""
    return synthetic_site.generate_survey(
        np.random.default_rng(3), 20, 3, levels=[(0, 0), (0, 1)], part=(0, 0.5)
    )


@pytest.fixture(scope="session")
def partial_model(partial_survey):
    return train_small_model(partial_survey)


@pytest.fixture(scope="session")
def walks(synthetic_site):
    """Surveys of five devices, by device ID. Each covers two floors."""
    floor_pairs = [(0, 1), (1, 2), (2, 3), (3, 0), (0, 2)]
    rng = np.random.default_rng(4)
    surveys = {}
    for device_index, floor_indexes in enumerate(floor_pairs):
        device_id = f"pi-{device_index}"
        radio = Radio(device_id, device_index - 2)
        floors = [synthetic_site.floors[index] for index in floor_indexes]
        surveys[device_id] = synthetic_site.generate_survey(rng, 50, 2, radio, floors)
    return surveys


@pytest.fixture(scope="session")
def files(tmp_path_factory, model, partial_model, survey, test_survey, walks):
    """A directory with the models as .tflite files and the surveys as CSV files."""
    directory = tmp_path_factory.mktemp("files")
    write_model(directory / "model.tflite", model)
    write_model(directory / "seed.tflite", partial_model)
    for name, scans in {"survey": survey, "test": test_survey, **walks}.items():
        write_survey(directory / f"{name}.csv", scans)
    return directory


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as process_group:
        yield process_group


@pytest.fixture
def broker(processes):
    port = find_free_port()
    processes.start_mosquitto(port)
    return Broker("127.0.0.1", port, tls=False)
