"""A training run on daily scans for a device that has no coordinator."""

import math
from dataclasses import replace

import numpy as np

from fedloc.model.model import Model
from fedloc.model.schema import MAX_TABLE_SIZES
from fedloc.model.schema_delta import apply_delta
from fedloc.surveys.survey import Survey
from fedloc.training.adam import AdamConfig
from fedloc.upkeep.new_rows import NewRows
from fedloc.upkeep.review import Sighting, can_review, review
from fedloc.upkeep.site_upkeep import DailyUpdate, SiteUpkeep

_ROUNDS, _STEPS, _BATCH_SIZE = 16, 12, 64
"""About the training that a fleet's run gives each row."""


def kept_up(model: Model, scans: Survey) -> Model:
    """The next version of the model, or that very model if the scans have nothing to teach it."""
    if not (len(scans) and can_review(model.metadata)):
        return model
    found = review(model, scans)
    if not (found.proposals or (found.sightings == Sighting.MOVED).any()):
        return model
    upkeep, rng, rows = SiteUpkeep(), np.random.default_rng(0), None
    room = MAX_TABLE_SIZES["aps"] - len(model.metadata.schema.aps)
    for round in range(_ROUNDS):
        schema, decay = model.metadata.schema, math.cos(math.pi * round / _ROUNDS / 2) ** 2
        new_aps = upkeep.plan(schema, decay).new_aps
        if rows is None or rows.key != (schema, new_aps):
            rows = NewRows(scans, found, model.metadata, new_aps)
        change = rows.change(
            model, AdamConfig(AdamConfig().learning_rate * decay), _STEPS, _BATCH_SIZE, rng
        )
        index = np.flatnonzero(change)
        update = DailyUpdate(found.sightings_in(schema), rows.counts, index, change[index])
        step = upkeep.step([update], model, decay)
        delta = step.delta if round else replace(step.delta, aps=found.proposals[:room])
        model = apply_delta(Model(step.metadata, model.weights + step.change), delta)
        upkeep.published(schema, model.metadata.schema)
    return model.with_metadata(version=model.metadata.version + 1)
