"""Versions of stored formats, and the migrations between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fedloc.errors import FedlocError, InvalidDataError

Content = TypeVar("Content")
Document = dict[str, Any]
"""Parsed JSON that names its version under "format"."""


@dataclass(frozen=True)
class Format(Generic[Content]):
    """One kind of stored data. `migrations[n]` changes content of version n + 1, in place, into
    version n + 2. The content is a `Document` or an open database."""

    name: str
    migrations: tuple[Callable[[Content], None], ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def migrate(self, content: Content, version: object) -> None:
        """Bring `content` up to date. Raises InvalidDataError if `version` is no version at all."""
        if type(version) is not int or version < 1:
            raise InvalidDataError(f"it has no format version: got {repr(version)[:20]}")
        if version > self.version:
            raise FedlocError(
                f"This {self.name} has format {version}, and this fedloc reads up to "
                f"{self.version}. Upgrade fedloc to open it."
            )
        for migration in self.migrations[version - 1 :]:
            migration(content)


def migrate_document(format: Format[Document], document: object) -> Document:
    if not isinstance(document, dict):
        raise InvalidDataError("it is not a JSON object")
    format.migrate(document, document.get("format"))
    return document | {"format": format.version}
