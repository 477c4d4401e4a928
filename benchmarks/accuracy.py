"""Central accuracy, the radius, "unknown", and the exports, through the installed commands."""

import os
import re
import sys
import tempfile

import numpy as np

from common import (
    BUDGET_OPTIONS,
    SEEDS,
    SITES,
    WORK_DIRECTORY,
    compute_mean,
    evaluate_model,
    format_scores,
    get_data_path,
    get_site_paths,
    load_survey,
    map_parallel,
    print_table,
    read_expected_scores,
    run_parts,
    run_simulation,
    sample_point_mask,
    save_survey,
    train_model,
)

# isort: split
from bare_phone import run_phone_model
from fedloc.model.inference import predict
from fedloc.model.metrics import compute_scores
from fedloc.surveys.survey import Survey
from fedloc_coordinator.evaluation.knn import get_ranking_key, predict_baselines
from fedloc_export.model_file import read_model
from support import SHARED, run_cli, run_json, split_by_time
from timing import measure_command


def score_tuned_knn(train, test):
    """Return the scores of the better of k = 3 and 13. Choosing on `test` favours k-NN."""
    baselines = predict_baselines(train, test).values()
    scores = [compute_scores(predictions, test) for predictions in baselines]
    return vars(min(scores, key=get_ranking_key))


def get_seeds(site_name):
    return range(5) if site_name == "UJIIndoorLoc" else SEEDS


def format_range(results, key):
    values = [result[key] for result in results]
    return f"{min(values):.1%} to {max(values):.1%}"


def report_sites():
    def build_row(site_name):
        train_path, test_path = get_site_paths(site_name)
        model_paths = map_parallel(lambda seed: train_model(train_path, seed), get_seeds(site_name))
        results = [evaluate_model(path, test_path) for path in model_paths]
        expected_scores = [read_expected_scores(path) for path in model_paths]
        return (
            site_name,
            format_scores(results),
            f"{min(result['floor_accuracy'] for result in results):.1%}",
            format_scores([score_tuned_knn(load_survey(train_path), load_survey(test_path))]),
            f"{compute_mean(expected_scores, 'mde_3d'):.2f} m",
            format_range(results, "within_radius_rate"),
            f"{max(result['unknown_rate'] for result in results):.2%}",
        )

    headings = [
        "Site",
        "fedloc",
        "Worst seed's floor",
        "k-NN",
        "`train` expects",
        "Inside the radius",
        "Unknown",
    ]
    print_table(headings, map(build_row, SITES))


def train_on_device(site_name, seed):
    """Return the scores of `edge-client train`, with its peak memory under "peak_mb".

    $PI_PYTHON may name the interpreter of an environment that has only the `edge` extra.
    """
    train_path, test_path = get_site_paths(site_name)
    client = [os.environ.get("PI_PYTHON", sys.executable), "-m", "fedloc_edge"]
    with tempfile.TemporaryDirectory() as directory:
        state_options = ["--state", directory]
        model_path = f"{directory}/m.tflite"
        measure_command([*client, "survey", "import", train_path, *state_options])
        training = measure_command(
            [*client, "train", *state_options, "--seed", seed, "-o", model_path]
        )
        return evaluate_model(model_path, test_path) | {"peak_mb": training.peak_mb}


def report_device_training():
    """Compare `edge-client train` with `coordinator train`."""

    def build_row(site_name):
        train_path, test_path = get_site_paths(site_name)
        seeds = get_seeds(site_name)
        device_results = map_parallel(lambda seed: train_on_device(site_name, seed), seeds)
        keras_results = [evaluate_model(train_model(train_path, seed), test_path) for seed in seeds]
        error_ratio = compute_mean(device_results, "mde_3d") / compute_mean(keras_results, "mde_3d")
        peak_mb = max(result["peak_mb"] for result in device_results)
        return (
            site_name,
            format_scores(device_results),
            f"{error_ratio - 1:+.1%}",
            f"{peak_mb:.0f} MB",
        )

    print_table(
        ["Site", "`edge-client train`", "Beside Keras", "Peak memory"], map(build_row, SITES)
    )


