"""`coordinator demo`: the life cycle of a synthetic site, with real processes and a real broker."""

import logging
import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedloc.errors import FedlocError
from fedloc.model.inference import predict
from fedloc.model.metrics import Outcomes, Scores, compute_scores
from fedloc.model.model import Model
from fedloc.storage.files import write_atomically
from fedloc.surveys.files.write import write_survey
from fedloc.surveys.site import load_site
from fedloc.surveys.site_writer import write_site
from fedloc.surveys.survey import Survey
from fedloc.training.central import Backend, train
from fedloc.training.new_model import build_metadata
from fedloc.web.server import Address
from fedloc_coordinator.central.loading import import_keras_model
from fedloc_coordinator.config import load_config
from fedloc_coordinator.demo.devices import run_device, run_module
from fedloc_coordinator.demo.live import run_live
from fedloc_coordinator.demo.plans import add_floor_plans
from fedloc_coordinator.demo.synthetic import Radio, SyntheticSite
from fedloc_coordinator.evaluation.figures import create_figure, draw_error_map, draw_lines, to_png
from fedloc_coordinator.rounds.message_log import RoundSummary
from fedloc_coordinator.rounds.pipeline import Policy
from fedloc_coordinator.service.embedded_broker import find_free_port, run_embedded_broker
from fedloc_coordinator.service.service import ServeOptions, serve
from fedloc_coordinator.simulation.simulation import Simulation
from fedloc_export.board import export_board
from fedloc_export.model_file import write_model

_MARKER_FILE = "SYNTHETIC.txt"
_GENERATED_DIRECTORIES = ("coordinator", "devices", "carts", "board", "plans")
_CONFIG = "[channel]\nuplink_airtime_s = 0.04  # a tight channel, so that the budgets bind\n"
_REPLACED_AP_FRACTIONS = (0.25, 0.5, 0.75)
_ADAPTATION_ROUND_COUNT = 15
_COLOUR_SCALE_MAX_M = 15


@dataclass(frozen=True)
class _Device:
    radio: Radio
    floors: list[tuple[int, int]]
    """The (building, floor) pairs that it surveys."""
    link_dbm: int


_DEVICES = (
    _Device(Radio("pi-1", 2), [(0, 0), (0, 1)], -55),
    _Device(Radio("pi-2", -3), [(0, 1), (0, 2)], -68),
    _Device(Radio("pi-3", 0, -86), [(1, 0), (1, 1)], -75),
    _Device(Radio("pi-4", 4), [(1, 1), (1, 2)], -82),
    _Device(Radio("pi-zero", -2, -88, dual_band=False), [(0, 2), (1, 0)], -86),
)


def run_demo(directory: Path, round_count: int, seed: int, console: str | None = None) -> None:
    """Run the demo in `directory`. With `console`, then serve the console on that address."""
    if console:
        Address.parse(console)  # validate it before the slow training
    backend = import_keras_model().KerasBackend
    _prepare_directory(directory)
    print(
        "1. A synthetic site from a path-loss model: 2 buildings of 3 floors. "
        "None of it is measured."
    )
    demo = _Demo(directory, seed)
    demo.write_inputs()
    seed_model = demo.train_seed_model(backend)
    federated_model = demo.federate(seed_model, round_count)
    demo.replace_aps(federated_model)
    demo.locate_offline(federated_model)
    demo.write_figure(seed_model, federated_model)
    if console:
        run_live(directory, demo.site, console, demo.rng)
    else:
        demo.print_next_steps()


