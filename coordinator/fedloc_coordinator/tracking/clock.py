"""The history's clock: the system clock, made safe against steps.

It runs on the uptime plus an offset, so a system clock that is wrong for a short time changes
nothing, even across restarts of the process. A step that persists is adopted together with a
`Correction` of the fixes that were timed with the old offset. Thus a later fix never gets an
earlier time than a stored one. `advance_clock` does no I/O.
"""

import time
from dataclasses import dataclass, replace
from typing import Annotated

from fedloc.clock import RELEASE_TIME
from fedloc.storage.serialization import Key
from fedloc.uptime import read_boot_id, read_uptime_s

STEP_TOLERANCE_S = 1.0
"""A smaller difference from the system clock is followed at once."""
STEP_CONFIRMATION_S = 120.0
"""How long a step must persist before it is adopted as a new jump, or slewed."""
_SETTLING_S = 600.0
"""The period after a jump in which the system clock is likely to be corrected, such as by NTP."""
_MAX_CONFIRMATION_S = 86_400.0
_CONFIRMATION_FRACTION = 0.1
"""After settling, a step back must persist for this fraction of the period that it re-times."""
_MIN_JUMP_FRACTION = 0.9
"""A step back can undo a jump that is at least this fraction of its size."""
_MAX_SLEW_S = 3600.0
_SLEW_RATE = 0.5
_EXPIRY_CATCH_UP_RATE = 4.0
_MAX_JUMP_COUNT = 50


@dataclass(frozen=True)
class ClockReading:
    boot_id: str
    uptime_s: float
    system_time_s: float


def read_system_clock() -> ClockReading:
    return ClockReading(read_boot_id(), read_uptime_s(), time.time())


@dataclass(frozen=True)
class Jump:
    """A discontinuity of the history's clock, at a boot or a step. Either side may be wrong."""

    from_s: Annotated[float, Key("from_s")]
    to_s: Annotated[float, Key("to_s")]
    last_correction_s: Annotated[float, Key("last_correction_s")] = 0.0


@dataclass(frozen=True)
class Correction:
    """Add `shift_s` to the time of each fix that is later than `after_s`, or of all if None."""

    after_s: float | None
    shift_s: float


@dataclass(frozen=True, kw_only=True)
class ClockState:
    boot_id: Annotated[str, Key("boot_id")] = ""
    uptime_s: Annotated[float, Key("uptime_s")] = 0.0
    time_s: Annotated[float, Key("time_s")] = 0.0
    """The history's time at `uptime_s`, or 0 if the clock has never run."""
    expiry_time_s: Annotated[float, Key("expiry_time_s")] = 0.0
    """The time from which retention counts back. It never jumps, but catches up with `time_s`."""
    step_s: Annotated[float, Key("step_s")] = 0.0
    """The system time minus `time_s`, or 0 within `STEP_TOLERANCE_S`."""
    step_age_s: Annotated[float, Key("step_age_s")] = 0.0
    jumps: Annotated[tuple[Jump, ...], Key("jumps")] = ()
    """Oldest first. The first has `from_s` 0, and is the start of the history."""

    def is_same_boot(self, reading: ClockReading) -> bool:
        return reading.boot_id == self.boot_id and reading.uptime_s >= self.uptime_s

    def get_time_s(self, reading: ClockReading) -> float:
        if not self.is_same_boot(reading):
            return max(reading.system_time_s, self.time_s)
        time_s = self.time_s + reading.uptime_s - self.uptime_s
        if abs(reading.system_time_s - time_s) <= STEP_TOLERANCE_S:
            return reading.system_time_s
        return time_s

    def get_unsettled_jump_s(self, reading: ClockReading) -> float | None:
        """Return `from_s` of the last jump, or None if a step forward would not correct it."""
        if not self.is_same_boot(reading):
            return self.time_s
        is_settling = _is_settling(self, self.time_s - self.step_age_s)
        return self.jumps[-1].from_s if is_settling else None

    def get_expiry_time_s(self, reading: ClockReading) -> float:
        if not self.is_same_boot(reading):
            return self.expiry_time_s
        time_s = self.get_time_s(reading)
        rate = 1.0 if _is_settling(self, time_s) else _EXPIRY_CATCH_UP_RATE
        return min(self.expiry_time_s + rate * (reading.uptime_s - self.uptime_s), time_s)


