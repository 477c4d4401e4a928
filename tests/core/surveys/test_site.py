import numpy as np
import pytest

from fedloc.errors import FedlocError
from fedloc.model.inference import predict
from fedloc.surveys.site import Floor, RoomOutline, Site, load_site

VALID_SITE = """
name = "Clinic"
[[floors]]
floor = 2
plan = { image = "plan.svg", width_m = 40 }
rooms = [{ name = "Ward 3", polygon = [[0, 0], [9, 0], [9, 5]] }]
"""


def load_site_text(directory, text):
    (directory / "plan.svg").write_text("<svg/>")
    (directory / "site.toml").write_text(text)
    return load_site(directory / "site.toml")


def test_load_embeds_plans(tmp_path):
    (floor,) = load_site_text(tmp_path, "\ufeff" + VALID_SITE).floors
    assert (floor.floor, floor.rooms[0].name) == ("2", "Ward 3")
    assert floor.plan.image.startswith("data:image/svg+xml;base64,")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rooms", "room", "'room' is not one of"),
        (", [9, 5]", "", "3 to 1,000 corners"),
        ("plan.svg", "none.png", "Cannot read the floor plan"),
        ("= 40", '= "40"', "width_m: '40' should be a number"),
        ('name = "Clinic"', 'id = "a/#"', "cannot be a site id"),
        ("[[floors]]", "[[floors]", "not TOML"),
        pytest.param("= 2", "= 0x" + "f" * 5000, "not TOML", id="huge-integer"),
    ],
)
def test_invalid_site_names_cause(tmp_path, old, new, message):
    with pytest.raises(FedlocError, match=message):
        load_site_text(tmp_path, VALID_SITE.replace(old, new))


@pytest.mark.parametrize(
    ("name", "expected"),
    [(" Cafe\N{COMBINING ACUTE ACCENT}\N{NO-BREAK SPACE}2 ", "Café 2"), (" ", " ")],
)
def test_room_names_are_normalized(tmp_path, name, expected):
    (floor,) = load_site_text(tmp_path, VALID_SITE.replace("Ward 3", name)).floors
    assert floor.rooms[0].name == expected


@pytest.mark.parametrize(
    ("ap", "pattern", "expected"),
    [
        ("wifi-aa:bb:cc:dd:ee:01", "AA-BB-CC-DD-EE-01", True),
        ("wifi-aa:bb:cc:dd:ee:01", "aa:bb:cc", True),
        ("aa:bb:cc:dd:ee:01", "wifi-aa:bb:cc:dd:ee:01", True),
        ("wifi-aa:bb:cc:dd:ee:01", "aa:bb:cc:dd:ee:02", False),
    ],
)
def test_deny_list_matches_decorated_bssids(ap, pattern, expected):
    assert Site(deny_aps=(pattern,)).is_ap_denied(ap) == expected


def test_fix_uses_smallest_enclosing_room(model, test_survey):
    l_shaped_room = RoomOutline("L", ((0, 0), (20, 0), (20, 8), (10, 8), (10, 16), (0, 16)))
    ward = RoomOutline("Ward", ((-9, -9), (50, -9), (50, 50), (-9, 50)))
    predictions = predict(
        model.with_metadata(site=Site(floors=(Floor("1", "a", rooms=(ward, l_shaped_room)),))),
        test_survey,
    )
    x, y = predictions.xy.T
    expected = np.where((x < 10) | ((x < 20) & (y < 8)), "L", "Ward")
    assert list(predictions.room) == list(
        np.where((predictions.building == "A") & (predictions.floor == "1"), expected, "")
    )
    assert set(predictions.room) == {"L", "Ward", ""}
