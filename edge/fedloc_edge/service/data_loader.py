"""Passing a client the scans that commands, the page and the scan loop have stored."""

import logging

from fedloc.errors import CorruptionError, DiskError
from fedloc.federation.uplink import DeviceAlert
from fedloc.model.model import Model
from fedloc_edge.client.actions import Action
from fedloc_edge.client.client import Client
from fedloc_edge.client.local_data import LocalData
from fedloc_edge.service.fixed_alerts import build_fixed_survey_alerts
from fedloc_edge.storage.survey_info import SurveyInfo, compute_revision, find_fixed_survey
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_edge.storage.unlabelled_scans import SampleRevision

log = logging.getLogger(__name__)

# A fixed survey's new scans are loaded after this time or this many writes, whichever is first.
_FIXED_RELOAD_S = 600.0
_FIXED_RELOAD_WRITES = 20


class DataLoader:
    def __init__(self, store: DeviceStore) -> None:
        self._store = store
        self._revision: int | None = None
        self._write_count = 0
        self._loaded_s = 0.0
        self._unlabelled_revision = SampleRevision()
        self._error_message = ""
        self._fixed_alerts: list[DeviceAlert] = []
        self._fixed_alerts_key: object = None

    @property
    def alerts(self) -> list[DeviceAlert]:
        if not self._error_message:
            return self._fixed_alerts
        return [*self._fixed_alerts, DeviceAlert("store_damaged", self._error_message)]

    def load_changes(self, client: Client, now_s: float) -> list[Action]:
        """Give `client` what has changed, and return its actions. Store errors become alerts."""
        actions: list[Action] = []
        try:
            actions += self._load_surveys(client, now_s)
            actions += self._load_unlabelled_scans(client, now_s)
            self._error_message = ""
        except (DiskError, CorruptionError) as error:
            if str(error) != self._error_message:
                log.warning("%s", error)
            self._error_message = str(error)
            self._revision = None
        return actions

    def _load_surveys(self, client: Client, now_s: float) -> list[Action]:
        surveys = [survey for survey in self._store.list_surveys() if survey.scan_count]
        self._update_fixed_alerts(find_fixed_survey(surveys), client.model)
        revision = compute_revision(surveys)
        write_count = sum(survey.write_count for survey in surveys)
        is_overdue = write_count != self._write_count and now_s > self._loaded_s + _FIXED_RELOAD_S
        has_many_writes = write_count >= self._write_count + _FIXED_RELOAD_WRITES
        if revision == self._revision and not is_overdue and not has_many_writes:
            return []
        self._revision = revision
        self._write_count = write_count
        self._loaded_s = now_s
        scans, survey_ids = self._store.load_training_sample(surveys)
        statuses = self._store.load_statuses()
        data = LocalData(scans, survey_ids, revision, statuses)
        return client.set_surveys(data, now_s)

    def _update_fixed_alerts(self, survey: SurveyInfo | None, model: Model | None) -> None:
        key = (survey, model.digest if model else None)
        if key == self._fixed_alerts_key:
            return
        self._fixed_alerts_key = key
        self._fixed_alerts = (
            build_fixed_survey_alerts(survey, self._store.load(survey.id), model) if survey else []
        )

    def _load_unlabelled_scans(self, client: Client, now_s: float) -> list[Action]:
        revision = self._store.unlabelled.read_revision()
        if revision == self._unlabelled_revision:
            return []
        scans = self._store.unlabelled.load()
        self._unlabelled_revision = revision
        return client.set_unlabelled_scans(scans, now_s)
