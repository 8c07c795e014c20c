"""Timestamps of a live source's frames, by the rules in `timing.timestamps`."""

import math
import time
from collections import deque

import av
from av.container import InputContainer

from vnpipe.pipeline.media.containers.demuxing import get_declared_rate, has_timestamps
from vnpipe.pipeline.media.timing.scan import ASSUMED_FPS
from vnpipe.pipeline.media.timing.timestamps import (
    MAX_BACKWARD_STEP_SECONDS,
    MAX_FORWARD_STEP_SECONDS,
    StallCorrector,
    estimate_interval,
    is_gap,
    is_stalled,
)

_HISTORY_FRAMES = 32
_MIN_ARRIVAL_STEP_RATIO = 0.75  # of the interval: spaces frames that arrive in a burst


class StreamClock:
    """Assigns each frame its time in seconds from the source's first frame, across reconnections.

    It uses the stream's timestamps if the format has them, and otherwise the codec's frame rate or
    `source_fps`. A camera with none of these uses the frames' arrival times.
    """

    def __init__(self, source_fps: float | None, *, is_network: bool) -> None:
        self._source_fps, self._is_network = source_fps, is_network
        self._history = deque[float](maxlen=_HISTORY_FRAMES)  # the stream's recent timestamps
        self._monotonic_start = math.nan  # `time.monotonic()` at the first frame
        self._previous_seconds = -math.inf
        self.start_time = math.nan  # Unix time of the first frame

    def start_connection(self, container: InputContainer, stream: av.VideoStream) -> None:
        """Choose the source of timestamps for a new connection."""
        fps = get_declared_rate(container, stream) or self._source_fps
        is_camera = self._is_network and not container.size  # a file on a server has a size
        self._has_timestamps = has_timestamps(container)
        has_no_timing = not self._has_timestamps and fps is None
        self._uses_arrival_time = has_no_timing and is_camera
        self._max_step_seconds = MAX_FORWARD_STEP_SECONDS if is_camera else math.inf
        self._history.clear()
        self._corrector = StallCorrector(1 / (fps or ASSUMED_FPS))
        self.offset = math.nan  # added to the stream's timestamps
        self.is_rate_assumed = has_no_timing and not is_camera

    @property
    def interval(self) -> float:
        """Typical seconds between the recent frames."""
        return self._corrector.interval

    def get_lead_seconds(self, seconds: float) -> float:
        """Return how far the frame time `seconds` is ahead of real time; negative if behind."""
        return self._monotonic_start + seconds - time.monotonic()

    def assign_frame_time(self, frame: av.VideoFrame) -> tuple[float, bool]:
        """Return the next frame's time, and whether a gap or a clock reset precedes it."""
        previous = self._history[-1] if self._history else math.nan
        timestamp = self._read_timestamp(frame, previous)
        is_reset = not -MAX_BACKWARD_STEP_SECONDS <= timestamp - previous <= self._max_step_seconds
        if is_reset:  # always true for a connection's first frame
            self._history.clear()
            self._corrector = StallCorrector(self.interval)
            now = time.monotonic()
            if math.isnan(self._monotonic_start):
                self._monotonic_start, self.start_time = now, time.time()
            self.offset = (
                max(self._previous_seconds + self.interval, now - self._monotonic_start) - timestamp
            )
        else:
            timestamp = max(timestamp, previous)
        self._history.append(timestamp)
        if not is_stalled(timestamp - previous, self.interval):
            self._corrector.interval = estimate_interval(self._history) or self.interval

        if self._uses_arrival_time:
            earliest = self._previous_seconds + _MIN_ARRIVAL_STEP_RATIO * self.interval
            seconds = max(timestamp + self.offset, earliest)
        else:
            seconds = self._corrector.correct_timestamp(timestamp) + self.offset
        step, self._previous_seconds = seconds - self._previous_seconds, seconds
        return seconds, is_reset or bool(is_gap(step, self.interval))

    def _read_timestamp(self, frame: av.VideoFrame, previous: float) -> float:
        if self._uses_arrival_time:
            return time.monotonic()
        if self._has_timestamps and frame.time is not None:
            return frame.time
        return previous + self.interval if self._history else 0.0
