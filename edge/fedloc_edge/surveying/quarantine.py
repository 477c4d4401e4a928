"""Checking a survey's labels as soon as a command has stored or edited it."""

import sys

from fedloc.terminal import to_printable
from fedloc_edge.client.label_check import find_contradiction
from fedloc_edge.storage.state_directory import StateDirectory
from fedloc_edge.survey_status import format_quarantine_message


def check_survey_labels(state: StateDirectory, survey_id: int) -> None:
    """Quarantine the survey if it contradicts the device's model, and print why to stderr.

    The service checks it too, but only now is the person who can correct it present.
    """
    model = state.load_model()
    if model is None:
        return
    scans, _ = state.store.load_training_sample([state.store.find_survey(str(survey_id))])
    if reason := find_contradiction(scans.project_from(model.metadata.site.origin), model):
        state.store.quarantine_survey(survey_id, reason)
        print(to_printable(format_quarantine_message(survey_id, reason)), file=sys.stderr)