def report_tracking():
    def build_row(case):
        title, train_path, test_path = case
        model_paths = [train_model(train_path, seed) for seed in SEEDS]
        untracked = [evaluate_model(path, test_path) for path in model_paths]
        tracked = [evaluate_model(path, test_path, "--track") for path in model_paths]
        return (
            title,
            format_scores(untracked),
            format_scores(tracked),
            format_range(tracked, "within_radius_rate"),
        )

    mall_train_path, mall_test_path = get_site_paths("Mall")
    mall_test = load_survey(mall_test_path)
    subsampled_path = save_survey(
        "mall-every-third", mall_test.take(np.arange(0, len(mall_test), 3))
    )
    cases = [(name, *get_site_paths(name)) for name in SITES]
    cases.append(("Mall, every third scan", mall_train_path, subsampled_path))
    print_table(
        ["Site", "Each scan alone", "Tracked", "Inside the radius"], map_parallel(build_row, cases)
    )


def resample_site(train: Survey, test: Survey, variant):
    """Return the training survey and the test survey of the resampling `variant`."""
    if variant == "sparse":
        return train.take(sample_point_mask(train, 0.3, 0)), test
    if variant == "one scan a point":
        return train.take(np.unique(train.point_hashes, return_index=True)[1]), test
    if variant == "one floor":
        return tuple(
            survey.take((survey.building == train.building[0]) & (survey.floor == train.floor[0]))
            for survey in (train, test)
        )
    # Dense: two thirds of the test survey's reference points join the training survey.
    holdout_mask = sample_point_mask(test, 0.33, 0)
    return Survey.concatenate([train, test.take(~holdout_mask)]), test.take(holdout_mask)


def report_resampled_sites():
    def measure_case(case):
        site_name, variant = case
        train, test = resample_site(*map(load_survey, get_site_paths(site_name)), variant)
        model_path = train_model(save_survey(f"{site_name}-{variant}", train))
        scores = evaluate_model(model_path, save_survey(f"{site_name}-{variant}-test", test))
        knn_scores = score_tuned_knn(train, test)
        return f"{site_name}, {variant}", len(train), scores["mde_3d"], knn_scores["mde_3d"]

    cases = [
        (name, variant) for name in list(SITES)[:4] for variant in ("sparse", "one floor", "dense")
    ]
    cases.append(("UJIIndoorLoc", "one scan a point"))
    rows = []
    gains = []
    for title, scan_count, error_m, knn_error_m in map_parallel(measure_case, cases):
        gain = 1 - error_m / knn_error_m
        gains.append(gain)
        rows.append(
            (title, f"{scan_count:,}", f"{error_m:.2f} m", f"{knn_error_m:.2f} m", f"{gain:.0%}")
        )
    rows.append(("Mean", "", "", "", f"{np.mean(gains):.0%}"))
    print_table(["Survey", "Scans", "fedloc", "k-NN", "Better by"], rows)


def evaluate_over_seeds(train_path, test_path):
    return map_parallel(
        lambda seed: evaluate_model(train_model(train_path, seed), test_path), SEEDS
    )


def report_rooms():
    early, late = split_by_time(load_survey(get_data_path("find3/three-rooms.jsons")), 0.7)
    results = evaluate_over_seeds(save_survey("find3", early), save_survey("find3-late", late))
    room_accuracy = compute_mean(results, "room_accuracy")
    print(f"\nFIND3's dump: the right room in {room_accuracy:.1%} of later scans.")


def report_room_cases():
    def build_row(case_name):
        directory = SHARED / "cases" / case_name
        results = evaluate_over_seeds(directory / "survey.jsonl", directory / "test.jsonl")
        return case_name, format_range(results, "room_accuracy")

    case_names = ("hotspot-room-only", "unbalanced-rooms", "half-aps-gone")
    print_table(["Case", "Right room"], map(build_row, case_names))


def report_unknown_rates():
    """Report how many scans of a building or floor excluded from training are "unknown"."""
    train, test = map(load_survey, get_site_paths("UJIIndoorLoc"))

    def build_row(label):
        def measure_rate(value):
            train_path = save_survey(
                f"uji-no-{label}-{value}", train.take(getattr(train, label) != value)
            )
            test_path = save_survey(
                f"uji-only-{label}-{value}", test.take(getattr(test, label) == value)
            )
            # Two epochs suffice, because "unknown" does not depend on the weights.
            model_path = train_model(train_path, 0, "--epochs", 2)
            return evaluate_model(model_path, test_path)["unknown_rate"]

        rates = map_parallel(measure_rate, sorted(set(getattr(train, label))))
        return label, ", ".join(f"{rate:.0%}" for rate in rates), f"{np.mean(rates):.1%}"

    print_table(["Left out", "Unknown, for each", "Mean"], map(build_row, ("building", "floor")))


