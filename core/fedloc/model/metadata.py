"""A model's metadata, and the partition of its weights into parameter groups.

Group 0 holds the shared weights. Each entry of the schema has one more group: an AP's input
weights, or a class's output weights and bias. A group vector has one value for each group.
"""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError
from fedloc.model.features import Features
from fedloc.model.network import INPUT, TABLES, Architecture, Network
from fedloc.model.schema import BUILDING_TABLE, Schema
from fedloc.storage.formats import Document, Format
from fedloc.storage.serialization import Key, Range, to_json
from fedloc.surveys.site import Site

MAX_MODEL_BYTES = 128_000_000
_LEARNED_AP_ERROR_FACTOR = 0.15
"""The relative increase in error if all signal comes from unsurveyed APs."""
_PRIOR_POINT_COUNT = 10
"""The weight of the current calibration against a new measurement, in reference points."""
PresetName = Literal["default", "paper", "paper-flat"]


def _migrate_to_version_2(metadata: Document) -> None:
    """Rename three fields, and mark the grid cells as spanning all floors."""
    has_versioned_fields = "layout_version" in metadata and "experience" in metadata
    if not isinstance(metadata.get("layout"), dict) or not has_versioned_fields:
        raise InvalidDataError("layout, layout_version or experience is missing")
    metadata["schema"] = metadata.pop("layout") | {"by_floor": False}
    metadata["schema_version"] = metadata.pop("layout_version")
    metadata["trained_on"] = metadata.pop("experience")


MODEL_FORMAT = Format("model", (_migrate_to_version_2,))


@dataclass(frozen=True)
class Calibration:
    radius_scale: Annotated[float, Key("radius_scale"), Range(0.01, 1000)] = 1.5
    """The 90% radius as a multiple of the spread of the cell head's distribution."""
    min_radius_m: Annotated[float, Key("min_radius_m"), Range(0, 1000)] = 4.0
    """A lower bound, because held-out points of a dense survey understate later errors."""
    learned_fraction: Annotated[float, Key("learned_share"), Range(0, 1)] = 0.0
    """The fraction of the site's signal that comes from APs that no survey contains."""

    @property
    def radius_factor(self) -> float:
        """`radius_scale`, increased by the error that unsurveyed APs add."""
        return self.radius_scale * (1 + _LEARNED_AP_ERROR_FACTOR * self.learned_fraction)

    def rescale(self, shortfall: float, point_count: float) -> "Calibration":
        """Correct radii that were too small by the factor `shortfall` at `point_count` points.

        The correction is partial if `point_count` is small.
        """
        exponent = point_count / (point_count + _PRIOR_POINT_COUNT)
        scale = self.radius_scale * max(shortfall, 1e-3) ** exponent
        return replace(self, radius_scale=round(min(max(scale, 0.01), 1000), 3))


