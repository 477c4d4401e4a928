"""The scanning loop of a running device: it locates, tracks, and feeds any survey under way."""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.model.fix import Fix
from fedloc.model.tracking import Track
from fedloc.storage.files import FileWatcher
from fedloc.surveys.scanner_output.readings import ScanResult
from fedloc_edge.locating.localizer import Localizer
from fedloc_edge.locating.unlabelled_sampler import UnlabelledSampler
from fedloc_edge.scanning.errors import ScanError
from fedloc_edge.scanning.source import ScanSource
from fedloc_edge.storage.survey_info import find_fixed_survey
from fedloc_edge.storage.surveys import DeviceStore
from fedloc_edge.surveying.fixed_recorder import FixedRecorder
from fedloc_edge.surveying.live import is_fresh
from fedloc_edge.surveying.page_survey import PageSurvey
from fedloc_edge.surveying.recording import Recording

log = logging.getLogger(__name__)

_POLL_S = 1.0
FixCallback = Callable[[Fix, float], None]
"""Receives the tracked fix, and the age of its scan in seconds."""


class ScanLoop:
    def __init__(
        self,
        source: ScanSource,
        model_path: Path,
        store: DeviceStore | None,
        interval_s: float,
        on_fix: FixCallback,
        sampler: UnlabelledSampler | None = None,
    ) -> None:
        self._source = source
        self._model_watcher = FileWatcher(model_path)
        self._store = store
        self._interval_s = interval_s
        self._on_fix = on_fix
        self._sampler = sampler
        self.localizer: Localizer | None = None
        self.fix: Fix | None = None
        self.error_message = ""
        self._model_error_message = ""
        self.page_survey: PageSurvey | None = None
        """Set by the page, if this process serves it."""
        self.fixed_recorder: FixedRecorder | None = None
        self.has_ended = False
        """Whether a replayed file has no more scans."""
        self.is_repeating = False
        """Whether the radio returns a cached scan."""
        self._scanned_s = 0.0
        self._poll_due_s = 0.0
        self._tracks: dict[str, Track] = defaultdict(Track)  # a replay may hold several devices'
        self._requests: queue.SimpleQueue[Future[ScanResult]] = queue.SimpleQueue()
        self._wake_event = threading.Event()
        self._is_stopping = False

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._scanned_s

    def wake(self) -> None:
        """Scan now, rather than after the interval."""
        self._wake_event.set()

    def request_scan(self) -> Future[ScanResult]:
        """Return a future for the next scan that begins. Other commands scan through this."""
        future = Future[ScanResult]()
        self._requests.put(future)
        self.wake()
        return future

    def stop(self) -> None:
        self._is_stopping = True
        self.wake()
        self._flush_sampler()

    def run(self) -> None:
        """Scan until `stop` or the end of a replay. A failed scan is reported and retried."""
        while not self._is_stopping:
            started_s = time.monotonic()
            self._wake_event.clear()
            self._poll_state()
            recording = self.page_survey.get_active_recording() if self.page_survey else None
            # A replayed scan is read only once, so wait until something consumes it.
            if self._source.is_live or self.localizer or recording or self.fixed_recorder:
                try:
                    reading = self._take_reading()
                except StopIteration:
                    self._end_replay()
                    return
                except ScanError as error:
                    self._report_error(str(error))
                else:
                    self._process_reading(reading, recording, (started_s + time.monotonic()) / 2)
                    should_skip_wait = (
                        recording
                        and is_fresh(reading)
                        and (self._source.is_live or recording.target_count)
                    )
                    if should_skip_wait or not (self._source.is_live or self._interval_s):
                        continue
            self._wake_event.wait(max(self._interval_s - (time.monotonic() - started_s), 0.1))

    def _take_reading(self) -> ScanResult:
        requests = [self._requests.get() for _ in range(self._requests.qsize())]
        try:
            reading = self._source.read_next()
        except ScanError as error:
            for request in requests:
                request.set_exception(error)
            raise
        for request in requests:
            request.set_result(reading)
        return reading

    def _end_replay(self) -> None:
        self.has_ended = True
        self.error_message = "The replayed file has ended."
        if self.page_survey:
            self.page_survey.pause_recording(self.error_message)
        self._flush_sampler()

    def _flush_sampler(self) -> None:
        try:
            if self._sampler:
                self._sampler.flush()
        except FedlocError as error:
            self._report_error(str(error))

    def _clear_error(self) -> None:
        """A model that cannot be loaded stays reported."""
        self._report_error(self._model_error_message)

    def _report_error(self, error_message: str) -> None:
        if error_message and error_message != self.error_message:
            log.warning("%s", error_message)
        self.error_message = error_message

    def _process_reading(
        self, reading: ScanResult, recording: Recording | None, taken_s: float
    ) -> None:
        self._scanned_s = time.monotonic() - reading.age_s
        self.is_repeating = not is_fresh(reading)
        estimate = None
        localizer = self.localizer
        if localizer:
            if not reading.is_repeated or self.fix is None:
                scan = reading.scan
                site = localizer.metadata.site
                time_s = self._scanned_s if self._source.is_live else scan.time_s
                estimate = localizer.estimate_fix(scan.wifi)
                self.fix = (
                    self._tracks[scan.device].update(estimate, time_s, site).hide_if_unknown()
                )
            self._on_fix(self.fix, reading.age_s)
        try:
            if recording and self.page_survey and not self.is_repeating:
                self.page_survey.add_scan(recording.survey_id, reading.scan, taken_s)
            elif self.fixed_recorder:
                self.fixed_recorder.add_reading(reading)
            if self._sampler and localizer and estimate and not self.is_repeating:
                self._sampler.add_scan(reading.scan, estimate, localizer.metadata.schema.cell_m)
            self._clear_error()
        except FedlocError as error:
            if self.page_survey:
                self.page_survey.pause_recording(str(error))
            self._report_error(str(error))

    def _load_model(self) -> None:
        try:
            if self._model_watcher.has_changed() and self._model_watcher.path.exists():
                self.localizer = Localizer.load(self._model_watcher.path)
                self._model_error_message = ""
        except FedlocError as error:
            self._model_error_message = str(error)
            self._report_error(self._model_error_message)

    def _poll_state(self) -> None:
        """Load a new model, and a fixed survey that another command has added or removed."""
        if self.localizer and time.monotonic() < self._poll_due_s:
            return
        self._poll_due_s = time.monotonic() + _POLL_S
        self._load_model()
        try:
            if self._store:
                survey = find_fixed_survey(self._store.list_surveys())
                if (
                    survey is None
                    or self.fixed_recorder is None
                    or survey.id != self.fixed_recorder.survey.id
                ):
                    self.fixed_recorder = FixedRecorder(self._store, survey) if survey else None
                else:
                    self.fixed_recorder.survey = survey
        except FedlocError as error:
            self._report_error(str(error))
