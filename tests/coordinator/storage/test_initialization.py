"""Repeating `init --site`."""

from dataclasses import replace

import pytest

from fedloc.surveys.site import Floor, RoomOutline, load_site
from fedloc.surveys.site_writer import write_site
from fedloc_coordinator.service.site_source import SiteSource
from fedloc_coordinator.storage.initialization import initialize_fleet
from support import run_cli

DRAWN_FLOOR = Floor("1", rooms=(RoomOutline("Ward", ((0.0, 0.0), (4.0, 0.0), (4.0, 3.0))),))


def initialize_with_site(directory, name):
    (directory / "site.toml").write_text(f'name = "{name}"')
    return initialize_fleet(directory / "c", (), None, None, directory / "site.toml", None)


@pytest.fixture
def fleet_site_path(tmp_path):
    initialize_with_site(tmp_path, "Clinic")
    return tmp_path / "c/site.toml"


def draw_floor(site_path):
    write_site(site_path, replace(load_site(site_path), floors=(DRAWN_FLOOR,)))


@pytest.mark.parametrize("name", ["Clinic", "Hospital"], ids=["same file", "changed file"])
def test_init_preserves_drawn_rooms(fleet_site_path, tmp_path, name):
    draw_floor(fleet_site_path)
    initialize_with_site(tmp_path, name)
    assert load_site(fleet_site_path).floors == (DRAWN_FLOOR,)


def test_init_updates_unedited_site(fleet_site_path, tmp_path):
    initialize_with_site(tmp_path, "Hospital")
    assert load_site(fleet_site_path).name == "Hospital"


def test_init_preserves_site_of_upgraded_fleet(fleet_site_path, tmp_path):
    (tmp_path / "c/imported-site-digest").unlink()
    initialize_with_site(tmp_path, "Hospital")
    assert load_site(fleet_site_path).name == "Clinic"


def test_init_reports_skipped_site(fleet_site_path, tmp_path):
    draw_floor(fleet_site_path)
    arguments = ("--state", tmp_path / "c", "--site", tmp_path / "site.toml")
    assert "was not copied" in run_cli("coordinator", "init", *arguments).stderr


def test_imported_site_is_last_valid_site(fleet_site_path):
    fleet_site_path.write_text("name = ")
    assert SiteSource(fleet_site_path.parent, None).load().name == "Clinic"
