"""The status of a device's surveys, and every rule by which it changes.

The store and the client hold these immutable values, and change them only through their methods.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

NOT_LEARNED_VERSION = 2**32
"""Later than any model version. It stands for "not learned yet" in an array of versions."""


class RecordingState(StrEnum):
    """Whether scans are still added to a survey. The values are stored, and shown in JSON."""

    COMPLETE = ""
    UNFINISHED = "unfinished"
    """A survey from the page that is in progress, or was interrupted."""
    ACTIVE = "active"
    """A fixed device labels its scans."""
    PAUSED = "paused"
    """A fixed device seems to have been moved."""
    ENDED = "ended"
    """A later fixed survey has replaced this one. This state is final."""


@dataclass(frozen=True)
class SurveyStatus:
    recording_state: RecordingState = RecordingState.COMPLETE
    quarantine_reason: str = ""
    """How its labels contradict the model. Empty unless it is excluded from training."""
    is_confirmed: bool = False
    """Whether a person has confirmed its labels, which exempts it from the label check."""
    first_model_version: int | None = None
    """The first model version that was trained on it."""

    @property
    def is_quarantined(self) -> bool:
        return bool(self.quarantine_reason)

    @property
    def is_paused(self) -> bool:
        return self.recording_state is RecordingState.PAUSED

    @property
    def is_current_fixed_survey(self) -> bool:
        return self.recording_state in (RecordingState.ACTIVE, RecordingState.PAUSED)

    def with_recording_state(self, state: RecordingState) -> "SurveyStatus":
        if self.recording_state is RecordingState.ENDED:
            return self
        return replace(self, recording_state=state)

    def with_quarantine(self, reason: str) -> "SurveyStatus":
        """Quarantine the survey unless it is confirmed. An empty `reason` releases it."""
        return replace(self, quarantine_reason="" if self.is_confirmed else reason)

    def with_confirmation(self) -> "SurveyStatus":
        return replace(self, is_confirmed=True, quarantine_reason="")

    def with_learned_version(self, model_version: int) -> "SurveyStatus":
        if self.first_model_version is not None:
            return self
        return replace(self, first_model_version=model_version)

    def with_rollback(self, base_version: int) -> "SurveyStatus":
        if self.first_model_version is None or self.first_model_version <= base_version:
            return self
        return replace(self, first_model_version=None)


@dataclass(frozen=True)
class SurveyStatuses:
    """The status of each survey of one device. A survey that is not listed has the default."""

    by_id: Mapping[int, SurveyStatus] = field(default_factory=dict)
    withdrawn_versions: frozenset[int] = frozenset()
    """The first model version of each learned survey that was later edited or removed."""

    def __getitem__(self, survey_id: int) -> SurveyStatus:
        return self.by_id.get(survey_id, SurveyStatus())

    @property
    def quarantine_reasons(self) -> dict[int, str]:
        """The reason for each quarantined survey, in order of id."""
        return {
            survey_id: status.quarantine_reason
            for survey_id, status in sorted(self.by_id.items())
            if status.is_quarantined
        }

    @property
    def confirmed_ids(self) -> set[int]:
        return {survey_id for survey_id, status in self.by_id.items() if status.is_confirmed}

    @property
    def learned_versions(self) -> dict[int, int]:
        """The first model version of each learned survey."""
        return {
            survey_id: status.first_model_version
            for survey_id, status in self.by_id.items()
            if status.first_model_version is not None
        }

    def with_transition(
        self, survey_ids: Iterable[int], transition: Callable[[SurveyStatus], SurveyStatus]
    ) -> "SurveyStatuses":
        changed = {survey_id: transition(self[survey_id]) for survey_id in survey_ids}
        return replace(self, by_id={**self.by_id, **changed})

    def with_fixed_survey_ended(self) -> "SurveyStatuses":
        survey_ids = [key for key, status in self.by_id.items() if status.is_current_fixed_survey]
        return self.with_transition(
            survey_ids, lambda status: status.with_recording_state(RecordingState.ENDED)
        )

    def with_quarantines(self, reasons: Mapping[int, str]) -> "SurveyStatuses":
        """Quarantine the surveys in `reasons`, and release all others."""
        by_id = {
            survey_id: self[survey_id].with_quarantine(reasons.get(survey_id, ""))
            for survey_id in {*self.by_id, *reasons}
        }
        return replace(self, by_id=by_id)

    def with_learned(self, survey_ids: Iterable[int], model_version: int) -> "SurveyStatuses":
        return self.with_transition(
            survey_ids, lambda status: status.with_learned_version(model_version)
        )

    def with_rollback(self, base_version: int) -> "SurveyStatuses":
        """Forget what the model learned after `base_version`."""
        statuses = self.with_transition(
            self.by_id, lambda status: status.with_rollback(base_version)
        )
        withdrawn = (version for version in self.withdrawn_versions if version <= base_version)
        return replace(statuses, withdrawn_versions=frozenset(withdrawn))

    def with_withdrawal(self, survey_id: int) -> "SurveyStatuses":
        """Reset an edited or removed survey to unchecked, unconfirmed and unlearned."""
        status = self[survey_id]
        withdrawn_versions = self.withdrawn_versions
        if status.first_model_version:
            withdrawn_versions |= {status.first_model_version}
        by_id = {**self.by_id, survey_id: SurveyStatus(status.recording_state)}
        return SurveyStatuses(by_id, withdrawn_versions)


def format_quarantine_message(survey_id: int, reason: str) -> str:
    return (
        f"Survey {survey_id} is quarantined: {reason}. "
        f"Correct it with 'edge-client survey edit {survey_id}' or, if it is right, "
        f"release it with 'edge-client survey confirm {survey_id}'."
    )
