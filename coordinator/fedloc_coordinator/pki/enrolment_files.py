"""`coordinator enroll`: writing the credential files of new members."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.storage.files import check_writable, write_atomically
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.pki.registry import Role


def write_enrolments(
    pki: FleetPki, names: Sequence[str], role: Role, output: Path, renew: bool, publish_fixes: bool
) -> Iterator[Path]:
    """Enrol each of `names`, and yield the path of its file. All names are validated first.

    `output` is a directory, or the file's path if there is only one name.
    """
    if output.is_dir():
        suffix = "pem" if role == "reader" else "fedloc"
        paths = {name: output / f"{name}.{suffix}" for name in names}
    elif len(set(names)) == 1:
        paths = {names[0]: output}
    else:
        raise FedlocError(f"{output} is not a directory, which several names need.")
    registry = pki.load_registry()
    for name, path in paths.items():
        registry.check_name_available(name, role, renew)
        check_writable(path)
    for name, path in paths.items():
        pki.enroll(name, role, partial(write_atomically, path, mode=0o600), renew, publish_fixes)
        yield path
