"""`coordinator init`: creating or renewing a secured fleet's state directory."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.storage.files import write_atomically
from fedloc.storage.serialization import to_json
from fedloc.surveys.site import Site, load_site
from fedloc.surveys.site_writer import write_site
from fedloc_coordinator.pki import mosquitto
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.pki.registry import MemberRegistry
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.storage.store import CoordinatorStore

log = logging.getLogger(__name__)


def initialize_fleet(
    state_directory: Path,
    hosts: Sequence[str],
    port: int | None,
    listen: str | None,
    site_path: Path | None,
    site_id: str | None,
) -> MemberRegistry:
    """Write the keys, the database and a copy of the site, and signal a running broker.

    `site_id` defaults to that of `site_path`, then to that of the stored checkpoint.
    """
    paths = CoordinatorDirectory(state_directory)
    site = load_site(site_path)
    site_id = site_id or site.id or None
    if paths.database.exists() and (
        checkpoint := CoordinatorStore(state_directory).load_checkpoint()
    ):
        site_id = site_id or checkpoint.model.metadata.site_id
    pki = FleetPki(state_directory)
    registry = pki.initialize(hosts, port, listen, site_id)
    CoordinatorStore(state_directory, create=True)
    if site_path:
        _import_site(paths, site, site_path)
    mosquitto.reload_config(pki.broker_directory)
    return registry


def _import_site(paths: CoordinatorDirectory, site: Site, site_path: Path) -> None:
    """Write `site` to the fleet's site file, unless that was edited after the last import."""
    with suppress(FedlocError):
        if load_site(paths.site_file) == site:
            return
    if paths.site_file.exists() and not _is_site_unedited(paths):
        log.warning(
            "%s was not copied, because that would overwrite the edits in %s, such as rooms drawn "
            "in the console. Edit that file instead, or delete it and run this again.",
            site_path,
            paths.site_file,
        )
        return
    write_site(paths.site_file, site)
    write_atomically(paths.imported_site_digest, _compute_site_digest(paths))
    write_atomically(paths.stored_site, to_json(site), replace=False)


def _is_site_unedited(paths: CoordinatorDirectory) -> bool:
    digest_path = paths.imported_site_digest
    return digest_path.exists() and digest_path.read_bytes() == _compute_site_digest(paths)


def _compute_site_digest(paths: CoordinatorDirectory) -> bytes:
    return hashlib.sha256(paths.site_file.read_bytes()).hexdigest().encode()
