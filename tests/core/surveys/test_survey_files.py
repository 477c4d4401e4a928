import contextlib
import datetime
import gzip
import math

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloc.errors import FedlocError
from fedloc.model.features import PAPER_FEATURES, count_detections, select_visible_aps
from fedloc.surveys.files.headings import parse_columns
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.files.write import would_lose_scans, write_survey
from fedloc.surveys.geography import Origin
from fedloc.surveys.scan import UNDETECTED_DBM, Scan, to_json_label
from fedloc.surveys.survey import Survey
from support import get_shared_path

A = "aa:bb:cc:00:00:01"
B = "aa:bb:cc:00:00:02"
CLEAN = f"x,y,floor,{A},{B}\n1.5,2,B1,-50,\n8,2.25,-1,-70,-61\n"
EXPECTED = [({A: -50}, 1.5, 2.0, "B1"), ({A: -70, B: -61}, 8.0, 2.25, "-1")]
FILE_VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "a row of units": CLEAN.replace("\n", "\n[m],[m],,dBm,dBm\n", 1),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title and blank rows": "Survey of the east wing, March\n\n"
    + CLEAN.replace("\n", "\n,,,,\n\n"),
    "order, case and dashes": (
        "AA-BB-CC-00-00-02, Floor ,Y (m),X (m),AABBCC000001\n,B1,2,1.5,-50\n-61,-1.0,2.25,8,-70\n"
    ),
    "notes and numbers": (
        f'x,y,floor,notes,temp,{A},{B}\n1.5,2,B1,"door, open",21,-50,\n8,2.25,-1,-,-3,-70,-61\n'
    ),
    "long form": (
        f"x,y,floor,bssid,rssi\n1.5,2,B1,{A},-50\n8,2.25,-1,{A},-70\n8,2.25,-1,{B},-61 dBm\n"
    ),
    "long form with a filler": (
        f"x,y,floor,bssid,rssi\n1.5,2,B1,{A},-50\n1.5,2,B1,{B},-100\n"
        f"8,2.25,-1,{A},-70\n8,2.25,-1,{B},-61\n"
    ),
    "a note of two lines": (
        f'x,y,floor,notes,{A},{B}\n1.5,2,B1,"door,\nopen",-50,\n8,2.25,-1,,-70,-61\n'
    ),
    "centimetres and padded headings": (
        f"# Position X (cm),y_cm,Floor No,{A},{B}\n150,200,B1,-50,\n800,225,-1,-70,-61\n"
    ),
    "metres under longitude and latitude": CLEAN.replace("x,y", "LONGITUDE,LATITUDE"),
    "Android's level": (
        f"x,y,floor,SSID,BSSID,level\n"
        f"1.5,2,B1,a,{A},-50\n8,2.25,-1,a,{A},-70\n8,2.25,-1,b,{B},-61\n"
    ),
    "prefixed BSSIDs": CLEAN.replace("aa:", "wifi-aa:"),
    "BSSIDs in brackets": CLEAN.replace(A, f"RSSI ({A})").replace(B, f"Phone [{B}]"),
    "BSSIDs with statistics": (
        f"x,y,floor,{A}_mean,{B}_mean,{A}_std\n1.5,2,B1,-50,,2.5\n8,2.25,-1,-70,-61,1.5\n"
    ),
    "long form with decorated BSSIDs": (
        f"x,y,floor,bssid,rssi\n1.5,2,B1,{A}:,-50\n8,2.25,-1,{A},-70\n8,2.25,-1,guest/{B},-61\n"
    ),
    "a heading of two lines": CLEAN.replace("x,y", '"x\n(m)","y\n(m)"'),
    "full-width digits": CLEAN.replace("1.5", "１．５"),
    "full-width brackets": CLEAN.replace("x,y", "x（m）,y（m）"),
    "three decimals": CLEAN.replace("1.5", "1.500"),
    "three decimals after a comma": CLEAN.replace(",", ";")
    .replace("1.5", "1,500")
    .replace(".", ","),
    "pairs with a repeated AP": (
        f"x,y,floor,MAC1,Signal1,MAC2,Signal2\n1.5,2,B1,{A},-50,{A},-55\n"
        f"8,2.25,-1,{B},-61,{A},-70\n"
    ),
    "JSON with a repeated AP": (
        f'{{"x":1.5,"y":2,"floor":"B1","wifi":{{"{A}":-50,"{A}:":-55}}}}\n'
        f'{{"x":8,"y":2.25,"floor":-1,"wifi":{{"{A}":-70,"guest {B}":-61}}}}'
    ),
    "pairs of columns": (
        f"x,y,floor,MAC1,Signal1,MAC2,Signal2\n1.5,2,B1,{A},-50,,\n8,2.25,-1,{B},-61,{A},-70\n"
    ),
    "JSON lists of APs": (
        f'{{"pose":{{"x":1.5,"y":2}},"floor":"B1","aps":[{{"bssid":"{A}","rssi":-50}}]}}\n'
        f'{{"x":8,"y":2.25,"floor":-1,"wifi":[{{"mac":"{A}","level":-70}},{{"mac":"{B}","level":-61}}]}}'
    ),
    "JSON lines": (
        f'{{"x":1.5,"y":2,"floor":"B1","wifi":{{"{A}":-50}}}}\n\n'
        f'{{"x":8,"y":2.25,"floor":-1,"wifi":{{"{A}":-70,"{B.upper()}":-61}}}}'
    ),
    **{
        f"undetected as {cell}": CLEAN.replace("-50,", f"-50,{cell}")
        for cell in ("100", "0", "-105", "-110", "NaN", "-100")
    },
}
INVALID_FILES = {
    CLEAN.replace("-61", "strong"): "row 3, column 'aa:bb:cc:00:00:02'",
    CLEAN.replace("-61", "61"): "row 3.*not a signal strength",
    CLEAN.replace("8,", "eight,"): "row 3: 'eight' is not a number",
    CLEAN.replace("8,", ","): "row 3: it has only one of x and y",
    CLEAN[:-9]: "row 3 has 3 cells",
    CLEAN.replace(B, A.upper()): "are one AP",
    f"x,y,floor,{A}\n-0.06912,39.99301,1,-50\n-0.06930,39.99310,1,-60\n": "degrees",
    "x,y,floor,notes\n1,2,3,hello\n": "no column holds signal strengths",
    f'x,y,{A},note\n1,2,-50,"big hall\n3,4,-60,\n5,6,-70,\n': "row 2 opens a quote",
    f'x,y,{A},note\n1,2,-50,ward\n3,4,-60,"\n5,6,-70,"\n': "row 3 opens a quote",
    f"x,y,bssid,strength\n1,2,{A},-50\n1,2,{B},-60\n": "hold each row's rssi.*x='x'.*--column",
    f"x,y,Etage,bssid,rssi\n1,2,3,{A},-50\n": "'Etage' is not understood, and may be the floor",
    f"X (px),Y (px),{A}\n1,2,-50\n": "pixels",
    f"Rechts,Hoch,floor,{A}\n1,2,3,-50\n": "no column gives the position.*--column",
    '[{"x": 1, "y": 2, "wifi": {}}]': "one JSON list",
    "room,time,ap,dbm\nlab,1.01,a,-50\nlab,1.02,b,-60\nlab,1.03,c,-70\n": "a scan of its own",
    f"x,y,{A}\n0,0,-50\n" + "".join(f"1.120{n},51.5,-50\n" for n in range(5)): "degrees",
    f"lat,lon,{A}\n48.1,,-50\n": "row 2: it has only one of latitude and longitude",
    CLEAN.replace("8,", '"1,204",'): "row 3: ',' in '1,204' may be a decimal mark or a thousands",
    f"x;y;{A}\n1,5;2;-50\n1.204;2;-50\n": "row 3: '.' in '1.204' may be a decimal mark",
    f"% WIFI;Time;SSID;BSSID;RSS\nACCE;0.5;0.1;9.8\nWIFI;1.0;guest;{A};-50\n": "sensor log.*line 2",
    f"1700\tTYPE_WAYPOINT\t1\t2\n1701\tTYPE_WIFI\tguest\t{A}\t-50\n": "sensor log.*TYPE_WAYPOINT",
    "// exported\n" + '{"room": "lab", "wifi": {"a": -50}}\n' * 2: "line 1 is not complete",
    f"x;y;{A}\n1.500;800;-50\n": "row 2: '.' in '1.500' may be a decimal mark",
    f"x,y,{A}\n": "a header but no scans",
    "x,y,bssid,rssi\n": "but no scans",
    "just some words\n": "no header",
    "": "empty",
    '{"x": 1, "y": 2, "wifi": {"a": -5': "line 1 is not complete JSON",
}
SHEET_ROWS = [
    ["x", "y", "floor", "date", "time", "notes", A, B],
    [1.5, 2, "B1", datetime.date(2024, 3, 5), datetime.time(10, 15), "door open\nfan on", -50],
    [8, 2.25, -1, None, None, None, -70, -61],
]


