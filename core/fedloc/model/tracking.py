"""Smoothing one device's fixes. The filter is causal, and its state is a few dozen numbers.

Consecutive scans have correlated errors, so a filter with a long memory does harm. This one follows
a moving device closely, and averages only while the device is stationary.
"""

import math
from typing import Generic, TypeVar

from fedloc.model.fix import Fix
from fedloc.model.room_index import RoomIndex
from fedloc.surveys.site import Site

T = TypeVar("T")
Label = int | str | None

DEFAULT_INTERVAL_S = 5.0
"""The interval assumed between scans that have no timestamp."""
_RESET_GAP_S = 120.0
"""A longer gap between scans, or a negative one, resets the track."""

_RADIUS_IN_SIGMAS = 2.15
"""90% of a circular Gaussian lies within this many standard deviations."""
_SPEED_M_S = 1.0
"""The typical speed of a walker or a cart along one axis."""
_VELOCITY_DECAY_S = 40.0
"""The time constant with which velocity decorrelates."""
_DIFFUSION_M2_S = 3.0
"""The growth of the position variance, in addition to that from velocity."""
_JUMP_THRESHOLD = 2.0
"""A squared innovation above this many variances along an axis means that the device has moved."""
_INITIAL_VARIANCE_M2 = 1e6
_SETTLE_S = 30.0
"""How long a device must be stationary before its mean position is reported."""
_AVERAGE_S = 60.0
"""The time window of that mean."""
_MEAN_TOLERANCE_RADII = 0.03
"""The mean may predict fixes worse than the filter by this margin, which is within noise."""
_STATIONARY_RADII = 0.7
"""Noise moves the position of a stationary device about this far, so a vote for a neighbouring
room counts for less within this distance."""
_FAST_CENTRE_S = 10.0
"""The time window of the mean position that shows the start of a move."""

_LABEL_CREDIT_S = 25.0
_MIN_VOTE_S = 1.0
_MAX_VOTE_S = 10.0
_JUMP_VOTE_FACTOR = 3
"""After a jump, the previous floor counts for less."""
_NO_SITE = Site()


