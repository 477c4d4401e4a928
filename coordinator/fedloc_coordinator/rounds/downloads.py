"""What devices fetch in chunks: the published model, and the site with its floor plans."""

import hashlib

from fedloc.model.model import Model
from fedloc.storage.serialization import to_json
from fedloc.surveys.site import Site


class DownloadCache:
    def __init__(self, site: Site, model: Model) -> None:
        site = site.with_origin(model.metadata.site.origin)  # the model may have chosen its own
        self.site_without_plans = site.without_plans()
        self._site_json = to_json(site)
        self.site_digest = hashlib.sha256(self._site_json).hexdigest()
        self._snapshot_digest = ""
        self._snapshot = b""

    def get_content(self, digest: str, published: Model) -> bytes:
        """Return the download with this `digest`, or no bytes if there is none.

        The previous snapshot stays until `published` is requested, so a slow download can finish.
        """
        if digest == self.site_digest:
            return self._site_json
        if digest == published.digest and digest != self._snapshot_digest:
            self._snapshot = published.without_coordinator_state().to_bytes()
            self._snapshot_digest = digest
        return self._snapshot if digest == self._snapshot_digest else b""