def read_content(directory, content, name="survey.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_survey(directory / name)


def summarize_scans(survey):
    return [(scan.wifi, scan.x, scan.y, scan.floor) for scan in survey]


def write_workbook(path, **rows_by_title):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the survey"])
    for title, rows in rows_by_title.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("form", FILE_VARIANTS)
def test_variants_match_clean_file(tmp_path, form):
    assert summarize_scans(read_content(tmp_path, FILE_VARIANTS[form])) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"), INVALID_FILES.items(), ids=list(INVALID_FILES.values())
)
def test_invalid_file_names_cause(tmp_path, content, message):
    with pytest.raises(FedlocError, match=message):
        read_content(tmp_path, content)


@given(
    st.sampled_from(["", "100", "0", "NaN"]),
    st.lists(
        st.lists(st.sampled_from([None] * 4 + ["-61", "-100", " -7", "", "0", "100"]), min_size=5)
        | st.sampled_from([[""] * 5, [], ["# later"], ["ap1", "x", "y", "room", "ap2"]]),
        max_size=8,
    ),
)
def test_quoting_changes_nothing(tmp_path, filler, rows):
    rows = [["ap1", "x", "y", "room", "ap2"], [filler, "1", "2", "é", "-50"], *rows]

    def read_with_quoting(quote):
        lines = (
            ",".join(quote(filler if cell is None else cell) for cell in row[:6]) for row in rows
        )
        try:
            return repr(list(read_content(tmp_path, "\n".join(lines) + "\n")))
        except FedlocError as error:
            return str(error)

    assert read_with_quoting(str) == read_with_quoting('"{}"'.format)


