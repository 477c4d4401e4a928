from dataclasses import replace

import numpy as np
import pytest

from browser import LAPTOP, PHONE, launch_chromium
from fedloc.model.inference import predict
from fedloc.surveys.files.write import write_survey
from fedloc_coordinator.evaluation.figures import PHONE_FIGURE_WIDTH_IN
from fedloc_coordinator.evaluation.report import render_report
from fedloc_coordinator.evaluation.runner import evaluate_model
from support import run_cli


@pytest.fixture(scope="module")
def report_url(files, tmp_path_factory):
    report_path = tmp_path_factory.mktemp("report") / "report.html"
    arguments = (files / "model.tflite", files / "test.csv", "--report", report_path)
    run_cli("coordinator", "evaluate", *arguments)
    return report_path.as_uri()


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.mark.parametrize("viewport", [PHONE, LAPTOP])
def test_report_fits_viewport(browser, report_url, viewport):
    browser.open(report_url, viewport)
    assert browser.fits_viewport()


def test_tables_fit_laptop(browser, report_url):
    browser.open(report_url, LAPTOP)
    table_widths = [table.size["width"] for table in browser.find_all("table")]
    assert max(table_widths) <= browser.get_bounding_box("h1")["width"]


def test_floor_maps_are_legible_on_phone(browser, report_url, test_survey):
    browser.open(report_url, PHONE)
    widths_px = [image.size["width"] for image in browser.find_all(".maps img")]
    assert len(widths_px) == len(set(zip(test_survey.building, test_survey.floor, strict=True)))
    assert min(widths_px) / PHONE_FIGURE_WIDTH_IN > 80


def test_confusion_ignores_letter_case(model, test_survey):
    scans = test_survey.take(np.arange(2))
    scans = replace(scans, room=np.array(["kitchen", "kitchen"], object))
    predictions = replace(predict(model, scans), room=np.array(["Kitchen", "Kitchen"], object))
    page = render_report(model, scans, {"fedloc": predictions})
    assert "<tr><td>kitchen</td><td>2</td></tr>" in page


def test_room_accuracy_uses_outlines(files, survey, test_survey, tmp_path):
    for name, scans in {"survey": survey, "test": test_survey}.items():
        write_survey(tmp_path / f"{name}.csv", replace(scans, room=np.full(len(scans), "", object)))
    result = evaluate_model(
        files / "model.tflite",
        tmp_path / "test.csv",
        columns={},
        training_survey_path=tmp_path / "survey.csv",
    )
    expected = evaluate_model(files / "model.tflite", files / "test.csv", columns={})
    assert result.scores.room_accuracy == pytest.approx(expected.scores.room_accuracy)
    assert result.to_dict()["knn"]["room_accuracy"] > 0.5


def test_board_baseline_ignores_5_ghz(files, survey, test_survey, tmp_path):
    bands = dict.fromkeys(survey.aps[::2], 5)
    write_survey(tmp_path / "test.jsonl", replace(test_survey, bands=bands))

    def score_baselines(training_survey):
        write_survey(tmp_path / "survey.jsonl", training_survey)
        return evaluate_model(
            files / "model.tflite",
            tmp_path / "test.jsonl",
            columns={},
            training_survey_path=tmp_path / "survey.jsonl",
            only_2_4_ghz=True,
        ).baseline_scores

    dual_band_survey = replace(survey, bands=bands)
    assert score_baselines(dual_band_survey) == score_baselines(dual_band_survey.to_2_4_ghz())
