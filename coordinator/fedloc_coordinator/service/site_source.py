"""Loading the site for the service, and watching its file."""

import logging
import time
from pathlib import Path

from fedloc.errors import DiskError, FedlocError
from fedloc.model.model import Model
from fedloc.storage.files import FileWatcher, write_if_changed
from fedloc.storage.serialization import to_json
from fedloc.surveys.site import Site, load_site, load_stored_site
from fedloc_coordinator.state_directory import CoordinatorDirectory

log = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 2.0
"""An invalid site is reloaded periodically, as a corrected plan does not change the site file."""


class SiteSource:
    def __init__(self, state_directory: Path, site_file: Path | None) -> None:
        """`site_file` is the value of --site. Without it, the state directory's file is used."""
        paths = CoordinatorDirectory(state_directory)
        self.path = site_file or paths.site_file
        """The file that the console edits."""
        self.is_external = site_file is not None
        self.error_message = ""
        """Why the site file is not in use, if it is invalid."""
        self._stored_path = paths.stored_site
        self._watcher = FileWatcher(self.path)
        self._retry_due_s = 0.0

    def needs_reload(self) -> bool:
        is_retry_due = bool(self.error_message) and time.monotonic() >= self._retry_due_s
        return self._watcher.has_changed() or is_retry_due

    def load(self, replacement_model: Model | None = None) -> Site | None:
        """Return the site file's site.

        If that file is missing or invalid, return the site of `replacement_model` if it has one,
        or else the stored copy, which unlike a model includes the floor plans.
        """
        if site := self.reload():
            return site
        if replacement_model and replacement_model.metadata.site != Site():
            return replacement_model.metadata.site
        return load_stored_site(self._stored_path)

    def reload(self) -> Site | None:
        """Return the site file's site, and store a copy. Return None if missing or invalid."""
        self._retry_due_s = time.monotonic() + _RETRY_INTERVAL_S
        try:
            site = load_site(self.path) if self.is_external or self.path.exists() else None
        except FedlocError as error:
            if str(error) != self.error_message:
                log.warning("The site file is not in use. %s", error)
            self.error_message = str(error)
            return None
        self.error_message = ""
        if site:
            self._store_site(site)
        return site

    def _store_site(self, site: Site) -> None:
        try:
            write_if_changed(self._stored_path, to_json(site))
        except DiskError as error:
            log.warning("%s", error)
