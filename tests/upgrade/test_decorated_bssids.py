"""Releases up to 0.2.0 stored a decorated BSSID as a label, in models and in device stores."""

import json
from dataclasses import replace

import pytest

from fedloc.model.model import Model
from fedloc.model.schema_delta import SchemaDelta, apply_delta
from fedloc.surveys.scan import Scan
from fedloc.training.proposals import SchemaProposer
from fedloc_coordinator.simulation.simulation import Simulation
from fedloc_edge.locating.localizer import Localizer
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_export.blob import build_blob
from fedloc_export.model_file import read_model, write_model
from fedloc_export.phone import export_phone
from support import build_config

BSSID = "02:1a:0b:c3:04:f5"


@pytest.fixture(params=["wifi-{}", "{}:", "eduroam ({})"])
def decorated_model(request, model):
    decorate = request.param.format
    aps = tuple(
        ap._replace(name=decorate(ap.name), aliases=tuple(map(decorate, ap.aliases)))
        for ap in model.metadata.schema.aps
    )
    schema = replace(model.metadata.schema, aps=aps)
    return Model(replace(model.metadata, schema=schema), model.weights)


def test_model_locates_plain_scans(tmp_path, decorated_model, files, test_survey):
    write_model(tmp_path / "decorated.tflite", decorated_model)
    scans = [scan.wifi for scan in test_survey]
    fixes = Localizer.load(tmp_path / "decorated.tflite").locate_many(scans)
    expected_fixes = Localizer.load(files / "model.tflite").locate_many(scans)
    assert [(fix.x, fix.room) for fix in fixes] == [(fix.x, fix.room) for fix in expected_fixes]


def test_model_keeps_stored_names(tmp_path, decorated_model):
    write_model(tmp_path / "decorated.tflite", decorated_model)
    restored = read_model(tmp_path / "decorated.tflite")
    assert restored.metadata.schema.aps == decorated_model.metadata.schema.aps


def test_board_gets_plain_bssids(decorated_model, model):
    keys = sorted(bytes.fromhex(name.replace(":", "")) for name in model.metadata.schema.names)
    assert b"".join(keys) in build_blob(decorated_model).content


def test_phone_gets_plain_bssids(tmp_path, decorated_model, model):
    export_phone(decorated_model, tmp_path / "phone")
    labels = json.loads((tmp_path / "phone/labels.json").read_text())
    assert tuple(labels["aps"]) == model.metadata.schema.names


def test_plain_survey_adds_no_duplicate_ap(decorated_model, model, survey):
    stronger_survey = replace(survey, rssi_dbm=survey.rssi_dbm + 8)
    delta = SchemaProposer(stronger_survey).propose(decorated_model.metadata)
    assert delta.aps
    assert apply_delta(decorated_model, delta).metadata.schema.names == model.metadata.schema.names


@pytest.mark.parametrize("decorated_model", ["wifi-{}"], indirect=True)
def test_fleet_updates_decorated_aps(decorated_model, model, survey):
    stronger_survey = replace(survey, rssi_dbm=survey.rssi_dbm + 15)
    published = Simulation(decorated_model, {"pi": stronger_survey}, build_config()).run(2)
    assert published.metadata.schema.aps != decorated_model.metadata.schema.aps
    assert published.metadata.schema.names == model.metadata.schema.names


def test_outdated_ap_has_plain_names(decorated_model, model):
    names = decorated_model.metadata.schema.aps[0].names
    updated = apply_delta(decorated_model, SchemaDelta(retired=names, outdated=names))
    assert updated.metadata.schema.outdated[0].names == model.metadata.schema.aps[0].names


def load_stored_surveys(directory, *wifi_by_survey):
    store = DeviceStore(directory)
    for wifi in wifi_by_survey:
        scan = Scan(wifi, room="Lab", bands=dict.fromkeys(wifi, 5))
        store.add_survey("survey", "import", Scan({}), [scan])
    return store.load()


def test_store_merges_spellings(tmp_path):
    survey = load_stored_surveys(
        tmp_path, {f"{BSSID}:": -55, f"wifi-{BSSID}": -50}, {f"eduroam {BSSID}": -60}, {BSSID: -70}
    )
    assert [scan.wifi for scan in survey] == [{BSSID: -50}, {BSSID: -60}, {BSSID: -70}]


def test_store_keeps_bands(tmp_path):
    assert load_stored_surveys(tmp_path, {f"{BSSID}:": -55}).bands == {BSSID: 5}


def test_store_keeps_distinct_labels(tmp_path):
    wifi = {f"rx1-{BSSID}": -50, f"rx2-{BSSID}": -60}
    assert [scan.wifi for scan in load_stored_surveys(tmp_path, wifi)] == [wifi]
