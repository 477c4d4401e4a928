"""Faulty devices, random process kills, and a fleet of 1,000 devices."""

import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common import (
    METRES_PER_FOOT,
    SEEDS,
    UPLINK_BITS,
    get_site_paths,
    load_survey,
    map_parallel,
    print_table,
    run_parts,
    sample_point_mask,
    save_survey,
    train_model,
)

# isort: split
from chaos import run_with_kills
from fake_fleet import run_fake_fleet
from faults import MISLABELLINGS, TAMPERINGS, build_tampering_transport, mislabel_survey
from fedloc_coordinator.config import load_config
from fedloc_coordinator.guards import build_default_guards
from fedloc_coordinator.rounds.pipeline import Policy
from fedloc_coordinator.simulation.simulation import Simulation
from fedloc_coordinator.simulation.splits import split_survey
from fedloc_export.model_file import read_model
from support import Processes, measure_error_m

TRAIN_PATH, TEST_PATH = get_site_paths("UJIIndoorLoc")
# Two pairs drawn at random, and the two phones with the most scans.
FAULTY_PAIRS = (("3", "8"), ("14", "22"), ("13", "14"))
ABLATION_HEADINGS = ["Defence", "Fault", "With it", "Without it"]


@dataclass(frozen=True)
class FaultCase:
    faulty_devices: tuple[str, ...]
    fault: str
    disabled_guard: str = ""


def train_seed_model():
    """Return the path of a model of 20% of the reference points, its survey, and the rest."""
    survey = load_survey(TRAIN_PATH)
    seed_mask = sample_point_mask(survey, 0.2, 0)
    seed_survey = survey.take(seed_mask)
    return (
        train_model(save_survey("seed-0-None", seed_survey)),
        seed_survey,
        survey.take(~seed_mask),
    )


def create_simulation(
    model_path, tampering_devices, fault, disabled_guard, seed=0, server_survey=None
):
    """Return a simulation without the guard class named `disabled_guard`.

    The messages of `tampering_devices` are altered according to `fault`.
    """
    config = load_config(None, uplink_bits=UPLINK_BITS)
    guard_classes = [type(guard) for guard in build_default_guards(config.federation)]
    guards = [guard for guard in guard_classes if guard.__name__ != disabled_guard]
    transport = build_tampering_transport(
        tampering_devices, fault, lambda: simulation.rounds.model.metadata
    )
    policy = Policy(guards=guards, server_survey=server_survey)
    simulation = Simulation(
        read_model(model_path), {}, config, seed=seed, policy=policy, transport=transport
    )
    return simulation


def simulate_fault(case: FaultCase):
    """Return the error in metres after 40 rounds of `case`."""
    model_path, seed_survey, remainder = train_seed_model()
    tampering_devices = case.faulty_devices if case.fault in TAMPERINGS else ()
    simulation: Simulation = create_simulation(
        model_path, tampering_devices, case.fault, case.disabled_guard, server_survey=seed_survey
    )
    for name, survey in split_survey(remainder, "device").items():
        is_faulty = name in case.faulty_devices
        if is_faulty and case.fault == "absent":
            continue
        if is_faulty and case.fault in MISLABELLINGS:
            survey = mislabel_survey(survey, remainder, case.fault)
        simulation.set_device_surveys(name, survey)
    return measure_error_m(simulation.run(40), load_survey(TEST_PATH))


def report_faulty_devices():
    _, _, remainder = train_seed_model()
    surveys = split_survey(remainder, "device")
    faults = (*TAMPERINGS, *MISLABELLINGS)

    def build_row(faulty_devices):
        cases = [FaultCase(faulty_devices, fault) for fault in ("absent", *faults)]
        baseline_m, *errors_m = map_parallel(simulate_fault, cases, use_processes=True)
        faulty_scan_count = sum(len(surveys[name]) for name in faulty_devices)
        fraction = faulty_scan_count / sum(map(len, surveys.values()))
        return (
            f"{' and '.join(faulty_devices)} ({fraction:.0%} of the scans)",
            f"{baseline_m:.2f} m",
            *(f"{error_m / baseline_m - 1:+.1%}" for error_m in errors_m),
        )

    print_table(["Bad phones", "The other 14 alone", *faults], map(build_row, FAULTY_PAIRS))


