"""The effect on a well-trained model of survey mistakes, and of devices with little data."""

from dataclasses import replace
from functools import partial

import numpy as np

from common import (
    BUDGET_OPTIONS,
    METRES_PER_FOOT,
    SEEDS,
    ensure_file,
    format_scores,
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

TRAIN_PATH, TEST_PATH = get_site_paths("SOD CETC331")
SITE_TOML = "".join(f"[[floors]]\nfloor = {floor}\n" for floor in (1, 2, 3))
SITE_OPTIONS = ("--site", ensure_file("sod.toml", lambda path: path.write_text(SITE_TOML)))
FLEET_SIZES = (1, 3, 16)


def relabel_survey(survey: Survey, **labels):
    """Return `survey` with each column in `labels` set to one value for all scans."""
    columns = {name: np.full(len(survey), value, object) for name, value in labels.items()}
    return replace(survey, **columns)


def relabel_floor_2(survey: Survey, floor):
    return relabel_survey(survey.take(survey.floor == "2"), floor=floor)


MISTAKES = {
    "Floor 2 walked as floor 1": partial(relabel_floor_2, floor="1"),
    "A survey in feet": lambda survey: replace(survey, xy=survey.xy / METRES_PER_FOOT),
    "Floor 22": partial(relabel_floor_2, floor="22"),
    "Shifted by 28 m": lambda survey: replace(survey, xy=survey.xy + 20),
}


def train_on_half(seed):
    """Return the path of a model of half of the reference points, and the other half's scans."""
    survey = load_survey(TRAIN_PATH)
    train_mask = sample_point_mask(survey, 0.5, seed)
    model_path = train_model(save_survey(f"sod-half-{seed}", survey.take(train_mask)), seed)
    return model_path, survey.take(~train_mask)


def simulate_devices(name, model_path, surveys, seed, test_path=TEST_PATH, options=SITE_OPTIONS):
    """Simulate 30 rounds with one device for each of `surveys`."""
    device_surveys = [
        relabel_survey(survey, device=f"d{index:02}") for index, survey in enumerate(surveys)
    ]
    survey_path = save_survey(name, Survey.concatenate(device_surveys))
    round_options = ("--split", "device", "--rounds", 30, "--seed", seed, *BUDGET_OPTIONS)
    return run_simulation(
        name, survey_path, test_path, "--model", model_path, *round_options, *options
    )


def simulate_mistake(fleet_size, mistake, seed):
    """Simulate a fleet in which one device makes `mistake`, or is absent if `mistake` is ""."""
    model_path, remainder = train_on_half(seed)
    honest_count = fleet_size - 1
    surveys = [
        remainder.take(np.arange(index, len(remainder), honest_count))
        for index in range(honest_count)
    ]
    if mistake:
        surveys.append(MISTAKES[mistake](remainder))
    if not surveys:
        # With no device the model is unchanged, so any run's initial scores apply.
        return simulate_mistake(fleet_size, "Floor 22", seed)["initial"]
    return simulate_devices(f"mistake-{fleet_size}-{mistake}-{seed}", model_path, surveys, seed)


def report_mistakes():
    def build_row(mistake):
        results_by_size = [
            map_parallel(partial(simulate_mistake, size, mistake), SEEDS) for size in FLEET_SIZES
        ]
        all_results = [result for results in results_by_size for result in results]
        alert_count = sum(len(result.get("alerts", ())) for result in all_results)
        return (
            mistake or "Without that device",
            *map(format_scores, results_by_size),
            f"{alert_count} of {len(all_results)}",
        )

    headings = ["One device's mistake", "Alone", "Among 3", "Among 16", "Runs with an alert"]
    print_table(headings, map(build_row, ["", *MISTAKES]))


def drop_half_of_aps(survey: Survey):
    return survey.with_readings(survey.ap < len(survey.aps) // 2)


def simulate_band_at_new_points(seed):
    model_path, remainder = train_on_half(seed)
    return simulate_devices(f"band-{seed}", model_path, [drop_half_of_aps(remainder)], seed)


def simulate_band_at_trained_points(seed):
    survey = drop_half_of_aps(load_survey(TRAIN_PATH))
    return simulate_devices(f"band-known-{seed}", train_model(TRAIN_PATH, seed), [survey], seed)


def simulate_ap_outage(seed):
    """Simulate a fixed device whose strongest AP is missing from the second half of its scans."""
    survey = load_survey(TRAIN_PATH).take(np.full(100, 100 * seed))
    strongest_ap = survey.ap[survey.rssi_dbm.argmax()]
    before_outage_mask = survey.reading_scan_index < len(survey) // 2
    survey = survey.with_readings((survey.ap != strongest_ap) | before_outage_mask)
    return simulate_devices(f"ap-off-{seed}", train_model(TRAIN_PATH, seed), [survey], seed)


def simulate_fixed_devices(seed):
    train_path, test_path = get_site_paths("UJIIndoorLoc")
    survey = load_survey(train_path)
    points = sample_points(survey, 10, seed)
    train = survey.take(~np.isin(survey.point_hashes, points))
    model_path = train_model(save_survey(f"uji-without-ten-{seed}", train), seed)
    surveys = [
        survey.take(np.tile(np.flatnonzero(survey.point_hashes == point), 40)) for point in points
    ]
    return simulate_devices(f"ten-fixed-{seed}", model_path, surveys, seed, test_path, ())


def report_limited_devices():
    def build_row(title, simulate):
        results = map_parallel(simulate, SEEDS)
        initial_scores = [result["initial"] for result in results]
        return title, format_scores(initial_scores), format_scores(results)

    cases = {
        "SOD: one device that detects half of the APs, at new points": simulate_band_at_new_points,
        "The same at the points that the model knows": simulate_band_at_trained_points,
        "SOD: the strongest AP goes off beside a fixed device": simulate_ap_outage,
        "UJIIndoorLoc: ten fixed devices at new points": simulate_fixed_devices,
    }
    print_table(["Case", "Before", "After 30 rounds"], (build_row(*case) for case in cases.items()))


if __name__ == "__main__":
    run_parts(mistakes=report_mistakes, little_knowledge=report_limited_devices)
