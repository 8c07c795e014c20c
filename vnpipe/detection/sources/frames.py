"""The frame and audio types that video files and live streams share."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from vnpipe.pipeline.media.audio.samples import LEAD_IN_SECONDS, TimedAudioFrame
from vnpipe.pipeline.media.video.margins import Margins
from vnpipe.pipeline.media.video.scaling import FrameScaler, RgbFrame
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.recipe import Recipe

_MAX_RATE_RATIO = 1.2  # source frame rate / training frame rate
_AUDIO_LOOKAHEAD_SECONDS = 0.1


class DecodedFrame(NamedTuple):
    frame: av.VideoFrame
    scaler: FrameScaler


class Frame(NamedTuple):
    start: float  # seconds
    end: float  # when the next frame of the sequence, or a gap, starts
    rgb: RgbFrame  # empty if `decoded` is set
    flow: NDArray[np.int16] | None = None  # (2, H, W), from the previous frame
    source: SourceFrame | None = None  # for embeddings; it is removed before frames are windowed
    decoded: DecodedFrame | None = None  # for a consumer that converts only the frames it reads

    def count_source_bytes(self) -> int:
        """Return the size of `decoded`, or of a `source` that has been reduced for a queue."""
        if self.decoded is not None:
            return sum(plane.buffer_size for plane in self.decoded.frame.planes)
        if self.source is None:
            return 0
        images = [self.source.image, *self.source.prepared_images.values()]
        return sum({id(image): image.nbytes for image in images}.values())


@dataclass(frozen=True)
class FrameSampling:
    """How the frames of a model's training clips were sampled and scaled."""

    recipe: Recipe
    interval: float  # seconds between frames
    min_frame_count: int = 2  # that the model accepts without padding
    margins: Margins | None = None  # the clips' black bars; None if unknown

    @property
    def max_fps(self) -> float:
        """The rate above which frames are dropped, down to the training clips' rate."""
        return _MAX_RATE_RATIO / self.interval

    def count_window_frames(self, source_interval: float) -> int:
        """Return the frame count that covers a training clip's duration at `source_interval`.

        It is at least half of a training clip's frame count, and at most all of it.
        """
        max_count = self.recipe.fixed_frames
        min_count = max(self.min_frame_count, math.ceil(max_count / 2))
        return min(max_count, max(min_count, round(max_count * self.interval / source_interval)))


class AudioBuffer:
    """The audio frames near the current window. Reads must move forward in time.

    A file's frames are read lazily from `frames`. A live source calls `add_frame` from its thread.
    """

    def __init__(
        self, frames: Iterable[TimedAudioFrame] = (), *, max_frame_count: int | None = None
    ) -> None:
        self._unread_frames = iter(frames)
        self._frames = deque[TimedAudioFrame](maxlen=max_frame_count)
        self._end_seconds = -math.inf

    def add_frame(self, timed_frame: TimedAudioFrame) -> None:
        """Append a frame. If its time is NaN, it directly follows the previous frame."""
        timestamp, frame = timed_frame
        seconds = self._end_seconds if math.isnan(timestamp) else timestamp
        self._end_seconds = seconds + frame.samples / frame.sample_rate
        self._frames.append((seconds, frame))

    def read_range(self, start: float, end: float) -> list[TimedAudioFrame] | None:
        """Return the frames that cover `start` to `end` seconds, or None if there are none."""
        end += _AUDIO_LOOKAHEAD_SECONDS
        while True:
            while self._frames and self._frames[0][0] < start - LEAD_IN_SECONDS:
                self._frames.popleft()
            if self._end_seconds >= end or (next_frame := next(self._unread_frames, None)) is None:
                buffered_frames = self._frames.copy()  # another thread may append
                return [frame for frame in buffered_frames if frame[0] < end] or None
            self.add_frame(next_frame)


@dataclass(frozen=True)
class FrameSequence:
    """Frames with no gap between them. Consume all of them before reading the next sequence."""

    frames: Iterable[Frame]
    interval: float  # typical seconds between frames
    audio: AudioBuffer
