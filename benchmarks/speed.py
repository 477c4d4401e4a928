"""The speed of each user-facing operation compared with a peer, on four sites of rising size."""

import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from common import (
    WORK_DIRECTORY,
    ensure_file,
    evaluate_model,
    get_site_paths,
    load_survey,
    print_table,
    run_parts,
    save_survey,
    train_model,
)

# isort: split
from fedloc.federation import codec
from fedloc.model.features import PAPER_FEATURES
from fedloc.model.model import Model
from fedloc.surveys.scan import UNDETECTED_DBM
from fedloc.surveys.site import Site
from fedloc.surveys.survey import Survey
from fedloc.training.new_model import build_metadata
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_edge import Localizer, Tracker
from fedloc_export.model_file import read_model, write_model
from speed_fleet import report_device_memory, report_federated_run
from support import Processes, build_command, run_cli
from timing import (
    HEADINGS,
    PEERS_COMMAND,
    TRAIN_PATH,
    iter_sites,
    measure_command,
    measure_min_call_s,
)

BASELINE_COMMIT = "650cc4b"  # Release 0.1.0.
UPDATE_BYTES = 4000


def run_peer(function_name, *arguments, one_core=False):
    """Measure the function `function_name` of peers.py in a new process."""
    return measure_command([*PEERS_COMMAND, function_name, *arguments], one_core)


def report_central_training():
    def build_row(site_name, train_path):
        model_path = WORK_DIRECTORY / f"timed-{site_name}.tflite"
        training = measure_command(
            build_command("coordinator", "train", train_path, "-o", model_path)
        )
        # Fills the cache of `train_model` for the later parts.
        shutil.copy(
            model_path, WORK_DIRECTORY / f"{train_path.parent.name}-{train_path.name}-0.tflite"
        )
        peer_cells = ("", "")
        if train_path == TRAIN_PATH:
            peer_s = run_peer("time_stock_keras", train_path, 20).value
            peer_cells = (f"{peer_s:,.0f} s", f"{peer_s / training.duration_s:.0f}× faster")
        ap_count = len(read_model(model_path).metadata.schema.aps)
        site_size = f"{len(load_survey(train_path)):,} scans, {ap_count:,} APs"
        return (
            f"`coordinator train`, {site_name} ({site_size})",
            f"{training.duration_s:.1f} s, {training.peak_mb:,.0f} MB",
            *peer_cells,
        )

    print_table(HEADINGS, (build_row(name, train_path) for name, train_path, _ in iter_sites()))


def extract_baseline(directory):
    archive = subprocess.check_output(
        ["git", "archive", BASELINE_COMMIT], cwd=Path(__file__).parents[1]
    )
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory, filter="data")


def report_baseline_comparison():
    """Compare `coordinator train` on the mall with `BASELINE_COMMIT` of this repository."""
    train_path, test_path = get_site_paths("Mall")
    baseline_directory = ensure_file("release", extract_baseline)
    python_path = ":".join(
        str(baseline_directory / name) for name in ("core", "export", "edge", "coordinator")
    )

    def measure_training(*command_prefix):
        model_path = WORK_DIRECTORY / "timed-mall.tflite"
        model_path.unlink(missing_ok=True)
        command = build_command("coordinator", "train", train_path, "-o", model_path)
        duration_s = measure_command([*command_prefix, *command]).duration_s
        error_m = evaluate_model(model_path, test_path)["mde_3d"]
        return duration_s, f"{duration_s:.0f} s, {error_m:.2f} m"

    current_s, current_cell = measure_training()
    baseline_s, baseline_cell = measure_training("env", f"PYTHONPATH={python_path}")
    row = (
        "`coordinator train`, mall",
        current_cell,
        baseline_cell,
        f"{baseline_s / current_s:.1f}×",
    )
    print_table(HEADINGS, [row])


def ensure_untrained_model(site_name, train_path):
    def create_model(path):
        metadata = build_metadata(load_survey(train_path), "default", Site())
        weights = metadata.network.initialize_weights(np.random.default_rng(0))
        write_model(path, Model(metadata, weights))

    return ensure_file(f"untrained-{site_name}.tflite", create_model)


def report_time_to_error():
    """Train on one core from random weights.

    Keras takes 2,000 steps. The NumPy trainer takes as many, or as many more as bring it within
    1% of Keras's error.
    """

    def build_row(site_name, train_path, test_path):
        paths = (ensure_untrained_model(site_name, train_path), train_path, test_path)

        def measure_backend(backend_name, step_count):
            return run_peer(
                "train_from_scratch", backend_name, *paths, step_count, one_core=True
            ).value

        keras_error_m, keras_s, keras_rate = measure_backend("keras", 2000)
        for step_count in (2000, 2300, 2600, 3000, 4000, 6000):
            numpy_error_m, numpy_s, numpy_rate = measure_backend("numpy", step_count)
            if numpy_error_m <= 1.01 * keras_error_m:
                break
        return (
            site_name,
            f"{numpy_s:.1f} s to {numpy_error_m:.2f} m, {step_count:,} steps",
            f"{keras_s:.1f} s to {keras_error_m:.2f} m",
            f"{keras_s / numpy_s:.1f}×",
            f"{numpy_rate:,.0f} against {keras_rate:,.0f}",
        )

    rows = (build_row(name, *paths) for name, *paths in iter_sites() if name != "tiny")
    print_table([*HEADINGS, "Samples a second"], rows)


