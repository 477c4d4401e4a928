"""A site that is surveyed once while its APs are replaced, through `coordinator simulate`."""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from common import (
    RESULTS_DIRECTORY,
    WORK_DIRECTORY,
    compute_mean,
    ensure_file,
    evaluate_model,
    get_data_path,
    get_site_paths,
    load_survey,
    map_parallel,
    print_table,
    run_parts,
    run_simulation,
    save_survey,
    train_model,
)

# isort: split
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.survey import Survey
from fedloc_coordinator.evaluation.figures import create_figure, draw_lines, to_png
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_edge.storage.surveys import DeviceStore
from support import SHARED, Processes, wait_until
from timing import read_peak_mb

STAGES = (1, 2, 3, 4)


def get_churn_path(name):
    """A file of the mall with its APs replaced in stages."""

    def create_files(directory):
        subprocess.run(
            [sys.executable, SHARED / "churn.py", *get_site_paths("Mall"), directory], check=True
        )

    return ensure_file("churn", create_files) / f"{name}.jsonl"


def simulate_stages(name, options=(), stages=STAGES, change=None, seed=0):
    """The result of each stage, which starts from the model of the one before."""
    model, results = train_model(get_churn_path("survey"), seed), []
    for n, stage in enumerate(stages):
        use = get_churn_path(f"use-{stage}")
        if change:
            use = save_survey(f"use-{name}-{stage}", change(read_survey(use, require_labels=False)))
        arguments = (
            "--split",
            "device",
            "--rounds",
            30,
            "--model",
            model,
            "--seed",
            seed,
            *options,
        )
        results.append(
            run_simulation(
                f"upkeep-{name}-{seed}-{n}", use, get_churn_path(f"test-{stage}"), *arguments
            )
        )
        model = results[-1]["model"]
    return results


def add_hotspot(scans):
    rng = np.random.default_rng(0)
    return Survey.from_scans(
        replace(s, wifi=s.wifi | {"02:00:00:00:00:01": round(rng.normal(-40, 4))})
        if s.device == "cart0"
        else s
        for s in scans
    )


def weaken_radio(scans):
    rssi_dbm = scans.rssi_dbm - 10 * (scans.device == "cart0")[scans.reading_scan_index]
    return replace(scans, rssi_dbm=rssi_dbm.astype(np.int8)).with_readings(rssi_dbm > -95)


def format_cell(scores):
    return f"{scores['mde_3d']:.2f} m, {scores['floor_accuracy']:.1%}"


def report_churn():
    survey = ("--survey", get_churn_path("survey"))
    cases = {
        "Maintained": partial(simulate_stages, "survey", survey),
        "Without `--survey`": partial(simulate_stages, "alone"),
        "Without it, at 32,000 bits": partial(simulate_stages, "tight", ("--uplink-bits", 32_000)),
        "Without it; one cart has a hotspot": partial(
            simulate_stages, "hotspot", change=add_hotspot
        ),
        "Without it; one radio is 10 dB weaker": partial(
            simulate_stages, "weak", change=weaken_radio
        ),
        "Nothing is replaced": partial(simulate_stages, "still", survey, (0,) * 4),
    }

    def average_over_seeds(measure):
        """`measure` gives a list of scores for a seed."""
        runs = zip(*map_parallel(lambda seed: measure(seed=seed), (0, 1)), strict=True)
        keys = ("mde_3d", "floor_accuracy", "within_radius_rate")
        return [{key: compute_mean(scores, key) for key in keys} for scores in runs]

    def evaluate_frozen_model(name, stages, seed):
        return [
            evaluate_model(train_model(get_churn_path(name), seed), get_churn_path(f"test-{n}"))
            for n in stages
        ]

    (fresh,) = average_over_seeds(partial(evaluate_frozen_model, "resurvey", [4]))
    frozen = average_over_seeds(partial(evaluate_frozen_model, "survey", (0, *STAGES)))
    results = {name: average_over_seeds(case) for name, case in cases.items()}
    rows = [("Frozen", *map(format_cell, frozen[1:]), "", "")]
    for name, stages in results.items():
        last, best = stages[-1], frozen[0] if name == "Nothing is replaced" else fresh
        ratio = f"{last['mde_3d'] / best['mde_3d']:.3f}"
        rows.append((name, *map(format_cell, stages), ratio, f"{last['within_radius_rate']:.0%}"))
    print_table(["", "25%", "50%", "75%", "100%", "Times a new survey", "Inside the radius"], rows)
    print(f"\nAt the start: {format_cell(frozen[0])}. A new survey: {format_cell(fresh)}.")
    draw_curve(frozen, results["Maintained"], fresh)


def draw_curve(frozen, adapted, fresh):
    percentages, figure = (0, 25, 50, 75, 100), create_figure(6.5, 3.2)
    lines = {
        "Frozen": (percentages, [scores["mde_3d"] for scores in frozen]),
        "Maintained from daily scans": (percentages, [s["mde_3d"] for s in (frozen[0], *adapted)]),
        "Surveyed again": ((0, 100), [frozen[0]["mde_3d"], fresh["mde_3d"]]),
    }
    axes = figure.add_subplot()
    draw_lines(axes, lines, xlabel="Access points replaced (%)", ylabel="Mean error (m)")
    axes.set_ylim(0, 30)
    (RESULTS_DIRECTORY / "upkeep.png").write_bytes(to_png(figure))


def report_library():
    def build_row(seed):
        test = get_data_path("uji-library/month24-test.csv.gz")
        model = frozen = train_model(get_data_path("uji-library/month01-train.csv.gz"), seed)
        for month in (6, 12, 18, 24):
            scans = load_survey(
                get_data_path(f"uji-library/month{month:02}-train.csv.gz")
            ).without_labels()
            options = ("--model", model, "--rounds", 30, "--seed", seed)
            name = f"daily-library-{month}"
            result = run_simulation(f"{name}-{seed}", save_survey(name, scans), test, *options)
            model = result["model"]
        return seed, format_cell(evaluate_model(frozen, test)), format_cell(result)

    print_table(["Seed", "Frozen", "Maintained"], map_parallel(build_row, range(3)))


def report_device():
    """One device replays all of stage 1 and trains in the run that follows, on a real broker."""
    model = train_model(get_churn_path("survey"))
    with (
        tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as directory,
        Processes(Path(directory)) as processes,
    ):
        state, port = Path(directory) / "pi", find_free_port()
        processes.start_mosquitto(port)
        url = ("--broker", f"mqtt://127.0.0.1:{port}")
        service = processes.start("coordinator", "serve", model, "--state", f"{directory}/c", *url)
        pi = processes.start(
            "edge-client", "run", "--state", state, *url, "--from", get_churn_path("use-1")
        )
        wait_until(lambda: re.search(r"Now on model version \d\d", pi.output), 600)
        written = re.search(
            r"^write_bytes: (\d+)", Path(f"/proc/{pi.popen.pid}/io").read_text(), re.M
        )
        scores = evaluate_model(state / "model.tflite", get_churn_path("test-1"))
        print(
            f"\nIt stored {len(DeviceStore(state).unlabelled.load()):,} scans, took part in "
            f"{service.output.count('published')} rounds, peaked at {read_peak_mb(pi):.0f} MB "
            f"and wrote {int(written[1]) / 1e6:.1f} MB, with its first model. "
            f"Its model: {format_cell(scores)}."
        )


if __name__ == "__main__":
    run_parts(churn=report_churn, library=report_library, device=report_device)
