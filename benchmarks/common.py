"""Shared benchmark helpers: the public surveys, cached models and result tables.

Importing this module puts tests/ on `sys.path`, so import it before any test helper.
"""

import json
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np

from fedloc.surveys.files.read import read_survey
from fedloc.surveys.files.write import write_survey
from fedloc.surveys.survey import Survey
from support import SHARED, run_cli, run_json

RESULTS_DIRECTORY = Path(__file__).parent / "results"
WORK_DIRECTORY = RESULTS_DIRECTORY / "work"
SEEDS = (0, 1, 2)
SITES = {
    "UJIIndoorLoc": ("ujiindoorloc/trainingData.csv.gz", "ujiindoorloc/validationData.csv.gz"),
    "Tampere": ("tampere/train.csv.gz", "tampere/test.csv.gz"),
    "SOD CETC331": ("sod-cetc331/Training_CETC331.csv", "sod-cetc331/Testing_CETC331.csv"),
    "UJI library": ("uji-library/month01-train.csv.gz", "uji-library/month01-test.csv.gz"),
    "Mall": ("mall/train.jsonl.gz", "mall/test.jsonl.gz"),
}
UPLINK_BITS = 32_000
BUDGET_OPTIONS = ("--uplink-bits", UPLINK_BITS)
METRES_PER_FOOT = 0.3048
COMMAND_TIMEOUT_S = 3600

WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
_file_locks = {}


@cache
def load_survey(path) -> Survey:
    return read_survey(path)


def get_data_path(name):
    path = SHARED / "data" / name
    if not path.exists():
        sys.exit(f"{path} is missing. docs/reference/benchmarks.md says where to get it.")
    return path


def get_site_paths(site_name):
    """Return the paths of the training survey and the test survey of `site_name`."""
    return tuple(map(get_data_path, SITES[site_name]))


def ensure_file(name, create):
    """Return the path of `name` in the work directory. Call `create(path)` if it is absent.

    The cache is never invalidated: delete the work directory after changing the code.
    """
    path = WORK_DIRECTORY / name.replace(" ", "-")
    with _file_locks.setdefault(path, threading.Lock()):
        if not path.exists():
            create(path)
    return path


def save_survey(name, survey):
    """Cache `survey` under `name` and return its path."""
    return ensure_file(f"{name}.jsonl", lambda path: write_survey(path, survey))


def train_model(survey_path, seed=0, *options):
    """Return the path of the cached model from `coordinator train` with `seed` and `options`."""
    name = "-".join(map(str, [survey_path.parent.name, survey_path.name, seed, *options]))

    def create_model(path):
        arguments = (survey_path, "-o", path, "--seed", seed, *options, "--json")
        result = run_cli("coordinator", "train", *arguments, timeout=COMMAND_TIMEOUT_S)
        path.with_suffix(".json").write_text(result.stdout)

    return ensure_file(f"{name}.tflite", create_model)


def read_expected_scores(model_path):
    """Return the scores that `coordinator train` estimated for `model_path`."""
    return json.loads(model_path.with_suffix(".json").read_text())["expected"]


def evaluate_model(model_path, survey_path, *options):
    return run_json("coordinator", "evaluate", model_path, survey_path, *options)[0]


def run_simulation(name, survey_path, test_path, *options):
    """Return the cached output of `coordinator simulate --json`, with its path under "model"."""

    def create_result(path):
        output = ("-o", path.with_suffix(".tflite"), "--json")
        arguments = (survey_path, "--test", test_path, *options, *output)
        result = run_cli("coordinator", "simulate", *arguments, timeout=COMMAND_TIMEOUT_S)
        path.write_text(result.stdout)

    result_path = ensure_file(f"{name}.json", create_result)
    return json.loads(result_path.read_text()) | {"model": result_path.with_suffix(".tflite")}


def sample_points(survey: Survey, point_count, seed):
    """Return the hashes of `point_count` random reference points of `survey`."""
    rng = np.random.default_rng(seed)
    return rng.choice(np.unique(survey.point_hashes), point_count, replace=False)


def sample_point_mask(survey: Survey, fraction, seed):
    """Return a mask of the scans at a random `fraction` of the reference points."""
    point_count = round(fraction * len(np.unique(survey.point_hashes)))
    return np.isin(survey.point_hashes, sample_points(survey, point_count, seed))


def map_parallel(function, items, use_processes=False):
    """Map `function` over `items` with $JOBS workers (default: one for each core)."""
    executor_class = ProcessPoolExecutor if use_processes else ThreadPoolExecutor
    worker_count = int(os.environ.get("JOBS", os.cpu_count()))
    with executor_class(worker_count) as executor:
        return list(executor.map(function, items))


def compute_mean(results, key):
    return float(np.mean([result[key] for result in results]))


def format_scores(results):
    """Format the mean error and the mean floor accuracy of `results`."""
    error_m = compute_mean(results, "mde_3d")
    floor_accuracy = compute_mean(results, "floor_accuracy")
    return f"{error_m:.2f} m, {floor_accuracy:.1%}"


def print_table(headings, rows):
    """Print a Markdown table. Each of `rows` is flushed as soon as it is computed."""
    print("\n| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def run_parts(**parts):
    """Call the `parts` that are named on the command line, or all of them if none is."""
    unknown_names = set(sys.argv[1:]) - parts.keys()
    if unknown_names:
        sys.exit(f"Unknown part: {', '.join(unknown_names)}. Choose from: {', '.join(parts)}.")
    for name in sys.argv[1:] or parts:
        parts[name]()
