"""Copying a site file and its floor plans, so that the copy depends on no other directory."""

import shutil
from pathlib import Path
from typing import Any

import tomlkit

from fedloc.errors import FedlocError
from fedloc.surveys.site import load_site, load_stored_site
from fedloc.surveys.site_writer import write_site
from fedloc_coordinator.state_directory import CoordinatorDirectory


def copy_site(site_path: Path, stored_site_path: Path, output: CoordinatorDirectory) -> None:
    """Copy `site_path` and its plans to `output`.

    If `site_path` is missing or invalid, write the last valid site from `stored_site_path`
    instead. An invalid file is then copied under another name.
    """
    try:
        load_site(site_path)
    except FedlocError:
        if site_path.is_file():
            shutil.copyfile(site_path, output.invalid_site_file)
        if stored_site := load_stored_site(stored_site_path):
            write_site(output.site_file, stored_site)
    else:
        _copy_valid_site(site_path, output)


def _copy_valid_site(site_path: Path, output: CoordinatorDirectory) -> None:
    """Preserve the comments, and each plan's path unless it leaves the site file's directory."""
    document: Any = tomlkit.parse(site_path.read_text("utf-8-sig"))
    for index, floor in enumerate(document.get("floors", ())):
        if "plan" not in floor:
            continue
        image_path = Path(floor["plan"]["image"])
        source_path = site_path.parent / image_path
        if image_path.is_absolute() or ".." in image_path.parts:
            image_path = Path(output.plans.name, f"external-{index}-{image_path.name}")
            floor["plan"]["image"] = str(image_path)
        output_path = output.path / image_path
        output_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_path, output_path)
    output.site_file.write_text(tomlkit.dumps(document), "utf-8")
