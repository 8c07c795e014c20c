"""The timestamp rules that files and live streams share: gaps, stalls, resets and rate limiting.

Every time is in seconds. A `step` is the time from one frame to the next, and an `interval` is the
typical step.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Seconds = NDArray[np.float64]

TOLERANCE_SECONDS = 1e-4  # for rounding in timestamps
MAX_BACKWARD_STEP_SECONDS, MAX_FORWARD_STEP_SECONDS = 0.2, 10  # a larger step may be a clock reset
_MIN_GAP_SECONDS, _MIN_GAP_FRAMES = 1.0, 3
_MAX_STALLED_STEP_SECONDS = 0.002  # one tick, in every common time base
_MAX_CATCH_UP_SECONDS = 0.5
_SUSTAINED_STEP_COUNT, _JITTER_RATIO = 12, 1.2  # a shorter or smaller change of rate is jitter


def is_gap[Step: (float, Seconds)](step: Step, interval: float) -> Any:
    """Return whether at least one second and three frames are missing in `step`, elementwise."""
    return step - interval > max(_MIN_GAP_SECONDS, _MIN_GAP_FRAMES * interval) - 0.005


def is_stalled[Step: (float, Seconds)](step: Step, interval: float) -> Any:
    """Return whether `step` is implausibly short, as when a muxer adds one tick, elementwise."""
    return step <= min(_MAX_STALLED_STEP_SECONDS, interval / 4)


def estimate_interval(timestamps: ArrayLike) -> float | None:
    """Return the typical step, ignoring gaps and stalls; None if `timestamps` never advance."""
    steps = np.diff(np.asarray(timestamps, np.float64))
    is_short = steps <= _MAX_STALLED_STEP_SECONDS
    if is_short.all():
        return None
    is_regular = np.convolve(is_short, [1, 1, 1])[1:-1] == 0  # not short, nor next to a short step
    # The lower median, so that one gap among two steps is not averaged in.
    median = float(np.quantile(steps[~is_short], 0.5, method="lower"))
    if 2 * is_regular.sum() >= (~is_short).sum():
        return median
    # The frames arrived in bursts, and each long step is the duration of a whole burst.
    burst_steps = steps[: np.flatnonzero(~is_short)[-1] + 1]
    return float(burst_steps[~is_gap(burst_steps, median)].clip(min=0).mean())


class StallCorrector:
    """Spaces frames with stalled timestamps `interval` apart, one frame at a time.

    Later frames return to their own timestamps if the clock catches up, or if the stall was brief.
    Otherwise they are all delayed by the stall's duration. `interval` may be updated at any time.
    """

    def __init__(self, interval: float) -> None:
        self.interval = interval
        self._previous_timestamp = math.nan
        self._permanent_offset = self._temporary_offset = 0.0

    def correct_timestamp(self, timestamp: float) -> float:
        """Return the time of the next frame. `timestamp` must not be below the previous one."""
        step, self._previous_timestamp = timestamp - self._previous_timestamp, timestamp
        if is_stalled(step, self.interval):
            self._temporary_offset += self.interval - step
        elif self._temporary_offset:
            remaining_offset = max(0.0, self._temporary_offset - max(0.0, step - self.interval))
            if remaining_offset > _MAX_CATCH_UP_SECONDS:
                self._permanent_offset += remaining_offset
                remaining_offset = 0.0
            self._temporary_offset = max(0.0, remaining_offset - min(step, self.interval) / 2)
        return timestamp + self._permanent_offset + self._temporary_offset


def repair_stalls(timestamps: Seconds, interval: float) -> Seconds:
    """Apply `StallCorrector` to sorted `timestamps`. Return the same array if none is stalled."""
    steps = np.diff(timestamps)
    stall_mask = is_stalled(steps, interval)
    if not stall_mask.any():
        return timestamps
    # A burst after a pause holds the frames of that pause. Unlike a live stream, a file can shift
    # them back into it.
    shifted, slack = timestamps.copy(), np.pad((steps - interval).clip(min=0), 1)
    stall_bounds = np.flatnonzero(np.diff(stall_mask, prepend=False, append=False)).reshape(-1, 2)
    for first, last in stall_bounds:
        missing_seconds = (last - first) * interval - slack[last + 1]
        shifted[first : last + 1] -= min(slack[first], max(0, missing_seconds))
        slack[last + 1] = max(0, -missing_seconds)
    corrector = StallCorrector(interval)
    return np.fromiter(map(corrector.correct_timestamp, shifted.tolist()), np.float64)


def interpolate_times(
    positions: NDArray[Any], indices: NDArray[Any], times: Seconds, interval: float
) -> Seconds:
    """Return the times at frame `positions`, given the `times` of the frames at `indices`.

    Before a gap and beyond either end, frames are `interval` apart.
    """
    previous = (np.searchsorted(indices, positions, "right") - 1).clip(min=0)
    precedes_gap = is_gap(np.diff(times) - (np.diff(indices) - 1) * interval, interval)
    is_extrapolated = np.append(precedes_gap, True)[previous] | (positions < indices[0])
    extrapolated = times[previous] + (positions - indices[previous]) * interval
    interpolated = np.interp(positions, indices, times)
    return np.asarray(np.where(is_extrapolated, extrapolated, interpolated), np.float64)


def has_variable_rate(times: Seconds) -> bool:
    """Return whether the frame rate differs by more than jitter between parts of `times`."""
    durations = _measure_sustained_durations(times)
    return bool(len(durations) and durations.max() > durations.min() * _JITTER_RATIO)


def is_mean_rate_above(interval: float, fps: float) -> bool:
    """Return whether frames `interval` apart exceed `fps` by more than rounding error."""
    return interval * fps <= 0.999


def is_above_rate(times: Seconds, interval: float, fps: float) -> bool:
    """Return whether the rate exceeds `fps`: on average, or beyond jitter in part of `times`."""
    tick_counts = _measure_sustained_durations(times) * fps * _JITTER_RATIO
    return is_mean_rate_above(interval, fps) or bool((tick_counts < _SUSTAINED_STEP_COUNT).any())


def _measure_sustained_durations(times: Seconds) -> Seconds:
    """Return the duration of every run of `_SUSTAINED_STEP_COUNT` consecutive steps."""
    return times[_SUSTAINED_STEP_COUNT:] - times[:-_SUSTAINED_STEP_COUNT]


def _count_ticks(elapsed_seconds: Any, fps: float) -> Any:
    """Count the multiples of 1 / `fps`, from 0, that are below `elapsed_seconds`, elementwise."""
    return np.ceil(elapsed_seconds / (1 / fps))


def select_frames_at_rate(times: Seconds, interval: float, fps: float) -> NDArray[np.intp]:
    """Return the distinct indices of the frames nearest to `fps`'s ticks. `times` has no gap."""
    midpoints = (times[:-1] + times[1:]) / 2 + TOLERANCE_SECONDS
    elapsed_seconds = np.append(midpoints, times[-1] + interval / 2) - times[0]
    return np.flatnonzero(np.diff(_count_ticks(elapsed_seconds, fps), prepend=0) > 0)


class RateLimiter:
    """`select_frames_at_rate` for frames that arrive one at a time. Create one after each gap."""

    def __init__(self, fps: float) -> None:
        self._fps, self._start_seconds, self._tick_count = fps, math.nan, 0

    def keep_frame(self, seconds: float, interval: float) -> bool:
        """Return whether to keep the frame at `seconds`, if the next one is `interval` later."""
        if math.isnan(self._start_seconds):
            self._start_seconds = seconds
        elapsed_seconds = seconds + interval / 2 + TOLERANCE_SECONDS - self._start_seconds
        previous_count = self._tick_count
        self._tick_count = max(previous_count, int(_count_ticks(elapsed_seconds, self._fps)))
        return self._tick_count > previous_count