def advance_clock(state: ClockState, reading: ClockReading) -> tuple[ClockState, Correction | None]:
    """Return the state at `reading`, and the correction that must be stored together with it."""
    if not state.is_same_boot(reading):
        return _start_boot(state, reading), None
    elapsed_s = reading.uptime_s - state.uptime_s
    time_s = state.get_time_s(reading)
    step_s = reading.system_time_s - time_s
    is_same_step = state.step_s != 0 and abs(step_s - state.step_s) <= STEP_TOLERANCE_S
    state = replace(
        state,
        uptime_s=reading.uptime_s,
        time_s=time_s,
        expiry_time_s=state.get_expiry_time_s(reading),
        step_s=step_s,
        step_age_s=state.step_age_s + elapsed_s if is_same_step else 0.0,
    )
    if step_s > 0:
        return _handle_step_forward(state)
    if step_s < 0 and reading.system_time_s >= RELEASE_TIME.timestamp():
        return _handle_step_back(state, elapsed_s)
    return state, None


def _start_boot(state: ClockState, reading: ClockReading) -> ClockState:
    time_s = state.get_time_s(reading)
    return ClockState(
        boot_id=reading.boot_id,
        uptime_s=reading.uptime_s,
        time_s=time_s,
        expiry_time_s=state.expiry_time_s if state.jumps else time_s,
        step_s=reading.system_time_s - time_s,
        jumps=_append_jump(state.jumps, Jump(state.time_s, time_s)),
    )


def _append_jump(jumps: tuple[Jump, ...], jump: Jump) -> tuple[Jump, ...]:
    return (*jumps[:1], *jumps[1:][2 - _MAX_JUMP_COUNT :], jump)


def _is_settling(state: ClockState, time_s: float) -> bool:
    return time_s - state.jumps[-1].to_s < _SETTLING_S


def _handle_step_forward(state: ClockState) -> tuple[ClockState, Correction | None]:
    for jump_index, jump in enumerate(state.jumps):
        reverts_correction = abs(jump.last_correction_s + state.step_s) <= STEP_TOLERANCE_S
        if reverts_correction:
            return _correct_jump(state, jump_index)
    if state.step_age_s < STEP_CONFIRMATION_S:
        return state, None
    stepped_at_s = state.time_s - state.step_age_s
    if not _is_settling(state, stepped_at_s):
        state = replace(state, jumps=_append_jump(state.jumps, Jump(stepped_at_s, stepped_at_s)))
    return _correct_jump(state, len(state.jumps) - 1)


def _handle_step_back(state: ClockState, elapsed_s: float) -> tuple[ClockState, Correction | None]:
    """Shorten the latest jump that is long enough, or else slow the clock down."""
    jump_index = max(
        (
            index
            for index, jump in enumerate(state.jumps)
            if jump.to_s - jump.from_s >= _MIN_JUMP_FRACTION * -state.step_s
        ),
        default=0,
    )
    period_s = state.time_s - elapsed_s - state.jumps[jump_index].to_s
    if period_s < _SETTLING_S:
        return _correct_jump(state, jump_index)
    confirmation_s = min(_CONFIRMATION_FRACTION * period_s, _MAX_CONFIRMATION_S)
    if -state.step_s <= min(confirmation_s, _MAX_SLEW_S):
        if state.step_age_s < STEP_CONFIRMATION_S:
            return state, None
        slew_s = min(_SLEW_RATE * elapsed_s, -state.step_s)
        return replace(state, time_s=state.time_s - slew_s, step_s=state.step_s + slew_s), None
    if state.step_age_s < confirmation_s:
        return state, None
    return _correct_jump(state, jump_index)


def _correct_jump(state: ClockState, jump_index: int) -> tuple[ClockState, Correction]:
    """Adopt `state.step_s` by shifting everything after the jump at `jump_index`."""
    shift_s = state.step_s
    jump = state.jumps[jump_index]
    later_jumps = [
        replace(later, from_s=later.from_s + shift_s, to_s=later.to_s + shift_s)
        for later in state.jumps[jump_index + 1 :]
    ]
    corrected_jump = Jump(jump.from_s, jump.to_s + shift_s, shift_s)
    time_s = state.time_s + shift_s
    # A shift of the whole history changes no fix's age.
    expiry_time_s = state.expiry_time_s + shift_s if jump_index == 0 else state.expiry_time_s
    state = replace(
        state,
        time_s=time_s,
        expiry_time_s=min(expiry_time_s, time_s),
        step_s=0.0,
        step_age_s=0.0,
        jumps=(*state.jumps[:jump_index], corrected_jump, *later_jumps),
    )
    return state, Correction(jump.from_s if jump_index else None, shift_s)
