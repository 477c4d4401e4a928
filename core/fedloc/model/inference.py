"""Batch inference on whole surveys, in NumPy."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from fedloc.arrays import Array
from fedloc.model.decoding import UNKNOWN_AP_SLOTS, DecodedFix, FixLabels, FixStatus, Value, decode
from fedloc.model.model import Model
from fedloc.model.schema import Schema
from fedloc.surveys.survey import Survey

_CHUNK_ELEMENTS = 200_000
"""The target size of the widest array in one chunk of scans."""
_MIN_CHUNK_SCANS = 64


class NumpyOps:
    """`decoding.Ops` on NumPy arrays."""

    minimum = np.minimum
    maximum = np.maximum
    sqrt = np.sqrt

    def sharpen(self, probabilities: Value, exponent: float) -> Value:
        return probabilities ** np.float32(exponent)

    def greater(self, a: Value, b: Value) -> Value:
        return np.greater(a, b).astype(np.float32)

    def sum(self, a: Value, groups: int = 1) -> Value:
        return a.reshape(len(a), groups, -1).sum(axis=2)

    def gather(self, a: Value, columns: Array) -> Value:
        return a.take(columns, axis=1)

    def max(self, a: Value, groups: int = 1) -> Value:
        runs = a.reshape(len(a), groups, -1)
        return runs.max(axis=2) if groups == 1 else reduce(np.maximum, runs.transpose(2, 0, 1))

    def argmax(self, a: Value) -> Value:
        return a.argmax(axis=1, keepdims=True).astype(np.float32)

    def lookup(self, table: Array, index: Value) -> Value:
        return table.take(index.astype(np.intp), mode="clip")


@dataclass(frozen=True, eq=False)
class Predictions:
    """The estimate for each scan, including those whose `status` is not `FixStatus.OK`.

    `xy` is (scans, 2) in metres in the survey's frame, NaN for none. The other fields are (scans,).
    Labels are strings, "" for none.
    """

    status: Array
    building: Array
    floor: Array
    room: Array
    xy: Array
    radius_m: Array
    confidence: Array
    """The probability of the floor or, for a fix without coordinates, of the room."""

    def take(self, rows: Array) -> "Predictions":
        return Predictions(*(column[rows] for column in vars(self).values()))


def run_inference(model: Model, dbm: Array, other_dbm: Array) -> Array:
    """Return (scans, fields of `DecodedFix`). See `decode` for `dbm` and `other_dbm`."""
    network = partial(model.metadata.network.forward, model.weights)
    return np.hstack(decode(NumpyOps(), model.metadata, network, dbm, other_dbm))


def predict(model: Model, survey: Survey) -> Predictions:
    decoded = _decode_survey(model, survey)
    labels = FixLabels.from_metadata(model.metadata)
    zero_or_nan = np.where(decoded.has_coordinates > 0, 0, np.nan)
    xy_m = np.column_stack([decoded.x_m + zero_or_nan, decoded.y_m + zero_or_nan])
    return Predictions(
        status=decoded.status.astype(np.intp),
        building=_look_up_labels(labels.buildings, decoded.building),
        floor=_look_up_labels(labels.floors, decoded.floor),
        room=_look_up_labels(labels.rooms, decoded.room),
        xy=xy_m + model.metadata.schema.origin_m,
        radius_m=decoded.radius_m + zero_or_nan,
        confidence=decoded.confidence,
    )


def _decode_survey(model: Model, survey: Survey) -> DecodedFix:
    """Run inference in chunks, to bound memory. Each field of the result is (scans,)."""
    schema = model.metadata.schema
    outputs = np.empty((len(survey), len(DecodedFix._fields)), np.float32)
    if not schema.aps:
        outputs[:] = DecodedFix(FixStatus.TOO_FEW_RADIOS, -1, -1, -1, 0, 0, 0, 0, 0)
        return DecodedFix(*outputs.T)
    columns = get_input_columns(survey, schema)
    max_width = max(len(schema.names), len(schema.grid_cells))
    chunk_size = max(_MIN_CHUNK_SCANS, _CHUNK_ELEMENTS // max_width)
    for start in range(0, len(survey), chunk_size):
        end = min(start + chunk_size, len(survey))
        chunk = survey.take(np.arange(start, end))
        dbm, other_dbm = to_dense_readings(chunk, columns, len(schema.names))
        outputs[start:end] = run_inference(model, dbm, other_dbm)
    return DecodedFix(*outputs.T)


def _look_up_labels(labels: tuple[str, ...], indexes: Array) -> Array:
    """Return `labels[indexes]`, with "" for index -1."""
    return np.array([*labels, ""], object)[indexes.astype(np.intp)]


def get_input_columns(survey: Survey, schema: Schema) -> Array:
    """Return (survey APs,): each AP's index in `schema.names`, or -1."""
    return np.array([schema.find_column(name) for name in survey.aps], np.intp)


def get_ap_indexes(survey: Survey, schema: Schema) -> Array:
    """Return (survey APs,): each AP's index in `schema.aps`, or -1."""
    padded_indexes = np.concatenate([schema.column_ap_indexes, np.full(1, -1, np.intp)])
    return np.asarray(padded_indexes[get_input_columns(survey, schema)])


def to_dense_readings(survey: Survey, columns: Array, column_count: int) -> tuple[Array, Array]:
    """Return `dbm` and `other_dbm` for `decode`. `columns` is the result of `get_input_columns`."""
    reading_columns = columns[survey.ap]
    scan_indexes = survey.reading_scan_index
    known_mask = reading_columns >= 0
    dbm = np.zeros((len(survey), column_count), np.float32)
    dbm[scan_indexes[known_mask], reading_columns[known_mask]] = survey.rssi_dbm[known_mask]

    other_scans = scan_indexes[~known_mask]
    other_rssi_dbm = survey.rssi_dbm[~known_mask]
    other_rssi_dbm = other_rssi_dbm[np.lexsort((-other_rssi_dbm, other_scans))]
    ranks = np.arange(len(other_scans)) - np.searchsorted(other_scans, other_scans)
    slot_mask = ranks < UNKNOWN_AP_SLOTS
    other_dbm = np.zeros((len(survey), UNKNOWN_AP_SLOTS), np.float32)
    other_dbm[other_scans[slot_mask], ranks[slot_mask]] = other_rssi_dbm[slot_mask]
    return dbm, other_dbm
