"""Where scans come from: the radio, or a replayed file."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

from fedloc.surveys.files.headings import Columns
from fedloc.surveys.scanner_output.readings import ScanResult, replay_file


class Radio(Protocol):
    tool: str | None

    def scan(self) -> ScanResult: ...


def open_radio(state_directory: Path | None, tool: str, interface: str | None) -> Radio:
    """Scan through the service that runs on `state_directory`, or directly if none does."""
    from fedloc_edge.scanning.scanner import Scanner
    from fedloc_edge.scanning.shared_radio import SharedRadio

    if state_directory:
        shared_radio = SharedRadio(state_directory)
        if shared_radio.is_available():
            return shared_radio
    return Scanner(tool, interface)


class ScanSource:
    """Readings from the file at `replay_path` or, if that is None, from the radio."""

    def __init__(
        self,
        replay_path: Path | None,
        tool: str = "auto",
        interface: str | None = None,
        columns: Columns | None = None,
        state_directory: Path | None = None,
    ) -> None:
        self.is_live = replay_path is None
        self.radio: Radio | None = None
        self._readings: Iterator[ScanResult] = iter(())
        if replay_path is None:
            self.radio = open_radio(state_directory, tool, interface)
        else:
            readings = replay_file(replay_path, columns)
            # Reading the first scan now reports a bad file before anything else begins.
            self._readings = chain(list(islice(readings, 1)), readings)

    def read_next(self) -> ScanResult:
        """Raises ScanError, or StopIteration at the end of the file."""
        return self.radio.scan() if self.radio else next(self._readings)

    def read_batch(self) -> Iterable[ScanResult]:
        """Return all of the file's readings, or one live reading."""
        return [self.radio.scan()] if self.radio else self._readings