def report_device_training():
    """Time a round's local steps on a whole survey, and on one floor, which has fewer APs.

    Keras's speed varies between processes, so each trainer gets the better of two.
    """

    def build_row(title, model_path, survey, step_count):
        arguments = (model_path, save_survey(f"device-{title}", survey), step_count)
        fedloc_rate = max(
            run_peer("measure_fedloc_rate", *arguments, one_core=True).value for _ in range(2)
        )
        keras_rate = max(
            run_peer("measure_keras_rate", *arguments, one_core=True).value for _ in range(2)
        )
        return (
            title,
            f"{fedloc_rate:,.0f}",
            f"{keras_rate:,.0f}",
            f"{fedloc_rate / keras_rate:.1f}×",
        )

    def iter_rows():
        for site_name, train_path, _ in iter_sites():
            model_path = train_model(train_path)
            survey = load_survey(train_path)
            step_count = 128 if site_name == "tenfold" else 640
            stride = 1 + len(survey) // 20_001  # At most 20,000 scans.
            yield build_row(
                site_name, model_path, survey.take(np.arange(0, len(survey), stride)), step_count
            )
            if site_name != "tiny":
                floor_mask = (survey.building == survey.building[0]) & (
                    survey.floor == survey.floor[0]
                )
                yield build_row(
                    f"{site_name}, one floor", model_path, survey.take(floor_mask), step_count
                )

    print_table(["Samples a second", "fedloc", "Keras", "Ratio"], iter_rows())


def build_knn_locator(survey: Survey, metric, algorithm):
    """Return a function that locates one {BSSID: dBm} scan with scikit-learn's k-NN."""
    from sklearn.neighbors import KNeighborsRegressor

    ap_indexes = {ap: index for index, ap in enumerate(survey.aps)}
    feature_table = PAPER_FEATURES.table
    features = np.zeros((len(survey), len(ap_indexes)), np.float32)
    features[survey.reading_scan_index, survey.ap] = feature_table[survey.rssi_dbm - UNDETECTED_DBM]
    knn = KNeighborsRegressor(3, metric=metric, algorithm=algorithm).fit(features, survey.xy)

    def locate(wifi):
        scan_features = np.zeros((1, len(ap_indexes)), np.float32)
        for ap in wifi.keys() & ap_indexes.keys():
            scan_features[0, ap_indexes[ap]] = feature_table[wifi[ap] - UNDETECTED_DBM]
        return knn.predict(scan_features)

    return locate


def measure_per_scan_s(locate, scans):
    return measure_min_call_s(lambda: list(map(locate, scans)), 1) / len(scans)


def measure_knn_s(site_name, survey, scans):
    """Return the time per scan of the fastest k-NN variant."""
    variants = [("euclidean", "brute")]
    if site_name != "tenfold":
        variants += [("manhattan", "brute"), ("cosine", "brute"), ("euclidean", "kd_tree")]
    return min(
        measure_per_scan_s(build_knn_locator(survey, *variant), scans) for variant in variants
    )


def measure_invoke_s(model_path):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model_path), num_threads=1)
    interpreter.allocate_tensors()
    for tensor in interpreter.get_input_details():
        interpreter.set_tensor(tensor["index"], np.full(tensor["shape"], -70, np.float32))
    return measure_min_call_s(interpreter.invoke, 600)


def measure_cold_start_s(*command):
    return min(measure_command(command).duration_s for _ in range(10))


def track_scans(localizer, scans):
    tracker = Tracker(localizer)
    for scan_index, scan in enumerate(scans):
        tracker.update(scan, 2.0 * scan_index)


