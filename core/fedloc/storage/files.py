"""Writing files so that a crash or a full disk never leaves a partial one."""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fedloc.errors import DiskError, FedlocError

LOCK_FILE_NAME = "service.lock"


class ServiceRunningError(FedlocError):
    pass


def write_atomically(path: Path, content: bytes, mode: int = 0o666, replace: bool = True) -> None:
    """Write `content` to `path`, or leave it unchanged. `mode` is subject to the umask.

    Without `replace`, a file that is already there stays, even if another process just made it.
    """
    with open_atomically(path, mode, replace) as file:
        file.write(content)


def write_if_changed(path: Path, content: bytes) -> None:
    """Write `content` atomically, unless `path` already has it."""
    with suppress(OSError):
        if path.read_bytes() == content:
            return
    write_atomically(path, content)


@contextmanager
def open_atomically(path: Path, mode: int = 0o666, replace: bool = True) -> Iterator[BinaryIO]:
    """The streaming form of `write_atomically`. An OSError in the block becomes a DiskError."""
    partial_path = path.parent / f".{path.name}.{os.urandom(4).hex()}.partial"
    try:
        with open(
            partial_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            if os.geteuid() == 0 and (owner := path.parent.stat()).st_uid:
                with suppress(PermissionError):  # or the directory's service could not read it
                    os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
            yield file
            file.flush()
            os.fsync(file.fileno())
        with _open_directory(path.parent) as directory:
            if not replace:
                fcntl.flock(directory, fcntl.LOCK_EX)
            if replace or not path.exists():
                os.replace(partial_path, path)
            os.fsync(directory)  # or a power cut could undo the renaming
    except OSError as error:
        raise DiskError(
            f"Cannot write {path}: {error.strerror}. Check the directory and its free space."
        ) from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


@contextmanager
def _open_directory(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def make_private_directory(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise DiskError(f"Cannot create the directory {path}: {error.strerror}.") from error


def check_writable(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Fail before a long job, rather than after it, if its result has nowhere to go."""
    if any(input_path and input_path.resolve() == path.resolve() for input_path in inputs):
        raise FedlocError(f"{path} is also an input, which would be lost. Name another file.")
    if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
        raise FedlocError(f"Cannot write {path}. Name a file in a writable directory.")


def read_file(path: Path, description: str, limit_bytes: int) -> bytes:
    """Return the content of `path`. `description` is its role, such as "model"."""
    try:
        if path.stat().st_size > limit_bytes:
            raise FedlocError(
                f"{path} is over {limit_bytes:,} bytes, too large for a {description}."
            )
        return path.read_bytes()
    except OSError as error:
        raise FedlocError(
            f"Cannot read the {description} {path}: {error.strerror}. Check the path."
        ) from error


@contextmanager
def lock_state_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for one service. The kernel releases the lock when the process ends."""
    with open(os.open(directory / LOCK_FILE_NAME, os.O_CREAT | os.O_RDONLY, 0o644)) as lock:
        for _ in range(5):  # `is_service_running` may be holding it for an instant
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        else:
            raise ServiceRunningError(
                f"Another service is running on {directory}. "
                "Stop it, or use another --state directory."
            )
        for leftover in directory.glob(".*.partial"):
            leftover.unlink(missing_ok=True)
        yield


def is_service_running(directory: Path) -> bool:
    with suppress(FileNotFoundError), open(directory / LOCK_FILE_NAME) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class FileWatcher:
    """Notices when a file is written, replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_signature = (0, 0)

    def has_changed(self) -> bool:
        """Return whether the file changed since the last call; at first, whether it exists."""
        try:
            status = self.path.stat()
            signature = status.st_ino, status.st_ctime_ns
        except OSError:
            signature = 0, 0
        is_changed = signature != self._last_signature
        self._last_signature = signature
        return is_changed
