"""Small checksummed records in device.db. Each can be regenerated if it is lost."""

import logging

from fedloc.errors import InvalidDataError
from fedloc.storage.database import Database, append_checksum, verify_checksum

log = logging.getLogger(__name__)


class KeyValueStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, key: str) -> bytes:
        """Return the value of `key`, or b"" if it is missing or corrupt."""
        with self._database.transaction(write=False) as db:
            row = db.execute("SELECT content FROM memory WHERE name = ?", (key,)).fetchone()
        try:
            return verify_checksum(row[0]) if row else b""
        except InvalidDataError:
            log.warning("%s is corrupt: discarding its %r record.", self._database.path, key)
            return b""

    def put(self, key: str, value: bytes) -> None:
        with self._database.transaction() as db:
            db.execute("REPLACE INTO memory VALUES (?, ?)", (key, append_checksum(value)))
