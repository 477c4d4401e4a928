"""Updates the model's training coverage, and selects the APs to retire."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from fedloc.model.metadata import ModelMetadata, TrainingCoverage
from fedloc.model.schema import AP_TABLE, Ap
from fedloc.upkeep.site_upkeep import SILENT_SHARE_KEPT
from fedloc_coordinator.rounds.server_survey import SERVER_DEVICE
from fedloc_coordinator.strategy.base import ClientUpdate


def compute_training_coverage(
    updates: Sequence[ClientUpdate], metadata: ModelMetadata
) -> TrainingCoverage:
    """Return `metadata.trained_on` as it is after training on `updates`."""
    # An update with one weight for all groups says nothing about which it covers.
    coverage_updates = [update for update in updates if np.ptp(update.coverage) > 0]
    return replace(
        metadata.trained_on,
        support=_compute_support(coverage_updates, metadata)
        if coverage_updates
        else metadata.trained_on.support,
        missing_aps=_find_missing_aps(updates, coverage_updates, metadata),
    )


def _compute_support(updates: Sequence[ClientUpdate], metadata: ModelMetadata) -> tuple[float, ...]:
    """Return the (groups,) reference points that the model has been trained on.

    Devices overlap, so their sum counts half. The site's reference points cap every group.
    """
    schema = metadata.schema
    coverages = np.array([update.coverage for update in updates])
    support = np.max([metadata.support, coverages.max(axis=0), coverages.sum(axis=0) / 2], axis=0)
    point_count = len(schema.grid_cells) + len(schema.rooms)
    return tuple(np.round(np.minimum(support, point_count), 2).tolist())


def _find_missing_aps(
    updates: Sequence[ClientUpdate],
    coverage_updates: Sequence[ClientUpdate],
    metadata: ModelMetadata,
) -> tuple[str, ...]:
    """Return the missing APs, oldest first.

    An AP is missing from when a device reports that, until one covers it and none reports it.
    """
    schema = metadata.schema
    previous_names = metadata.trained_on.missing_aps
    missing_mask = schema.build_ap_mask(previous_names)
    for update in coverage_updates:
        if update.device != SERVER_DEVICE:
            missing_mask &= update.coverage[metadata.get_group_slice(AP_TABLE)] == 0
    missing_mask |= schema.build_ap_mask(
        name for update in updates for name in update.proposal.missing
    )
    missing_names = dict.fromkeys(ap.name for ap in compress(schema.aps, missing_mask))
    return tuple(
        dict.fromkeys(name for name in (*previous_names, *missing_names) if name in missing_names)
    )


def select_retired_aps(admitted_aps: Sequence[Ap], metadata: ModelMetadata) -> tuple[str, ...]:
    """Return the names of the APs that lose their weights. At least one AP remains.

    They are those that the site file denies, and up to one of the longest missing for each new AP
    in `admitted_aps`. With no new AP, a missing AP stays indefinitely.
    """
    schema = metadata.schema
    missing_names = metadata.trained_on.missing_aps
    new_count = sum(schema.find_ap_index(ap) is None for ap in admitted_aps)
    surplus_count = len(missing_names) - int(SILENT_SHARE_KEPT * len(schema.aps))
    replaced_names = missing_names[: max(min(new_count, surplus_count), 0)]
    denied_names = [ap.name for ap in schema.aps if any(map(metadata.site.is_ap_denied, ap.names))]
    return (*denied_names, *replaced_names)[: len(schema.aps) - 1]
