"""Training runs: when one begins, how its learning rate falls, and when it has converged.

A run begins when a device has new training data. Between runs there are no rounds.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from fedloc.storage.serialization import Key
from fedloc_coordinator.config import FederationSettings

MIN_SIGNIFICANT_GAIN = 0.01
"""In log cost. Less than this is within the noise of held-out scores."""
_GRACE_ROUNDS = 5
"""A run may stall this long before its learning rate is annealed."""
_MIN_DECAY = 0.04
"""The fraction of the learning rate at which a run ends."""


@dataclass(frozen=True)
class RunProgress:
    run_start: Annotated[int, Key("run_start")] = 0
    """The round after which this run began."""
    is_converged: Annotated[bool, Key("converged")] = False
    goal_rounds: Annotated[int | None, Key("goal_rounds")] = None
    goal_round: Annotated[int | None, Key("goal_round")] = None
    """How many rounds an unfinished `--rounds` requested, and the round that ends them."""
    gain: Annotated[float, Key("gain")] = 0.0
    """Accumulated since the last significant gain."""
    stalled_rounds: Annotated[int, Key("stalled_rounds")] = 0
    annealing_rounds: Annotated[int, Key("cooling_rounds")] = 0

    def start_run(self, round: int) -> "RunProgress":
        """Return a new run after `round`, with the learning rate and convergence test reset."""
        return RunProgress(round, False, self.goal_rounds, self.goal_round)

    def with_round_limit(self, round_count: int | None, completed_round: int) -> "RunProgress":
        """Stop `round_count` rounds after `completed_round`, or with None, never.

        An unchanged `round_count`, as after a crash, continues the unfinished count.
        """
        if round_count == self.goal_rounds:
            return self
        goal_round = completed_round + round_count if round_count else round_count
        limited = replace(self, goal_rounds=round_count, goal_round=goal_round)
        return limited.start_run(completed_round) if round_count else limited

    @property
    def needs_rounds(self) -> bool:
        """`--rounds` requests exactly that many, even past convergence."""
        return self.goal_round is not None or not self.is_converged

    def compute_decay(self, round: int, settings: FederationSettings) -> float:
        """Return the learning rate factor for `round`.

        It follows a cosine down to the last planned round, and falls sooner if the scores stall.
        """
        round_count = self.goal_round - self.run_start if self.goal_round else settings.max_rounds
        elapsed_fraction = min(max(round - 1 - self.run_start, 0) / max(round_count, 1), 1)
        cosine = math.cos(math.pi * elapsed_fraction / 2) ** 2
        annealed_decay: float = _MIN_DECAY ** (self.annealing_rounds / settings.patience_rounds)
        return min(_MIN_DECAY + (1 - _MIN_DECAY) * cosine, annealed_decay)

    def record_round(
        self, round: int, gain: float | None, settings: FederationSettings
    ) -> "RunProgress":
        """Apply Algorithm 1's convergence test: annealing has finished, or no rounds are left.

        `gain` is None for a round that had no quorum.
        """
        progress = self if gain is None else self._add_gain(gain)
        is_exhausted = self.goal_round is None and round - self.run_start >= settings.max_rounds
        is_annealed = progress.annealing_rounds >= settings.patience_rounds
        return replace(progress, is_converged=self.is_converged or is_exhausted or is_annealed)

    def _add_gain(self, gain: float) -> "RunProgress":
        if self.gain + gain >= MIN_SIGNIFICANT_GAIN:
            return replace(self, gain=0.0, stalled_rounds=0)
        stalled = replace(self, gain=self.gain + gain, stalled_rounds=self.stalled_rounds + 1)
        if stalled.stalled_rounds > _GRACE_ROUNDS:
            return replace(stalled, annealing_rounds=self.annealing_rounds + 1)
        return stalled