class Track:
    """Filters the position, floor, room and status of one device's successive fixes.

    Invariants:
    - An "unknown" estimate changes no position, floor or room.
    - The radius of a fix reaches the room that it names.
    """

    def __init__(self) -> None:
        self._time_s = math.nan
        self._rooms = RoomIndex(_NO_SITE)
        self._reset()

    def _reset(self) -> None:
        self._motion: _MotionFilter | None = None
        self._floor_vote = _LabelVote[tuple[Label, Label]]()
        self._room_vote = _LabelVote[tuple[str | None, bool]]()
        """A room's name, and whether it has coordinates."""
        self._room_point: complex | None = None
        """The latest point known to lie in the winning room."""
        self._fix: Fix | None = None
        """The result for the latest estimate that was not "unknown"."""
        self._since_known_s = 0.0
        self._reason: str | None = None
        self._was_known = False

    def update(self, estimate: Fix, time_s: float, site: Site = _NO_SITE) -> Fix:
        """Add `estimate`, from a scan at `time_s` (NaN if unknown), and return the filtered fix.

        Both fixes have a location even if their status is "unknown". The status changes once two
        consecutive estimates agree, so a single failed scan repeats the previous fix.
        """
        elapsed_s = self._advance_time(time_s)
        self._since_known_s += elapsed_s
        is_known = estimate.reason is None
        if is_known == self._was_known or self._fix is None:
            self._reason = estimate.reason
        self._was_known = is_known
        if is_known:
            if site is not self._rooms.site:
                self._rooms = RoomIndex(site)
            self._fix = self._filter_estimate(estimate, self._since_known_s)
            self._since_known_s = 0.0
        fix = self._fix or estimate
        return fix._replace(status="unknown", reason=self._reason) if self._reason else fix

    def _advance_time(self, time_s: float) -> float:
        """Return the seconds since the previous scan, resetting the track after a gap."""
        elapsed_s = time_s - self._time_s
        self._time_s = time_s
        if math.isnan(elapsed_s):
            return DEFAULT_INTERVAL_S
        if not 0 <= elapsed_s <= _RESET_GAP_S:
            self._reset()
            return DEFAULT_INTERVAL_S
        return elapsed_s

    def _filter_estimate(self, estimate: Fix, elapsed_s: float) -> Fix:
        vote_s = min(max(elapsed_s, _MIN_VOTE_S), _MAX_VOTE_S)
        floor_vote_s = vote_s
        measured = None
        if estimate.x is not None and estimate.y is not None and estimate.radius_m is not None:
            measured = complex(estimate.x, estimate.y)
            self._motion = self._motion or _MotionFilter(measured, estimate.radius_m)
            if self._motion.update(measured, estimate.radius_m, elapsed_s):
                floor_vote_s *= _JUMP_VOTE_FACTOR
        previous_floor = self._floor_vote.winner
        floor = self._floor_vote.update((estimate.building, estimate.floor), floor_vote_s)
        # For a moving device, a vote would report a room that it has already left.
        is_vote_stale = floor != previous_floor or bool(self._motion and self._motion.is_moving)
        if measured is not None and self._motion and (room := self._find_room(floor, self._motion)):
            self._vote_on_room(room, self._motion.output_position, vote_s, is_vote_stale)
        elif floor == (estimate.building, estimate.floor):
            self._vote_on_room(estimate.room, measured, vote_s, is_vote_stale)
        return self._build_fix(floor, estimate.model_version)

    def _find_room(self, floor: tuple[Label, Label], motion: "_MotionFilter") -> str | None:
        building_name, floor_name = ("" if label is None else str(label) for label in floor)
        position = motion.output_position
        return self._rooms.find_room(building_name, floor_name, position.real, position.imag)

    def _vote_on_room(
        self, room: str | None, point: complex | None, vote_s: float, is_vote_stale: bool
    ) -> None:
        """Vote for `room`, which contains `point`. A room without coordinates has no point."""
        candidate = (room, point is not None)
        if is_vote_stale:
            self._room_vote = _LabelVote()
        elif (
            candidate != self._room_vote.winner
            and self._motion
            and point is not None
            and self._room_point is not None
        ):
            distance_m = abs(self._motion.output_position - self._room_point)
            vote_s *= min(distance_m / (_STATIONARY_RADII * self._motion.radius_m), 1) ** 2
        if self._room_vote.update(candidate, vote_s) == candidate:
            self._room_point = point

    def _build_fix(self, floor: tuple[Label, Label], model_version: int | None) -> Fix:
        room, _ = self._room_vote.winner or (None, False)
        fix = Fix("ok", *floor, room=room, model_version=model_version)
        if self._room_point is None or not self._motion:
            return fix
        position = self._motion.output_position
        radius_m = self._motion.output_radius_m
        if room:
            radius_m = max(radius_m, abs(position - self._room_point))
        return fix.with_position(position.real, position.imag, radius_m, self._rooms.site.origin)


class _LabelVote(Generic[T]):
    """A running majority vote with bounded credit.

    The winner gains credit from scans that agree and loses it to those that do not. A confirmed
    label therefore survives a run of errors, and a new winner is replaced at once.
    """

    def __init__(self) -> None:
        self.winner: T | None = None
        self._credit_s = 0.0

    def update(self, label: T, weight_s: float) -> T:
        self._credit_s += weight_s if label == self.winner else -weight_s
        if self._credit_s < 0:
            self.winner = label
            self._credit_s = weight_s
        self._credit_s = min(self._credit_s, _LABEL_CREDIT_S)
        return self.winner  # type: ignore[return-value]


