"""The floor plan images that are stored beside a site file, named by a hash of their content."""

import base64
import hashlib
import logging
from pathlib import Path

from fedloc.errors import DiskError, FedlocError
from fedloc.storage.files import write_atomically
from fedloc.surveys.site import Site, to_data_url

log = logging.getLogger(__name__)

_SUFFIXES = {"png": "png", "jpeg": "jpg", "svg+xml": "svg"}


def decode_plan(url: str) -> tuple[bytes, str]:
    """Return the bytes of the data: `url`, and their path relative to the site file."""
    try:
        content = base64.b64decode(url.partition(",")[2])
    except ValueError as error:
        raise FedlocError(f"A floor plan is not a base64 data: URL ({error}).") from error
    image_type = to_data_url(content, "A floor plan").partition(";")[0].removeprefix("data:image/")
    return content, f"plans/{hashlib.sha256(content).hexdigest()[:12]}.{_SUFFIXES[image_type]}"


def store_plan(url: str, site_directory: Path) -> str:
    """Write the image of the data: `url`, and return its path relative to `site_directory`."""
    content, relative_path = decode_plan(url)
    path = site_directory / relative_path
    try:
        path.parent.mkdir(exist_ok=True)
    except OSError as error:
        raise DiskError(f"Cannot create the directory {path.parent}: {error.strerror}.") from error
    write_atomically(path, content)
    return relative_path


def delete_removed_plans(site_path: Path, old_site: Site, new_site: Site) -> None:
    """Delete the files of `store_plan` for the plans that only `old_site` has.

    A file is retained if any TOML file in the directory of `site_path` contains its name.
    """
    for relative_path in _list_plan_paths(old_site) - _list_plan_paths(new_site):
        path = site_path.parent / relative_path
        try:
            if not _is_referenced(path.name, site_path):
                path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("Cannot delete the removed floor plan %s: %s", path, error)


def _list_plan_paths(site: Site) -> set[str]:
    return {decode_plan(floor.plan.image)[1] for floor in site.floors if floor.plan}


def _is_referenced(file_name: str, site_path: Path) -> bool:
    site_paths = {site_path, *site_path.parent.glob("*.toml*")}
    return any(file_name.encode() in path.read_bytes() for path in site_paths if path.is_file())
