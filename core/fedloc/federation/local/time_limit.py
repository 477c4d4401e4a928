"""Fits the number of local steps to the time that a round allows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from fedloc.training.batches import Batch

Clock = Callable[[], float]
"""Returns a monotonic time in seconds."""

_TRAINING_FRACTION = 0.5
"""The rest of a round's deadline is for the label check, compression and the network."""


@dataclass(frozen=True)
class TimeLimit:
    clock: Clock
    deadline_s: float
    """The time from a round's announcement to the end of its train phase."""

    def limit_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield at least one of `batches`, and stop before a step that would exceed the limit.

        The duration of the next step is estimated as the mean of those so far.
        """
        start_s = self.clock()
        for step_count, batch in enumerate(batches, 1):
            yield batch
            step_s = (self.clock() - start_s) / step_count
            if (step_count + 1) * step_s > _TRAINING_FRACTION * self.deadline_s:
                return
