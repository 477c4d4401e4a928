"""Synchronizing a device's model and site description with the coordinator's.

The model changes only to one whose digest the coordinator has announced as published.
"""

import hashlib
from dataclasses import replace

from fedloc.errors import ProtocolError
from fedloc.federation.downlink import Announcement, Chunk
from fedloc.federation.patch import apply_patch
from fedloc.model.model import Model
from fedloc.storage.serialization import from_json
from fedloc.surveys.site import Site
from fedloc_edge.client.actions import Outbox, SaveModel, SaveSite
from fedloc_edge.client.download import Download
from fedloc_edge.client.session import Session
from fedloc_edge.client.training_data import TrainingData


class ModelSync:
    def __init__(
        self, model: Model | None, session: Session, training_data: TrainingData, outbox: Outbox
    ) -> None:
        self.model = model
        self.is_rejecting_fleet = False
        """Whether the announcements come from a fleet that this device has not joined."""
        self._session = session
        self._training_data = training_data
        self._outbox = outbox
        self._candidate: Model | None = None
        self._download: Download | None = None
        self._is_fleet_idle = True
        self._is_new_epoch = False

    def join_fleet(self, announcement: Announcement) -> bool:
        """Join the fleet of `announcement`, and return whether the device was not in it before.

        Raises ProtocolError if that would replace another fleet's model unintentionally.
        """
        state = self._outbox.state
        was_rejecting = self.is_rejecting_fleet
        self.is_rejecting_fleet = False
        if announcement.fleet == state.fleet:
            if state.is_joining:
                self._outbox.save_state(replace(state, is_joining=False))
            return False
        has_same_model = self.model is not None and self.model.digest == announcement.digest
        if state.fleet and not (state.is_joining or announcement.takeover or has_same_model):
            self.is_rejecting_fleet = True
            if not was_rejecting:
                self._session.schedule_hello()  # reports 0 scans, so no round waits for this device
            raise ProtocolError(
                "it comes from a coordinator with a new state directory and another model; to move "
                "the fleet to that model, run 'coordinator serve' once with --replace-model"
            )
        self._outbox.save_state(replace(state, fleet=announcement.fleet, epoch=0, is_joining=False))
        return True

    def synchronize(self, announcement: Announcement, now_s: float) -> Model | None:
        """Return the announced model, or None while it or the site is being downloaded."""
        if announcement.epoch != self._outbox.state.epoch:
            self._is_new_epoch = True
            self._training_data.roll_back(announcement.base_version)
            self._outbox.save_state(replace(self._outbox.state, epoch=announcement.epoch))
        if self._candidate and self._candidate.digest == announcement.digest:
            self._install_model(self._candidate, announcement)
        if self.model is None or self.model.digest != announcement.digest:
            self._request_chunk(announcement.digest, now_s)
            return None
        self._install_model(self.model, announcement)
        if self._outbox.state.site_digest != announcement.site_digest:
            self._request_chunk(announcement.site_digest, now_s)
            return None
        self._download = None
        return self.model

    def build_candidate(self, model: Model, patch: bytes) -> Model:
        """Apply `patch` to `model`. The result is installed if the coordinator publishes it."""
        self._candidate = apply_patch(model, patch)
        return self._candidate

    def tick(self, now_s: float) -> None:
        if self._download:
            self._request_chunk(self._download.digest, now_s)

    def handle_chunk(self, chunk: Chunk, body: bytes, now_s: float) -> bool:
        """Add `chunk` to the download. Return whether the download is complete."""
        if self._download is None:
            return False
        content = self._download.add_chunk(chunk, body)
        if content is None:
            self._request_chunk(self._download.digest, now_s)
            return False
        # A site's digest is the SHA-256 of its file, and a model's is not.
        if self.model and hashlib.sha256(content).hexdigest() == chunk.digest:
            self._install_site(self.model, content, chunk.digest)
        else:
            self._candidate = Model.from_bytes(content)
        return True

    def _request_chunk(self, digest: str, now_s: float) -> None:
        if self._download is None or self._download.digest != digest:
            self._download = Download(digest)
        if request := self._download.build_request(now_s):
            self._session.send_message("fetch", request.pack())

    def _install_site(self, model: Model, site_json: bytes, digest: str) -> None:
        self._outbox.append(SaveSite(site_json))
        site = from_json(Site, site_json).without_plans()
        if site != model.metadata.site:
            self.model = model.with_metadata(site=site)
            self._outbox.append(SaveModel(self.model, is_final=True))
        self._outbox.save_state(replace(self._outbox.state, site_digest=digest))

    def _install_model(self, model: Model, announcement: Announcement) -> None:
        """Make `model` the current one, with the metadata of `announcement`."""
        announced_metadata = {
            "site_id": self._session.topics.site_id,
            "version": announcement.model_version,
            "schema_version": announcement.schema_version,
            "calibration": announcement.calibration,
        }
        was_fleet_idle = self._is_fleet_idle
        self._is_fleet_idle = announcement.phase == "idle"
        if model is not self.model:
            self._training_data.reset_baseline_cost()
        elif all(getattr(model.metadata, key) == new for key, new in announced_metadata.items()):
            if self._is_fleet_idle and not was_fleet_idle:
                self._outbox.append(SaveModel(model, is_final=True))
            return
        self.model = model.with_metadata(**announced_metadata)
        self._candidate = None
        self._outbox.append(SaveModel(self.model, self._is_fleet_idle or self._is_new_epoch))
        self._is_new_epoch = False
        last_accepted_round = self._session.get_invitation(announcement).last_accepted_round
        self._training_data.mark_learned(last_accepted_round, announcement.model_version)
