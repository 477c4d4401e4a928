"""Validation of Home Assistant's discovery prefix."""

import pytest

from fedloc.errors import InvalidDataError
from fedloc.home_assistant.settings import HomeAssistantSettings
from support import run_failing


@pytest.mark.parametrize("prefix", ["", "ha/#", "ha/+", "$SYS", "ha\n", "ha\udcff", "h" * 201])
def test_invalid_prefix_is_rejected(prefix):
    with pytest.raises(InvalidDataError):
        HomeAssistantSettings(url="mqtt://localhost", discovery_prefix=prefix)


def test_command_names_invalid_option(broker, tmp_path):
    arguments = (broker, "--discovery-prefix", "ha/#", "--state", tmp_path)
    assert "--discovery-prefix" in run_failing("coordinator", "home-assistant", *arguments)