def report_ablation():
    """Disable one guard at a time, under the fault that it defends against."""
    train_seed_model()  # Fills the cache, whose locks do not span worker processes.

    def build_row(guard_name, fault):
        cases = [FaultCase(FAULTY_PAIRS[1], fault, disabled) for disabled in ("", guard_name)]
        errors_m = map_parallel(simulate_fault, cases, use_processes=True)
        return guard_name, fault, *(f"{error_m:.2f} m" for error_m in errors_m)

    print_table(
        ABLATION_HEADINGS,
        [build_row("PlausibilityGuard", "scaled"), build_row("AgreementGuard", "flipped")],
    )


def report_small_fleet_ablation():
    """Disable each of the two defences that remain with too few devices for `AgreementGuard`."""
    train_path, test_path = get_site_paths("SOD CETC331")
    survey = load_survey(train_path)

    def create_flipping_fleet(seed, is_defended):
        disabled_guard = "" if is_defended else "RegressionGuard"
        simulation: Simulation = create_simulation(
            train_model(train_path, seed), ("bad",), "flipped", disabled_guard, seed
        )
        simulation.set_device_surveys("bad", survey, confirmed=not is_defended)
        simulation.set_device_surveys("good", survey.take(np.arange(0, len(survey), 4)))
        return simulation

    def create_fleet_in_feet(seed, is_defended):
        simulation: Simulation = create_simulation(
            train_model(train_path, seed), (), "flipped", "", seed
        )
        survey_in_feet = replace(survey, xy=survey.xy / METRES_PER_FOOT)
        simulation.set_device_surveys("bad", survey_in_feet, confirmed=not is_defended)
        return simulation

    def build_row(defence, fault, create_fleet):
        row = [defence, fault]
        for is_defended in (True, False):
            models = (create_fleet(seed, is_defended).run(30) for seed in SEEDS)
            errors_m = [measure_error_m(model, load_survey(test_path)) for model in models]
            row.append(f"{np.mean(errors_m):.2f} m")
        return row

    rows = [
        build_row("RegressionGuard", "one of two devices flips its signs", create_flipping_fleet),
        build_row("The label check", "the only device surveys in feet", create_fleet_in_feet),
    ]
    print_table(ABLATION_HEADINGS, rows)


def report_kills():
    model_path, _, remainder = train_seed_model()
    survey_paths = [
        save_survey(name, survey) for name, survey in split_survey(remainder, "device", 5).items()
    ]
    with tempfile.TemporaryDirectory() as directory, Processes(Path(directory)) as processes:
        final_model, history, kill_counts = run_with_kills(
            processes, Path(directory), model_path, survey_paths, kills=100, rounds=120
        )
    test = load_survey(TEST_PATH)
    print(
        f"\nKills: {kill_counts}. All {len(history)} rounds closed; "
        f"{measure_error_m(read_model(model_path), test):.2f} m became "
        f"{measure_error_m(final_model, test):.2f} m."
    )


def report_large_fleet():
    model_path, _, remainder = train_seed_model()

    def build_row(invited_count):
        with tempfile.TemporaryDirectory() as directory, Processes(Path(directory)) as processes:
            started_s = time.monotonic()
            round_s, peak_mb = run_fake_fleet(processes, model_path, remainder, 1000, invited_count)
        total_s = time.monotonic() - started_s
        return f"{invited_count:,}", f"{round_s:.2f} s", f"{peak_mb:.0f} MB", f"{total_s:.0f} s"

    headings = [
        "Chosen of 1,000",
        "From announcement to candidate",
        "Coordinator's peak memory",
        "Whole run",
    ]
    print_table(headings, map(build_row, (100, 300, 1000)))


if __name__ == "__main__":
    run_parts(
        bad_devices=report_faulty_devices,
        ablation=report_ablation,
        small_fleet_ablation=report_small_fleet_ablation,
        kills=report_kills,
        thousand=report_large_fleet,
    )
