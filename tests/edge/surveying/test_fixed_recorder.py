from dataclasses import replace

import numpy as np
import pytest

from fedloc.surveys.scan import Scan
from fedloc.surveys.scanner_output.readings import ScanResult
from fedloc_edge.storage import surveys as store_module
from fedloc_edge.storage.survey_info import compute_revision
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_edge.survey_status import RecordingState
from fedloc_edge.surveying.fixed_recorder import FixedRecorder


class TestFixedRecorder:
    @pytest.fixture
    def store(self, tmp_path):
        store = DeviceStore(tmp_path)
        store.add_survey("desk", "fixed", Scan({}, 1, 2, "A", "0"))
        return store

    def record_scans(self, synthetic_site, store, seed, scan_count, replaced_aps=()):
        recorder = FixedRecorder(store, store.list_surveys()[0])
        for scan in synthetic_site.generate_survey(
            np.random.default_rng(seed), 1, scan_count, levels=[(0, 0)]
        ):
            recorder.add_reading(
                ScanResult(
                    replace(
                        scan,
                        wifi={
                            f"{ap}'" if ap in replaced_aps else ap: rssi_dbm
                            for ap, rssi_dbm in scan.wifi.items()
                        },
                    )
                )
            )
        return store.list_surveys()[0]

    def test_storage_is_bounded_and_keeps_revision(self, synthetic_site, store, monkeypatch):
        monkeypatch.setattr(store_module, "MAX_FIXED_SCANS", 80)
        early = self.record_scans(synthetic_site, store, 0, 100)
        late = self.record_scans(synthetic_site, store, 0, 6000)
        assert late.scan_count == 80
        assert late.status.recording_state == RecordingState.ACTIVE
        assert late.write_count < 40
        assert compute_revision([early]) == compute_revision([late])

    def test_labelling_pauses_while_moved(self, synthetic_site, store):
        initial = self.record_scans(synthetic_site, store, 0, 100)
        moved = self.record_scans(synthetic_site, store, 1, 1000)
        assert moved.status.recording_state == RecordingState.PAUSED
        assert moved.scan_count == initial.scan_count
        assert (
            self.record_scans(synthetic_site, store, 0, 20).status.recording_state
            == RecordingState.ACTIVE
        )

    def test_replaced_aps_do_not_pause(self, synthetic_site, store):
        self.record_scans(synthetic_site, store, 0, 100)
        assert (
            self.record_scans(
                synthetic_site, store, 0, 400, replaced_aps=synthetic_site.aps[::3]
            ).status.recording_state
            == RecordingState.ACTIVE
        )
