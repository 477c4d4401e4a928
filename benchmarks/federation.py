"""Federation on the public surveys through `coordinator simulate`, and the paper's Figs. 3-5."""

from dataclasses import replace
from functools import partial

import numpy as np

from common import (
    BUDGET_OPTIONS,
    RESULTS_DIRECTORY,
    SEEDS,
    UPLINK_BITS,
    WORK_DIRECTORY,
    compute_mean,
    ensure_file,
    evaluate_model,
    format_scores,
    get_data_path,
    get_site_paths,
    load_survey,
    map_parallel,
    print_table,
    run_parts,
    run_simulation,
    sample_point_mask,
    sample_points,
    save_survey,
    train_model,
)

# isort: split
from fedloc.surveys.survey import Survey
from fedloc_coordinator.evaluation.figures import create_figure, draw_lines, to_png
from fedloc_export.model_file import read_model

TRAIN_PATH, TEST_PATH = get_site_paths("UJIIndoorLoc")
LOSSLESS_CONFIG = """
[channel]
uplink_airtime_s = 1e4
downlink_airtime_s = 1e4
[federation]
broadcast_share = 2
"""
CLIENT_COUNTS = (1, 2, 5, 10)
SCANS_PER_CLIENT = 500
BUDGETS_BITS = (2000, 4000, 8000, 32_000, 128_000)


def build_options(model_path, round_count, seed, server_survey_path=None):
    options = ["--model", model_path, "--rounds", round_count, "--seed", seed, *BUDGET_OPTIONS]
    if server_survey_path:
        options += ["--survey", server_survey_path]
    return options


def simulate_phones(seed, with_survey=True, excluded_building=None):
    """Start from a model of 20% of the reference points. The phones hold the other scans."""
    survey = load_survey(TRAIN_PATH)
    name = f"{seed}-{excluded_building}"
    seed_mask = sample_point_mask(survey, 0.2, seed) & (survey.building != excluded_building)
    seed_path = save_survey(f"seed-{name}", survey.take(seed_mask))
    remainder_path = save_survey(f"rest-{name}", survey.take(~seed_mask))
    options = build_options(
        train_model(seed_path, seed), 60, seed, seed_path if with_survey else None
    )
    return run_simulation(f"phones-{name}-{with_survey}", remainder_path, TEST_PATH, *options)


def simulate_untrained(seed, uplink_bits):
    """Run 100 rounds from random weights. With `uplink_bits` of None, updates are lossless."""
    options = ["--split", "iid", "--rounds", 100, "--seed", seed]
    if uplink_bits is None:
        options += [
            "--config",
            ensure_file("lossless.toml", lambda path: path.write_text(LOSSLESS_CONFIG)),
        ]
    else:
        options += ["--uplink-bits", uplink_bits]
    return run_simulation(f"untrained-{seed}-{uplink_bits}", TRAIN_PATH, TEST_PATH, *options)


def simulate_renamed_aps(seed, fraction):
    aps = load_survey(TRAIN_PATH).aps
    renamed_mask = np.random.default_rng(seed).random(len(aps)) < fraction
    new_aps = tuple(
        f"new-{ap}" if is_renamed else ap for ap, is_renamed in zip(aps, renamed_mask, strict=True)
    )
    name = f"renamed-{seed}-{fraction}"
    train_path, test_path = (
        save_survey(f"{name}-{path.name}", replace(load_survey(path), aps=new_aps))
        for path in (TRAIN_PATH, TEST_PATH)
    )
    return run_simulation(
        name, train_path, test_path, *build_options(train_model(TRAIN_PATH, seed), 60, seed)
    )


