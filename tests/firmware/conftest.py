import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from fedloc.model.model import Model
from fedloc_export.board import export_board
from fedloc_export.boards import DEFAULT_BOARD
from fedloc_firmware.virtual_board import VirtualBoard
from support import train_small_model

NAMES_THAT_NEED_ESCAPING = ['Say "hi" */ /*', "Café \\ ??/ 病室", "a\nb %s"]


@dataclass(frozen=True)
class ExportedModel:
    model: Model
    directory: Path


@pytest.fixture(autouse=True)
def require_compiler():
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")


@pytest.fixture(scope="session")
def board_directory(tmp_path_factory, model):
    directory = tmp_path_factory.mktemp("board")
    export_board(model, directory, None)
    return directory


@pytest.fixture(scope="session", params=["outlines", "rooms only", "paper"])
def exported(request, tmp_path_factory, model, survey):
    """A model of each kind, exported for a dual-band board."""
    if request.param == "rooms only":
        room_indexes = np.minimum(survey.xy[:, 0] // 30, 2).astype(int)
        rooms = np.array(NAMES_THAT_NEED_ESCAPING, object)[room_indexes]
        model = train_small_model(replace(survey, room=rooms, xy=survey.xy * np.nan))
    elif request.param == "paper":
        model = train_small_model(survey, "paper", steps=800)
    directory = tmp_path_factory.mktemp("board")
    export_board(model, directory, None, both_bands=True)
    return ExportedModel(model, directory)


@pytest.fixture(scope="session")
def board(board_directory):
    pytest.importorskip("tflite_micro")
    return VirtualBoard(board_directory, DEFAULT_BOARD)