@dataclass(frozen=True)
class TrainingCoverage:
    """The summary of a model's training data that federation needs."""

    support: Annotated[tuple[float, ...], Key("support")] = ()
    """The training data behind each parameter group, in the unit of `Examples.coverage`."""
    trained_point_hashes: Annotated[tuple[int, ...], Key("seen_points")] = ()
    """Hashes of points that devices would hold out, had the model not trained on them."""
    missing_aps: Annotated[tuple[str, ...], Key("silent_aps")] = ()
    """APs that devices no longer detect, longest missing first. They keep their weights."""
    learned_aps: Annotated[tuple[str, ...], Key("learned_aps")] = ()
    """APs that were learned from unlabelled scans, and that no survey has contained since."""
    expected_error_m: Annotated[float | None, Key("expected_error_m")] = None
    """The error that central training measured on the scans that it held out."""
    expected_board_error_m: Annotated[float | None, Key("expected_board_error_m")] = None
    """The same from their 2.4 GHz readings alone, if any APs are known to be on another band."""


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """The metadata in a model file."""

    format: Annotated[int, Key("format")] = MODEL_FORMAT.version
    site_id: Annotated[str, Key("site_id")]
    version: Annotated[int, Key("version"), Range(0, 2**32 - 1)] = 1
    schema_version: Annotated[int, Key("schema_version"), Range(0, 2**32 - 1)] = 1
    preset: Annotated[PresetName, Key("preset")] = "default"
    architecture: Annotated[Architecture, Key("architecture")] = field(default_factory=Architecture)
    features: Annotated[Features, Key("features")] = field(default_factory=Features)
    schema: Annotated[Schema, Key("schema")] = field(default_factory=Schema)
    calibration: Annotated[Calibration, Key("calibration")] = field(default_factory=Calibration)
    site: Annotated[Site, Key("site")] = field(default_factory=Site)
    trained_on: Annotated[TrainingCoverage, Key("trained_on")] = field(
        default_factory=TrainingCoverage
    )

    def compute_digest(self, schema_json: bytes, weights: Array) -> str:
        """Return the SHA-256 of `[architecture, features, schema_json]` and then `weights`."""
        prefix = to_json(
            [self.architecture.get_digest_fields(), self.features.get_digest_fields()]
        )[:-1]
        digest = hashlib.sha256(b"%b,%b]" % (prefix, schema_json))
        digest.update(np.ascontiguousarray(weights, "<f4").data)
        return digest.hexdigest()

    @cached_property
    def network(self) -> Network:
        return Network.from_schema(self.architecture, self.schema)

    @cached_property
    def group_offsets(self) -> dict[str, int]:
        """The first parameter group of each table, and under "end" the number of groups."""
        sizes = [1, *(len(self.schema.get_table(table)) for table in TABLES)]
        return dict(zip((*TABLES, "end"), np.cumsum(sizes).tolist(), strict=True))

    @property
    def group_count(self) -> int:
        return self.group_offsets["end"]

    def get_group_slice(self, table: str) -> slice:
        """Return the slice of a group vector that belongs to `table`."""
        start = self.group_offsets[table]
        return slice(start, start + len(self.schema.get_table(table)))

    @cached_property
    def support(self) -> Array:
        """(groups,): `trained_on.support`, or zeros if the model has none."""
        return np.array(self.trained_on.support or np.zeros(self.group_count))

    @cached_property
    def _weight_runs(self) -> tuple[Array, Array]:
        """The run-length encoding of `weight_groups`: each run's group, and its length."""
        groups: list[int] = []
        lengths: list[int] = []
        for layer in self.network.layers:
            fan_in = self.network.get_fan_in(layer)
            if layer.inputs == (INPUT,):
                start = self.group_offsets[INPUT]
                groups += range(start, start + fan_in)
                groups.append(0)  # the bias
                lengths += [layer.units] * (fan_in + 1)
            elif layer.name in TABLES:
                start = self.group_offsets[layer.name]
                groups += range(start, start + layer.units)
                lengths += [fan_in + 1] * layer.units
            else:
                groups.append(0)
                lengths.append((fan_in + 1) * layer.units)
        return np.array(groups), np.array(lengths)

    def expand_to_weights(self, group_values: Array) -> Array:
        """Expand (groups,) to (weights,), giving each weight the value of its group."""
        groups, lengths = self._weight_runs
        return np.repeat(group_values[groups], lengths)

    def get_weight_indexes(self, group_mask: Array) -> Array:
        """Return the indexes of the weights in the groups that `group_mask` selects."""
        return np.flatnonzero(self.expand_to_weights(group_mask))

    def count_weights(self, group_mask: Array) -> int:
        groups, lengths = self._weight_runs
        return int(lengths[group_mask[groups]].sum())

    def select_weight_indexes(self, group_mask: Array, sorted_indexes: Array) -> Array:
        """Return `get_weight_indexes(group_mask)[sorted_indexes]` with no pass over all weights."""
        groups, lengths = self._weight_runs
        selected_ends = np.cumsum(lengths * group_mask[groups])
        index_counts = np.diff(np.searchsorted(sorted_indexes, selected_ends), prepend=0)
        skipped_counts = np.cumsum(lengths) - selected_ends
        return np.asarray(sorted_indexes + np.repeat(skipped_counts, index_counts))

    @cached_property
    def weight_groups(self) -> Array:
        """(weights,): the parameter group of each weight."""
        return self.expand_to_weights(np.arange(self.group_count))

    def check_support(self) -> None:
        """Raise InvalidDataError unless `trained_on.support` is empty or a group vector."""
        entry_count = len(self.trained_on.support)
        if entry_count not in (0, self.group_count):
            raise InvalidDataError(
                f"support has {entry_count} entries, expected {self.group_count}"
            )

    def validate(self) -> None:
        """Raise InvalidDataError if untrusted metadata is inconsistent or too large."""
        schema = self.schema
        schema.validate_entries()
        self.check_support()
        for table in TABLES:
            duplicate_count = len(schema.get_table(table)) - len(schema.get_index(table))
            if duplicate_count:
                raise InvalidDataError(f"table {table!r} has {duplicate_count} duplicate entries")
        duplicate_count = len(schema.names) - len(schema.input_columns)
        if duplicate_count:
            raise InvalidDataError(f"{duplicate_count} AP names or aliases are duplicates")
        building_index = schema.get_index(BUILDING_TABLE)
        for cell in schema.grid_cells:
            if (cell.building.lower(),) not in building_index:
                raise InvalidDataError(f"a grid cell is in the unknown building {cell.building!r}")
        if (schema.cell_floors < 0).any():
            cell = schema.grid_cells[schema.cell_floors.argmin()]
            raise InvalidDataError(f"a grid cell is on the unknown floor {cell.floor!r}")
        weight_bytes = 4 * self.network.size
        if weight_bytes > MAX_MODEL_BYTES:
            raise InvalidDataError(
                f"its weights take {weight_bytes:,} bytes (max {MAX_MODEL_BYTES:,})"
            )
