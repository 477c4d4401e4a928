import json
from dataclasses import replace

import numpy as np
import pytest

from bare_phone import run_phone_model
from fedloc_edge import Localizer
from fedloc_export.model_file import write_model
from support import run_cli, train_small_model


@pytest.mark.parametrize("has_large_coordinates", [False, True])
def test_phone_model_matches_localizer(tmp_path, model, survey, test_survey, has_large_coordinates):
    if has_large_coordinates:
        model = train_small_model(replace(survey, xy=survey.xy + np.array([-7500, 24_864_900])))
    model_path = tmp_path / "model.tflite"
    directory = tmp_path / "phone"
    write_model(model_path, model)
    run_cli("coordinator", "export", model_path, "--target", "phone", "-o", directory)
    vectors = list(map(json.loads, (directory / "test_vectors.jsonl").read_text().splitlines()))
    scans = [scan.wifi for scan in test_survey]
    expected_fixes = [fix.as_dict() for fix in Localizer.load(model_path).locate_many(scans)]
    scans += [vector["wifi"] for vector in vectors]
    expected_fixes += [vector["fix"] for vector in vectors]

    assert {fix["status"] for fix in expected_fixes} == {"ok", "unknown"}
    for actual, expected in zip(run_phone_model(directory, scans), expected_fixes, strict=True):
        assert actual == pytest.approx({key: expected[key] for key in actual}, abs=0.01)
