import time
from datetime import datetime

import pytest

from fedloc.errors import FedlocError
from fedloc_coordinator.tracking.times import parse_time, parse_time_range

NOW_S = datetime.fromisoformat("2027-03-03T12:00-05:00").timestamp()  # a Wednesday


@pytest.fixture(autouse=True)
def eastern_time_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now", "2027-03-03T12:00-05:00"),
        ("1803911400", "2027-03-01T14:30Z"),
        ("2 h ago", "2027-03-03T10:00-05:00"),
        ("30m", "2027-03-03T11:30-05:00"),
        ("1.5 days ago", "2027-03-02T00:00-05:00"),
        ("9:30", "2027-03-03T09:30-05:00"),
        ("12:30 AM", "2027-03-03T00:30-05:00"),
        ("2:30pm", "2027-03-03T14:30-05:00"),
        ("yesterday", "2027-03-02T00:00-05:00"),
        ("yesterday 10:00", "2027-03-02T10:00-05:00"),
        ("Thursday 10:00", "2027-02-25T10:00-05:00"),
        ("wed 10:00", "2027-03-03T10:00-05:00"),
        ("Wednesday 13:00", "2027-02-24T13:00-05:00"),
        ("sat", "2027-02-27T00:00-05:00"),
        ("2027-07-01", "2027-07-01T00:00-04:00"),
        ("2027-03-01 14:30", "2027-03-01T14:30-05:00"),
        ("2027-03-01T14:30:05.250Z", "2027-03-01T14:30:05.250Z"),
        ("2027-03-01 14:30 UTC+2", "2027-03-01T12:30Z"),
        ("2027-03-01 14:30 GMT-3:30", "2027-03-01T18:00Z"),
        ("2027-03-01T14:30+02:00", "2027-03-01T12:30Z"),
        ("2027-03-01T14:30+0530", "2027-03-01T09:00Z"),
        ("2027-03-01T14:30:00 02:00", "2027-03-01T12:30Z"),
        ("2027-03-01 14:30 UTC 2", "2027-03-01T12:30Z"),
        ("01:00 UTC+9", "2027-03-04T01:00+09:00"),
    ],
)
def test_documented_form_is_parsed(text, expected):
    assert parse_time(text, NOW_S) == datetime.fromisoformat(expected).timestamp()


@pytest.mark.parametrize(
    "text",
    [
        " ",
        "3/4/2027",
        "14",
        "soon",
        "9" * 400,
        "2 months ago",
        "tomorrow 10:00",
        "10:00 CET",
        "24:00",
        "13:00 pm",
        "10:00 UTC+15",
        "10:00+02:75",
        "10:00 2",
        "2027-02-30",
        "0001-01-01",
        "2027-03-14 02:30",  # skipped by daylight saving time
        "2027-11-07 01:30",  # repeated
    ],
)
def test_other_form_is_rejected(text):
    with pytest.raises(FedlocError, match="not one clear time"):
        parse_time(text, NOW_S)


def test_reversed_range_is_rejected():
    with pytest.raises(FedlocError, match="later than"):
        parse_time_range("1h", "2h", NOW_S)
