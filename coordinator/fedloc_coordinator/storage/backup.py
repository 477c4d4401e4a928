"""`coordinator backup`: a consistent archive of a state directory that may be in use."""

import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from fedloc.errors import FedlocError
from fedloc.storage.files import check_writable, open_atomically
from fedloc.surveys.site import load_stored_site
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.pki.registry import MemberRegistry
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_coordinator.storage.service_status import ServiceStatus
from fedloc_coordinator.storage.site_copy import copy_site
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_coordinator.tracking.history import FixHistory
from fedloc_export.model_file import read_model


def write_backup(state_directory: Path, output_path: Path, include_history: bool = True) -> None:
    """Archive `state_directory` as .tar.gz.

    The state is verified first, so that corrupt state never overwrites a valid archive. The
    databases are copied to a directory beside `output_path`, as /tmp may be in memory.
    """
    paths = CoordinatorDirectory(state_directory)
    check_writable(output_path, inputs=[paths.database, paths.fix_database])
    if output_path.is_file() and output_path.stat().st_size and not tarfile.is_tarfile(output_path):
        raise FedlocError(
            f"{output_path} is not an earlier backup, and would be lost. Choose another path."
        )
    store = CoordinatorStore(state_directory)
    _verify_state(store, paths)
    with (
        open_atomically(output_path, 0o600) as output,
        TemporaryDirectory(prefix=f".{output_path.name}.", dir=output_path.parent) as directory,
    ):
        staging = CoordinatorDirectory(Path(directory))
        store.copy_to(staging.database)
        if include_history and paths.fix_database.exists():
            FixHistory(state_directory).copy_to(staging.fix_database)
        site_path = Path(ServiceStatus.load(state_directory).external_site_path or paths.site_file)
        copy_site(site_path, paths.stored_site, staging)
        _write_archive(output, paths, staging)


def _verify_state(store: CoordinatorStore, paths: CoordinatorDirectory) -> None:
    store.check_integrity()
    if paths.model.exists():
        read_model(paths.model)
        if not store.load_digests():
            raise store.build_lost_database_error()
    if MemberRegistry.load(paths.path):
        FleetPki(paths.path).check_integrity()
    load_stored_site(paths.stored_site)


def _write_archive(
    output: BinaryIO, paths: CoordinatorDirectory, staging: CoordinatorDirectory
) -> None:
    """Archive the files in `staging`, and the rest of the state from `paths`."""
    copied_paths = (
        paths.keys,
        paths.broker.path,
        paths.settings,
        paths.stored_site,
        paths.imported_site_digest,
        paths.console_credential,
        paths.console_token,
        paths.console_read_only_token,
        paths.home_assistant_settings,
        paths.model,
    )
    with tarfile.open(fileobj=output, mode="w:gz", compresslevel=1) as archive:
        owner = archive.gettarinfo(paths.database)

        def prepare_entry(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
            """Give each entry the state's owner, so that `sudo backup` restores correctly."""
            if Path(entry.name).name == paths.broker.pid_file.name:
                return None
            entry.uid = owner.uid
            entry.gid = owner.gid
            entry.uname = owner.uname
            entry.gname = owner.gname
            return entry

        for path in (*copied_paths, *sorted(staging.path.iterdir())):
            if path.exists():
                archive.add(path, path.name, filter=prepare_entry)
