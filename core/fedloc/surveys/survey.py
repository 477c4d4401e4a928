"""Many scans in columns, with the readings stored sparsely."""

import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np

from fedloc.arrays import Array, index_ragged_rows
from fedloc.errors import FedlocError
from fedloc.surveys.geography import Origin
from fedloc.surveys.scan import Scan

MAX_SCANS = 2_000_000
MAX_APS = 100_000
MAX_READINGS = 50_000_000
LABEL_NAMES = ("building", "floor", "room", "device")
FULL_WIDTH_TO_ASCII = {0xFEE0 + code: code for code in range(ord("!"), ord("~") + 1)}
"""A table for `str.translate`."""
_LABEL_FOLDING = FULL_WIDTH_TO_ASCII | str.maketrans("‘’“”–—", "''\"\"--")
_POINTS_PER_METRE = 2
_HASH_MULTIPLIER = 2654435761  # Knuth's multiplicative hash


@dataclass(frozen=True, eq=False)
class Survey:
    """Scan i detected `aps[ap[j]]` at `rssi_dbm[j]` for j in `range(starts[i], starts[i + 1])`.

    `xy` is (scans, 2) and `time_s` (scans,), NaN where unknown. The label columns are object
    arrays of text, "" where unknown. If any position was given in degrees, `degrees` is (scans, 2)
    of latitude and longitude, and `origin` is the origin of their `xy`.
    """

    aps: tuple[str, ...]
    starts: Array
    ap: Array
    rssi_dbm: Array
    xy: Array
    time_s: Array
    building: Array
    floor: Array
    room: Array
    device: Array
    _: KW_ONLY
    degrees: Array | None = None
    origin: Origin | None = None
    bands: Mapping[str, int] = field(default_factory=dict)
    """2, 5 or 6 GHz, for the APs whose frequency is known."""

    def __len__(self) -> int:
        return len(self.xy)

    def __iter__(self) -> Iterator[Scan]:
        for index in range(len(self)):
            span = slice(self.starts[index], self.starts[index + 1])
            names = map(self.aps.__getitem__, self.ap[span].tolist())
            wifi = dict(zip(names, self.rssi_dbm[span].tolist(), strict=True))
            yield Scan(
                wifi,
                x=float(self.xy[index, 0]),
                y=float(self.xy[index, 1]),
                building=self.building[index],
                floor=self.floor[index],
                room=self.room[index],
                device=self.device[index],
                time_s=float(self.time_s[index]),
                latitude=np.nan if self.degrees is None else float(self.degrees[index, 0]),
                longitude=np.nan if self.degrees is None else float(self.degrees[index, 1]),
                bands={ap: self.bands[ap] for ap in wifi if ap in self.bands} if self.bands else {},
            )

    @classmethod
    def from_scans(cls, scans: Iterable[Scan]) -> "Survey":
        """Collect `scans`. Equivalent spellings of an AP or a label take the first one."""
        ap_index = NameIndex()
        ap = array("i")
        rssi_dbm = array("b")
        starts = array("q", [0])
        xy = array("d")
        time_s = array("d")
        degrees = array("d")
        labels = {name: LabelColumn() for name in LABEL_NAMES}
        bands: dict[str, int] = {}
        for scan in scans:
            ap.extend(map(ap_index.__getitem__, scan.wifi))
            rssi_dbm.extend(scan.wifi.values())
            starts.append(len(ap))
            bands |= scan.bands
            xy.extend((scan.x, scan.y))
            time_s.append(scan.time_s)
            degrees.extend((scan.latitude, scan.longitude))
            for name, column in labels.items():
                column.append(getattr(scan, name))
            check_size(scan_count=len(time_s), ap_count=len(ap_index.names), reading_count=len(ap))
        degree_pairs = np.frombuffer(degrees).reshape(-1, 2)
        return cls(
            aps=tuple(ap_index.names),
            starts=np.array(starts, np.intp),
            ap=np.frombuffer(ap, np.intc),
            rssi_dbm=np.frombuffer(rssi_dbm, np.int8),
            xy=np.frombuffer(xy).reshape(-1, 2),
            time_s=np.frombuffer(time_s),
            building=labels["building"].to_array(),
            floor=labels["floor"].to_array(),
            room=labels["room"].to_array(),
            device=labels["device"].to_array(),
            degrees=None if np.isnan(degree_pairs[:, 0]).all() else degree_pairs,
            bands=bands,
        )

    @classmethod
    def concatenate(cls, surveys: Sequence["Survey"]) -> "Survey":
        """Join `surveys`. Positions in degrees are projected from the first origin among them."""
        if len(surveys) == 1:
            return surveys[0]
        origin = next((survey.origin for survey in surveys if survey.origin), None)
        return cls.from_scans(chain(*surveys)).project_from(origin)

    def project_from(self, origin: Origin | None) -> "Survey":
        """Compute x and y from `origin` for the scans whose position is in degrees.

        `origin` defaults to the survey's own, or else to the first such position, rounded.
        """
        if self.degrees is None:
            return self
        known_mask = ~np.isnan(self.degrees[:, 0])
        if not known_mask.any():
            return self
        latitude, longitude = self.degrees[known_mask.argmax()].tolist()
        origin = origin or self.origin or Origin.from_rounded_position(latitude, longitude)
        xy = np.column_stack(origin.to_metres(*self.degrees.T)).round(3)
        return replace(self, xy=np.where(known_mask[:, None], xy, self.xy), origin=origin)

    def take(self, selection: Array) -> "Survey":
        """Return the scans that `selection`, a mask or an index array, selects."""
        rows = np.arange(len(self))[selection]
        readings, counts = index_ragged_rows(self.starts, rows)
        return replace(
            self,
            starts=np.concatenate([[0], np.cumsum(counts)]),
            ap=self.ap[readings],
            rssi_dbm=self.rssi_dbm[readings],
            xy=self.xy[rows],
            time_s=self.time_s[rows],
            building=self.building[rows],
            floor=self.floor[rows],
            room=self.room[rows],
            device=self.device[rows],
            degrees=None if self.degrees is None else self.degrees[rows],
        )

    def without_labels(self) -> "Survey":
        """Return these scans as unlabelled scans."""
        blank = np.full(len(self), "", object)
        return replace(
            self, xy=self.xy * np.nan, building=blank, floor=blank, room=blank, degrees=None
        )

    def to_2_4_ghz(self, other_band_aps: Collection[str] = ()) -> "Survey":
        """Keep the readings that a 2.4 GHz radio detects.

        `other_band_aps` are further APs known to be on another band.
        """
        other_band_mask = np.array(
            [self.bands.get(ap, 2) > 2 or ap in other_band_aps for ap in self.aps], bool
        )
        return self.with_readings(~other_band_mask[self.ap])

    def with_readings(self, reading_mask: Array) -> "Survey":
        """Keep all scans, with only the readings in the (readings,) `reading_mask`."""
        if reading_mask.all():
            return self
        starts = self.starts - np.searchsorted(np.flatnonzero(~reading_mask), self.starts)
        return replace(
            self, starts=starts, ap=self.ap[reading_mask], rssi_dbm=self.rssi_dbm[reading_mask]
        )

    def without_repeated_readings(self) -> "Survey":
        """Keep the strongest reading of each AP in each scan."""
        order = np.lexsort((-self.rssi_dbm, self.ap, self.reading_scan_index))
        is_same_scan = np.diff(self.reading_scan_index) == 0  # `order` keeps scans in position
        is_same_ap = np.diff(self.ap[order]) == 0
        reading_mask = np.ones(len(order), bool)
        reading_mask[order[1:][is_same_scan & is_same_ap]] = False
        return self.with_readings(reading_mask)

    @cached_property
    def reading_scan_index(self) -> Array:
        """(readings,): the index of each reading's scan."""
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.starts))

    @cached_property
    def has_coordinates(self) -> Array:
        """The mask of scans that have coordinates."""
        return np.asarray(~np.isnan(self.xy[:, 0]))

    @cached_property
    def is_labelled(self) -> Array:
        """The mask of scans that have a reading, and coordinates or a room."""
        return np.asarray((self.has_coordinates | (self.room != "")) & (np.diff(self.starts) > 0))

    @cached_property
    def point_hashes(self) -> Array:
        """A hash of each scan's reference point, the same on every device.

        A point is a half-metre square of a floor, or a room where there are no coordinates.
        """
        xs, ys = np.round(np.nan_to_num(self.xy) * _POINTS_PER_METRE).astype(np.int64).T
        rooms = np.where(self.has_coordinates, "", self.room)
        keys = zip(self.building, self.floor, rooms, xs, ys, strict=True)
        texts = (
            f"{building}\0{floor}\0{room}\0{x}\0{y}".lower().encode()
            for building, floor, room, x, y in keys
        )
        return mix_hashes(np.fromiter(map(zlib.crc32, texts), np.uint32, len(self)))