def test_truncated_gzip_is_rejected(tmp_path):
    with pytest.raises(FedlocError, match="cut short"):
        read_content(tmp_path, gzip.compress(CLEAN.encode())[:-12])


def test_latin_1_name_is_rejected(tmp_path):
    with pytest.raises(FedlocError, match="row 2: the text is not UTF-8"):
        read_content(tmp_path, f"room,{A}\nCafé,-50\n".encode("latin-1"))


@pytest.mark.parametrize(
    ("content", "heading"),
    [
        (f"x,y,noise floor,{A}\n1,2,-92,-50\n", "noise floor"),
        ("x,y,hall,kitchen,mag_z\n1,2,-50,-60,-41\n", "mag_z"),
        (f"x,y,wing,bssid,rssi\n1,2,east,{A},-50\n", "wing"),
        (f"x,y,rx1-{A},rx2-{A}\n1,2,-50,-60\n", f"rx1-{A}"),
    ],
)
def test_doubtful_column_is_logged(tmp_path, caplog, content, heading):
    read_content(tmp_path, content)
    assert repr(heading) in caplog.text


def test_labels_sharing_bssid_stay_distinct(tmp_path):
    survey = read_content(
        tmp_path, f"room,rx1-{A},rx2-{A},wifi-{B},bluetooth-{B}\nlab,-50,,-60,-70"
    )
    assert survey.aps == (f"rx1-{A}", f"rx2-{A}", B, f"bluetooth-{B}")