def simulate_fixed_devices(seed, with_survey):
    """Simulate ten devices that each hold the scans of one reference point."""
    survey = load_survey(TRAIN_PATH)
    survey = survey.take(np.isin(survey.point_hashes, sample_points(survey, 10, seed)))
    device_ids = survey.point_hashes.astype(str).astype(object)
    points_path = save_survey(f"points-{seed}", replace(survey, device=device_ids))
    model_path = train_model(TRAIN_PATH, seed)
    options = build_options(model_path, 30, seed, TRAIN_PATH if with_survey else None)
    result = run_simulation(f"fixed-{seed}-{with_survey}", points_path, TEST_PATH, *options)
    return result | {
        "initial_point_error_m": evaluate_model(model_path, points_path)["mde_3d"],
        "point_error_m": evaluate_model(result["model"], points_path)["mde_3d"],
    }


def simulate_library(seed):
    """Federate the UJI library's later months in turn, and compare with central retraining."""
    test_path = get_data_path("uji-library/month24-test.csv.gz")
    month_paths = [
        get_data_path(f"uji-library/month{month:02}-train.csv.gz") for month in (1, 6, 12, 18, 24)
    ]
    model_path = train_model(month_paths[0], seed)
    initial_scores = evaluate_model(model_path, test_path)
    for month_path in month_paths[1:]:
        options = ("--model", model_path, "--clients", 4, "--seed", seed, *BUDGET_OPTIONS)
        result = run_simulation(
            f"library-{seed}-{month_path.name}", month_path, test_path, *options
        )
        model_path = result["model"]
    all_months = Survey.concatenate([load_survey(path) for path in month_paths])
    central_scores = evaluate_model(
        train_model(save_survey("library-all", all_months), seed), test_path
    )
    return result | {"initial": initial_scores, "central_error_m": central_scores["mde_3d"]}


def format_point_errors(results):
    initial_m = compute_mean(results, "initial_point_error_m")
    return f"at their points, {initial_m:.2f} m to {compute_mean(results, 'point_error_m'):.2f} m"


def format_central_error(results):
    return f"retrained centrally, {compute_mean(results, 'central_error_m'):.2f} m"


def report_cases():
    central_results = map_parallel(
        lambda seed: evaluate_model(train_model(TRAIN_PATH, seed), TEST_PATH), SEEDS
    )

    def format_gap(results):
        error_ratio = compute_mean(results, "mde_3d") / compute_mean(central_results, "mde_3d")
        return f"{error_ratio - 1:+.1%} on central"

    def build_row(title, simulate, format_note=format_gap):
        results = map_parallel(simulate, SEEDS)
        initial_scores = [result["initial"] for result in results]
        return (
            title,
            format_scores(initial_scores) if initial_scores[0]["mde_3d"] else "",
            format_scores(results),
            format_note(results),
            sum(len(result["alerts"]) + len(result["refusals"]) for result in results),
        )

    cases = [
        ("16 phones; seed survey of 20% of the points; 60 rounds", simulate_phones),
        ("The same without `--survey`", partial(simulate_phones, with_survey=False)),
        (
            "The seed survey lacks one building",
            lambda seed: simulate_phones(seed, excluded_building=str(seed)),
        ),
        (
            "5 random clients, untrained, 100 rounds",
            partial(simulate_untrained, uplink_bits=UPLINK_BITS),
        ),
        ("The same, lossless", partial(simulate_untrained, uplink_bits=None)),
        ("The same at 8,000 bits", partial(simulate_untrained, uplink_bits=8000)),
        ("30% of the APs renamed, 60 rounds", partial(simulate_renamed_aps, fraction=0.3)),
        ("All APs renamed", partial(simulate_renamed_aps, fraction=1)),
        (
            "10 fixed devices, 30 rounds",
            partial(simulate_fixed_devices, with_survey=False),
            format_point_errors,
        ),
        (
            "The same with `--survey`",
            partial(simulate_fixed_devices, with_survey=True),
            format_point_errors,
        ),
        (
            "UJI library, months 6 to 24 in turn, on month 24",
            simulate_library,
            format_central_error,
        ),
    ]
    print_table(
        ["Case", "Before", "After", "Note", "Devices accused"], (build_row(*case) for case in cases)
    )
    phone_results = [simulate_phones(seed) for seed in SEEDS]
    max_downlink_bits = max(summary["downlink_bits"] for summary in phone_results[0]["history"])
    float_model_bits = 32 * len(read_model(phone_results[0]["model"]).weights)
    print(
        f"\nCentral: {format_scores(central_results)}. The largest broadcast of a round is "
        f"{max_downlink_bits / float_model_bits:.1%} of the float model."
    )
    within_radius_rate = compute_mean(phone_results, "within_radius_rate")
    print(f"Inside the radius after federation: {within_radius_rate:.1%}.")


