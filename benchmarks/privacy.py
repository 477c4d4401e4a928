"""A privacy audit: what the coordinator and other devices can infer about one device's scans.

Each attack knows the model and the code. The attack on RSSI is also fitted on devices whose RSSI
it is given, which an attacker could obtain by simulation.
"""

from dataclasses import dataclass

import numpy as np

from common import (
    UPLINK_BITS,
    get_site_paths,
    load_survey,
    print_table,
    run_parts,
    sample_point_mask,
    sample_points,
    save_survey,
    train_model,
)

# isort: split
from fedloc.federation.coverage import decode_ap_observations
from fedloc.federation.downlink import TrainConfig
from fedloc.federation.local.trainer import LocalTrainer
from fedloc.federation.local.unlabelled_data import UnlabelledData
from fedloc.federation.local.update import UpdateTask, build_update
from fedloc.federation.uplink import RoundId, Update
from fedloc.model.inference import get_ap_indexes
from fedloc.model.model import Model
from fedloc.model.schema import Schema
from fedloc.radio_map.synthetic_scans import estimate_ap_locations
from fedloc.surveys.scan import Scan
from fedloc.surveys.survey import Survey
from fedloc.training.examples import get_class_labels
from fedloc.upkeep.review import Sighting
from fedloc_coordinator.simulation.simulation import Simulation
from fedloc_coordinator.simulation.splits import split_survey
from fedloc_export.model_file import read_model
from support import build_config

VICTIM_COUNT = 40
FOLD_COUNT = 5
SCANS_PER_CART = 150
FLOOR_PENALTY_M = 30
AP_KERNEL_SIGMA_M = 8
OBSERVER_TITLES = {
    "baseline": "Someone who sees no message",
    "coordinator": "The coordinator",
    "single": "Another device, if the victim is alone in the round",
    "crowd": "Another device, with four surveying devices in the round",
}


@dataclass(frozen=True)
class AttackResult:
    """One observer's attack on one victim. The arrays have a row for each frequent AP."""

    position_error_m: float
    features: np.ndarray
    true_rssi_dbm: np.ndarray


def run_round(model, surveys):
    """Return the update of the device "victim", and the model that the round publishes."""
    payloads = []

    def capture_message(message):
        if message.topic.endswith("/victim/update"):
            payloads.append(message.payload)
        return (message,)

    # Without safeguards, every candidate is published: the attacker's best case.
    simulation = Simulation(
        model, surveys, build_config(safeguards=False), transport=capture_message
    )
    published_model = simulation.run(1)
    return Update.unpack(payloads[0]), published_model


def decode_weight_delta(model: Model, update: Update):
    delta = np.zeros_like(model.weights)
    weight_indexes, values = update.decode_changes(model.metadata)
    delta[weight_indexes] = values
    return delta


def compute_broadcast_delta(model: Model, published_model: Model):
    """Return the change to the weights of `model`, without the parameter groups that were added."""
    metadata = published_model.metadata
    existing_mask = np.ones(metadata.group_count, bool)
    for table_name in ("aps", "places"):
        old_indexes = metadata.schema.map_indexes_to(model.metadata.schema, table_name)
        existing_mask[metadata.get_group_slice(table_name)] = old_indexes >= 0
    return published_model.weights[metadata.get_weight_indexes(existing_mask)] - model.weights


def compute_cell_evidence(model: Model, delta):
    """Return each grid cell's weight increase.

    Hidden activations are non-negative, so an increase makes that cell more probable.
    """
    return model.metadata.network.get_matrices(delta)["places"].sum(axis=0).clip(0)


def estimate_position(schema: Schema, evidence):
    """Return the centroid of the grid cells' `evidence` within two cells of its maximum."""
    anchors_m = schema.anchors_m + schema.origin_m
    near_mask = np.hypot(*(anchors_m - anchors_m[evidence.argmax()]).T) <= 2 * schema.cell_m
    return np.average(anchors_m, 0, evidence * near_mask + 1e-12)


