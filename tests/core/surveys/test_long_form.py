"""Grouping the rows of a long-form table into scans."""

import pytest

from fedloc.errors import FedlocError
from fedloc.surveys.files.read import read_survey


@pytest.fixture
def read_scans(tmp_path):
    def read_rows(header, *groups):
        """Each group is the label cells, and the readings of its rows, as in "a50 b60"."""
        rows = [
            f"{labels},{reading[0]},-{reading[1:]}"
            for labels, readings in groups
            for reading in readings.split()
        ]
        (tmp_path / "survey.csv").write_text("\n".join([f"{header},ap,rssi", *rows]))
        return [scan.wifi for scan in read_survey(tmp_path / "survey.csv")]

    return read_rows


@pytest.mark.parametrize("readings", ["a52 a50 b60 b61", "a50 b61 a52 b60", "a50 b60 a110"])
@pytest.mark.parametrize(
    ("heading", "first", "second"),
    [("scan", "0", "1"), ("time", "2026-03-05 10:00:00", "2026-03-05 10:00:05")],
)
def test_repeats_within_scan_are_merged(read_scans, heading, first, second, readings):
    scans = read_scans(f"room,{heading}", (f"lab,{first}", readings), (f"lab,{second}", "a55 b65"))
    assert scans == [{"a": -50, "b": -60}, {"a": -55, "b": -65}]


@pytest.mark.parametrize(("header", "labels"), [("room", "lab"), ("room,scan", "lab,")])
def test_repeat_without_identifier_starts_scan(read_scans, header, labels):
    assert read_scans(header, (labels, "a50 b60 a52")) == [{"a": -50, "b": -60}, {"a": -52}]


@pytest.mark.parametrize("time", ["2026-03-05", "2026-03-05 10:15"])
def test_scans_sharing_coarse_time_stay_separate(read_scans, time):
    scans = read_scans("room,time", (f"lab,{time}", "a50 b60 a52 b61"))
    assert scans == [{"a": -50, "b": -60}, {"a": -52, "b": -61}]


def test_consecutive_repeats_at_coarse_time_are_merged(read_scans):
    scans = read_scans("room,time", ("lab,2026-03-05 10:15", "a50 a50 b60 b60"))
    assert scans == [{"a": -50, "b": -60}]


def test_scans_sharing_session_time_stay_separate(read_scans):
    scans = read_scans("room,time", ("lab,2026-03-05 10:15:07", "a50 b60 " * 5))
    assert scans == [{"a": -50, "b": -60}] * 5


def test_reused_scan_number_starts_scan(read_scans):
    scans = read_scans("room,scan", ("lab,0", "a50 b60"), ("lab,1", "a51"), ("lab,0", "a52 b62"))
    assert scans == [{"a": -50, "b": -60}, {"a": -51}, {"a": -52, "b": -62}]


@pytest.mark.parametrize("number", ["1.0", "01", "１"])
def test_number_spelling_does_not_split_scan(read_scans, number):
    scans = read_scans("room,scan", ("lab,1", "a50"), (f"lab,{number}", "b60"))
    assert scans == [{"a": -50, "b": -60}]


def test_interleaved_rows_are_grouped(read_scans):
    scans = read_scans("room,scan", ("lab,0", "a50"), ("lab,1", "a51"), ("lab,0", "b60"))
    assert scans == [{"a": -50, "b": -60}, {"a": -51}]


def test_repeats_without_identifier_are_rejected(read_scans):
    with pytest.raises(FedlocError, match="consecutive rows repeat an AP"):
        read_scans("room", ("lab", "a50 a50 b60 b60 c70 c70 " * 2))


@pytest.mark.parametrize(
    "labels",
    [
        "1.0,2,2,Café A",
        "1,2,2.0,Café A",
        "1,2,2,CAFÉ A ",
        "1,2,2,Cafe\u0301\u00a0A",
        "1,2,2,Café A.",
        "1,2,2,Café Ａ",
    ],
)
def test_label_spelling_does_not_split_scan(read_scans, labels):
    scans = read_scans("x,y,floor,room", ("1,2,2,Café A", "a50"), (labels, "b60"))
    assert scans == [{"a": -50, "b": -60}]
