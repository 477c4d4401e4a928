"""Builds a participant's update from its labelled and unlabelled scans, within its bit budget."""

from dataclasses import dataclass, field, replace

import numpy as np

from fedloc.arrays import Array
from fedloc.federation import codec
from fedloc.federation.coverage import (
    decode_ap_observations,
    encode_ap_observations,
    encode_coverage,
)
from fedloc.federation.downlink import TrainConfig
from fedloc.federation.local.change_limit import clip_change
from fedloc.federation.local.error_feedback import ErrorFeedback
from fedloc.federation.local.time_limit import TimeLimit
from fedloc.federation.local.trainer import LocalTrainer, compute_signed_coverage, train_locally
from fedloc.federation.local.unlabelled_data import UnlabelledData
from fedloc.federation.truncation import truncate_delta
from fedloc.federation.uplink import (
    MAX_SECTION_BYTES,
    UPDATE_OVERHEAD_BYTES,
    RoundId,
    Update,
    pack_delta,
)
from fedloc.model.model import Model
from fedloc.model.schema import AP_TABLE
from fedloc.model.schema_delta import SchemaDelta
from fedloc.mqtt.message import MAX_PAYLOAD_BYTES
from fedloc.training.examples import Examples
from fedloc.upkeep.review import Review
from fedloc.upkeep.site_upkeep import UpkeepPlan


@dataclass(frozen=True, eq=False)
class UpdateTask:
    """What a round requests from one participant."""

    model: Model
    config: TrainConfig | None
    """None requests proposals only, with no training."""
    round_id: RoundId
    seed: int
    budget_bits: int
    """For the update and the report together."""
    adaptation_plan: UpkeepPlan = field(default_factory=UpkeepPlan)
    time_limit: TimeLimit | None = None


def build_update(
    task: UpdateTask,
    trainer: LocalTrainer,
    unlabelled: UnlabelledData | None = None,
    residual: Array | None = None,
) -> ErrorFeedback:
    """Propose schema entries, train, add the (weights,) `residual`, and compress the change.

    Returns the payload together with the uncompressed change, which gives the next residual.
    """
    model = task.model
    config = task.config
    data_seed = trainer.data_seed ^ (unlabelled.data_seed if unlabelled else 0)
    rng = np.random.default_rng([task.seed, task.round_id.round, data_seed])
    examples = trainer.get_examples(model.metadata)
    has_examples = bool(len(examples) and model.metadata.network.heads)
    review = unlabelled.review_scans(model, task.adaptation_plan) if unlabelled and config else None

    report_bytes = trainer.get_report_bytes(task.budget_bits)
    payload_bytes = min(task.budget_bits // 8 - report_bytes, MAX_PAYLOAD_BYTES)
    remaining_bytes = payload_bytes - UPDATE_OVERHEAD_BYTES

    # Proposals get half of the budget if there will be a change to send, and otherwise all of it.
    will_train = config and (has_examples or review)
    delta_bytes = min(remaining_bytes // 2 if will_train else remaining_bytes, MAX_SECTION_BYTES)
    proposal = truncate_delta(_build_proposal(task, trainer, review), delta_bytes, rng)
    update = Update(task.round_id, 0.0, coverage=b"", delta=pack_delta(proposal), changes=b"")
    remaining_bytes -= len(update.delta)

    # Coverage and AP observations get up to a third of the rest each.
    section_bytes = min(remaining_bytes // 3, MAX_SECTION_BYTES)
    change = np.zeros_like(model.weights)
    if config and has_examples:
        update = _add_coverage(update, examples, model, config, section_bytes, rng)
        group_mask = update.decode_counts(model.metadata) != 0
        change = train_locally(model, examples, config, rng, group_mask, task.time_limit)
    if config and unlabelled and review:
        update = _adapt_aps(update, change, task, config, unlabelled, review, section_bytes, rng)
    remaining_bytes -= len(update.coverage) + len(update.sightings)

    if residual is not None:
        change = change + residual
    if config:
        change = clip_change(change, config)
    return _compress_change(update, change, model, remaining_bytes)


def _build_proposal(task: UpdateTask, trainer: LocalTrainer, review: Review | None) -> SchemaDelta:
    """Return the survey's proposals, and the new APs in `review` if the round admits those."""
    proposal = trainer.propose_delta(task.model)
    if not (review and task.adaptation_plan.admitting):
        return proposal
    schema = task.model.metadata.schema
    new_aps = (ap for ap in review.proposals if schema.find_ap_index(ap) is None)
    return replace(proposal, aps=(*proposal.aps, *new_aps))


def _add_coverage(
    update: Update,
    examples: Examples,
    model: Model,
    config: TrainConfig,
    budget_bytes: int,
    rng: np.random.Generator,
) -> Update:
    """Return `update` with the aggregation weights that `config.weighting` calls for."""
    if config.weighting == "samples":
        return replace(update, weight=float(len(examples)))
    coverage = encode_coverage(compute_signed_coverage(examples, model, rng), budget_bytes)
    return replace(update, weight=float(np.float32(examples.coverage[0])), coverage=coverage)


def _adapt_aps(
    update: Update,
    change: Array,
    task: UpdateTask,
    config: TrainConfig,
    unlabelled: UnlabelledData,
    review: Review,
    budget_bytes: int,
    rng: np.random.Generator,
) -> Update:
    """Train on unlabelled scans the APs that the survey does not cover.

    Writes their input weights into `change`, and returns `update` with its AP observations.
    """
    metadata = task.model.metadata
    ap_trainer = unlabelled.get_ap_trainer(review, metadata, task.adaptation_plan.new_aps)
    uncovered_mask = update.decode_counts(metadata)[metadata.get_group_slice(AP_TABLE)] == 0
    scan_counts = np.where(uncovered_mask, ap_trainer.counts, 0)
    code = encode_ap_observations(review.sightings_in(metadata.schema), scan_counts, budget_bytes)
    _, sent_scan_counts = decode_ap_observations(code, len(scan_counts))
    trained_mask = sent_scan_counts > 0
    if trained_mask.any():
        step_count = config.count_steps(0) or 1
        ap_change = ap_trainer.change(task.model, config, step_count, config.batch_size, rng)
        get_input_weights = metadata.network.get_input_weights
        get_input_weights(change)[trained_mask] = get_input_weights(ap_change)[trained_mask]
    return replace(update, sightings=code)


def _compress_change(
    update: Update, change: Array, model: Model, budget_bytes: int
) -> ErrorFeedback:
    """Encode `change` for the parameter groups that `update` declares, and drop the others."""
    metadata = model.metadata
    sent_indexes = metadata.get_weight_indexes(update.decode_all_counts(metadata).sent_group_mask)
    masked_change = np.zeros_like(model.weights)
    masked_change[sent_indexes] = change[sent_indexes]
    code = codec.encode(masked_change[sent_indexes], budget_bytes)
    return ErrorFeedback(replace(update, changes=code).pack(), Model(metadata, masked_change))
