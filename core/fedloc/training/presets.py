"""The presets: fedloc's own recipe, and the paper's two."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedloc.model.features import PAPER_FEATURES, Features, select_visible_aps
from fedloc.model.network import XY_HEAD, Architecture
from fedloc.model.schema import BUILDING_TABLE, CELL_TABLE, FLOOR_TABLE, ROOM_TABLE
from fedloc.radio_map.radios import group_by_radio
from fedloc.radio_map.stability import ApHistory
from fedloc.surveys.survey import Survey
from fedloc.training.recipe import NO_AUGMENTATION, Augmentation, Recipe, Schedule

PAPER_EPOCHS = 1000
_PAPER_BATCH_SIZE = 64
_DEFAULT_BATCH_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Every choice that differs between presets. A model names its preset in its metadata."""

    architecture: Architecture
    features: Features
    recipe: Recipe
    choose_aps: Callable[[Survey, ApHistory], list[list[int]]]
    """For each input of the network, the survey's APs that feed it."""
    build_schedule: Callable[[Survey, int | None], Schedule]
    """Takes the labelled scans, and the number of epochs or None for the default."""
    federation: Mapping[str, Any]
    """Overrides of the coordinator's default settings, in the format of its config file."""


def _build_default_schedule(survey: Survey, epochs: int | None) -> Schedule:
    scan_count = len(survey)
    point_count = len(np.unique(survey.point_hashes))
    # Rooms without coordinates have no neighbours to learn from, and take twice as long.
    min_steps = 2500 if survey.has_coordinates.all() else 5000
    steps = np.clip(
        800 + 2 * point_count + scan_count / 15, min_steps, max(4000, min_steps, point_count / 3)
    )
    return Schedule(
        steps=epochs * math.ceil(scan_count / _DEFAULT_BATCH_SIZE) if epochs else int(steps),
        first_stage_fraction=0.4,
        holdout_interval=7,
        batch_size=_DEFAULT_BATCH_SIZE,
        learning_rate=4e-3,
        one_cycle=True,
        beta2=0.99,
        weight_decay=0.1,
        batch_norm=False,
        # Dropout stops a network from memorizing a few points. With many, it only slows it down.
        dropout_scale=min(1.0, 3000 / point_count),
    )


def _build_paper_schedule(survey: Survey, epochs: int | None) -> Schedule:
    return Schedule(
        steps=(epochs or PAPER_EPOCHS) * math.ceil(len(survey) / _PAPER_BATCH_SIZE),
        first_stage_fraction=1.0,
        holdout_interval=10,
        batch_size=_PAPER_BATCH_SIZE,
        learning_rate=5e-4,
        one_cycle=False,
        beta2=0.999,
        weight_decay=0.0,
        batch_norm=True,
    )


_DEFAULT = Preset(
    architecture=Architecture(trunk_dropout=(0.3, 0.1)),
    features=Features(),
    # Floors are easy. With more weight, they overfit to the surveying devices.
    recipe=Recipe(
        loss_weights={BUILDING_TABLE: 0.1, FLOOR_TABLE: 0.18, CELL_TABLE: 0.6, ROOM_TABLE: 0.3},
        label_smoothing=0.15,
        augmentation=Augmentation(),
        is_balanced=True,
    ),
    choose_aps=lambda survey, history: group_by_radio(survey, history.lasting),
    build_schedule=_build_default_schedule,
    federation={},
)

_TABLE_I = Architecture(
    trunk=(256, 128),
    floor_width=128,
    location="linear",
    trunk_dropout=(0.3, 0.3),
    branch_dropout=0.1,
)
_TABLE_IV = {
    # The paper sends whole float32 models, and only counts the bits.
    "channel": {"uplink_airtime_s": 1e4, "downlink_airtime_s": 1e4},
    "federation": {
        "weighting": "samples",
        "local_steps": 0,
        "local_epochs": 10,
        "learning_rate": 5e-4,
        "decay": False,
        "beta1": 0.1,
        "beta2": 0.99,
        "epsilon": 1e-7,
        "dropout": True,
        "momentum": 0.0,
        "safeguards": False,
        "max_rounds": 100,
        "patience_rounds": 100,
        "broadcast_share": 2.0,
    },
}


def _build_paper_preset(architecture: Architecture) -> Preset:
    return Preset(
        architecture=architecture,
        features=PAPER_FEATURES,
        recipe=Recipe(
            loss_weights={BUILDING_TABLE: 0.1, FLOOR_TABLE: 0.3, XY_HEAD: 0.6, ROOM_TABLE: 0.3},
            label_smoothing=0.0,
            augmentation=NO_AUGMENTATION,
            is_balanced=False,
        ),
        choose_aps=lambda survey, history: np.argwhere(select_visible_aps(survey)).tolist(),
        build_schedule=_build_paper_schedule,
        federation=_TABLE_IV,
    )


PRESETS = {
    "default": _DEFAULT,
    "paper": _build_paper_preset(_TABLE_I),
    "paper-flat": _build_paper_preset(replace(_TABLE_I, hierarchical=False)),
}