def build_export_row(title, model_path, test_path):
    """Compare the fixes of the Pi, the phone export and the board export of `model_path`."""
    test = load_survey(test_path)
    directory = WORK_DIRECTORY / f"export-{model_path.stem}"
    for target in ("phone", "board"):
        run_cli("coordinator", "export", model_path, "--target", target, "-o", directory / target)
    run_board = ("firmware-sim", "run", directory / "board", "--from")
    pi_fixes = run_json("edge-client", "locate", "--model", model_path, "--from", test_path)
    phone_fixes = list(run_phone_model(directory / "phone", [scan.wifi for scan in test]))
    board_fixes = run_json(*run_board, test_path)
    assert [fix["status"] for fix in phone_fixes] == [fix["status"] for fix in pi_fixes]
    ok_mask = np.array([fix["status"] == "ok" for fix in pi_fixes])
    ok_mask &= [fix["status"] == "ok" for fix in board_fixes]

    def get_xy(fixes):
        return np.array([(fix.get("x"), fix.get("y")) for fix in fixes], float)[ok_mask]

    def format_fix_scores(fixes):
        floors = np.array([str(fix["floor"]) for fix in fixes])
        error_m = np.hypot(*(get_xy(fixes) - test.xy[ok_mask]).T).mean()
        return f"{error_m:.2f} m, {(floors == test.floor)[ok_mask].mean():.1%}"

    expected_xy = predict(read_model(model_path), test).xy[ok_mask]
    difference_m = np.abs(get_xy(pi_fixes) - expected_xy).max()
    assert difference_m < 0.01, f"evaluate and locate differ by {difference_m} m"
    board_log = run_cli(*run_board, directory / "board/test_vectors.jsonl").stderr
    flash_size, arena_size = re.findall(r"[\d.]+ kB", board_log)[:2]
    phone_difference_mm = 1000 * np.hypot(*(get_xy(pi_fixes) - get_xy(phone_fixes)).T).max()
    return (
        title,
        format_fix_scores(pi_fixes),
        format_fix_scores(board_fixes),
        flash_size,
        arena_size,
        f"{phone_difference_mm:.1f} mm",
    )


def grow_model(site_name, label, excluded_value):
    """Return the path of a model to which federation added `excluded_value` of `label`."""
    train_path, test_path = get_site_paths(site_name)
    train = load_survey(train_path)
    seed_mask = sample_point_mask(train, 0.3, 0) & (getattr(train, label) != excluded_value)
    seed_path = save_survey(f"{site_name}-seed-without-{label}", train.take(seed_mask))
    options = ("--model", train_model(seed_path), "--rounds", 40, *BUDGET_OPTIONS)
    return run_simulation(f"{site_name}-grown", train_path, test_path, *options)["model"]


def report_exports():
    uji_train_path, uji_test_path = get_site_paths("UJIIndoorLoc")
    tampere_train_path, tampere_test_path = get_site_paths("Tampere")
    cases = [
        ("UJIIndoorLoc", train_model(uji_train_path), uji_test_path),
        (
            "UJIIndoorLoc, `--flash-kb 64`",
            train_model(uji_train_path, 0, "--flash-kb", 64),
            uji_test_path,
        ),
        ("Tampere", train_model(tampere_train_path), tampere_test_path),
        (
            "UJIIndoorLoc, after devices added a building",
            grow_model("UJIIndoorLoc", "building", "1"),
            uji_test_path,
        ),
        (
            "Tampere, after devices added a floor",
            grow_model("Tampere", "floor", "2"),
            tampere_test_path,
        ),
    ]
    headings = ["Model", "Float", "Board", "Flash", "Arena", "Phone differs by at most"]
    print_table(headings, map_parallel(lambda case: build_export_row(*case), cases))


if __name__ == "__main__":
    run_parts(
        sites=report_sites,
        on_a_device=report_device_training,
        tracking=report_tracking,
        resampled=report_resampled_sites,
        rooms=report_rooms,
        room_cases=report_room_cases,
        unknown=report_unknown_rates,
        exports=report_exports,
    )
