"""Writing a phone or board export without overwriting the user's files.

A manifest in the directory lists the checksum of each file that an export wrote, in the format of
`sha256sum`. A file that it does not list was created or edited by the user.
"""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.model.model import Model
from fedloc.storage.files import write_atomically
from fedloc_export.vectors import build_test_vectors

log = logging.getLogger(__name__)

_MANIFEST_NAME = ".fedloc-export"
_SEPARATOR = "  "


def write_export_directory(
    directory: Path, target: str, model: Model, generated_files: Mapping[str, bytes]
) -> None:
    """Write the static assets of `target`, test vectors for `model`, and `generated_files`.

    An asset that the user has edited is left unchanged. Raises FedlocError, before writing any
    file, if such an asset is outdated or if another file of the user's would be overwritten.
    """
    assets = dict(_read_assets(files("fedloc_export") / "assets" / target))
    contents = {**assets, **generated_files, "test_vectors.jsonl": build_test_vectors(model)}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        manifest = _read_manifest(directory)
        existing_entries = {
            name: _format_entry(name, (directory / name).read_bytes())
            for name in contents
            if (directory / name).exists()
        }
    except OSError as error:
        raise FedlocError(
            f"Cannot use the directory {directory}: {error.strerror}. Choose another."
        ) from error

    user_entries = {
        name: entry for name, entry in existing_entries.items() if entry not in manifest
    }
    for name, entry in user_entries.items():
        if manifest and name in assets:
            _check_edited_asset(directory, name, assets[name], manifest)
            del contents[name]
            del existing_entries[name]
        elif entry != _format_entry(name, contents[name]):
            raise FedlocError(
                f"{directory / name} has content that no export wrote, and would be overwritten. "
                "Move it, or choose another directory."
            )
    other_entries = {entry for entry in manifest if _parse_entry_name(entry) not in contents}
    _write_files(directory, contents, {*other_entries, *existing_entries.values()})


def _check_edited_asset(directory: Path, name: str, content: bytes, manifest: set[str]) -> None:
    """Log that the user's version of the asset `name` stays. Raises FedlocError if outdated."""
    if _is_outdated(name, content, manifest):
        raise FedlocError(
            f"{directory / name} has your changes, and this fedloc has a newer version that the "
            "other files need. Move it away, export again, and reapply your changes."
        )
    log.warning("Keeping your changes to %s.", directory / name)


def _write_files(directory: Path, contents: Mapping[str, bytes], old_entries: set[str]) -> None:
    """Write a manifest of `old_entries` and `contents`, and then `contents`.

    The manifest lists both the old and the new checksums, so an interrupted export can be repeated.
    """
    entries = old_entries | {_format_entry(name, content) for name, content in contents.items()}
    manifest_text = "".join(f"{entry}\n" for entry in sorted(entries))
    write_atomically(directory / _MANIFEST_NAME, manifest_text.encode())
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(directory / name, content)


def _read_assets(directory: Traversable, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    """Yield the relative path and the content of each file under `directory`."""
    for child in directory.iterdir():
        if child.is_dir():
            yield from _read_assets(child, f"{prefix}{child.name}/")
        else:
            yield prefix + child.name, child.read_bytes()


def _read_manifest(directory: Path) -> set[str]:
    path = directory / _MANIFEST_NAME
    return set(path.read_text(errors="replace").splitlines()) if path.exists() else set()


def _is_outdated(name: str, asset_content: bytes, manifest: set[str]) -> bool:
    """Return whether the file `name` was exported with other content than `asset_content`."""
    exported_entries = {entry for entry in manifest if _parse_entry_name(entry) == name}
    return bool(exported_entries) and _format_entry(name, asset_content) not in exported_entries


def _format_entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}{_SEPARATOR}{name}"


def _parse_entry_name(entry: str) -> str:
    return entry.partition(_SEPARATOR)[2]