def iter_locating_rows(site_name, train_path, test_path):
    model_path = train_model(train_path)
    test = load_survey(test_path)
    scans = [scan.wifi for scan in test][:200]
    localizer = Localizer.load(model_path)
    locate_s = measure_min_call_s(lambda: localizer.locate_many(scans), 3) / len(scans)
    invoke_s = measure_invoke_s(model_path)
    knn_s = measure_knn_s(site_name, load_survey(train_path), scans[:5])
    yield (
        f"`Localizer.locate` against k-NN, {site_name}",
        f"{locate_s * 1e6:.0f} µs",
        f"{knn_s * 1e6:,.0f} µs",
        f"{knn_s / locate_s:,.0f}× faster",
    )

    track_s = measure_min_call_s(partial(track_scans, localizer, scans), 3) / len(scans)
    track_ratio = track_s / measure_per_scan_s(localizer.locate, scans)
    yield (
        "`Tracker.update` against `locate`",
        f"{track_s * 1e6:.0f} µs",
        "",
        f"{track_ratio:.2f}× its time",
    )
    yield (
        "`locate` against a bare `invoke`",
        "",
        f"{invoke_s * 1e6:.0f} µs",
        f"{locate_s / invoke_s:.2f}× its time",
    )

    scan_path = save_survey(f"{site_name}-one", test.take(np.array([1])))
    executable = Path(sys.executable).with_name("edge-client")
    command_s = measure_cold_start_s(
        executable, "locate", "--model", model_path, "--from", scan_path
    )
    import_s = measure_cold_start_s(
        sys.executable, "-c", "import numpy, ai_edge_litert.interpreter"
    )
    yield (
        "`edge-client locate` against the imports",
        f"{command_s * 1e3:.0f} ms",
        f"{import_s * 1e3:.0f} ms",
        f"{command_s / import_s:.2f}× its time",
    )


def report_locating():
    print_table(HEADINGS, (row for site in iter_sites() for row in iter_locating_rows(*site)))


def report_reading():
    def measure_reader(function_name):
        measurements = (run_peer(function_name, TRAIN_PATH) for _ in range(3))
        return min(measurements, key=lambda measurement: measurement.value)

    fedloc = measure_reader("time_fedloc_reading")
    pandas = measure_reader("time_pandas_reading")
    cells = (f"{reader.value:.2f} s, {reader.peak_mb:.0f} MB" for reader in (fedloc, pandas))
    ratio_cell = f"{fedloc.value / pandas.value:.2f}× its time"
    print_table(HEADINGS, [("Reading UJIIndoorLoc's training file", *cells, ratio_cell)])


def run_one_round(processes, state_directory, model_path, survey_path):
    """Fill the coordinator's `state_directory` with one round, so that `status` has data."""
    port = find_free_port()
    broker_options = ("--broker", f"mqtt://127.0.0.1:{port}")
    device_options = ("--state", processes.directory / "pi")
    run_cli("edge-client", "survey", "import", survey_path, *device_options)
    device = processes.start("edge-client", "run", "--no-scan", *device_options, *broker_options)
    processes.start_mosquitto(port)
    run_cli(
        "coordinator",
        "serve",
        model_path,
        "--state",
        state_directory,
        *broker_options,
        "--rounds",
        1,
    )
    device.kill()


def measure_other_commands(train_path, test_path):
    """Return the formatted duration of each remaining operation, by title."""
    model_path = train_model(train_path)
    weights = read_model(model_path).weights
    payload = codec.encode(weights, UPDATE_BYTES)
    encode_s = measure_min_call_s(lambda: codec.encode(weights, UPDATE_BYTES), 3)
    decode_s = measure_min_call_s(lambda: codec.decode(payload, len(weights)), 3)
    durations = {
        "Encoding 4 kB": f"{encode_s * 1e3:.1f} ms",
        "Decoding it": f"{decode_s * 1e3:.2f} ms",
    }
    with tempfile.TemporaryDirectory() as directory, Processes(Path(directory)) as processes:
        run_one_round(processes, f"{directory}/c", model_path, test_path)
        simulate_options = (
            "--test",
            test_path,
            "--model",
            model_path,
            "--split",
            "iid",
            "--rounds",
            2,
        )
        export = ("coordinator", "export", model_path, "-o", directory)
        survey_import = ("edge-client", "survey", "import", train_path)
        commands = {
            "`simulate`, 5 clients, 2 rounds": (
                "coordinator",
                "simulate",
                train_path,
                *simulate_options,
            ),
            "`evaluate` on the whole survey": ("coordinator", "evaluate", model_path, train_path),
            "`export --target phone`": (*export, "--target", "phone"),
            "`export --target board`": (*export, "--target", "board"),
            "`survey import`": (*survey_import, "--state", f"{directory}/other"),
            "`status`": ("coordinator", "status", "--state", f"{directory}/c"),
            "`--help`": ("coordinator", "--help"),
        }
        for title, arguments in commands.items():
            durations[title] = f"{measure_command(build_command(*arguments)).duration_s:.2f} s"
    return durations


def report_other_commands():
    columns = {name: measure_other_commands(*paths) for name, *paths in iter_sites()}
    rows = ([title, *(column[title] for column in columns.values())] for title in columns["tiny"])
    print_table(["Work", *columns], rows)


if __name__ == "__main__":
    run_parts(
        against_the_release=report_baseline_comparison,
        central_training=report_central_training,
        time_to_error=report_time_to_error,
        device_training=report_device_training,
        federated_run=report_federated_run,
        locating=report_locating,
        reading=report_reading,
        other_commands=report_other_commands,
        device_memory=report_device_memory,
    )