def test_label_spellings_are_unified(tmp_path):
    survey = read_content(tmp_path, f"room,{A}\nNurses' bay,-50\nnurses’  bay.,-60\n")
    assert set(survey.room) == {"Nurses' bay"}


def test_decimal_label_becomes_integer():
    assert to_json_label("3.0") == 3


def test_json_date_and_time_are_joined(tmp_path):
    line = '{"room": "lab", "date": "2024-03-05", "time": "10:15:00", "wifi": {"a": -50}}'
    assert read_content(tmp_path, line).time_s[0] == 1709633700


def test_unlabelled_export_can_be_overwritten(tmp_path):
    survey = Survey.from_scans([Scan({A: -50})])
    write_survey(tmp_path / "out.jsonl", survey)
    assert not would_lose_scans(tmp_path / "out.jsonl", survey)


def test_formula_is_escaped(tmp_path):
    write_survey(tmp_path / "out.csv", Survey.from_scans([Scan({A: -50}, room="=SUM(A1)")]))
    assert "'=SUM(A1)" in (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl.gz"])
def test_formula_names_round_trip(tmp_path, name):
    rooms = ['=HYPERLINK("x")', 'Café; "*/"', "'quoted", "-1 corridor", "-1.00"]
    write_survey(
        tmp_path / name,
        Survey.from_scans(Scan({"@ap": -40}, floor="-1", room=room) for room in rooms),
    )
    restored = read_survey(tmp_path / name)
    assert list(restored.room) == rooms
    assert restored.aps == ("@ap",)
    assert set(restored.floor) == {"-1"}


@pytest.mark.parametrize(
    ("name", "scan_count", "ap_count"),
    [
        ("ujiindoorloc/validationData.csv.gz", 1111, 520),
        ("tampere/train.csv.gz", 697, 992),
        ("uji-library/month24-train.csv.gz", 576, 620),
        ("sod-cetc331/Testing_CETC331.csv", 840, 52),
        ("find3/three-rooms.jsons", 343, 58),
    ],
)
def test_public_surveys(name, scan_count, ap_count):
    survey = read_survey(get_shared_path(f"data/{name}"))
    assert len(survey) == scan_count
    assert len(survey.aps) == ap_count
    assert survey.is_labelled.all()


def test_ap_filter_matches_paper():
    survey = read_survey(get_shared_path("data/ujiindoorloc/trainingData.csv.gz"))
    assert (count_detections(survey) > 0).sum() == 465
    assert select_visible_aps(survey).sum() == 248


def test_powed_features_follow_eq_4():
    assert PAPER_FEATURES.table[-63 - UNDETECTED_DBM] == pytest.approx(0.4**math.e)
    assert PAPER_FEATURES.table[0] == 0


@given(
    st.sampled_from(sorted(FILE_VARIANTS.values())),
    st.integers(0, 200),
    st.integers(0, 9),
    st.binary(max_size=8) | st.text(max_size=6).map(str.encode),
)
def test_corrupt_survey_is_read_or_rejected(tmp_path, text, offset, deleted_count, noise):
    with contextlib.suppress(FedlocError):
        survey = read_content(
            tmp_path, text.encode()[:offset] + noise + text.encode()[offset + deleted_count :]
        )
        assert ((survey.rssi_dbm > UNDETECTED_DBM) & (survey.rssi_dbm < 0)).all()


@pytest.mark.parametrize(
    ("heading", "first", "second", "expected"),
    [
        ("time", "5 Mar 2024 10:15:00", "March 14, 2024 11am", 1709633700),
        ("time", "45356.4270833333", "45365.5", 1709633700),
        ("time", "05/03/2024 10:15", "14/03/2024 10:15", 1709633700),
        ("time", "3/5/24 10:15 AM", "3/14/24 10:15 AM", 1709633700),
        ("time", "2024-03-05T11:15:00+01:00", "", 1709633700),
        ("time", "1709633700000", "", 1709633700),
        ("Time (ms)", "5200", "95200", 5.2),
        ("time (s)", "45356", "45357", 45356),
    ],
)
def test_timestamp_formats(tmp_path, heading, first, second, expected):
    survey = read_content(tmp_path, f"room;{heading};{A}\na;{first};-50\na;{second};-50\n")
    assert survey.time_s[0] == expected


@pytest.mark.parametrize("date", ["2024-03-05", "45356"])
@pytest.mark.parametrize("time", ["10:15", "0.4270833333"])
def test_date_and_time_columns_are_joined(tmp_path, date, time):
    survey = read_content(tmp_path, f"room,date,time,{A}\nlab,{date},{time},-50\n")
    assert survey.time_s[0] == 1709633700


def test_unusual_decimal_mark_is_logged(tmp_path, caplog):
    read_content(tmp_path, f"x;y;{A}\n1.500;2.250;-50\n")
    assert "read as a decimal mark" in caplog.text


def test_ambiguous_date_is_unknown(tmp_path, caplog):
    assert math.isnan(read_content(tmp_path, f"room,time,{A}\na,01/02/2024,-50\n").time_s[0])
    assert "its day or its month" in caplog.text


def test_zero_degrees_are_unknown(tmp_path):
    survey = read_content(tmp_path, f"lat,lon,{A}\n48.001,11.002,-50\n0,0,-60\n")
    assert survey.has_coordinates.tolist() == [True, False]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_degrees_use_site_origin(tmp_path, name):
    write_survey(tmp_path / name, read_content(tmp_path, f"lat,lon,{A}\n48.001,11.002,-50\n"))
    restored = read_survey(tmp_path / name, origin=Origin(48, 11))
    assert restored.xy[0] == pytest.approx((149.25, 111.19), abs=0.01)  # by Vincenty's formulae


def test_column_overrides(tmp_path):
    (tmp_path / "s.csv").write_text(f"Rechts,Hoch,Etage,x,{A}\n10,20,3,9,-50\n")
    columns = parse_columns(["x (ft)=rechts", "y (ft)=Hoch", "floor=Etage"])
    survey = read_survey(tmp_path / "s.csv", columns)
    assert summarize_scans(survey) == [({A: -50}, 3.048, 6.096, "3")]


def test_workbook_with_line_break_is_read(tmp_path):
    survey = read_survey(write_workbook(tmp_path / "survey.xlsx", East=SHEET_ROWS))
    assert summarize_scans(survey) == EXPECTED


def test_workbook_date_and_time_are_joined(tmp_path):
    survey = read_survey(write_workbook(tmp_path / "survey.xlsx", East=SHEET_ROWS))
    assert survey.time_s[0] == 1709633700


def test_workbook_with_two_surveys_is_rejected(tmp_path):
    with pytest.raises(FedlocError, match="'East', 'West' each hold"):
        read_survey(write_workbook(tmp_path / "survey.xlsx", East=SHEET_ROWS, West=SHEET_ROWS))


@pytest.mark.parametrize(
    ("row", "message"), [("1,2,-50\n", "over 2,000,000 scans"), ("\n", "without a number")]
)
def test_oversized_gzip_is_rejected(tmp_path, row, message):
    with pytest.raises(FedlocError, match=message):
        read_content(tmp_path, gzip.compress(f"x,y,{A}\n1,2,-50\n{row * 4_000_000}".encode(), 1))
