"""Pooling what devices have found, and deciding what becomes of each AP.

A training run has two halves. In the first, new APs are admitted and their rows are trained. Then
they inherit from the APs that nobody hears any more, and the second half corrects what does not
fit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Annotated, Any

import numpy as np

from fedloc.arrays import Array
from fedloc.model.decoding import EVIDENCE
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.schema import Ap, Schema
from fedloc.model.schema_delta import SchemaDelta
from fedloc.storage.serialization import Key, Range
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.upkeep.review import Sighting
from fedloc.upkeep.succession import inherit

SURVEYED_SPOTS = 4
"""Labelled scans decide an AP's row once they cover this many spots. A fixed device covers one."""
SILENT_SHARE_KEPT = 0.25
"""So many of the APs may be silent with none retiring, as in a power cut on one floor."""
_ADMIT_UNTIL, _INHERIT_AT = 0.7, 0.1
"""Points in a run, as its share of the learning rate."""
_MOST_MOVED, _MOST_MOVED_SHARE = 8, 0.05
"""A device that finds more APs moved than both of these is more likely wrong itself."""


@dataclass(frozen=True)
class UpkeepPlan:
    """What devices are to do with their daily scans in a round."""

    run: Annotated[int, Key("run")] = 0
    """Pseudo-labels are made once for each."""
    new_aps: Annotated[int, Key("new_aps"), Range(0, 2**31)] = 0
    """So many of the model's last APs are being learned."""
    admitting: Annotated[bool, Key("admitting")] = False


@dataclass(frozen=True, eq=False)
class DailyUpdate:
    """The part of a device's update that comes from its daily scans."""

    sightings: Array
    scans: Array
    """For each AP, about how many scans its row was trained on."""
    index: Array
    values: Array


@dataclass(frozen=True, eq=False)
class UpkeepStep:
    """`change` replaces the strategy's for the weights that are `taken`."""

    taken: Array
    change: Array
    metadata: ModelMetadata
    """With its account of silent and learned APs brought up to date."""
    delta: SchemaDelta


class SiteUpkeep:
    state_key = "SiteUpkeep"

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self._next: dict[str, Any] = {}

    def begin_run(self, number: int) -> None:
        """APs that have not had their turn to inherit stay open."""
        if self.state.get("inherited"):
            self.state.clear()
        self.state |= {"run": number, "heard": []}

    def plan(self, schema: Schema, decay: float) -> UpkeepPlan:
        admitting = decay >= _ADMIT_UNTIL and not self.state.get("inherited")
        return UpkeepPlan(self.state.get("run", 0), int(self._mask(schema, "new").sum()), admitting)

    def step(self, updates: Sequence[DailyUpdate], model: Model, decay: float) -> UpkeepStep:
        """It takes effect once `published` is called."""
        metadata, schema = model.metadata, model.metadata.schema
        sightings = np.array([update.sightings for update in updates])
        is_new, surveyed = (
            self._mask(schema, "new"),
            metadata.support[metadata.get_group_slice("aps")],
        )
        new = is_new & (surveyed < SURVEYED_SPOTS)
        heard = self._mask(schema, "heard") | (sightings > 0).any(axis=0)
        heard |= (sightings == Sighting.MOVED).any(axis=0)
        silent = schema.build_ap_mask(metadata.trained_on.missing_aps)
        silent = (silent | (sightings == Sighting.MISSED).any(axis=0)) & ~heard
        learned = schema.build_ap_mask(metadata.trained_on.learned_aps) | new
        learned &= surveyed < SURVEYED_SPOTS
        change = _average(updates, metadata)
        self._next = {"heard": _names(schema, heard)}

        admitting = self.plan(schema, decay).admitting
        moved = _moved(sightings) & ~is_new & admitting
        gone = np.zeros_like(moved)
        if new.any() and decay <= _INHERIT_AT and not self.state.get("inherited"):
            inherited, gone = inherit(
                Model(metadata, model.weights + change), new, ~(heard | is_new)
            )
            change += inherited
            silent |= learned & ~heard & ~is_new  # daily scans taught them, and no longer hear them
            gone |= _surplus(metadata, silent & ~gone, int(new.sum() - gone.sum()))
            self._next["inherited"] = True
        # A moved AP gives up its row, and gets an empty one in the next round.
        returning = tuple(
            Ap(n, dbm, tuple(more), band) for n, dbm, more, band in self.state.get("moved", ())
        )
        self._next["moved"] = list(compress(schema.aps, moved))
        leaving = gone | moved
        delta = SchemaDelta(
            aps=returning,
            retired=tuple(_names(schema, leaving)),
            outdated=tuple(_names(schema, leaving & (surveyed > 0))),
            moved=tuple(_names(schema, moved)),
        )
        taken = np.zeros(metadata.group_offsets["end"], bool)
        taken[metadata.get_group_slice("aps")] = new
        return UpkeepStep(
            metadata.expand_to_weights(taken), change, _accounted(metadata, silent, learned), delta
        )

    def published(self, old: Schema, new: Schema) -> None:
        added = (ap.name for ap in compress(new.aps, new.map_indexes_to(old, "aps") < 0))
        still_new = _names(new, self._mask(new, "new"))
        self.state |= self._next | {"new": [*still_new, *added]}
        self._next = {}

    def rejected(self) -> None:
        self._next = {}

    def _mask(self, schema: Schema, name: str) -> Array:
        return schema.build_ap_mask(self.state.get(name, ()))


def _names(schema: Schema, chosen: Iterable[bool]) -> list[str]:
    return [ap.name for ap in compress(schema.aps, chosen)]


def _average(updates: Sequence[DailyUpdate], metadata: ModelMetadata) -> Array:
    """Each row is averaged among the devices that hear its AP, by their numbers of scans."""
    width = metadata.network.layers[0].units
    total, change = sum(u.scans for u in updates), np.zeros(metadata.network.size, np.float32)
    for update in updates:
        change[update.index] += (update.scans / (total + 1e-9))[
            update.index // width
        ] * update.values
    return change


def _moved(sightings: Array) -> Array:
    claims = sightings == Sighting.MOVED
    most = max(_MOST_MOVED, _MOST_MOVED_SHARE * sightings.shape[1])
    claims &= (claims.sum(axis=1) <= most)[:, None]
    return np.asarray(claims.sum(axis=0) > (sightings == Sighting.AT_HOME).sum(axis=0))


def _surplus(metadata: ModelMetadata, silent: Array, newcomers: int) -> Array:
    """The longest silent APs, as far as there are too many and new ones need their room."""
    schema = metadata.schema
    count = min(newcomers, int(silent.sum() - SILENT_SHARE_KEPT * len(schema.aps)))
    return schema.build_ap_mask(_in_order(metadata, silent)[: max(count, 0)])


def _in_order(metadata: ModelMetadata, silent: Array) -> tuple[str, ...]:
    now = dict.fromkeys(_names(metadata.schema, silent))
    return tuple(dict.fromkeys(n for n in (*metadata.trained_on.missing_aps, *now) if n in now))


def _accounted(metadata: ModelMetadata, silent: Array, learned: Array) -> ModelMetadata:
    schema = metadata.schema
    signal = EVIDENCE[schema.effective_peaks_dbm - UNDETECTED_DBM] * ~silent
    share = round(float(signal[learned].sum() / (signal.sum() + 1e-9)), 2)
    trained_on = replace(
        metadata.trained_on,
        missing_aps=_in_order(metadata, silent),
        learned_aps=tuple(_names(schema, learned)),
    )
    calibration = replace(metadata.calibration, learned_fraction=share)
    return replace(metadata, trained_on=trained_on, calibration=calibration)
