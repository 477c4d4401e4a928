"""The tables that label the network's inputs and outputs: APs, buildings, floors, rooms and cells.

An entry is identified by its name or its grid coordinates, never by its index, so a trained model's
schema can grow.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, cast

import numpy as np

from fedloc.arrays import Array
from fedloc.errors import InvalidDataError
from fedloc.storage.serialization import Key, to_json
from fedloc.surveys.bssids import resolve_ap_names
from fedloc.surveys.scan import MAX_COORDINATE_M, UNDETECTED_DBM, get_radio_id, validate_name

# Table names are stored keys. They also name the network's input and its softmax heads.
AP_TABLE = "aps"
BUILDING_TABLE = "buildings"
FLOOR_TABLE = "floors"
ROOM_TABLE = "rooms"
CELL_TABLE = "places"

TABLE_FIELDS = {
    AP_TABLE: "aps",
    BUILDING_TABLE: "buildings",
    FLOOR_TABLE: "floors",
    ROOM_TABLE: "rooms",
    CELL_TABLE: "grid_cells",
}
"""The field of `Schema` that holds each table."""
MAX_TABLE_SIZES = {
    AP_TABLE: 20_000,
    BUILDING_TABLE: 250,
    FLOOR_TABLE: 250,
    ROOM_TABLE: 5_000,
    CELL_TABLE: 20_000,
}

ANCHOR_STEPS = 16
"""The resolution of a grid cell's anchor, in steps along each side."""
DEFAULT_CELL_M = 4.0
"""The cell size for a survey that is too small to estimate one from."""
MAX_CELL_M = 1000
_MIN_CELL_M = 0.1
MAX_ALIASES = 7
UNKNOWN_PEAK_DBM = -1
"""The `peak_dbm` of an AP whose peak RSSI a device withheld for privacy."""
_DEFAULT_PEAK_DBM = -60
_PEAK_STEP_DB = 10
_PEAK_ROUNDING_DB = 6
_BANDS_GHZ = (0, 2, 5, 6)


