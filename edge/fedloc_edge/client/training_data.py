"""What a client trains on: its surveys with their statuses, and its unlabelled scans."""

from dataclasses import replace

from fedloc.federation.downlink import Announcement
from fedloc.federation.local.trainer import LocalTrainer
from fedloc.federation.uplink import DeviceAlert
from fedloc.model.model import Model
from fedloc.surveys.survey import Survey
from fedloc_edge.client.actions import MarkLearned, MarkQuarantined, MarkRolledBack, Outbox
from fedloc_edge.client.adaptation import AdaptationMonitor
from fedloc_edge.client.drift import Drift
from fedloc_edge.client.local_data import LocalData
from fedloc_edge.client.session import Session
from fedloc_edge.client.training_set import TrainingSet
from fedloc_edge.survey_status import SurveyStatuses, format_quarantine_message


class TrainingData:
    def __init__(self, session: Session, outbox: Outbox) -> None:
        self.statuses = SurveyStatuses()
        self.adaptation = AdaptationMonitor()
        self._session = session
        self._outbox = outbox
        self._training_set = TrainingSet(LocalData.from_surveys([]))
        self._is_quarantine_report_due = True
        self._submitted_ids: frozenset[int] = frozenset()
        """The surveys in the last update, which was for `_submitted_round`."""
        self._submitted_round = 0

    @property
    def scan_count(self) -> int:
        """The scans that can be trained on. Surveys count only if one of them has a label."""
        training_set = self._training_set
        survey_scan_count = len(training_set.data.scans) if training_set.survey_ids else 0
        return survey_scan_count + len(self.adaptation.unlabelled_data)

    @property
    def alerts(self) -> list[DeviceAlert]:
        quarantine_alerts = [
            DeviceAlert("survey_held", format_quarantine_message(survey_id, reason))
            for survey_id, reason in self.statuses.quarantine_reasons.items()
        ]
        return [*self.adaptation.alerts, *quarantine_alerts]

    def has_changed(self, data: LocalData) -> bool:
        """Whether a person has added, edited, confirmed or removed a survey of `data`."""
        return data.revision != self._outbox.state.drift.surveys_revision

    def set_surveys(self, data: LocalData) -> None:
        """Adopt the stored statuses. Their quarantines last until the next label check."""
        if data.statuses.quarantine_reasons.keys() != self.statuses.quarantine_reasons.keys():
            self._is_quarantine_report_due = True
        self.statuses = data.statuses
        self._training_set = TrainingSet(data, self._training_set)

    def set_unlabelled_scans(self, scans: Survey, now_s: float) -> None:
        if bool(len(scans)) != bool(self.adaptation.unlabelled_data):
            self._session.schedule_hello(now_s)
        self.adaptation.set_scans(scans)

    def check_labels(self, model: Model, now_s: float) -> None:
        """Quarantine the surveys that contradict `model`, and report any change."""
        previous_ids = self.statuses.quarantine_reasons.keys()
        self.statuses = self._training_set.check_labels(model, self.statuses)
        reasons = self.statuses.quarantine_reasons
        if self._is_quarantine_report_due or previous_ids != reasons.keys():
            self._is_quarantine_report_due = False
            self._outbox.append(MarkQuarantined(reasons))
            if reasons or previous_ids:
                self._session.send_hello(now_s)

    def get_trainer(self, model: Model) -> LocalTrainer:
        return self._training_set.get_trainer(model, self.statuses)

    def mark_submitted(self, announcement: Announcement, now_s: float) -> None:
        """Record which surveys went into the update that answers `announcement`."""
        if announcement.adaptation_plan.new_aps:
            self.adaptation.start_cooldown(now_s)
        quarantined_ids = self.statuses.quarantine_reasons.keys()
        self._submitted_ids = self._training_set.survey_ids.difference(quarantined_ids)
        self._submitted_round = announcement.round

    def mark_learned(self, last_accepted_round: int, model_version: int) -> None:
        """Record that `model_version` includes the last update, if that was accepted."""
        survey_ids = self._submitted_ids.difference(self.statuses.learned_versions)
        if survey_ids and self._submitted_round == last_accepted_round:
            self.statuses = self.statuses.with_learned(survey_ids, model_version)
            self._outbox.append(MarkLearned(survey_ids, model_version))

    def roll_back(self, base_version: int) -> None:
        self.statuses = self.statuses.with_rollback(base_version)
        self._submitted_ids = frozenset()
        self._outbox.append(MarkRolledBack(base_version))

    def reset_baseline_cost(self) -> None:
        self._save_drift(replace(self._outbox.state.drift, baseline_cost_m=None))

    def detect_drift(self, model: Model | None, now_s: float) -> None:
        """Schedule a hello if there is something new to learn.

        The scans are compared with `model` only between training runs, and if it is current.
        """
        previous = self._outbox.state.drift
        drift = previous.with_surveys_revision(self._training_set.data.revision)
        latest = self._session.latest_announcement
        if model and latest and latest.phase == "idle" and model.digest == latest.digest:
            self.check_labels(model, now_s)
            trainer = self.get_trainer(model)
            if len(trainer.survey):
                drift = drift.check_surveys(model, trainer.survey, trainer.propose_delta(model))
            drift = self.adaptation.detect_drift(model, drift, now_s)
        self._save_drift(drift)
        if drift.revision != previous.revision:
            self._session.schedule_hello(now_s)

    def _save_drift(self, drift: Drift) -> None:
        if drift != self._outbox.state.drift:
            self._outbox.save_state(replace(self._outbox.state, drift=drift))
