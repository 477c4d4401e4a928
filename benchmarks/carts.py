"""The tracked room of simulated carts on the demo's site, with the demo's final model."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from common import COMMAND_TIMEOUT_S, SEEDS, WORK_DIRECTORY, print_table, run_parts

# isort: split
from fedloc.model.room_index import RoomIndex
from fedloc.surveys.survey import Survey
from fedloc_coordinator.demo.synthetic import SyntheticSite
from fedloc_edge import Localizer, Tracker
from support import run_cli

SCAN_INTERVAL_S = 2.0
STAY_SCAN_COUNT = 90
LEG_SCAN_COUNT = 12
SETTLING_SCAN_COUNT = 5


def load_demo_localizer(seed):
    directory = WORK_DIRECTORY / f"demo-{seed}"
    if not directory.exists():
        run_cli("coordinator", "demo", "--seed", seed, "-o", directory, timeout=COMMAND_TIMEOUT_S)
    return Localizer.load(directory / "coordinator/model.tflite")


def generate_moving_path(site, rng, floor):
    return site.generate_walk(rng, 300, None, [floor]).xy


def generate_parking_path(site, rng, floor):
    """Four stays of three minutes, each followed by a move of 24 m."""
    xy = site.generate_walk(rng, 4 * LEG_SCAN_COUNT, None, [floor]).xy
    is_stay = np.arange(len(xy)) % LEG_SCAN_COUNT == 0
    return np.repeat(xy, np.where(is_stay, STAY_SCAN_COUNT, 1), axis=0)


def generate_stationary_path(site, rng, floor):
    return np.repeat(site.generate_walk(rng, 2, None, [floor]).xy[:1], 900, axis=0)


def measure_distance_to_room_m(site, fix):
    """The demo's rooms are axis-aligned rectangles."""
    (corners,) = (
        np.array(room.polygon)
        for floor in site.floors
        if floor.matches_floor(str(fix.building), str(fix.floor))
        for room in floor.rooms
        if room.name == fix.room
    )
    position = np.array([fix.x, fix.y])
    return np.hypot(*(position - position.clip(corners.min(axis=0), corners.max(axis=0))))


def track_cart(localizer, scans: Survey):
    """Return the fraction in the right room, outside the named one, the count beyond the radius
    of it, and the room changes an hour."""
    site = localizer.metadata.site
    rooms = RoomIndex(site)
    tracker = Tracker(localizer)
    fixes = [tracker.update(scan.wifi, scan.time_s) for scan in scans]
    true_rooms = [rooms.find_room(scan.building, scan.floor, scan.x, scan.y) for scan in scans]
    named_fixes = [fix for fix in fixes if fix.room]
    distances_m = np.array([measure_distance_to_room_m(site, fix) for fix in named_fixes])
    change_count = sum(a.room != b.room for a, b in pairwise(named_fixes[SETTLING_SCAN_COUNT:]))
    return (
        np.mean([fix.room == room for fix, room in zip(fixes, true_rooms, strict=True)]),
        np.mean(distances_m > 0.002),
        np.sum(distances_m > np.array([fix.radius_m for fix in named_fixes]) + 0.002),
        change_count * 3600 / (SCAN_INTERVAL_S * len(fixes)),
    )


def report_rooms():
    rows = []
    for title, generate_path in (
        ("Moves at 1 m/s", generate_moving_path),
        ("Parks, moves and parks", generate_parking_path),
        ("Stationary", generate_stationary_path),
    ):
        results = []
        for seed in SEEDS:
            localizer = load_demo_localizer(seed)
            site = SyntheticSite(seed=seed)
            rng = np.random.default_rng([seed, 1])
            for floor in site.floors * 3:
                scans = site.generate_path_scans(rng, generate_path(site, rng, floor), *floor)
                scans = replace(scans, time_s=SCAN_INTERVAL_S * np.arange(len(scans)))
                results.append(track_cart(localizer, scans))
        right, outside, beyond, changes = np.transpose(results)
        rates = (f"{right.mean():.1%}", f"{outside.mean():.1%}")
        rows.append((title, *rates, int(beyond.sum()), f"{changes.mean():.1f}"))
    print_table(
        ["Cart", "Right room", "Outside the named room", "Beyond the radius", "Changes an hour"],
        rows,
    )


if __name__ == "__main__":
    run_parts(rooms=report_rooms)
