import numpy as np

from fedloc.surveys.scan import Scan
from fedloc.surveys.survey import Survey
from fedloc.training.holdout import hash_trained_blocks, split_holdout


def test_whole_points_are_held_out(survey):
    split = split_holdout(survey)
    assert split.has_whole_blocks
    assert not set(split.train.point_hashes) & set(split.test.point_hashes)


def test_trained_points_are_not_held_out(survey):
    assert not split_holdout(survey, hash_trained_blocks(survey)).has_whole_blocks


def test_single_point_holds_out_last_scans(synthetic_site):
    split = split_holdout(
        synthetic_site.generate_survey(np.random.default_rng(0), 1, 50, levels=[(0, 0)])
    )
    assert (len(split.train), len(split.test), split.has_whole_blocks) == (45, 5, False)


def test_whole_walks_are_held_out():
    walks = Survey.from_scans(
        Scan({"ap": -50}, step, 3.0 * walk, device="pi", time_s=600.0 * walk + 2 * step)
        for walk in range(60)
        for step in range(25)
    )
    split = split_holdout(walks)
    assert split.has_whole_blocks
    assert not set(split.train.xy[:, 1]) & set(split.test.xy[:, 1])
    assert not split_holdout(walks, hash_trained_blocks(walks)).has_whole_blocks


def test_long_walk_is_segmented():
    walk = Survey.from_scans(Scan({"ap": -50}, n, 0, time_s=2.0 * n) for n in range(2000))
    holdout_mask = np.isin(walk.point_hashes, split_holdout(walk).test.point_hashes).reshape(-1, 40)
    assert holdout_mask.any()
    assert (holdout_mask.all(axis=1) == holdout_mask.any(axis=1)).all()
