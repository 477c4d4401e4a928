import numpy as np
import pytest

from fedloc.federation.downlink import TrainConfig
from fedloc.federation.local.error_feedback import RESIDUAL_DECAY
from fedloc.federation.local.trainer import LocalTrainer
from fedloc.federation.local.update import UpdateTask, build_update
from fedloc.federation.uplink import MIN_BUDGET_BITS, RoundId, Update

ROUND_ID = RoundId(1, 2, 3, 4, b"abcd")


@pytest.mark.parametrize("budget_bits", [MIN_BUDGET_BITS, 2400, 8000, 32_000, 500_000])
def test_update_and_report_fill_budget(partial_model, walks, budget_bits):
    trainer = LocalTrainer(walks["pi-1"], ())
    update = build_update(
        UpdateTask(partial_model, TrainConfig(local_steps=5), ROUND_ID, 0, budget_bits), trainer
    ).payload
    report = trainer.evaluator.build_report(
        partial_model, partial_model, ROUND_ID, trainer.get_report_bytes(budget_bits)
    ).pack()
    assert budget_bits * 0.95 - 300 < 8 * (len(update) + len(report)) <= budget_bits


@pytest.fixture(scope="module")
def feedback(model, walks):
    task = UpdateTask(model, TrainConfig(local_steps=5), ROUND_ID, 0, 8000)
    return build_update(task, LocalTrainer(walks["pi-1"], ()))


def compute_undecayed_residual(feedback, metadata, last_accepted_round):
    next_round_id = ROUND_ID._replace(round=3)
    return feedback.compute_residual(metadata, next_round_id, last_accepted_round) / RESIDUAL_DECAY


def test_lost_update_is_all_residual(model, feedback):
    residual = compute_undecayed_residual(feedback, model.metadata, 1)
    np.testing.assert_allclose(residual, feedback.uncompressed_change.weights, atol=1e-8)


def test_residual_excludes_accepted_changes(model, feedback):
    indexes, values = Update.unpack(feedback.payload).decode_changes(model.metadata)
    if_accepted = compute_undecayed_residual(feedback, model.metadata, 2)
    if_lost = compute_undecayed_residual(feedback, model.metadata, 1)
    np.testing.assert_allclose((if_lost - if_accepted)[indexes], values, atol=1e-7)


def test_new_epoch_discards_residual(model, feedback):
    assert feedback.compute_residual(model.metadata, ROUND_ID._replace(round=3, epoch=2), 2) is None
