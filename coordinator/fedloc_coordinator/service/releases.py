"""Publishing a signed release for tags and phones when an enrolled fleet's model has settled."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.federation.release import build_release_messages
from fedloc.federation.topics import Topics
from fedloc.model.model import Model
from fedloc.mqtt.message import Publish
from fedloc.storage.files import write_atomically
from fedloc.surveys.site import Site
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.state_directory import CoordinatorDirectory
from fedloc_export.blob import build_blob
from fedloc_export.board import fit_to_board
from fedloc_export.boards import DEFAULT_BOARD
from fedloc_export.phone import build_phone_bundle

log = logging.getLogger(__name__)

_MAX_CLOCK_SERIAL = 4_000_000_000
"""The limit for a serial taken from the clock: it has 32 bits, and must be able to increase."""


class ReleasePublisher:
    def __init__(self, state_directory: Path | None) -> None:
        """`state_directory` is None for a fleet without signing keys, which gets no releases."""
        self._state_directory = state_directory
        self._release_key: tuple[str, int, Site] | None = None
        self._messages: list[Publish] = []
        self._is_published = False

    def reset(self) -> None:
        """Publish the release again, because a restarted broker may have lost it."""
        self._is_published = False

    def build_messages(self, model: Model) -> list[Publish]:
        """Return the messages of `model`'s release, or none if they were already returned.

        A release that cannot be built is logged, so that it never stops the rounds.
        """
        metadata = model.metadata
        if self._state_directory is None or not (metadata.schema.aps and metadata.network.heads):
            return []
        release_key = (model.digest, metadata.version, metadata.site)
        if release_key != self._release_key:
            self._release_key = release_key
            self._is_published = False
            try:
                self._messages = _build_release(model, self._state_directory)
            except FedlocError as error:
                self._messages = []
                log.warning("Tags and phones keep their old model. %s", error)
        if self._is_published:
            return []
        self._is_published = True
        return self._messages


def _build_release(model: Model, state_directory: Path) -> list[Publish]:
    sign = FleetPki(state_directory).load_authority().sign
    serial = _allocate_serial(CoordinatorDirectory(state_directory).release_serial)
    content_by_target = {"phone": build_phone_bundle(model)}
    try:
        blob, requirements, _ = build_blob(fit_to_board(model, DEFAULT_BOARD))
        content_by_target["board"] = blob  # larger boards can use it even if the next line raises
        requirements.check_fits(DEFAULT_BOARD)
    except FedlocError as error:
        log.warning("Tags may keep their old model. %s", error)
    topics = Topics(model.metadata.site_id)
    version = model.metadata.version
    messages: list[Publish] = []
    for target, content in content_by_target.items():
        messages += build_release_messages(topics, target, content, version, serial, sign)
    return messages


def _allocate_serial(path: Path) -> int:
    """Return an increasing serial, and store it in `path`.

    The file covers a clock that goes back. The clock covers a lost or restored file.
    """
    last_serial = 0
    with suppress(OSError, ValueError):
        last_serial = int(path.read_text()) % 2**32
    serial = max(last_serial + 1, min(int(time.time()), _MAX_CLOCK_SERIAL))
    write_atomically(path, b"%d\n" % serial)
    return serial
