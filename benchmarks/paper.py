"""The paper's Fig. 2 and Tables II and III, beside our default, k-NN and the paper's §II method."""

import os
import sys

import numpy as np

from common import (
    RESULTS_DIRECTORY,
    get_site_paths,
    load_survey,
    map_parallel,
    print_table,
)
from fedloc.model.features import PAPER_FEATURES, select_visible_aps
from fedloc.model.inference import Predictions, predict
from fedloc.model.metrics import compute_scores
from fedloc.model.model import Model
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.site import Site
from fedloc.training.batches import generate_batches
from fedloc.training.central import train
from fedloc.training.examples import Examples
from fedloc.training.new_model import build_metadata
from fedloc.training.presets import PAPER_EPOCHS, PRESETS
from fedloc_coordinator.central.loading import import_keras_model
from fedloc_coordinator.evaluation.figures import create_figure, draw_lines, to_png
from fedloc_coordinator.evaluation.knn import predict_knn

_STAGE_COUNT = 50


def predict_section_two(fit, test):
    """Eqs. 2 and 3: the building and then the floor at the least mean distance; a linear fit
    train_mask."""
    visible = select_visible_aps(fit)

    def build_features(survey):
        dense = np.zeros((len(survey), len(survey.aps)), np.float32)
        dense[survey.reading_scan_index, survey.ap] = PAPER_FEATURES.table[
            survey.rssi_dbm - UNDETECTED_DBM
        ]
        return np.column_stack([dense[:, visible], np.ones(len(survey), np.float32)])

    train_features, test_features = build_features(fit), build_features(test)
    distance = np.sqrt(
        np.maximum(
            (test_features**2).sum(1)[:, None]
            + (train_features**2).sum(1)
            - 2 * test_features @ train_features.T,
            0,
        )
    )

    def find_nearest_label(rows, candidate_mask, labels):
        names = sorted(set(labels[candidate_mask]))
        return np.array(names, object)[
            np.argmin([distance[rows][:, candidate_mask & (labels == n)].mean(1) for n in names], 0)
        ]

    building = find_nearest_label(slice(None), np.ones(len(fit), bool), fit.building)
    floor, xy = building.copy(), np.zeros((len(test), 2))
    for b in set(building):
        floor[building == b] = find_nearest_label(building == b, fit.building == b, fit.floor)
        for f in set(floor[building == b]):
            train_mask, rows = (
                (fit.building == b) & (fit.floor == f),
                (building == b) & (floor == f),
            )
            centroid_m = fit.xy[train_mask].mean(0)
            xy[rows] = (
                centroid_m
                + test_features[rows]
                @ np.linalg.lstsq(
                    train_features[train_mask], fit.xy[train_mask] - centroid_m, rcond=1e-3
                )[0]
            )
    return Predictions(
        np.zeros(len(test)), building, floor, test.room, xy, *np.full((2, len(test)), np.nan)
    )


def main(epochs):
    survey, validation = map(load_survey, get_site_paths("UJIIndoorLoc"))
    holdout_mask = (
        np.random.default_rng(0).random(len(survey)) < 0.1
    )  # the paper's random 90:10 split
    fit, tests = (
        survey.take(~holdout_mask),
        {"random 10% of the scans": survey.take(holdout_mask), "validation file": validation},
    )
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    keras_model, curves = import_keras_model(), {}
    trainers = {}
    for preset in ("paper", "paper-flat"):
        metadata = build_metadata(survey, preset, Site())
        trainers[preset] = (
            metadata,
            keras_model.KerasBackend(
                metadata.network, PRESETS[preset].build_schedule(fit, epochs), 0
            ),
        )

    def train_preset(preset):
        (metadata, trainer), rng = trainers[preset], np.random.default_rng(0)
        schedule, examples = (
            PRESETS[preset].build_schedule(fit, epochs),
            Examples.from_survey(fit, metadata),
        )
        steps, curves[preset] = schedule.steps // _STAGE_COUNT, []
        for _ in range(_STAGE_COUNT):
            trainer.fit(
                generate_batches(examples, rng, schedule.batch_size, steps),
                np.full(steps, schedule.learning_rate),
                lambda *_: None,
            )
            model = Model(metadata, trainer.get_weights())
            curves[preset].append(
                [compute_scores(predict(model, test), test).mde_3d for test in tests.values()]
            )
        return lambda test: predict(model, test)

    default = train(fit, build_metadata(fit, "default", Site()), keras_model.KerasBackend).model
    methods = dict(
        zip(
            ("H-MLP (`--preset paper`)", "MLP (`--preset paper-flat`)"),
            map_parallel(train_preset, trainers),
            strict=True,
        )
    ) | {
        "§II method": lambda test: predict_section_two(fit, test),
        "k-NN, k = 13": lambda test: predict_knn(fit, test, 13),
        "fedloc's default": lambda test: predict(default, test),
    }
    figure = create_figure(10, 3.6)
    for column, (title, test) in enumerate(tests.items()):
        scores = {name: compute_scores(method(test), test) for name, method in methods.items()}
        print_table(
            [f"On the {title}", "Building", "Floor", "Both", "Eq. 6", "Eq. 7"],
            [
                (
                    n,
                    f"{s.building_accuracy:.2%}",
                    f"{s.floor_accuracy:.2%}",
                    f"{s.success_rate:.2%}",
                    f"{s.mde_2d:.2f} m",
                    f"{s.mde_3d:.2f} m",
                )
                for n, s in scores.items()
            ],
        )
        lines = {
            p: (np.arange(1, _STAGE_COUNT + 1) * epochs / _STAGE_COUNT, np.array(c)[:, column])
            for p, c in curves.items()
        }
        draw_lines(
            figure.add_subplot(1, 2, column + 1),
            lines,
            title=f"Fig. 2, on the {title}",
            xlabel="Epoch",
            ylabel="Error (m)",
        )
    (RESULTS_DIRECTORY / "paper.png").write_bytes(to_png(figure))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else PAPER_EPOCHS)
