"""Partitions a survey among simulated devices."""

import re

import numpy as np

from fedloc.arrays import Array, find_unique_rows
from fedloc.errors import FedlocError
from fedloc.surveys.survey import Survey

_DEFAULT_CLIENT_COUNT = 5
_MAX_NAME_LENGTH = 50


def split_survey(
    survey: Survey, by: str | None, clients: int | None = None, seed: int = 0
) -> dict[str, Survey]:
    """Return each client's scans, split `by` "device", "floor", "building" or "iid" (at random).

    With `by` None, split by device if the survey names several, and otherwise at random.
    """
    if by == "iid" or (by is None and len(set(survey.device)) <= 1):
        return _split_randomly(survey, clients or _DEFAULT_CLIENT_COUNT, seed)
    return _split_by_label(survey, by or "device", clients)


def _split_by_label(survey: Survey, by: str, max_client_count: int | None) -> dict[str, Survey]:
    """Give each label its own client, or assign labels round-robin if there are too many."""
    columns = {
        "device": [survey.device],
        "building": [survey.building],
        "floor": [survey.building, survey.floor],
    }[by]
    if not any(columns[-1]):
        raise FedlocError(f"The survey has no {by} column to split by. Use --split iid.")
    first_scan_indexes, label_indexes = find_unique_rows(*columns)
    if max_client_count and max_client_count < len(first_scan_indexes):
        return _assign_round_robin(survey, label_indexes, max_client_count)
    prefix = [] if by == "device" else [by]
    surveys: dict[str, Survey] = {}
    for label_index, scan_index in enumerate(first_scan_indexes):
        labels = [column[scan_index] for column in columns if column[scan_index]]
        slug = re.sub(r"[^A-Za-z0-9._-]+", "-", "-".join(prefix + labels)).strip("._-")
        name = slug[:_MAX_NAME_LENGTH] or "unnamed"
        if name in surveys:
            name = f"{name}-{label_index}"
        surveys[name] = survey.take(label_indexes == label_index)
    return surveys


def _split_randomly(survey: Survey, client_count: int, seed: int) -> dict[str, Survey]:
    if client_count > len(survey):
        raise FedlocError(f"{len(survey)} scans cannot be split among {client_count} clients.")
    permutation = np.random.default_rng(seed).permutation(len(survey))
    return _assign_round_robin(survey, permutation, client_count)


def _assign_round_robin(survey: Survey, keys: Array, client_count: int) -> dict[str, Survey]:
    """Assign each scan by its integer in `keys`, modulo `client_count`."""
    return {
        f"client-{index + 1}": survey.take(keys % client_count == index)
        for index in range(client_count)
    }
