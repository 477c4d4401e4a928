"""Boards compared with the Pi on the same scans, through the installed commands."""

import tempfile
from dataclasses import dataclass

import numpy as np

from common import (
    SEEDS,
    compute_mean,
    format_scores,
    get_site_paths,
    load_survey,
    map_parallel,
    print_table,
    run_parts,
    train_model,
)

# isort: split
from support import run_json

HEADINGS = ["Model", "Pi", "ESP32", "Worst seed", "Beside the Pi", "Answered", "Flash", "Arena"]


@dataclass(frozen=True)
class BoardComparison:
    """The scores cover the `ok_fraction` of the scans that both devices locate."""

    pi_scores: dict
    board_scores: dict
    ok_fraction: float
    flash_bytes: int
    arena_bytes: int


def score_fixes(fixes, test, ok_mask):
    """Return the mean error and the floor accuracy of `fixes` on the scans in `ok_mask`."""
    xy = np.array([(fix.get("x"), fix.get("y")) for fix in fixes], float)
    floors = np.array([str(fix["floor"]) for fix in fixes])
    return {
        "mde_3d": np.hypot(*(xy - test.xy)[ok_mask].T).mean(),
        "floor_accuracy": (floors == test.floor)[ok_mask].mean(),
    }


def compare_with_pi(site_name, seed, train_options):
    train_path, test_path = get_site_paths(site_name)
    model_path = train_model(train_path, seed, *train_options)
    with tempfile.TemporaryDirectory() as directory:
        export_options = ("--target", "board", "--board", "esp32", "-o", directory)
        (requirements,) = run_json("coordinator", "export", model_path, *export_options)
        board_fixes = run_json(
            "firmware-sim", "run", directory, "--from", test_path, "--board", "esp32"
        )
    pi_fixes = run_json("edge-client", "locate", "--model", model_path, "--from", test_path)
    fix_pairs = zip(pi_fixes, board_fixes, strict=True)
    ok_mask = np.array([pi["status"] == board["status"] == "ok" for pi, board in fix_pairs])
    test = load_survey(test_path)
    return BoardComparison(
        score_fixes(pi_fixes, test, ok_mask),
        score_fixes(board_fixes, test, ok_mask),
        ok_mask.mean(),
        requirements["flash_bytes"],
        requirements["arena_bytes"],
    )


def build_row(site_name, *train_options):
    results = map_parallel(lambda seed: compare_with_pi(site_name, seed, train_options), SEEDS)
    pi_scores = [result.pi_scores for result in results]
    board_scores = [result.board_scores for result in results]
    error_ratio = compute_mean(board_scores, "mde_3d") / compute_mean(pi_scores, "mde_3d")
    return (
        f"{site_name}, `{' '.join(map(str, train_options))}`" if train_options else site_name,
        format_scores(pi_scores),
        format_scores(board_scores),
        f"{max(scores['mde_3d'] for scores in board_scores):.2f} m",
        f"{error_ratio - 1:+.1%}",
        f"{np.mean([result.ok_fraction for result in results]):.1%}",
        f"{max(result.flash_bytes for result in results) / 1000:.1f} kB",
        f"{max(result.arena_bytes for result in results) / 1000:.1f} kB",
    )


def report_small_model():
    print_table(HEADINGS, [build_row("UJIIndoorLoc", "--flash-kb", 64)])


def report_default_models():
    print_table(HEADINGS, map(build_row, ("UJIIndoorLoc", "Mall")))


if __name__ == "__main__":
    run_parts(small=report_small_model, default=report_default_models)
