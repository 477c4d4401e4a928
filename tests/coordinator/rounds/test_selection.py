from fedloc.federation.channel import Channel
from fedloc_coordinator.config import CoordinatorConfig, FederationSettings
from fedloc_coordinator.rounds.device_registry import DeviceRecord
from fedloc_coordinator.rounds.selection import select_cohort


def test_faded_device_is_invited_rarely():
    config = CoordinatorConfig(Channel(), FederationSettings(max_clients=3))
    devices = {name: DeviceRecord() for name in "abcdez"}
    snrs = dict.fromkeys("abcde", 100.0) | {"z": 0.005}
    cohorts = []
    for round_number in range(1, 41):
        cohorts.append(select_cohort(devices, snrs, round_number, 200_000, config))
        for name in cohorts[-1].budgets:
            devices[name] = DeviceRecord(last_invited=round_number)
    invitation_counts = {
        name: sum(name in cohort.budgets for cohort in cohorts) for name in devices
    }
    assert 1 <= invitation_counts.pop("z") <= 6
    assert min(invitation_counts.values()) >= 20
    assert all(cohort.downlink_bits > 10**6 for cohort in cohorts if "z" not in cohort.budgets)


def test_new_data_has_priority():
    devices = {
        "old": DeviceRecord(revision=1, learned_revision=1),
        "recent": DeviceRecord(revision=2, learned_revision=1),
    }
    config = CoordinatorConfig(federation=FederationSettings(max_clients=1))
    cohort = select_cohort(devices, dict.fromkeys(devices, 100.0), 1, 1, config)
    assert list(cohort.budgets) == ["recent"]