class Ap(NamedTuple):
    """One input of the network."""

    name: str
    peak_dbm: int
    """The approximate maximum RSSI in any survey."""
    aliases: tuple[str, ...] = ()
    """Other BSSIDs of the same radio. The input is the maximum RSSI over all names."""
    band: int = 0
    """2, 5 or 6 GHz, or 0 if unknown."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    @property
    def effective_peak_dbm(self) -> int:
        """`peak_dbm`, or a default if it is unknown."""
        return _DEFAULT_PEAK_DBM if self.peak_dbm == UNKNOWN_PEAK_DBM else self.peak_dbm


def quantize_peak_dbm(peak_dbm: int) -> int:
    """Round `peak_dbm` to 10 dB, so that a device that reports it discloses no exact reading."""
    rounded_dbm = (peak_dbm + _PEAK_ROUNDING_DB) // _PEAK_STEP_DB * _PEAK_STEP_DB
    return min(rounded_dbm, -_PEAK_STEP_DB)


class OutdatedAp(NamedTuple):
    """A surveyed AP that was replaced or moved.

    Its readings are invalid in any survey that a model up to `version` was trained on.
    """

    version: int
    names: tuple[str, ...]


class Room(NamedTuple):
    """One class of the room head. The room named "" covers all scans with no room label."""

    building: str
    floor: str
    name: str
    has_coordinates: bool
    """Whether its scans had coordinates. If not, fixes in it have none either."""


class GridCell(NamedTuple):
    """Cell (i, j) of the site's grid on one floor of one building.

    Its anchor is the centroid of its scans, at (u, v) / `ANCHOR_STEPS` within the cell.
    """

    building: str
    i: int
    j: int
    u: int
    v: int
    floor: str = ""


EntryKey = tuple[object, ...]


def get_entry_key(entry: Ap | Room | GridCell | str) -> EntryKey:
    """Return the case-insensitive identity of a table entry."""
    if isinstance(entry, Ap):
        return (entry.name.lower(),)
    if isinstance(entry, Room):
        return (
            entry.building.lower(),
            entry.floor.lower(),
            entry.name.lower(),
            entry.has_coordinates,
        )
    if isinstance(entry, GridCell):
        return (entry.building.lower(), entry.floor.lower(), entry.i, entry.j)
    return (entry.lower(),)


@dataclass(frozen=True)
class Schema:
    aps: Annotated[tuple[Ap, ...], Key("aps")] = ()
    buildings: Annotated[tuple[str, ...], Key("buildings")] = ()
    floors: Annotated[tuple[str, ...], Key("floors")] = ()
    rooms: Annotated[tuple[Room, ...], Key("rooms")] = ()
    grid_cells: Annotated[tuple[GridCell, ...], Key("places")] = ()
    cell_m: Annotated[float, Key("cell_m")] = 0.0
    """The side of a cell, or 0 until the site has coordinates. The grid starts at (0, 0)."""
    origin_m: Annotated[tuple[int, int], Key("origin_m")] = (0, 0)
    """The origin of the network's coordinates. It is near the site's centre, to suit float32."""
    extent_m: Annotated[float, Key("extent_m")] = 1.0
    """The unit of the paper's linear location head."""
    by_floor: Annotated[Literal[True], Key("by_floor")] = True
    """A constant of the stored format. See `fedloc.model.conversion`."""
    outdated: Annotated[tuple[OutdatedAp, ...], Key("outdated")] = ()

    def __post_init__(self) -> None:
        for table, max_size in MAX_TABLE_SIZES.items():
            size = len(self.get_table(table))
            if size > max_size:
                raise InvalidDataError(f"a site may have {max_size:,} {table}, not {size:,}")
        has_grid = self.cell_m != 0 or bool(self.grid_cells)
        if has_grid and not _MIN_CELL_M <= self.cell_m <= MAX_CELL_M:
            raise InvalidDataError(
                f"the cell size must be from {_MIN_CELL_M} to {MAX_CELL_M} m, not {self.cell_m}"
            )
        if self.extent_m <= 0:
            raise InvalidDataError(f"extent_m is {self.extent_m}, expected more than 0")
        max_origin_m = MAX_COORDINATE_M + MAX_CELL_M
        if max(map(abs, self.origin_m)) > max_origin_m:
            raise InvalidDataError(f"origin_m {self.origin_m} is beyond ±{max_origin_m:g} m")

    def get_table(self, table: str) -> tuple[Any, ...]:
        """Return the entries of `table`, which is a key of `TABLE_FIELDS`."""
        return cast(tuple[Any, ...], getattr(self, TABLE_FIELDS[table]))

    def validate_entries(self) -> None:
        """Raise InvalidDataError for an entry that no valid survey could have produced."""
        labels = [label for room in self.rooms for label in (room.building, room.floor, room.name)]
        labels += {label for cell in self.grid_cells for label in (cell.building, cell.floor)}
        for name in (*self._stored_names, *self.buildings, *self.floors, *labels):
            validate_name(str(name))
        for ap in self.aps:
            _validate_ap(ap)
        max_index = MAX_COORDINATE_M / (self.cell_m or 1) + 1
        for cell in self.grid_cells:
            if abs(cell.i) > max_index or abs(cell.j) > max_index:
                raise InvalidDataError(f"grid cell ({cell.i}, {cell.j}) is beyond ±{max_index:.0f}")
            if not (0 <= cell.u < ANCHOR_STEPS and 0 <= cell.v < ANCHOR_STEPS):
                raise InvalidDataError(
                    f"a grid cell's anchor is ({cell.u}, {cell.v}), "
                    f"expected 0 to {ANCHOR_STEPS - 1}"
                )

    def get_digest_fields(self) -> dict[str, Any]:
        """Return the values that a model's digest covers, by key.

        The keys, their order and the values of each entry are listed explicitly, so that a new
        field changes no stored digest.
        """
        fields: dict[str, Any] = {
            AP_TABLE: [(ap.name, ap.peak_dbm, ap.aliases, ap.band) for ap in self.aps],
            BUILDING_TABLE: self.buildings,
            FLOOR_TABLE: self.floors,
            ROOM_TABLE: [
                (room.building, room.floor, room.name, room.has_coordinates) for room in self.rooms
            ],
            CELL_TABLE: [
                (cell.building, cell.i, cell.j, cell.u, cell.v, cell.floor)
                for cell in self.grid_cells
            ],
            "cell_m": self.cell_m,
            "origin_m": self.origin_m,
            "extent_m": self.extent_m,
        }
        if self.outdated:
            fields["outdated"] = [(ap.version, ap.names) for ap in self.outdated]
        return fields

    @cached_property
    def digested_json(self) -> bytes:
        """`get_digest_fields` as JSON."""
        return to_json(self.get_digest_fields())

    @cached_property
    def _index_cache(self) -> dict[str, dict[EntryKey, int]]:
        return {}

    def get_index(self, table: str) -> dict[EntryKey, int]:
        """Return the index of each entry of `table`, by `get_entry_key`."""
        if table not in self._index_cache:
            self._index_cache[table] = {
                get_entry_key(entry): index for index, entry in enumerate(self.get_table(table))
            }
        return self._index_cache[table]

    @cached_property
    def _stored_names(self) -> tuple[str, ...]:
        return (*(ap.name for ap in self.aps), *(name for ap in self.aps for name in ap.aliases))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each input column: all primary AP names, then all aliases.

        A BSSID is plain here even if `aps`, which the digest covers, stores it with decoration.
        """
        return tuple(resolve_ap_names(self._stored_names))

    @cached_property
    def input_columns(self) -> dict[str, int]:
        """The index in `names`, by lower-case name."""
        return {name.lower(): column for column, name in enumerate(self.names)}

    @cached_property
    def _stored_columns(self) -> dict[str, int]:
        return {name.lower(): column for column, name in enumerate(self._stored_names)}

    def find_column(self, name: str) -> int:
        """Return the input column of `name`, spelled as in `names` or as in `aps`, or -1."""
        key = name.lower()
        return self.input_columns.get(key, self._stored_columns.get(key, -1))

    def with_stored_names(self, ap: Ap) -> Ap:
        """Return `ap` with its known names spelled as in `aps`, which a delta requires."""
        name, *aliases = self._respell_names(ap.names, self._stored_names)
        return ap._replace(name=name, aliases=tuple(aliases))

    def get_plain_names(self, ap: Ap) -> tuple[str, ...]:
        """Return the names of `ap` as `names` spells them."""
        return self._respell_names(ap.names, self.names)

    def _respell_names(self, names: Sequence[str], spellings: Sequence[str]) -> tuple[str, ...]:
        columns = map(self.find_column, names)
        return tuple(
            name if column < 0 else spellings[column]
            for name, column in zip(names, columns, strict=True)
        )

    @cached_property
    def column_ap_indexes(self) -> Array:
        """(columns,): the index in `aps` of each of `names`."""
        ap_indexes = np.arange(len(self.aps))
        alias_counts = [len(ap.aliases) for ap in self.aps]
        return np.concatenate([ap_indexes, np.repeat(ap_indexes, alias_counts)])

    @cached_property
    def effective_peaks_dbm(self) -> Array:
        """(APs,): each AP's `effective_peak_dbm`."""
        return np.array([ap.effective_peak_dbm for ap in self.aps], np.intp)

    @cached_property
    def radio_numbers(self) -> Array:
        """(APs,) float32: the number of each AP's radio, counted from 1."""
        numbers: dict[str, int] = {}
        radios = [numbers.setdefault(get_radio_id(ap.name), len(numbers) + 1) for ap in self.aps]
        return np.array(radios, np.float32)

    @cached_property
    def bands(self) -> Array:
        """(APs,): each AP's `band`."""
        return np.array([ap.band for ap in self.aps], np.intp)

    @cached_property
    def ap_columns(self) -> Array:
        """(APs, max names): each AP's indexes in `names`, padded by repetition."""
        width = 1 + max(len(ap.aliases) for ap in self.aps)
        padded_names = ((ap.names * width)[:width] for ap in self.aps)
        return np.array([[self.find_column(name) for name in names] for names in padded_names])

    def find_ap_index(self, ap: Ap) -> int | None:
        """Return the index of the first known AP that shares a name with `ap`, if any."""
        for name in ap.names:
            column = self.find_column(name)
            if column >= 0:
                return int(self.column_ap_indexes[column])
        return None

    def build_ap_mask(self, names: Iterable[str]) -> Array:
        """Return an (APs,) mask of the APs that have a name or an alias in `names`."""
        columns = [column for column in map(self.find_column, names) if column >= 0]
        return np.bincount(self.column_ap_indexes[columns], minlength=len(self.aps)) > 0

    def map_indexes_to(self, other: "Schema", table: str) -> Array:
        """Return the index in `other` of each entry of this schema's `table`, or -1."""
        if other.get_table(table) is self.get_table(table):
            return np.arange(len(self.get_index(table)))
        other_index = other.get_index(table)
        return np.array([other_index.get(key, -1) for key in self.get_index(table)], np.intp)

    @property
    def miss_penalty_m(self) -> float:
        """The cost of a wrong building, floor or room, which is added to the distance error."""
        return 2 * (self.cell_m or DEFAULT_CELL_M)

    @cached_property
    def anchors_m(self) -> Array:
        """(cells, 2) float32: each grid cell's anchor, relative to `origin_m`."""
        rows = [(cell.i, cell.j, cell.u, cell.v) for cell in self.grid_cells]
        cells = np.array(rows, np.float64).reshape(-1, 4)
        anchors_m = (cells[:, :2] + (cells[:, 2:] + 0.5) / ANCHOR_STEPS) * self.cell_m
        return np.asarray(anchors_m - self.origin_m, np.float32)

    @cached_property
    def cell_buildings(self) -> Array:
        """(cells,): each grid cell's index in `buildings`."""
        index = self.get_index(BUILDING_TABLE)
        return np.array([index[get_entry_key(cell.building)] for cell in self.grid_cells], np.intp)

    @cached_property
    def cell_floors(self) -> Array:
        """(cells,): each grid cell's index in `floors`, or -1 if its floor is not listed."""
        index = self.get_index(FLOOR_TABLE)
        return np.array(
            [index.get(get_entry_key(cell.floor), -1) for cell in self.grid_cells], np.intp
        )


def _validate_ap(ap: Ap) -> None:
    if not UNDETECTED_DBM < ap.peak_dbm < 0:
        raise InvalidDataError(
            f"AP {ap.name} has a peak of {ap.peak_dbm} dBm, expected {UNDETECTED_DBM + 1} to -1"
        )
    if len(ap.aliases) > MAX_ALIASES:
        raise InvalidDataError(f"AP {ap.name} has {len(ap.aliases)} aliases (max {MAX_ALIASES})")
    if ap.band not in _BANDS_GHZ:
        raise InvalidDataError(f"AP {ap.name} has band {ap.band}, expected one of {_BANDS_GHZ}")
