"""The coordinator's stored settings: no start deletes fixes that an earlier one retained."""

import time

import pytest

from fedloc.errors import FedlocError
from fedloc.model.fix import Fix
from fedloc_coordinator.storage.settings import resolve_settings, save_settings
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.history import FixHistory, FixRecord
from support import run_failing, wait_until

DAY_S = 86_400


@pytest.fixture
def state_directory(tmp_path):
    CoordinatorStore(tmp_path / "c", create=True)
    return tmp_path / "c"


def apply_settings(state_directory, config_text=None, **flags):
    """Resolve and save the settings as `serve` does, and return the config."""
    config_path = None
    if config_text is not None:
        config_path = state_directory.parent / "config.toml"
        config_path.write_text(config_text)
    settings = resolve_settings(state_directory, config_path, None, **flags)
    save_settings(state_directory, settings.content)
    return settings.config


def add_fix(state_directory, age_days):
    record = FixRecord("pump", time.time() - age_days * DAY_S, Fix("ok", room="Ward"))
    FixHistory(state_directory).add([record])


def test_settings_outlast_config_flag(state_directory):
    text = "[history]\ndays = 365\n[channel.device_snr_db]\n'pi.1' = 6\n[federation]\nquorum = 1"
    expected = apply_settings(state_directory, text)
    assert apply_settings(state_directory) == expected


def test_config_without_retention_preserves_it(state_directory):
    apply_settings(state_directory, "[history]\ndays = 365")
    assert apply_settings(state_directory, "[federation]\nquorum = 1").history.days == 365


def test_config_resets_other_omitted_keys(state_directory):
    apply_settings(state_directory, "[federation]\nquorum = 1")
    assert apply_settings(state_directory, "").federation.quorum == 0.5


def test_retention_can_be_shortened(state_directory):
    apply_settings(state_directory, "[history]\ndays = 365")
    apply_settings(state_directory, "[history]\ndays = 7")
    assert apply_settings(state_directory).history.days == 7


def test_flags_are_not_stored(state_directory):
    apply_settings(state_directory, min_clients=5)
    assert apply_settings(state_directory).federation.min_clients == 1


def test_invalid_stored_retention_is_rejected(state_directory):
    (state_directory / "settings.toml").write_text("history = 365")
    with pytest.raises(FedlocError, match=r"settings\.toml"):
        apply_settings(state_directory, "")


def test_upgraded_fleet_retains_old_fixes(state_directory):
    add_fix(state_directory, age_days=100)
    assert [apply_settings(state_directory).history.days for _ in range(2)] == [3660, 3660]


def test_upgraded_fleet_keeps_default_retention(state_directory):
    add_fix(state_directory, age_days=30.1)
    assert apply_settings(state_directory).history.days == 30


def test_only_running_service_stores_settings(processes, broker, files, state_directory, tmp_path):
    (tmp_path / "year.toml").write_text("[history]\ndays = 365")
    (tmp_path / "day.toml").write_text("[history]\ndays = 1")
    model_path = files / "seed.tflite"
    command = ("coordinator", "serve", model_path, "--state", state_directory, "--broker", broker)
    service = processes.start(*command, "--config", tmp_path / "year.toml")
    wait_until(lambda: "Serving site" in service.output)
    assert "Another service" in run_failing(*command, "--config", tmp_path / "day.toml")
    assert apply_settings(state_directory).history.days == 365
