"""How a feature's steps are placed among a clip's frames."""

import math
from typing import Annotated, override

import msgspec
import numpy as np
from numpy.typing import NDArray

type FrameBounds = NDArray[np.float64]  # (steps, 2): each step's first frame, and its exclusive end

_FrameCount = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]


class Snippets(msgspec.Struct, frozen=True, tag="snippets", tag_field="kind"):
    """The timing of a feature that has one step for each run of consecutive frames.

    The last snippet of a clip may be shorter than the others.

    Attributes:
        frames: The number of frames in a snippet.
        overlap: The number of frames that a snippet shares with the next one.
    """

    frames: _FrameCount = 1
    overlap: _FrameCount = 0

    def __post_init__(self) -> None:
        if not 0 <= self.overlap < self.frames:
            raise ValueError(f"{self} needs more frames than overlap")

    def count_steps(self, frame_count: int, *, is_variable: bool = False) -> int:
        return max(1, math.ceil((frame_count - self.overlap) / (self.frames - self.overlap)))

    def list_bounds(self, frame_count: int, step_count: int, padded_count: int) -> FrameBounds:
        starts = np.arange(self.count_steps(frame_count)) * float(self.frames - self.overlap)
        return np.stack([starts, starts + self.frames], axis=1).clip(max=frame_count)


class Segments(msgspec.Struct, frozen=True, tag="segments", tag_field="kind"):
    """The timing of a feature whose steps divide a clip, with its padding, into equal parts.

    Attributes:
        count: The number of steps: 1 for a feature of the whole clip. It is 0 only for a feature
            from `Store.add_feature` in which each clip has its own number.
        period_frames: With `--frames all`, a long clip has `count` steps for about every this many
            frames. With 0, it has `count` in all.
    """

    count: _FrameCount = 0
    period_frames: _FrameCount = 0

    def count_steps(self, frame_count: int, *, is_variable: bool = False) -> int:
        if not (is_variable and self.period_frames):
            return self.count
        return self.count * max(1, round(frame_count / self.period_frames))

    def list_bounds(self, frame_count: int, step_count: int, padded_count: int) -> FrameBounds:
        """Return the bounds of those of `step_count` steps that are not padding.

        The clip has `frame_count` frames, and `padded_count` with its padding.
        """
        edges = np.linspace(0, padded_count, step_count + 1)
        bounds = np.stack([edges[:-1], edges[1:]], axis=1)
        return np.asarray(bounds[edges[:-1] < frame_count].clip(max=frame_count))


class Samples(Segments, frozen=True, tag="samples"):
    """Steps that are single frames, evenly spaced from a clip's first frame to its last."""

    @override
    def list_bounds(self, frame_count: int, step_count: int, padded_count: int) -> FrameBounds:
        starts = sample_even_indices(step_count, frame_count)
        return np.stack([starts, starts + 1], axis=1, dtype=np.float64)


class TimedSegments(Segments, frozen=True, tag="timed_segments"):
    """Steps that divide a clip into equal parts of about `seconds`, at any frame rate."""

    seconds: Annotated[float, msgspec.Meta(gt=0)] = 1.0

    def count_timed_steps(self, frame_count: int, frame_interval: float) -> int:
        # Rounding half down gives a clip of exactly 2.5 steps one count, whatever its rate.
        step_count = math.ceil(frame_count * frame_interval / self.seconds - 0.5 - 1e-6)
        return max(1, min(step_count, frame_count))


type StepTiming = Snippets | Segments | Samples | TimedSegments


def sample_even_indices(count: int, length: int) -> NDArray[np.intp]:
    """Return `count` evenly spaced indices from 0 to `length` - 1, inclusive."""
    return np.linspace(0, length - 1, count).round().astype(np.intp)


def sample_middle_indices(count: int, length: int) -> list[int]:
    """Return the middle index of each of `count` equal parts of `length`."""
    return [(2 * part + 1) * length // (2 * count) for part in range(count)]
