"""A snapshot of a device's surveys, as a client receives it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedloc.arrays import Array
from fedloc.surveys.survey import Survey
from fedloc_edge.survey_status import SurveyStatus, SurveyStatuses


@dataclass(frozen=True, eq=False)
class LocalData:
    scans: Survey
    """In the order in which they were stored."""
    survey_ids: Array
    """The survey of each scan. Shape (scans,)."""
    revision: int = 0
    """Changes when a person adds, edits, confirms or removes a survey."""
    statuses: SurveyStatuses = field(default_factory=SurveyStatuses)

    @classmethod
    def from_surveys(
        cls, surveys: Sequence[Survey], revision: int = 0, confirmed: bool = False
    ) -> "LocalData":
        """Number `surveys` from 1."""
        ids = range(1, len(surveys) + 1)
        survey_ids = np.repeat(np.array(ids, np.intp), [len(survey) for survey in surveys])
        statuses = SurveyStatuses(dict.fromkeys(ids, SurveyStatus(is_confirmed=confirmed)))
        return cls(Survey.concatenate(surveys), survey_ids, revision, statuses)
