"""Keeping scans out of training, to judge a model by.

Scans that were taken a few seconds apart are similar, so a model trained on one scores too
well on the next. Scans are therefore held out in blocks: a segment of a walk, or all the scans
of a point at which someone stood.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fedloc.arrays import Array
from fedloc.surveys.survey import Survey

HOLDOUT_INTERVAL = 10
"""By default, one block in this many is held out."""
_MIN_TRAIN_POINTS = 10
# The maximum gaps between two scans of one walk. A radio scans every few seconds.
_MAX_WALK_GAP_S = 15.0
_MAX_WALK_GAP_M = 15.0
_SEGMENT_SCANS = 40
"""A walk is cut into segments of this many scans, so that a single walk has several blocks."""


@dataclass(frozen=True, eq=False)
class Holdout:
    train: Survey
    test: Survey
    has_whole_blocks: bool
    """Whether whole blocks are held out. If not, the test scans share their points with training
    scans, and scores on them are too good to calibrate with or to report as the error."""


def _hash_blocks(survey: Survey) -> Array:
    """Return (scans,): the hash of the first point of each scan's block.

    It is the same on every device that has those scans.
    """
    order = np.argsort(survey.device, kind="stable")
    point_hashes = survey.point_hashes[order]
    gap_s = np.abs(np.diff(survey.time_s[order]))
    step_m = np.hypot(*np.diff(survey.xy[order], axis=0).T)
    continues_run = (gap_s <= _MAX_WALK_GAP_S) & (step_m <= _MAX_WALK_GAP_M)
    for column in (survey.device, survey.building, survey.floor):
        continues_run &= column[order][1:] == column[order][:-1]
    run_ids = np.cumsum(np.concatenate([[True], ~continues_run]))[: len(order)] - 1
    move_counts = np.bincount(run_ids[1:], continues_run & (step_m > 0), len(order))
    is_walk = move_counts * 2 >= np.bincount(run_ids, minlength=len(order))
    indexes = np.arange(len(order))
    run_offsets = indexes - np.searchsorted(run_ids, run_ids)
    block_offsets = np.where(is_walk[run_ids], run_offsets % _SEGMENT_SCANS, 0)
    block_hashes = np.empty_like(point_hashes)
    block_hashes[order] = point_hashes[indexes - block_offsets]
    return block_hashes


def hash_trained_blocks(survey: Survey) -> tuple[int, ...]:
    """Return the blocks of a training `survey` that a device would otherwise hold out."""
    block_hashes = _hash_blocks(survey)
    return tuple(np.unique(block_hashes[block_hashes % HOLDOUT_INTERVAL == 0]).tolist())


def split_holdout(
    survey: Survey, trained_hashes: Collection[int] = (), interval: int = HOLDOUT_INTERVAL
) -> Holdout:
    """Hold out about one block in `interval` of the labelled scans, except `trained_hashes`.

    Blocks are chosen by hash, so that no device trains on a point that another evaluates on. If
    there are too few, as for a fixed device or a survey of rooms, the last scans of each point are
    held out instead.
    """
    survey = survey if survey.is_labelled.all() else survey.take(survey.is_labelled)
    block_hashes = _hash_blocks(survey)
    is_trained = np.isin(block_hashes, list(trained_hashes))
    test_mask = survey.has_coordinates & (block_hashes % interval == 0) & ~is_trained
    train_point_count = len(np.unique(survey.point_hashes[survey.has_coordinates & ~test_mask]))
    last_scan_mask = _select_last_scans(survey.point_hashes, interval)
    has_whole_blocks = (
        bool(0 < test_mask.sum() <= len(survey) / 2) and train_point_count >= _MIN_TRAIN_POINTS
    )
    if has_whole_blocks:
        test_mask |= ~survey.has_coordinates & last_scan_mask
    elif last_scan_mask.any():
        test_mask = last_scan_mask
    else:
        test_mask = np.arange(len(survey)) % interval == interval - 1
    return Holdout(survey.take(~test_mask), survey.take(test_mask), has_whole_blocks)


def _select_last_scans(point_hashes: Array, interval: int) -> Array:
    """Return a mask of the last 1 / `interval` of each point's scans, rounded to nearest."""
    order = np.argsort(point_hashes, kind="stable")
    sorted_hashes = point_hashes[order]
    ends = np.searchsorted(sorted_hashes, sorted_hashes, side="right")
    scan_counts = ends - np.searchsorted(sorted_hashes, sorted_hashes)
    mask = np.zeros(len(order), bool)
    mask[order] = ends - np.arange(len(order)) <= (scan_counts + interval // 2) // interval
    return mask
