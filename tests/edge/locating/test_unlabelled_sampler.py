from fedloc.model.fix import Fix
from fedloc.surveys.scan import Scan
from fedloc_edge.locating import unlabelled_sampler
from fedloc_edge.storage.state_directory import StateDirectory


def simulate_walk(sampler, scan_count, interval_s=5.0):
    for index in range(scan_count):
        scan = Scan({"ap": -50}, time_s=1.8e9 + interval_s * index)
        sampler.add_scan(scan, Fix("ok", x=float(index), y=0.0), 4.0)


def test_wipe_discards_buffered_scans(tmp_path):
    store = StateDirectory(tmp_path).store.unlabelled
    sampler = unlabelled_sampler.UnlabelledSampler(store)
    simulate_walk(sampler, 100)
    store.wipe()
    sampler.flush()
    assert len(store.load()) == 0
    simulate_walk(sampler, 40)
    sampler.flush()
    assert len(store.load()) == 40


def test_sparse_scans_are_written(tmp_path, monkeypatch):
    monkeypatch.setattr(unlabelled_sampler, "_WRITE_INTERVAL_S", 0.0)
    store = StateDirectory(tmp_path).store.unlabelled
    simulate_walk(unlabelled_sampler.UnlabelledSampler(store), 5, interval_s=180.0)
    assert len(store.load()) == 5


def test_stationary_device_evicts_no_other_area(tmp_path):
    store = StateDirectory(tmp_path).store.unlabelled
    sampler = unlabelled_sampler.UnlabelledSampler(store)
    simulate_walk(sampler, 160)
    for hour in range(30):
        for index in range(64):
            stationary_scan = Scan({"dock": -50}, time_s=1.9e9 + 3600 * hour + index)
            sampler.add_scan(stationary_scan, Fix("ok", x=-50.0, y=0.0), 4.0)
        sampler.flush()
    detected_ap_mask = [next(iter(scan.wifi)) for scan in store.load()]
    assert detected_ap_mask.count("ap") == 160
    assert detected_ap_mask.count("dock") == 128
