"""The SQLite file of a device or a coordinator: opening, migrating and checking it."""

import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from fedloc.errors import CorruptionError, DiskError, FedlocError, InvalidDataError
from fedloc.storage.files import make_private_directory, write_atomically
from fedloc.storage.formats import Format

_DISK_ERROR_CODES = ("FULL", "IOERR", "CANTOPEN", "READONLY", "PERM")
_LOCK_ERROR_CODES = ("BUSY", "LOCKED")
_CORRUPTION_CODES = ("CORRUPT", "NOTADB")


class Database:
    """A file with a format version. Any thread or process may run transactions on it.

    A new file appears with its tables already in it. So one that has none was emptied, and is
    never taken for new.
    """

    def __init__(
        self,
        path: Path,
        tables: str,
        format: Format[sqlite3.Connection],
        remedy: str,
        journal: str = "DELETE",
    ) -> None:
        """`tables` is the SQL of the latest format, and `remedy` the advice on corruption. With the
        `journal` "WAL", writes are cheap, but a power cut may lose the last of them."""
        self.path = path
        self._remedy = remedy
        self._journal = journal
        self._tables = tables
        if not os.path.exists(path):
            self._create_file(
                f"PRAGMA auto_vacuum = FULL; {tables}; PRAGMA user_version = {format.version}"
            )
        with self.transaction(write=False) as db:
            if _read_version(db) == format.version:
                return
        with self.transaction() as db:
            if not _read_version(db):
                raise InvalidDataError("it is empty")
            format.migrate(db, _read_version(db))
            db.execute(f"PRAGMA user_version = {format.version}")
        self.compact()  # now, as it needs free space

    def _create_file(self, script: str) -> None:
        make_private_directory(self.path.parent)
        with closing(sqlite3.connect(":memory:")) as db:
            db.executescript(script)
            write_atomically(self.path, db.serialize(), 0o600, replace=False)

    @contextmanager
    def transaction(
        self, write: bool = True, journal: str | None = None
    ) -> Iterator[sqlite3.Connection]:
        """Run an atomic, durable transaction. With the `journal` in "MEMORY" it needs no
        free space, but does not survive a power cut.

        An InvalidDataError raised in the block is reported as corruption of this file.
        """
        with self._connect() as db:
            db.execute(f"PRAGMA journal_mode = {journal or self._journal}")
            db.execute("PRAGMA temp_store = MEMORY")
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield db
            db.execute("COMMIT" if write else "ROLLBACK")

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            uri = f"{self.path.absolute().as_uri()}?mode=rw"
            with closing(sqlite3.connect(uri, timeout=60, isolation_level=None, uri=True)) as db:
                db.text_factory = _decode_text
                db.execute("PRAGMA secure_delete = ON")
                # EXTRA syncs the journal's removal too.
                db.execute(
                    f"PRAGMA synchronous = {'NORMAL' if self._journal == 'WAL' else 'EXTRA'}"
                )
                yield db
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
            if code.startswith(_DISK_ERROR_CODES + _LOCK_ERROR_CODES):
                remedy = (
                    "Another process is using it. Wait for that process, or stop it."
                    if code.startswith(_LOCK_ERROR_CODES)
                    else "Check the disk's free space and the directory's owner."
                )
                raise DiskError(
                    f"Cannot use {self.path}: {error}. Stored data is unchanged. {remedy}"
                ) from error
            if code.startswith(_CORRUPTION_CODES) or not self._has_expected_columns():
                raise self.build_corruption_error(error) from error
            raise
        except InvalidDataError as error:
            raise self.build_corruption_error(error) from error

    def _has_expected_columns(self) -> bool:
        """SQLite reports a corrupt table definition with the same code as a mistake in our SQL."""
        query = "SELECT m.name, c.name FROM sqlite_master m, pragma_table_info(m.name) c"
        with (
            closing(sqlite3.connect(":memory:")) as expected,
            closing(sqlite3.connect(self.path)) as actual,
        ):
            expected.executescript(self._tables)
            try:
                return set(expected.execute(query)) <= set(actual.execute(query))
            except (sqlite3.DatabaseError, UnicodeDecodeError):
                return False

    @contextmanager
    def keep_open(self) -> Iterator[None]:
        """Hold a connection, so that SQLite does not checkpoint after each transaction."""
        with self._connect() as db:
            db.execute("SELECT count(*) FROM sqlite_master").fetchall()
            yield

    def truncate_wal(self) -> None:
        """Checkpoint and empty the WAL, which holds copies of deleted rows."""
        with self._connect() as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def copy_to(self, output_path: Path) -> None:
        """Write a consistent, private copy page by page, also while another process writes."""
        output_path.touch(0o600)
        with self._connect() as db, closing(sqlite3.connect(output_path)) as output:
            try:
                db.backup(output)
            except sqlite3.OperationalError as error:
                raise DiskError(
                    f"Cannot copy {self.path} to {output_path}: {error}. Check the free space."
                ) from error

    def check_integrity(self) -> None:
        """Raise CorruptionError if SQLite's own structure is broken anywhere in the file."""
        with self.transaction(write=False) as db:
            if (finding := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise InvalidDataError(" ".join(finding.split()))

    def compact(self) -> None:
        """Enable auto_vacuum in a file that was created without it."""
        with suppress(DiskError), self._connect() as db:
            if not db.execute("PRAGMA auto_vacuum").fetchone()[0]:
                db.executescript("PRAGMA auto_vacuum = FULL; VACUUM")

    def build_corruption_error(self, cause: object) -> FedlocError:
        return CorruptionError(f"{self.path} is corrupt ({str(cause)[:120]}). {self._remedy}")


def _decode_text(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise InvalidDataError(f"the text {content[:40]!r} is not UTF-8") from None


def _read_version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def append_checksum(content: bytes) -> bytes:
    """Append a CRC-32 to `content`. SQLite checks its own structure, but not stored values."""
    return content + zlib.crc32(content).to_bytes(4, "little")


def verify_checksum(stored: object) -> bytes:
    """Return `stored` without its checksum. Raises InvalidDataError on a mismatch."""
    if not isinstance(stored, bytes):
        raise InvalidDataError(f"a value is {type(stored).__name__}, expected bytes")
    if zlib.crc32(content := stored[:-4]).to_bytes(4, "little") != stored[-4:]:
        raise InvalidDataError("a checksum is wrong")
    return content


def validate_row_types(rows: Iterable[Any], *expected_types: type) -> Iterator[Any]:
    """Yield `rows`. Raises InvalidDataError if a row's types are not `expected_types`."""
    for row in rows:
        if tuple(map(type, row)) != expected_types:
            type_names = ", ".join(expected.__name__ for expected in expected_types)
            raise InvalidDataError(f"the row {repr(row)[:60]} should have the types {type_names}")
        yield row