class _Demo:
    """The demo's steps. They share `rng`, so their order determines the results."""

    def __init__(self, directory: Path, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.site = SyntheticSite(seed=seed)
        self._directory = directory
        self._seed = seed
        self._site_path = directory / "site.toml"
        self._config_path = directory / "config.toml"
        self._scan_path = directory / "one-scan.jsonl"
        self._first_device_directory = directory / "devices" / _DEVICES[0].radio.name
        self._seed_survey = self.site.generate_survey(
            self.rng, 20, 3, Radio("surveyor"), part=(0, 0.55)
        )
        self._test_survey = self.site.generate_survey(self.rng, 100, 1, Radio("visitor", -1))
        self._round_errors_m: list[float] = []

    def write_inputs(self) -> None:
        write_survey(self._directory / "seed.csv", self._seed_survey)
        write_survey(self._directory / "test.csv", self._test_survey)
        write_survey(self._scan_path, self._test_survey.take(np.array([0])))
        self._site_path.unlink(missing_ok=True)
        write_site(self._site_path, add_floor_plans(self.site.build_site()))
        write_atomically(self._config_path, _CONFIG.encode())

    def train_seed_model(self, backend: type[Backend]) -> Model:
        print(
            "2. Training the Keras H-MLP on a seed survey of about half the site "
            f"({len(self._seed_survey)} scans).",
            flush=True,
        )
        metadata = build_metadata(self._seed_survey, "default", load_site(self._site_path))
        model = train(self._seed_survey, metadata, backend, self._seed).model
        write_model(self._directory / "seed.tflite", model)
        return model

    def federate(self, seed_model: Model, round_count: int) -> Model:
        print(
            f"3. {len(_DEVICES)} edge-client processes each survey two floors, "
            "and federate over MQTT."
        )
        initial_error_m = _score_model(seed_model, self._test_survey).mde_3d or 0.0
        self._round_errors_m = [initial_error_m]
        print("   round   error   floor   bits sent   largest update")
        print(f"{0:8}{initial_error_m:6.1f} m", flush=True)
        for logger_name in (serve.__module__, "fedloc_coordinator.service.event_loop"):
            logging.getLogger(logger_name).setLevel(logging.WARNING)
        logging.getLogger("fedloc_coordinator.web").setLevel(logging.WARNING)
        with ExitStack() as stack:
            broker_url = str(stack.enter_context(run_embedded_broker(find_free_port())))
            for device in _DEVICES:
                state_directory = self._create_device_state(device)
                device_options = ("--no-scan", f"--link-dbm={device.link_dbm}")
                stack.enter_context(run_device(state_directory, broker_url, *device_options))
            options = ServeOptions(
                state=self._directory / "coordinator",
                config=load_config(self._config_path, min_clients=len(_DEVICES)),
                broker_url=broker_url,
                rounds=round_count,
                seed=self._seed,
                policy=Policy(server_survey=self._seed_survey),
                site_file=self._site_path,
                output=self._directory / "federated.tflite",
            )
            model = serve(seed_model, options, self._report_round)
        print(
            f"   Federation cut the error by {1 - self._round_errors_m[-1] / initial_error_m:.0%}. "
            f"A whole model is {32 * len(model.weights):,} bits."
        )
        return model

    def replace_aps(self, frozen_model: Model) -> None:
        print("4. The APs are replaced, and three simulated carts collect unlabelled scans.")
        print("   replaced   frozen   adapted", flush=True)
        adapted_model = frozen_model
        for fraction in _REPLACED_AP_FRACTIONS:
            cart_scans = {}
            for cart_index in range(3):
                walk = self.site.replace_aps(self.site.generate_walk(self.rng, 70), fraction)
                cart_scans[f"cart-{cart_index}"] = walk.without_labels()
            simulation = Simulation(adapted_model, cart_scans, load_config(None))
            adapted_model = simulation.run(_ADAPTATION_ROUND_COUNT)
            test_survey = self.site.replace_aps(self._test_survey, fraction)
            frozen_error_m = _score_model(frozen_model, test_survey).mde_3d
            adapted_error_m = _score_model(adapted_model, test_survey).mde_3d
            print(f"{fraction:11.0%}{frozen_error_m:7.1f} m{adapted_error_m:8.1f} m", flush=True)

    def locate_offline(self, model: Model) -> None:
        truth = self._test_survey
        x, y = truth.xy[0]
        source = ("--from", self._scan_path)
        print("5. The broker and the devices have stopped. Locating offline:")
        print(f"   truth:  building {truth.building[0]}, floor {truth.floor[0]}, x {x}, y {y}")
        fix = run_module("fedloc_edge", "locate", "--state", self._first_device_directory, *source)
        print(f"   Pi:     {fix}")
        board_directory = self._directory / "board"
        export_board(model, board_directory, None)
        try:
            print(f"   board:  {run_module('fedloc_firmware', 'run', board_directory, *source)}")
        except FedlocError as error:
            print(f"   board:  not simulated. {error}")

    def write_figure(self, seed_model: Model, federated_model: Model) -> None:
        figure = create_figure(11, 3.6)
        axes = figure.subplot_mosaic([["curve", "seed"], ["curve", "final"]], width_ratios=(2, 3))
        draw_lines(
            axes["curve"],
            {"": (range(len(self._round_errors_m)), self._round_errors_m)},
            xlabel="Round",
            ylabel="Mean error (m)",
            title="A synthetic site",
        )
        axes["curve"].set_ylim(0)
        axes["curve"].xaxis.get_major_locator().set_params(integer=True)
        self._draw_error_map(axes["seed"], "Seed model", seed_model)
        scatter = self._draw_error_map(axes["final"], "After federation", federated_model)
        figure.colorbar(scatter, ax=[axes["seed"], axes["final"]], label="Error (m)")
        write_atomically(self._directory / "demo.png", to_png(figure))
        print(f"\nThe picture is {self._directory}/demo.png.")

    def print_next_steps(self) -> None:
        directory = self._directory
        program_path = Path(sys.argv[0])
        bin_directory = program_path.parent if program_path.name == "coordinator" else Path()
        print(
            "Try these next:\n"
            f"  {bin_directory / 'coordinator'} demo --console\n"
            f"  {bin_directory / 'coordinator'} evaluate {directory}/federated.tflite "
            f"{directory}/test.csv --report {directory}/report.html\n"
            f"  {bin_directory / 'edge-client'} page --state {self._first_device_directory} "
            f"--from {directory}/test.csv"
        )

    def _create_device_state(self, device: _Device) -> Path:
        state_directory = self._directory / "devices" / device.radio.name
        state_directory.mkdir(parents=True)
        survey_path = state_directory / "walk.jsonl"
        survey = self.site.generate_survey(self.rng, 90, 2, device.radio, device.floors)
        write_survey(survey_path, survey)
        run_module("fedloc_edge", "survey", "import", survey_path, "--state", state_directory)
        return state_directory

    def _report_round(self, summary: RoundSummary, model: Model) -> None:
        scores = _score_model(model, self._test_survey)
        error_m = scores.mde_3d or 0.0
        self._round_errors_m.append(error_m)
        print(
            f"{summary.round:8}{error_m:6.1f} m{scores.floor_accuracy:8.1%}"
            f"{summary.uplink_bits:12,}{summary.uplink_bits_max_update:17,}",
            flush=True,
        )

    def _draw_error_map(self, axes: object, label: str, model: Model) -> object:
        survey = self._test_survey
        error_m = Outcomes.from_predictions(predict(model, survey), survey).error_m
        title = f"{label}: {error_m.mean():.1f} m (two buildings, all floors)"
        return draw_error_map(axes, survey.xy, error_m, _COLOUR_SCALE_MAX_M, title)


def _score_model(model: Model, survey: Survey) -> Scores:
    return compute_scores(predict(model, survey), survey)


def _prepare_directory(directory: Path) -> None:
    """Create `directory`, or clear an earlier demo. Raises FedlocError if it holds other files."""
    marker_path = directory / _MARKER_FILE
    try:
        if directory.exists() and any(directory.iterdir()) and not marker_path.exists():
            raise FedlocError(
                f"{directory} holds other files. Choose an empty directory with --output."
            )
        for name in _GENERATED_DIRECTORIES:
            shutil.rmtree(directory / name, ignore_errors=True)
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FedlocError(
            f"Cannot use {directory}: {error.strerror}. Choose another with --output."
        ) from error
    marker_text = "'coordinator demo' generated everything here, and overwrites it.\n"
    write_atomically(marker_path, marker_text.encode())
