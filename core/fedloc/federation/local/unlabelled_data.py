"""A device's unlabelled scans, with the cached results of analysing them."""

import zlib

from fedloc.federation.uplink import DeviceAlert
from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.surveys.survey import Survey
from fedloc.upkeep.new_rows import NewRows
from fedloc.upkeep.review import Review, can_review, review
from fedloc.upkeep.site_upkeep import UpkeepPlan

UNKNOWN_LOCATION_ALERT = DeviceAlert(
    "survey_again",
    "Most of its recent scans fit no location that the model knows, so it cannot learn from them. "
    "Survey where it is used.",
)


class UnlabelledData:
    def __init__(self, scans: Survey) -> None:
        self.scans = scans
        self.data_seed = zlib.crc32(scans.rssi_dbm.tobytes())
        self._review: Review | None = None
        self._review_key: int | str | None = None
        self._ap_trainer: NewRows | None = None

    def __len__(self) -> int:
        return len(self.scans)

    def review_scans(self, model: Model, plan: UpkeepPlan) -> Review | None:
        """Compare the scans with `model`, or return None if the model does not allow that.

        The result is cached for each training run, and between runs for each model.
        """
        if not can_review(model.metadata, plan.new_aps):
            return None
        cache_key = plan.run or model.digest
        if self._review is None or self._review_key != cache_key:
            # Release the old results first, to limit peak memory.
            self._review = None
            self._ap_trainer = None
            self._review = review(model, self.scans, plan.new_aps)
            self._review_key = cache_key
        return self._review

    def get_ap_trainer(
        self, scan_review: Review, metadata: ModelMetadata, new_ap_count: int
    ) -> NewRows:
        """Return the trainer of new APs' input weights, cached for each schema."""
        if self._ap_trainer is None or self._ap_trainer.key != (metadata.schema, new_ap_count):
            self._ap_trainer = NewRows(self.scans, scan_review, metadata, new_ap_count)
        return self._ap_trainer