class _MotionFilter:
    """A Kalman filter of position and velocity, and a mean position for a stationary device.

    Vectors are complex numbers x + iy, in metres. Both axes share the variances.
    """

    def __init__(self, position: complex, radius_m: float) -> None:
        self._position = position
        self._velocity = 0j
        self._position_variance = _INITIAL_VARIANCE_M2
        self._covariance = 0.0
        self._velocity_variance = _SPEED_M_S**2
        self.radius_m = radius_m
        self._recent_centre = position
        self._fast_centre = position
        self._displacement_m = 0.0
        self._stationary_mean = position
        self._stationary_s = 0.0
        self._mean_advantage_m = 0.0

    @property
    def is_moving(self) -> bool:
        """Whether the displacement from the recent centre exceeds what noise would cause."""
        # The mean displacement lags at the start of a move, which the drift detects sooner.
        drift_m = abs(self._fast_centre - self._recent_centre)
        return (
            self._stationary_s <= _SETTLE_S and max(self._displacement_m, drift_m) > self.radius_m
        )

    @property
    def output_position(self) -> complex:
        return self._stationary_mean if self._stationary_s > _SETTLE_S else self._position

    @property
    def output_radius_m(self) -> float:
        """The 90% radius. Averaging does not shrink it, as it may hide the start of a move."""
        return math.hypot(self.radius_m, abs(self.output_position - self._position))

    def update(self, measured: complex, radius_m: float, elapsed_s: float) -> bool:
        """Add a measured position, and return whether it exceeded `_JUMP_THRESHOLD`."""
        self._predict_state(elapsed_s)
        innovation = measured - self._position
        has_jumped = self._correct_state(innovation, radius_m)
        centre_gain = min(elapsed_s / _AVERAGE_S, 1)
        self._recent_centre += (self._position - self._recent_centre) * centre_gain
        fast_gain = min(elapsed_s / _FAST_CENTRE_S, 1)
        self._fast_centre += (self._position - self._fast_centre) * fast_gain
        distance_m = abs(self._position - self._recent_centre)
        self._displacement_m += (distance_m - self._displacement_m) * min(elapsed_s / _SETTLE_S, 1)
        self._update_stationary_mean(measured, abs(innovation), elapsed_s)
        return has_jumped

    def _predict_state(self, elapsed_s: float) -> None:
        decay = math.exp(-elapsed_s / _VELOCITY_DECAY_S)
        travel_s = _VELOCITY_DECAY_S * (1 - decay)
        velocity_noise = _SPEED_M_S**2 * (1 - decay * decay)
        self._position += self._velocity * travel_s
        self._velocity *= decay
        self._position_variance += (
            2 * travel_s * self._covariance
            + travel_s**2 * self._velocity_variance
            + _DIFFUSION_M2_S * elapsed_s
            + velocity_noise * elapsed_s**2 / 3
        )
        self._covariance = (
            decay * (self._covariance + travel_s * self._velocity_variance)
            + velocity_noise * elapsed_s / 2
        )
        self._velocity_variance = decay * decay * self._velocity_variance + velocity_noise

    def _correct_state(self, innovation: complex, radius_m: float) -> bool:
        """Apply the measurement update. For a jump, inflate the variance and return True."""
        noise_variance = (radius_m / _RADIUS_IN_SIGMAS) ** 2
        min_variance = abs(innovation) ** 2 / 2 / _JUMP_THRESHOLD - noise_variance
        has_jumped = min_variance > self._position_variance
        variance = min_variance if has_jumped else self._position_variance
        covariance = self._covariance
        total_variance = variance + noise_variance + 1e-9
        gain = variance / total_variance
        self._position += gain * innovation
        self._velocity += covariance / total_variance * innovation
        self._position_variance = variance - variance * variance / total_variance
        self._covariance -= variance * covariance / total_variance
        self._velocity_variance -= covariance * covariance / total_variance
        self.radius_m += gain * (radius_m - self.radius_m)
        return has_jumped

    def _update_stationary_mean(
        self, measured: complex, filter_error_m: float, elapsed_s: float
    ) -> None:
        """Extend the mean while it predicts fixes as well as the filter does, or restart it."""
        advantage_m = filter_error_m - abs(measured - self._stationary_mean)
        gain = min(elapsed_s / _SETTLE_S, 1)
        self._mean_advantage_m += (advantage_m - self._mean_advantage_m) * gain
        is_mean_worse = self._mean_advantage_m < -_MEAN_TOLERANCE_RADII * self.radius_m
        if is_mean_worse or abs(self._position - self._stationary_mean) > self.radius_m:
            self._stationary_mean = self._position
            self._stationary_s = 0.0
            self._mean_advantage_m = 0.0
        elif elapsed_s:
            self._stationary_s = min(self._stationary_s + elapsed_s, _AVERAGE_S)
            residual = measured - self._stationary_mean
            self._stationary_mean += residual * elapsed_s / (self._stationary_s + elapsed_s)
