"""The display time of each frame of a video, and the selection of frames from it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vnpipe.errors import ClipError
from vnpipe.pipeline.media.timing.timestamps import (
    TOLERANCE_SECONDS,
    is_above_rate,
    select_frames_at_rate,
)
from vnpipe.stores.catalog.features.timing import sample_even_indices
from vnpipe.stores.catalog.recipe import Recipe


@dataclass(frozen=True)
class Keyframe:
    """An I-frame, at which decoding can start."""

    packet_index: int
    frame_index: int
    pts: int | None  # frames displayed before this are discarded; None if timestamps are unreliable
    # In an indexed container: the seek target in the stream's time base, and the packet's offset.
    seek_position: tuple[int, int] | None = None


class Gap(NamedTuple):
    """An interval without frames, as in motion-triggered recordings."""

    next_frame_index: int  # of the first frame after the gap
    start: float  # seconds on the container's clock
    end: float


@dataclass(frozen=True)
class Timeline:
    """Some or all frames of a video, in display order.

    A frame index counts the frames of the whole video. A position counts those of this timeline.
    """

    frame_indices: NDArray[np.int32]
    times: NDArray[np.float64]  # seconds on the container's clock
    end: float  # when the last of these frames is replaced by the next one, or a gap starts
    origin: float  # the time of the video's first frame
    frame_rate: float  # of the whole video, ignoring gaps
    keyframes: tuple[Keyframe, ...]  # the video's first, and those that these frames depend on
    skipped_packets: int
    gaps: tuple[Gap, ...] = ()  # between the first and the last of these frames
    notices: tuple[str, ...] = ()  # from `media.notices`
    min_revision: int = 0  # a lower `EXTRACTOR_REVISION` may have stored this video incorrectly

    def __len__(self) -> int:
        return len(self.frame_indices)

    @property
    def interval(self) -> float:
        """The mean time between consecutive frames in seconds, ignoring gaps."""
        if self.gaps:
            steps = np.delete(np.diff(self.times), self._find_run_starts() - 1)
            return float(steps.mean()) if len(steps) else 1 / self.frame_rate
        last_time = self.times[-1] if len(self) > 1 else self.end
        return float(last_time - self.times[0]) / max(1, len(self) - 1)

    def split_at_gaps(self) -> list[Self]:
        """Return the runs of frames that have no gap. Each keeps the video's `origin`."""
        if not self.gaps:
            return [self]
        bounds = pairwise([0, *self._find_run_starts().tolist(), len(self)])
        return [self.slice_frames(start, stop) for start, stop in bounds]

    def slice_frames(self, start: int, stop: int) -> Self:
        """Return the frames at positions `start` to `stop`, exclusive. At least one is required."""
        return self.select_frames(np.arange(start, stop))

    def select_frames(self, positions: NDArray[np.intp]) -> Self:
        """Return the frames at `positions`, which must be ascending."""
        return self._keep_frames(positions, int(positions[-1]) + 1)

    def select_time_range(self, start: float | None, end: float | None) -> Self:
        """Return the frames that begin from `start` up to `end`, in seconds after `origin`."""
        bounds = np.array([start or 0, np.inf if end is None else end]) + self.origin
        first, stop = np.searchsorted(self.times, bounds - TOLERANCE_SECONDS).tolist()
        if first < stop:
            return self.slice_frames(first, stop)
        detail = f"lasts {self.end - self.origin:g} s"
        if first < len(self) and (gaps := self._find_gaps(first - 1, first)):
            gap_start, gap_end = gaps[0].start - self.origin, gaps[0].end - self.origin
            detail = f"has a gap from {gap_start:g} to {gap_end:g} s"
        raise ClipError(f"its time range holds no frame of the video, which {detail}")

    def limit_fps(self, fps: float | None) -> Self:
        """Drop frames to reach `fps`, keeping those nearest to its ticks. None is duplicated."""
        if fps is None or not is_above_rate(self.times, self.interval, fps):
            return self
        runs, interval = np.split(np.arange(len(self)), self._find_run_starts()), self.interval
        positions = [run[select_frames_at_rate(self.times[run], interval, fps)] for run in runs]
        return self._keep_frames(np.concatenate(positions), len(self))

    def limit_frame_count(self, recipe: Recipe) -> Self:
        """Return at most `recipe.frames` frames, selected as `recipe.fit` specifies."""
        if recipe.frames == "all" or (excess_count := len(self) - recipe.frames) <= 0:
            return self
        if recipe.fit == "spread":
            return self._keep_frames(sample_even_indices(recipe.frames, len(self)), len(self))
        start = excess_count // 2 if recipe.fit == "center" else 0
        return self.slice_frames(start, start + recipe.frames)

    def _keep_frames(self, positions: NDArray[np.intp], stop: int) -> Self:
        """Return the frames at `positions`, as a timeline that ends at position `stop`."""
        end = self.end
        if stop < len(self):
            next_gaps = self._find_gaps(stop - 1, stop)
            end = next_gaps[0].start if next_gaps else float(self.times[stop])
        frame_indices = self.frame_indices[positions]
        first, last = (
            find_preceding_keyframe(self.keyframes, index) for index in frame_indices[[0, -1]]
        )
        return replace(
            self,
            frame_indices=frame_indices,
            times=self.times[positions],
            end=end,
            keyframes=(self.keyframes[0], *self.keyframes[max(1, first) : last + 1]),
            gaps=self._find_gaps(positions[0], positions[-1]),
        )

    def _find_gaps(self, first_position: int, last_position: int) -> tuple[Gap, ...]:
        """Return the gaps between the frames at two positions."""
        start, stop = (
            bisect_right(self.gaps, frame_index, key=attrgetter("next_frame_index"))
            for frame_index in self.frame_indices[[first_position, last_position]]
        )
        return self.gaps[start:stop]

    def _find_run_starts(self) -> NDArray[np.intp]:
        """Return the position of each frame that follows a gap."""
        next_indices = [gap.next_frame_index for gap in self.gaps]
        return np.unique(np.searchsorted(self.frame_indices, next_indices))


def find_preceding_keyframe(keyframes: Sequence[Keyframe], frame_index: int) -> int:
    """Return the index in `keyframes` of the last one at or before `frame_index`."""
    return bisect_right(keyframes, frame_index, key=attrgetter("frame_index")) - 1
