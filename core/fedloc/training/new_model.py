"""The metadata of a new model: its schema from a survey, and a network to suit."""

import hashlib
from dataclasses import replace

import numpy as np

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.model.metadata import ModelMetadata, PresetName
from fedloc.model.model import Model
from fedloc.model.schema_delta import merge_delta
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.training.presets import PRESETS
from fedloc.training.proposals import SchemaProposer


def _build_empty_metadata(preset: PresetName, site: Site, site_id: str) -> ModelMetadata:
    """Return metadata whose schema is empty."""
    return ModelMetadata(
        site_id=site.id or site_id,
        preset=preset,
        architecture=PRESETS[preset].architecture,
        features=PRESETS[preset].features,
        site=site.without_plans(),
    )


def build_untrained_model(preset: PresetName, site: Site, seed: int) -> Model:
    """Return a model with an empty schema, for federation in which devices propose every entry."""
    metadata = _build_empty_metadata(preset, site, "simulation")
    return Model(metadata, metadata.network.initialize_weights(np.random.default_rng(seed)))


def build_metadata(survey: Survey, preset: PresetName, site: Site) -> ModelMetadata:
    """Return metadata whose schema covers `survey`. Raises FedlocError if none can."""
    ap_hash = hashlib.sha256("\n".join(sorted(survey.aps)).lower().encode()).hexdigest()[:8]
    metadata = _build_empty_metadata(preset, site.with_origin(survey.origin), f"site-{ap_hash}")
    proposer = SchemaProposer(survey.take(survey.is_labelled))
    try:
        for _ in range(2):  # the first proposal sets the cell size, and the second adds the cells
            metadata = replace(
                metadata, schema=merge_delta(metadata.schema, proposer.propose(metadata))
            )
    except InvalidDataError as error:
        raise FedlocError(f"The survey is too large: {error}. Split the site.") from error
    if not metadata.schema.aps:
        raise FedlocError(
            "No AP is detected often enough to learn from. Survey more points, or longer."
        )
    return metadata
