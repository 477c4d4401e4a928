"""The mapping from the device's uptime to the coordinator's time.

The wall clock is never used, because a Pi has no clock battery.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from fedloc.storage.serialization import Key

_MAX_DRIFT = 200e-6
"""The largest plausible relative difference between the rates of two quartz clocks."""


class ClockSample(NamedTuple):
    """At `uptime_s`, the coordinator's time was `uptime_s + offset_s`, within `error_s`."""

    uptime_s: float
    offset_s: float
    error_s: float

    def get_error_s(self, uptime_s: float) -> float:
        """Return the error bound of `offset_s` at `uptime_s`, allowing for drift."""
        return self.error_s + _MAX_DRIFT * abs(uptime_s - self.uptime_s)

    def is_consistent_with(self, other: "ClockSample") -> bool:
        """Return False if a clock must have been stepped between the two samples."""
        tolerance_s = self.get_error_s(other.uptime_s) + other.error_s
        return abs(self.offset_s - other.offset_s) <= tolerance_s


@dataclass(frozen=True)
class ClockMapping:
    """Maps one boot's uptime to the coordinator's time.

    `first` and `last` enclose an outage, so interpolation between them cancels constant drift.
    """

    first: Annotated[ClockSample, Key("first")]
    last: Annotated[ClockSample, Key("last")]

    def to_coordinator_time(self, uptime_s: float) -> float:
        first = self.first
        last = self.last
        if uptime_s >= last.uptime_s:
            return uptime_s + last.offset_s
        if uptime_s <= first.uptime_s:
            return uptime_s + first.offset_s
        fraction = (uptime_s - first.uptime_s) / (last.uptime_s - first.uptime_s)
        return uptime_s + first.offset_s + fraction * (last.offset_s - first.offset_s)

    def with_sample(self, sample: ClockSample, has_backlog: bool) -> "ClockMapping":
        """Return the mapping after `sample`. `first` is kept while the boot `has_backlog`."""
        if not self.last.is_consistent_with(sample):
            return ClockMapping(sample, sample)
        if sample.error_s > self.last.get_error_s(sample.uptime_s):
            return self
        return ClockMapping(self.first if has_backlog else sample, sample)
