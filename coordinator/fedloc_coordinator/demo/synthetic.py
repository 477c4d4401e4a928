"""A synthetic site: log-distance path loss, walls, floors, shadowing and two frequency bands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, product

import numpy as np

from fedloc.arrays import Array
from fedloc.surveys.site import Floor, RoomOutline, Site
from fedloc.surveys.survey import Survey

_ROOM_WIDTH_M = 8.0
_FLOOR_HEIGHT_M = 3.5
_BUILDING_GAP_M = 25.0

# Each loss is indexed by band: 0 is 2.4 GHz, and 1 is 5 GHz.
_BAND_LOSS_DB = np.array([0, 6], np.float32)
_WALL_LOSS_DB = np.array([3, 5], np.float32)
_FLOOR_LOSS_DB = np.array([13, 18], np.float32)
_PATH_LOSS_DB_PER_DECADE = 22
_WALLS_BETWEEN_BUILDINGS = 3
_SHADOWING_STD_DB = 4
_SHADOWING_WAVE_COUNT = 8
_NOISE_STD_DB = 3
_DROPOUT_PROBABILITY = 0.08

_WALK_SCAN_INTERVAL_S = 2.0
_WALK_SPEED_M_PER_S = 1.0
_FLOOR_CHANGE_PAUSE_S = 120


@dataclass(frozen=True)
class Radio:
    """The receiver of one kind of device."""

    name: str = "synthetic"
    offset_db: float = 0.0
    sensitivity_dbm: float = -90.0
    dual_band: bool = True


@dataclass(frozen=True)
class _FloorScans:
    """The scans of one floor. `ap` and `rssi_dbm` have an entry for each reading, as in Survey."""

    reading_counts: Array
    ap: Array
    rssi_dbm: Array
    xy: Array
    building: Array
    floor: Array


class SyntheticSite:
    """A row of buildings, each floor of which is a grid of `rooms` (columns, rows).

    Each AP has a transmitter in each band. Each transmitter has one to three BSSIDs, which are
    detected together. `floors` lists the (building, floor) pairs, and `aps` the BSSIDs.
    """

    def __init__(
        self,
        buildings: int = 2,
        floors: int = 3,
        rooms: tuple[int, int] = (6, 3),
        aps_per_floor: int = 6,
        seed: int = 0,
    ) -> None:
        rng = np.random.default_rng(seed)
        self.floors = list(product(range(buildings), range(floors)))
        self._room_grid = rooms
        self._size_m = np.array(rooms) * _ROOM_WIDTH_M
        ap_buildings, ap_floors = np.repeat(self.floors, aps_per_floor, axis=0).T
        ap_count = len(ap_buildings)
        ap_xy = rng.random((ap_count, 2)) * self._size_m + self._get_origins(ap_buildings)

        # These arrays have one entry for each transmitter.
        transmitter_count = 2 * ap_count
        self._building = np.repeat(ap_buildings, 2)
        self._floor = np.repeat(ap_floors, 2)
        self._xy = np.repeat(ap_xy, 2, axis=0)
        self._band = np.tile([0, 1], ap_count)
        self._power_dbm = rng.normal(-34, 2, transmitter_count) - _BAND_LOSS_DB[self._band]
        self._wave_vectors = rng.normal(0, 0.2, (transmitter_count, _SHADOWING_WAVE_COUNT, 3))
        self._wave_phases = rng.uniform(0, 2 * np.pi, (transmitter_count, _SHADOWING_WAVE_COUNT))
        bssid_counts = rng.choice([1, 2, 3], transmitter_count, p=[0.7, 0.2, 0.1])

        self.aps = tuple(
            f"02:00:{transmitter >> 8:02x}:{transmitter & 255:02x}:00:{bssid_index:02x}"
            for transmitter in range(transmitter_count)
            for bssid_index in range(bssid_counts[transmitter])
        )
        self._bssid_transmitters = np.repeat(np.arange(transmitter_count), bssid_counts)
        bands_ghz = np.where(self._band[self._bssid_transmitters] == 0, 2, 5)
        self._bands = dict(zip(self.aps, bands_ghz.tolist(), strict=True))

    def build_site(self) -> Site:
        floors = tuple(self._build_floor(building, floor) for building, floor in self.floors)
        return Site("synthetic", "Synthetic site", floors=floors)

    def generate_survey(
        self,
        rng: np.random.Generator,
        points_per_floor: int,
        scans_per_point: int = 1,
        radio: Radio | None = None,
        levels: list[tuple[int, int]] | None = None,
        part: tuple[float, float] = (0.0, 1.0),
    ) -> Survey:
        """Survey random reference points on each (building, floor) in `levels`, by default all.

        `part` is the range of x, as fractions of a building's length.
        """
        radio = radio or Radio()
        floor_scans = []
        for building, floor in levels or self.floors:
            fractions = rng.uniform((part[0], 0), (part[1], 1), (points_per_floor, 2))
            xy = self._to_site_coordinates(fractions, building).round(1)
            floor_scans.append(self._sample_scans(rng, xy, scans_per_point, building, floor, radio))
        return self._build_survey(floor_scans, radio)

    def generate_path_scans(
        self, rng: np.random.Generator, xy: Array, building: int, floor: int
    ) -> Survey:
        """Return one scan, without a time, at each point of `xy` (points, 2) on that floor."""
        radio = Radio()
        return self._build_survey([self._sample_scans(rng, xy, 1, building, floor, radio)], radio)

    def generate_walk(
        self,
        rng: np.random.Generator,
        scans_per_floor: int,
        radio: Radio | None = None,
        levels: list[tuple[int, int]] | None = None,
        start_s: float = 0.0,
    ) -> Survey:
        """Return the timed scans of a cart that moves between random waypoints on each floor."""
        radio = radio or Radio()
        step_m = _WALK_SPEED_M_PER_S * _WALK_SCAN_INTERVAL_S
        scan_distances_m = step_m * np.arange(scans_per_floor)
        floor_scans = []
        for building, floor in levels or self.floors:
            waypoints = self._to_site_coordinates(rng.random((scans_per_floor, 2)), building)
            leg_lengths_m = np.hypot(*np.diff(waypoints, axis=0).T)
            waypoint_distances_m = np.concatenate([[0], np.cumsum(leg_lengths_m)])
            x = np.interp(scan_distances_m, waypoint_distances_m, waypoints[:, 0])
            y = np.interp(scan_distances_m, waypoint_distances_m, waypoints[:, 1])
            xy = np.column_stack([x, y]).round(1)
            floor_scans.append(self._sample_scans(rng, xy, 1, building, floor, radio))
        scan_indexes = np.arange(len(floor_scans) * scans_per_floor)
        pauses_s = _FLOOR_CHANGE_PAUSE_S * (scan_indexes // scans_per_floor)
        time_s = start_s + _WALK_SCAN_INTERVAL_S * scan_indexes + pauses_s
        return replace(self._build_survey(floor_scans, radio), time_s=time_s)

    def find_aps_near(
        self, building: int, floor: int, x: float, y: float, max_distance_m: float = np.inf
    ) -> list[str]:
        """Return the BSSIDs on that floor within `max_distance_m` of (`x`, `y`), nearest first."""
        transmitters = self._bssid_transmitters
        distances_m = np.hypot(*(self._xy[transmitters] - (x, y)).T)
        near_mask = (
            (self._building[transmitters] == building)
            & (self._floor[transmitters] == floor)
            & (distances_m <= max_distance_m)
        )
        order = np.argsort(distances_m, kind="stable")
        return [self.aps[index] for index in order if near_mask[index]]

    def replace_aps(self, survey: Survey, fraction: float) -> Survey:
        """Return `survey` with new BSSIDs for `fraction` of the APs, chosen in a fixed order."""
        ap_indexes = self._bssid_transmitters // 2
        ap_count = ap_indexes.max() + 1
        ranks = np.random.default_rng(0).permutation(ap_count)
        replaced_mask = ranks[ap_indexes] < fraction * ap_count
        new_bssids = {bssid: f"02:01{bssid[5:]}" for bssid in compress(self.aps, replaced_mask)}
        return replace(
            survey,
            aps=tuple(new_bssids.get(bssid, bssid) for bssid in survey.aps),
            bands={new_bssids.get(bssid, bssid): band for bssid, band in survey.bands.items()},
        )

    def _get_origins(self, buildings: Array) -> Array:
        """Return the lower left corner of each of `buildings`, with shape (buildings, 2)."""
        x = buildings * (self._size_m[0] + _BUILDING_GAP_M)
        return np.column_stack([x, np.zeros_like(x)])

    def _to_site_coordinates(self, fractions: Array, building: int) -> Array:
        """Convert `fractions` (points, 2) of the size of `building` to metres."""
        return np.asarray(fractions * self._size_m + self._get_origins(np.array([building])))

    def _build_floor(self, building: int, floor: int) -> Floor:
        left_m = float(self._get_origins(np.array([building]))[0, 0])
        building_name = _format_building_name(building)
        column_count, row_count = self._room_grid
        rooms = []
        for number, (row, column) in enumerate(product(range(row_count), range(column_count)), 1):
            polygon = tuple(
                (left_m + _ROOM_WIDTH_M * (column + dx), _ROOM_WIDTH_M * (row + dy))
                for dx, dy in ((0, 0), (1, 0), (1, 1), (0, 1))
            )
            rooms.append(RoomOutline(f"{building_name}{floor}.{number:02}", polygon))
        return Floor(str(floor), building_name, rooms=tuple(rooms))

    def _build_survey(self, floor_scans: Sequence[_FloorScans], radio: Radio) -> Survey:
        reading_counts = np.concatenate([scans.reading_counts for scans in floor_scans])
        scan_count = len(reading_counts)
        return Survey(
            aps=self.aps,
            starts=np.concatenate([[0], np.cumsum(reading_counts)]),
            ap=np.concatenate([scans.ap for scans in floor_scans]),
            rssi_dbm=np.concatenate([scans.rssi_dbm for scans in floor_scans]),
            xy=np.concatenate([scans.xy for scans in floor_scans]),
            time_s=np.full(scan_count, np.nan),
            building=np.concatenate([scans.building for scans in floor_scans]),
            floor=np.concatenate([scans.floor for scans in floor_scans]),
            room=np.full(scan_count, "", object),
            device=np.full(scan_count, radio.name, object),
            bands=self._bands,
        )

    def _compute_mean_rssi_dbm(
        self, xy: Array, building: int, floor: int, transmitters: Array
    ) -> Array:
        """Return the RSSI without noise at `xy` (points, 2), with shape (points, transmitters)."""
        bands = self._band[transmitters]
        floor_counts = np.abs(self._floor[transmitters] - floor)
        offsets_m = xy[:, None] - self._xy[transmitters]
        heights_m = floor_counts * _FLOOR_HEIGHT_M
        distances_m = np.sqrt((offsets_m**2).sum(axis=2) + heights_m**2 + 1)
        wall_counts = np.abs(offsets_m).sum(axis=2) // _ROOM_WIDTH_M
        wall_counts[:, self._building[transmitters] != building] += _WALLS_BETWEEN_BUILDINGS
        # Shadowing is a sum of plane waves. A height of 10 m for each floor decorrelates floors.
        positions = np.column_stack([xy, np.full(len(xy), 10.0 * floor)])
        angles = (self._wave_vectors[transmitters] @ positions.T).transpose(2, 0, 1)
        angles = angles + self._wave_phases[transmitters]
        amplitude_db = _SHADOWING_STD_DB * np.sqrt(2 / _SHADOWING_WAVE_COUNT)
        shadowing_db = amplitude_db * np.cos(angles.astype(np.float32)).sum(axis=2)
        return np.asarray(
            self._power_dbm[transmitters]
            - _PATH_LOSS_DB_PER_DECADE * np.log10(distances_m)
            - wall_counts * _WALL_LOSS_DB[bands]
            - floor_counts * _FLOOR_LOSS_DB[bands]
            + shadowing_db
        )

    def _sample_scans(
        self,
        rng: np.random.Generator,
        xy: Array,
        scans_per_point: int,
        building: int,
        floor: int,
        radio: Radio,
    ) -> _FloorScans:
        # Transmitters more than one building or three floors away are never detected.
        transmitters = np.flatnonzero(
            (np.abs(self._building - building) <= 1) & (np.abs(self._floor - floor) <= 3)
        )
        mean_dbm = self._compute_mean_rssi_dbm(xy, building, floor, transmitters)
        rssi_dbm = np.repeat(mean_dbm + radio.offset_db, scans_per_point, axis=0)
        rssi_dbm += rng.normal(0, _NOISE_STD_DB, rssi_dbm.shape)
        detected_mask = (
            (rssi_dbm > radio.sensitivity_dbm)
            & (rng.random(rssi_dbm.shape) > _DROPOUT_PROBABILITY)
            & (radio.dual_band | (self._band[transmitters] == 0))
        )
        bssid_indexes = np.flatnonzero(np.isin(self._bssid_transmitters, transmitters))
        bssid_columns = np.searchsorted(transmitters, self._bssid_transmitters[bssid_indexes])
        scan_indexes, detected_bssids = np.nonzero(detected_mask[:, bssid_columns])
        readings_dbm = rssi_dbm[scan_indexes, bssid_columns[detected_bssids]].round()
        scan_count = len(rssi_dbm)
        return _FloorScans(
            reading_counts=np.bincount(scan_indexes, minlength=scan_count),
            ap=bssid_indexes[detected_bssids].astype(np.int32),
            rssi_dbm=np.clip(readings_dbm, -100, -15).astype(np.int8),
            xy=np.repeat(xy, scans_per_point, axis=0),
            building=np.full(scan_count, _format_building_name(building), object),
            floor=np.full(scan_count, str(floor), object),
        )


def _format_building_name(building: int) -> str:
    """Return "A" to "Z", then "AA" to "ZZ", and so on."""
    return chr(ord("A") + building % 26) * (1 + building // 26)
