"""The site that the page shows, and the revisions by which the page notices changes."""

import logging
import threading
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.storage.files import FileWatcher
from fedloc.storage.serialization import to_json
from fedloc.surveys.site import Site, load_site
from fedloc_edge.locating.scan_loop import ScanLoop
from fedloc_edge.storage.state_directory import StateDirectory

log = logging.getLogger(__name__)

NO_PLAN_REVISION = 0


@dataclass(frozen=True)
class VersionedSite:
    site: Site
    revision: int
    """Changes with any change of the site."""

    @cached_property
    def plan_revisions(self) -> list[int]:
        """For each floor, a hash of its plan's image, scale and origin.

        A position that was tapped on a floor is valid for as long as this hash is unchanged.
        """
        return [
            zlib.crc32(to_json(floor.plan)) if floor.plan else NO_PLAN_REVISION
            for floor in self.site.floors
        ]

    def find_plan_revisions(self, building: str, floor: str) -> list[int]:
        """Return the revisions of the plans that cover a floor. Several floor entries may."""
        pairs = zip(self.site.floors, self.plan_revisions, strict=True)
        revisions = [revision for entry, revision in pairs if entry.matches_floor(building, floor)]
        return revisions or [NO_PLAN_REVISION]


class SiteLoader:
    """Loads the site file at `path`, or else the coordinator's site, or else the model's."""

    def __init__(self, state: StateDirectory, loop: ScanLoop, path: Path | None) -> None:
        self._state = state
        self._loop = loop
        self._path = path
        self._lock = threading.Lock()
        self._watcher = FileWatcher(path or state.site_path)
        self._site = _build_versioned_site(load_site(path)) if path else None
        self._should_retry = path is None

    def load_site(self) -> VersionedSite:
        with self._lock:
            if self._watcher.has_changed() or self._should_retry:
                self._reload_site()
            if self._site:
                return self._site
        localizer = self._loop.localizer
        return VersionedSite(localizer.metadata.site if localizer else Site(), revision=0)

    def _reload_site(self) -> None:
        try:
            site = load_site(self._path) if self._path else self._state.load_site()
        except FedlocError as error:
            log.warning("Keeping the previous site. %s", error)
            return
        # The coordinator's site reads as None between the writes of its file and of its digest.
        # Keep the previous one meanwhile, or the page would lose its plan and the surveyor's pin.
        self._should_retry = site is None
        if site:
            self._site = _build_versioned_site(site)


def _build_versioned_site(site: Site) -> VersionedSite:
    return VersionedSite(site, zlib.crc32(to_json(site)))
