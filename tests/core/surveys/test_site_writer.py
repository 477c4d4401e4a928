import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloc.errors import FedlocError
from fedloc.surveys.scan import normalize_text
from fedloc.surveys.site import Floor, FloorPlan, RoomOutline, Site, load_site, to_data_url
from fedloc.surveys.site_writer import write_site

TRIANGLE = ((0.0, 0.0), (9.5, 0.0), (9.0, 5.0))
PLAN = FloorPlan(to_data_url(b"<svg id='new'/>", ""), 12.5, (1.0, -2.0))
WITH_COMMENTS = """# Ask Ann before changing this.
deny_aps = ["02:1a"]  # the hotspots

[[floors]]
floor = 2  # as the lift has it
plan = { image = "plan.svg", width_m = 40 }
rooms = [{ name = "Ward 3", polygon = [[0, 0], [9, 0], [9, 5]] }]
"""
IN_TABLES = """[origin]
latitude = 51.5
longitude = 0.1
[[floors]]
floor = "2"
[floors.plan]
image = "plan.svg"
width_m = 40
[[floors.rooms]]
name = "Ward 3"
polygon = [[0, 0], [9, 0], [9, 5]]
"""
MULTILINE_ROOMS = """[[floors]]
floor = 2
rooms = [
  # North
  { name = "A", polygon = [[0, 0], [1, 0], [1, 1]] },  # measured
  { name = "B", polygon = [[0, 0], [2, 0], [2, 2]] },
  # South
  { name = "C", polygon = [[0, 0], [3, 0], [3, 3]] }  # estimated
]
[[floors]]
floor = 3
"""
INLINE = 'floors = [{ floor = 2, plan = { image = "plan.svg", width_m = 40 } }]\ncell_m = 2'


@pytest.mark.parametrize(
    "text", [WITH_COMMENTS, IN_TABLES, INLINE, WITH_COMMENTS.replace("\n", "\r\n")]
)
@pytest.mark.parametrize(
    "change",
    [
        {"name": "Second"},
        {"floor": "B2", "building": "East"},
        {"rooms": (RoomOutline("Lab", TRIANGLE),)},
        {"plan": PLAN},
        {"plan": None, "rooms": ()},
    ],
)
def test_edit_preserves_comments(tmp_path, text, change):
    (path := tmp_path / "site.toml").write_text(text)
    (tmp_path / "plan.svg").write_text("<svg/>")
    old = load_site(path)
    new = replace(old, name="Clinic", floors=(replace(old.floors[0], **change), Floor("B1", "7")))
    write_site(path, new)
    assert load_site(path) == new
    assert path.read_text().count("#") == text.count("#")


_TEXTS = st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1, max_size=20)


@given(_TEXTS.map(normalize_text).filter(bool))
def test_names_round_trip(tmp_path, name):
    site = Site(name=name, floors=(Floor("-1", "A", name, (RoomOutline(name, TRIANGLE),), PLAN),))
    write_site(tmp_path / "site.toml", site)
    assert load_site(tmp_path / "site.toml") == site


def test_duplicate_floors_are_rejected(tmp_path):
    with pytest.raises(FedlocError, match="same label"):
        write_site(tmp_path / "site.toml", Site(floors=(Floor("2"), Floor("2.0"))))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", [WITH_COMMENTS, IN_TABLES, INLINE])
def test_relabel_changes_only_label(tmp_path, text):
    (path := tmp_path / "site.toml").write_text(text)
    (tmp_path / "plan.svg").write_text("<svg/>")
    old = load_site(path)
    write_site(path, replace(old, floors=(replace(old.floors[0], floor="7"),)))
    assert path.read_text() == re.sub('floor = "?2"?', "floor = 7", text)


def test_invalid_site_id_is_rejected(tmp_path):
    with pytest.raises(FedlocError, match="cannot be a site id"):
        write_site(tmp_path / "site.toml", Site(id="a/b"))


def test_room_edits_preserve_comments(tmp_path):
    (path := tmp_path / "site.toml").write_text(MULTILINE_ROOMS)
    old = load_site(path)
    first_room, _, last_room = old.floors[0].rooms
    rooms = (replace(first_room, name="Z"), last_room, RoomOutline("Lab", TRIANGLE))
    write_site(path, replace(old, floors=(replace(old.floors[0], rooms=rooms), old.floors[1])))
    assert re.findall("#.*", path.read_text()) == re.findall("#.*", MULTILINE_ROOMS)


_ROOMS = st.builds(
    RoomOutline,
    st.sampled_from(["A", "B", "C", "Ward 3"]),
    st.sampled_from([TRIANGLE, ((0, 0), (1, 0), (1, 1)), ((0, 0), (3, 0), (3, 3))]),
)


@given(
    text=st.sampled_from([WITH_COMMENTS, IN_TABLES, INLINE, MULTILINE_ROOMS]),
    edits=st.lists(st.lists(st.lists(_ROOMS, max_size=3), max_size=3), min_size=1, max_size=2),
)
def test_successive_edits_round_trip(tmp_path, text, edits):
    (path := tmp_path / "site.toml").write_text(text)
    (tmp_path / "plan.svg").write_text("<svg/>")
    for rooms_by_floor in edits:
        floors = tuple(
            Floor(str(label), rooms=tuple(rooms)) for label, rooms in enumerate(rooms_by_floor, 2)
        )
        write_site(path, Site(floors=floors))
        assert load_site(path) == Site(floors=floors)
