"""Renaming a survey's APs to plain BSSIDs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedloc.arrays import Array
from fedloc.surveys.bssids import extract_bssid, resolve_ap_names, strip_generic_decoration
from fedloc.surveys.survey import NameIndex, Survey


def resolve_aps(survey: Survey, source_ids: Array | None = None) -> Survey:
    """Return `survey` with each AP named by its plain BSSID, as `resolve_ap_names` decides.

    `source_ids` is (scans,): the file or stored survey that each scan came from. Each source is
    resolved separately, because sources may spell one AP differently. The default is one source.
    """
    if all(extract_bssid(name) in (None, name) for name in survey.aps):
        return survey
    name_index = NameIndex()
    ap_indexes = np.empty_like(survey.ap)
    bands = {}
    for reading_mask, old_indexes in _iter_sources(survey, source_ids):
        old_names = [survey.aps[index] for index in old_indexes]
        new_names = _resolve_source_names(old_names)
        index_map = np.zeros(len(survey.aps), np.intc)
        index_map[old_indexes] = [name_index[name] for name in new_names]
        ap_indexes[reading_mask] = index_map[survey.ap[reading_mask]]
        for old_name, new_name in zip(old_names, new_names, strict=True):
            if old_name in survey.bands:
                bands[new_name] = survey.bands[old_name]
    renamed = replace(survey, aps=tuple(name_index.names), ap=ap_indexes, bands=bands)
    return renamed.without_repeated_readings()


def _iter_sources(survey: Survey, source_ids: Array | None) -> Iterator[tuple[Array, Array]]:
    """Yield the (readings,) mask and the AP indexes of each source."""
    if source_ids is None:
        yield np.ones(len(survey.ap), bool), np.arange(len(survey.aps))
        return
    reading_source_ids = source_ids[survey.reading_scan_index]
    for source_id in np.unique(source_ids):
        reading_mask = reading_source_ids == source_id
        yield reading_mask, np.unique(survey.ap[reading_mask])


def _resolve_source_names(names: Sequence[str]) -> list[str]:
    """Like `resolve_ap_names`, but names that differ only in generic decoration become equal."""
    name_index = NameIndex()
    indexes = [name_index[strip_generic_decoration(name)] for name in names]
    resolved_names = resolve_ap_names(name_index.names)
    return [resolved_names[index] for index in indexes]
