"""Warnings for files that are each valid but do not belong together."""

import logging
from collections.abc import Iterable
from itertools import product

from fedloc.model.inference import get_ap_indexes
from fedloc.model.schema import Schema, get_entry_key
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.terminal import to_printable

log = logging.getLogger(__name__)

_MIN_KNOWN_READING_FRACTION = 0.5
_MAX_LABEL_LIST_LENGTH = 200


def check_site(site: Site, schema: Schema) -> None:
    """Warn of floors in `site` that are probably misspelt.

    A floor without a survey is normal, unless a surveyed floor is also missing from `site`.
    """
    surveyed_floors = list(product(schema.buildings, schema.floors))
    unmatched_names = []
    matched_labels: set[str] = set()
    for floor in site.floors:
        labels = {
            label for building, label in surveyed_floors if floor.matches_floor(building, label)
        }
        matched_labels |= labels
        if not labels:
            unmatched_names.append(f"{floor.building} {floor.floor}".strip())
    if unmatched_names and len(matched_labels) < len(schema.floors):
        log.warning(
            "No survey matches the site file's floors %s. The surveys have floors %s%s.",
            _format_labels(unmatched_names),
            _format_labels(schema.floors),
            f" in buildings {_format_labels(schema.buildings)}" if any(schema.buildings) else "",
        )


def check_test_survey(survey: Survey, schema: Schema) -> None:
    """Warn if `schema` lacks most APs of `survey`, or any of its buildings or floors."""
    known_fraction = (get_ap_indexes(survey, schema)[survey.ap] >= 0).mean()
    if known_fraction < _MIN_KNOWN_READING_FRACTION:
        log.warning("The model knows the AP of only %.0f%% of the readings.", 100 * known_fraction)
    for table, labels in (("buildings", survey.building), ("floors", survey.floor)):
        known_keys = schema.get_index(table)
        unknown_labels = [
            label
            for label in sorted(set(labels))
            if label and get_entry_key(label) not in known_keys
        ]
        if unknown_labels:
            log.warning(
                "The model lacks the %s %s, so those scans count as wrong. It has %s.",
                table,
                _format_labels(unknown_labels),
                _format_labels(schema.get_table(table)) or "none",
            )


def _format_labels(labels: Iterable[str]) -> str:
    text = ", ".join(repr(label) for label in labels if label)
    return to_printable(text)[:_MAX_LABEL_LIST_LENGTH]