def compute_mean_rssi(survey: Survey, schema: Schema):
    """Return each AP's mean RSSI, and a mask of the APs detected in over half of the scans."""
    ap_indexes = get_ap_indexes(survey, schema)[survey.ap]
    known_mask = ap_indexes >= 0
    detection_counts = np.bincount(ap_indexes[known_mask], minlength=len(schema.aps))
    totals_dbm = np.bincount(ap_indexes[known_mask], survey.rssi_dbm[known_mask], len(schema.aps))
    return totals_dbm / np.maximum(detection_counts, 1), 2 * detection_counts > len(survey)


def cross_validate_rssi_attack(results: list[AttackResult]):
    """Return the mean error in dB of a quadratic ridge regression, fitted on the other victims."""
    features = np.concatenate([result.features for result in results])
    targets_dbm = np.concatenate([result.true_rssi_dbm for result in results])
    victim_indexes = np.repeat(
        np.arange(len(results)), [len(result.features) for result in results]
    )
    standardized = (features - features.mean(0)) / (features.std(0) + 1e-9)
    linear_terms = np.column_stack([np.ones(len(features)), standardized])
    terms = (linear_terms[:, :, None] * linear_terms[:, None, :]).reshape(len(features), -1)
    errors_db = []
    for fold_index in range(FOLD_COUNT):
        test_mask = victim_indexes % FOLD_COUNT == fold_index
        train_terms = terms[~test_mask]
        gram_matrix = train_terms.T @ train_terms + np.eye(terms.shape[1])
        coefficients = np.linalg.solve(gram_matrix, train_terms.T @ targets_dbm[~test_mask])
        errors_db.append(np.abs(terms[test_mask] @ coefficients - targets_dbm[test_mask]))
    return np.concatenate(errors_db).mean()


def attack_victim(model: Model, victim: Survey, crowd, ap_locations_m, default_position_m):
    """Return each observer's `AttackResult`. One with no evidence guesses `default_position_m`."""
    schema = model.metadata.schema
    update, single_model = run_round(model, {"victim": victim})
    _, crowd_model = run_round(model, {"victim": victim, **crowd})
    deltas = {
        "baseline": np.zeros_like(model.weights),
        "coordinator": decode_weight_delta(model, update),
        "single": compute_broadcast_delta(model, single_model),
        "crowd": compute_broadcast_delta(model, crowd_model),
    }
    cell_counts = update.decode_counts(model.metadata)[
        model.metadata.get_group_slice("places")
    ].clip(0)
    mean_rssi_dbm, frequent_mask = compute_mean_rssi(victim, schema)
    ap_distances_m = np.hypot(*(ap_locations_m - victim.xy[0]).T)
    results = {}
    for observer, delta in deltas.items():
        evidence = cell_counts if observer == "coordinator" else compute_cell_evidence(model, delta)
        position_m = estimate_position(schema, evidence) if evidence.any() else default_position_m
        ap_norms = np.linalg.norm(model.metadata.network.get_input_weights(delta), axis=1)[
            frequent_mask
        ]
        features = [
            np.log(5 + ap_distances_m)[frequent_mask],
            schema.effective_peaks_dbm[frequent_mask],
            np.log(ap_norms + 1e-3),
            ap_norms / (ap_norms.max() + 1e-9),
            ap_norms > 0,
        ]
        position_error_m = np.hypot(*(position_m - victim.xy[0]))
        results[observer] = AttackResult(
            position_error_m, np.column_stack(features), mean_rssi_dbm[frequent_mask]
        )
    return results


