"""Local training on a participant's labelled scans."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedloc.arrays import Array
from fedloc.federation.coverage import MIN_COVERAGE_COUNT
from fedloc.federation.downlink import TrainConfig
from fedloc.federation.local.evaluator import LocalEvaluator
from fedloc.federation.local.rehearsal import mix_in_rehearsal
from fedloc.federation.local.time_limit import TimeLimit
from fedloc.federation.uplink import Report
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.schema import AP_TABLE, CELL_TABLE, ROOM_TABLE, Schema
from fedloc.model.schema_delta import SchemaDelta
from fedloc.radio_map.stability import replaced_aps
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.training.batches import generate_batches
from fedloc.training.examples import Examples
from fedloc.training.holdout import split_holdout
from fedloc.training.proposals import SchemaProposer
from fedloc.training.trainer import Trainer

_CONFUSION_SAMPLE_SIZE = 256


@dataclass(frozen=True, eq=False)
class _CachedProposal:
    schema: Schema
    site: Site
    delta: SchemaDelta


class LocalTrainer:
    """Holds the labelled scans of a device or of the coordinator, and what is derived from them.

    `survey` may be empty. `trained_point_hashes` identifies the reference points that the model
    was already trained on, and `is_private` is passed to `SchemaProposer`.
    """

    def __init__(
        self, survey: Survey, trained_point_hashes: tuple[int, ...], is_private: bool = True
    ) -> None:
        self.survey = survey if survey.is_labelled.all() else survey.take(survey.is_labelled)
        holdout = split_holdout(self.survey, trained_point_hashes)
        self.evaluator = LocalEvaluator(holdout)
        self._training_scans = holdout.train
        self._proposer = SchemaProposer(self.survey, is_private)
        self._proposal: _CachedProposal | None = None
        self._replaced_ap_names: set[str] = set()
        self._examples: Examples | None = None

    @cached_property
    def data_seed(self) -> int:
        """A seed for training, so that a result depends on the scans and not on the device id."""
        return zlib.crc32(self._training_scans.point_hashes.astype("<u4").tobytes())

    def propose_delta(self, model: Model) -> SchemaDelta:
        """Return the schema entries that the survey has and `model` lacks, and the missing APs."""
        if not len(self.survey):
            return SchemaDelta()
        schema = model.metadata.schema
        site = model.metadata.site
        cached = self._proposal
        if cached and (cached.schema, cached.site) == (schema, site):
            return cached.delta
        delta = self._proposer.propose(model.metadata)
        # These accumulate, because the evidence is gone once their replacements are in the schema.
        self._replaced_ap_names |= replaced_aps(self.survey, model, delta.aps)
        replaced_names = (ap.name for ap in schema.aps if ap.name in self._replaced_ap_names)
        delta = replace(delta, missing=(*delta.missing, *replaced_names))
        self._proposal = _CachedProposal(schema, site, delta)
        return delta

    def get_report_bytes(self, budget_bits: int) -> int:
        """Return the bytes reserved for the report: up to a quarter, but at least one floor's."""
        full_report_bytes = Report.compute_size_bytes(self.evaluator.floor_count)
        return max(Report.compute_size_bytes(1), min(full_report_bytes, budget_bits // 8 // 4))

    def get_examples(self, metadata: ModelMetadata) -> Examples:
        """Return the training examples, cached for each schema."""
        if self._examples is None or self._examples.metadata.schema != metadata.schema:
            self._examples = None  # release the old examples first, to limit peak memory
            self._examples = Examples.from_survey(self._training_scans, metadata)
        return self._examples


def compute_signed_coverage(examples: Examples, model: Model, rng: np.random.Generator) -> Array:
    """Return the (groups,) coverage of `examples`, negative for classes that `model` mispredicts.

    A softmax learns by lowering wrong classes as much as by raising the right one. If each device
    could change only its own classes, every device would keep raising its logits.
    """
    metadata = model.metadata
    counts = examples.coverage.copy()
    (batch,) = generate_batches(examples, rng, _CONFUSION_SAMPLE_SIZE, 1)
    outputs = metadata.network.forward(model.weights, batch.features)
    for head in outputs.keys() & {CELL_TABLE, ROOM_TABLE}:
        group_slice = metadata.get_group_slice(head)
        predicted_counts = outputs[head].mean(axis=0) * counts[0]
        signs = np.where(counts[group_slice] < MIN_COVERAGE_COUNT, -1, 1)
        counts[group_slice] = np.maximum(counts[group_slice], predicted_counts) * signs
    return counts


def train_locally(
    model: Model,
    examples: Examples,
    config: TrainConfig,
    rng: np.random.Generator,
    group_mask: Array | bool = True,
    time_limit: TimeLimit | None = None,
) -> Array:
    """Run ClientLocalTraining of Algorithm 1, and return the (weights,) change.

    Only the parameter groups in `group_mask` will be sent, so the others are frozen. APs that
    `examples` never detect have no gradient, so training runs on a network without them.
    Training takes fewer steps than `config` requests if they would exceed `time_limit`.
    """
    metadata = model.metadata
    active_group_mask = np.ones(metadata.group_count, bool)
    active_group_mask[metadata.get_group_slice(AP_TABLE)] = examples.detected_ap_mask
    active_indexes = metadata.get_weight_indexes(active_group_mask)
    trainable_mask = metadata.expand_to_weights(active_group_mask & group_mask)[active_indexes]
    initial_weights = model.weights[active_indexes]
    reduced_examples = examples.with_detected_aps_only
    reduced_metadata = reduced_examples.metadata

    dropout_rng = rng if config.dropout else None
    trainer = Trainer(reduced_metadata.network, initial_weights, config.batch_size, dropout_rng)
    step_count = config.count_steps(len(examples))
    batches = generate_batches(reduced_examples, rng, config.batch_size, step_count)
    if config.weighting == "coverage":
        reduced_model = Model(reduced_metadata, initial_weights)
        batches = mix_in_rehearsal(batches, reduced_examples, reduced_model, rng)
    if time_limit:
        batches = time_limit.limit_batches(batches)
    gradient_mask = None if trainable_mask.all() else trainable_mask.astype(np.float32)
    trainer.fit(batches, config, gradient_mask)

    change = np.zeros_like(model.weights)
    change[active_indexes] = np.nan_to_num(trainer.weights - initial_weights, posinf=0, neginf=0)
    return change