def simulate_client_count(preset, client_count):
    survey = load_survey(TRAIN_PATH)
    scan_indexes = np.random.default_rng(0).permutation(len(survey))[
        : SCANS_PER_CLIENT * client_count
    ]
    survey_path = save_survey(f"first-{client_count}", survey.take(scan_indexes))
    options = ["--preset", preset, "--split", "iid", "--clients", client_count, "--rounds", 30]
    if preset == "default":
        options += BUDGET_OPTIONS
    return run_simulation(f"growing-{preset}-{client_count}", survey_path, TEST_PATH, *options)


def draw_convergence(axes, results_by_preset):
    lines = {}
    for preset, result in results_by_preset.items():
        round_numbers = [summary["round"] for summary in result["history"]]
        lines[preset] = (round_numbers, [summary["mde_3d"] for summary in result["history"]])
    draw_lines(
        axes, lines, title="Convergence (Fig. 3)", xlabel="Round", ylabel="Error (m)", yscale="log"
    )


def draw_by_client_count(axes, key, **axes_options):
    lines = {}
    for preset in ("paper", "default"):
        results = map_parallel(partial(simulate_client_count, preset), CLIENT_COUNTS)
        lines[preset] = (CLIENT_COUNTS, [result[key] for result in results])
    draw_lines(axes, lines, xlabel=f"Clients, with {SCANS_PER_CLIENT} scans each", **axes_options)


def report_figures():
    paper_options = ("--preset", "paper", "--split", "iid", "--rounds", 100)
    paper_result = run_simulation("paper", TRAIN_PATH, TEST_PATH, *paper_options)
    budget_results = map_parallel(partial(simulate_untrained, 0), BUDGETS_BITS)

    figure = create_figure(10, 7)
    axes = figure.subplots(2, 2).ravel()
    draw_convergence(
        axes[0], {"paper": paper_result, "default": simulate_untrained(0, UPLINK_BITS)}
    )
    draw_by_client_count(axes[1], "mde_3d", title="More clients (Fig. 4)", ylabel="Error (m)")
    draw_by_client_count(
        axes[2], "uplink_bits_total", title="Load (Fig. 5)", ylabel="Uplink bits", yscale="log"
    )
    budget_lines = {"": (BUDGETS_BITS, [result["mde_3d"] for result in budget_results])}
    draw_lines(
        axes[3],
        budget_lines,
        title="Error against budget",
        xlabel="Bits an update",
        ylabel="Error (m)",
        xscale="log",
    )
    figure_path = RESULTS_DIRECTORY / "federation.png"
    figure_path.write_bytes(to_png(figure))

    rows = [
        (
            "`--preset paper`",
            f"{paper_result['uplink_bits_max_update']:,}",
            format_scores([paper_result]),
        )
    ]
    for uplink_bits, result in zip(BUDGETS_BITS, budget_results, strict=True):
        rows.append(("default", f"{uplink_bits:,}", format_scores([result])))
    print_table(["Setting", "Bits an update", "After 100 rounds"], rows)
    print(f"\nThe figures are in {figure_path}; the runs are in {WORK_DIRECTORY}.")


if __name__ == "__main__":
    run_parts(cases=report_cases, figures=report_figures)