def report_fixed_devices():
    """Attack fixed devices on UJIIndoorLoc.

    Each victim holds the scans of one untrained reference point in an existing grid cell. A new
    grid cell would be announced to everyone.
    """
    survey = load_survey(get_site_paths("UJIIndoorLoc")[0])
    train_mask = sample_point_mask(survey, 0.7, 0)
    model = read_model(train_model(save_survey("privacy-seed", survey.take(train_mask))))
    schema = model.metadata.schema
    remainder = survey.take(~train_mask)
    ap_locations_m = estimate_ap_locations(model, schema.aps).xy
    existing_cell_mask = get_class_labels(remainder, schema)["places"] >= 0
    points = sample_points(remainder.take(existing_cell_mask), VICTIM_COUNT, 0)
    crowd = split_survey(remainder.take(~np.isin(remainder.point_hashes, points)), "iid", 4)
    victims = (remainder.take(remainder.point_hashes == point) for point in points)
    attacks = [
        attack_victim(model, victim, crowd, ap_locations_m, survey.xy.mean(0)) for victim in victims
    ]
    rows = []
    for observer, title in OBSERVER_TITLES.items():
        results = [attack[observer] for attack in attacks]
        median_error_m = np.median([result.position_error_m for result in results])
        rows.append(
            (title, f"{median_error_m:.1f} m", f"{cross_validate_rssi_attack(results):.1f} dB")
        )
    print_table(["Who", "Position, median error", "Mean RSSI there, given the position"], rows)


def get_reported_observations(model, walk):
    """Return the AP observations in the update of a device with `walk` as its unlabelled scans."""
    task = UpdateTask(model, TrainConfig(), RoundId(0, 0, 0, 0, b""), 0, UPLINK_BITS)
    unlabelled_data = UnlabelledData(
        Survey.from_scans(Scan(scan.wifi, time_s=scan.time_s) for scan in walk)
    )
    payload = build_update(task, LocalTrainer(Survey.from_scans([]), ()), unlabelled_data).payload
    return decode_ap_observations(Update.unpack(payload).sightings, len(model.metadata.schema.aps))[
        0
    ]


def report_carts():
    """Attack carts in the mall, each with `SCANS_PER_CART` unlabelled scans of the test walks.

    The attack ranks grid cells by the APs that the cart reports around each, and selects as many
    cells as the cart visited.
    """
    train_path, test_path = get_site_paths("Mall")
    model = read_model(train_model(train_path))
    survey = load_survey(test_path)
    schema = model.metadata.schema
    ap_locations = estimate_ap_locations(model, schema.aps)
    anchors_m = schema.anchors_m + schema.origin_m
    cell_floors = np.array([cell.floor for cell in schema.grid_cells])

    def compute_cell_distances_m(xy, floors):
        horizontal_m = np.hypot(*np.moveaxis(anchors_m[:, None] - xy, -1, 0))
        other_floor_mask = cell_floors[:, None] != np.asarray(floors, str)
        return horizontal_m + np.where(other_floor_mask, FLOOR_PENALTY_M, 0)

    ap_distances_m = compute_cell_distances_m(ap_locations.xy, ap_locations.floor)
    proximity = np.exp(-0.5 * (ap_distances_m / AP_KERNEL_SIGMA_M) ** 2)
    precisions = []
    baseline_precisions = []
    for start_index in range(0, len(survey) - SCANS_PER_CART, SCANS_PER_CART):
        walk = survey.take(np.arange(start_index, start_index + SCANS_PER_CART))
        visited_mask = (
            compute_cell_distances_m(walk.xy, walk.floor).min(axis=1) <= 2 * schema.cell_m
        )
        observations = get_reported_observations(model, walk)
        evidence = np.select(
            [observations == Sighting.AT_HOME, observations >= Sighting.HEARD], [2.0, 1.0]
        )
        cell_scores = (proximity @ evidence) / (proximity.sum(axis=1) + 0.5)
        selected_indexes = np.argsort(-cell_scores)[: visited_mask.sum()]
        precisions.append(visited_mask[selected_indexes].mean())
        baseline_precisions.append(visited_mask.mean())
    rows = [
        (OBSERVER_TITLES["baseline"], f"{np.mean(baseline_precisions):.0%}"),
        (OBSERVER_TITLES["coordinator"], f"{np.mean(precisions):.0%}"),
    ]
    print_table(["Who", "Selected grid cells that the cart visited"], rows)


if __name__ == "__main__":
    run_parts(fixed_devices=report_fixed_devices, carts=report_carts)