class NameIndex(dict[str, int]):
    """Assigns an index to each name in order of appearance. Names with equal `fold` share one."""

    def __init__(self, fold: Callable[[str], str] = str.lower) -> None:
        self.names: list[str] = []
        self._fold = fold
        self._indexes_by_folded_name: dict[str, int] = {}

    def __missing__(self, name: str) -> int:
        index = self._indexes_by_folded_name.setdefault(self._fold(name), len(self.names))
        if index == len(self.names):
            self.names.append(name)
        self[name] = index
        return index


def fold_label(label: str) -> str:
    """Return a key that ignores case, character width, spacing, quote style and a final period."""
    folded = " ".join(label.translate(_LABEL_FOLDING).lower().split())
    return folded.removesuffix(".") or folded


class LabelColumn:
    """Accumulates one label for each scan, in 4 bytes. Equivalent spellings take the first one."""

    def __init__(self) -> None:
        self._name_index = NameIndex(fold_label)
        self._indexes = array("i")

    def append(self, label: str) -> None:
        self._indexes.append(self._name_index[label])

    def extend(self, labels: Iterable[str]) -> None:
        self._indexes.extend(map(self._name_index.__getitem__, labels))

    def to_array(self) -> Array:
        return np.array(self._name_index.names, object).take(np.array(self._indexes))


def check_size(*, scan_count: int = 0, ap_count: int = 0, reading_count: int = 0) -> None:
    """Raise FedlocError if a count exceeds the limit for one survey."""
    for count, limit, unit in (
        (scan_count, MAX_SCANS, "scans"),
        (ap_count, MAX_APS, "APs"),
        (reading_count, MAX_READINGS, "readings"),
    ):
        if count > limit:
            raise FedlocError(
                f"A survey may hold {limit:,} {unit}, and this one has at least {count:,}. "
                "Split the site."
            )


def mix_hashes(values: Array) -> Array:
    """Mix 32-bit integers, so that any few bits of the result are an even sample."""
    mixed = values.astype(np.uint32) * np.uint32(_HASH_MULTIPLIER)
    return np.asarray(mixed ^ (mixed >> np.uint32(15)))
