"""Loading and saving the site for the console's editor."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from flask import Flask, Response
from werkzeug.exceptions import Conflict

from fedloc.errors import FedlocError
from fedloc.model.floor_map import describe_floors
from fedloc.model.metadata import ModelMetadata
from fedloc.storage.serialization import Key
from fedloc.surveys.plan_files import delete_removed_plans
from fedloc.surveys.site import Site, load_site, load_stored_site
from fedloc.surveys.site_writer import write_site
from fedloc.web.server import parse_request, to_json_response
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.web.site_validation import validate_edit
from fedloc_export.metadata_file import read_metadata


@dataclass(frozen=True)
class LoadedSite:
    site: Site
    error_message: str = ""
    """Why the site file is not in use, if it is invalid."""


@dataclass(frozen=True)
class _SaveRequest:
    site: Annotated[Site, Key("site")]
    revision: Annotated[str, Key("edition")]
    previous_indexes: Annotated[tuple[int | None, ...] | None, Key("previous_indexes")] = None


class SiteEditor:
    def __init__(self, state_directory: Path, site_path: Path) -> None:
        self._paths = CoordinatorDirectory(state_directory)
        self._site_path = site_path
        self._lock = threading.Lock()

    def compute_revision(self) -> str:
        """Return a hash of the site file, which changes whichever process writes the file."""
        content = self._site_path.read_bytes() if self._site_path.exists() else b""
        return hashlib.sha256(content).hexdigest()[:16]

    def read_model_metadata(self) -> ModelMetadata | None:
        return read_metadata(self._paths.model)[0] if self._paths.model.exists() else None

    def load(self) -> LoadedSite:
        """Return the file's site, or the one that the fleet uses if it is missing or invalid."""
        try:
            return LoadedSite(load_site(self._site_path))
        except FedlocError as error:
            site = self._load_fallback_site()
            if not self._site_path.exists():
                return LoadedSite(site)
            message = f"The fleet keeps the last valid site until the file is corrected. {error}"
            return LoadedSite(site, message)

    def save(
        self, site: Site, base_revision: str, previous_indexes: Sequence[int | None] | None = None
    ) -> None:
        """Write the name and floors of `site`. See `write_site` for `previous_indexes`.

        Raises Conflict if `base_revision` is outdated, unless the file already has this content,
        as it does when a client retries after a lost response.
        """
        with self._lock:
            loaded = self.load()
            edited_site = replace(loaded.site, name=site.name, floors=site.floors)
            if base_revision != self.compute_revision():
                if edited_site == loaded.site and not loaded.error_message:
                    return
                raise Conflict(
                    "Someone has changed the site meanwhile. Discard your changes, "
                    "and make them again."
                )
            validate_edit(loaded.site, edited_site)
            write_site(self._site_path, edited_site, previous_indexes)
            delete_removed_plans(self._site_path, loaded.site, edited_site)

    def _load_fallback_site(self) -> Site:
        if stored_site := load_stored_site(self._paths.stored_site):
            return stored_site
        metadata = self.read_model_metadata()
        return metadata.site if metadata else Site()


def add_site_routes(app: Flask, editor: SiteEditor) -> None:
    @app.get("/api/site")
    def get_site() -> Response:
        revision = editor.compute_revision()
        metadata = editor.read_model_metadata()
        loaded = editor.load()
        body = describe_floors(loaded.site, metadata)
        return to_json_response(body | {"edition": revision, "trouble": loaded.error_message})

    @app.put("/api/site")
    def save_site() -> dict[str, str]:
        body = parse_request(_SaveRequest)
        editor.save(body.site, body.revision, body.previous_indexes)
        return {"edition": editor.compute_revision()}
