"""The positions of overlapping windows in a frame sequence of unknown length."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from vnpipe.detection.sources.frames import Frame


@dataclass(frozen=True)
class WindowGrid:
    """Windows of `length` frames that overlap by about half, and start at multiples of `alignment`.

    The last window ends at the last frame, so it can be shorter by less than `alignment`.
    """

    length: int
    alignment: int = 1

    @property
    def stride(self) -> int:
        return self.alignment * math.floor(self.length / 2 / self.alignment + 0.5)

    def is_window_end(self, frame_count: int) -> bool:
        """Return whether a window other than the last ends after `frame_count` frames."""
        return frame_count >= self.length and (frame_count - self.length) % self.stride == 0

    def get_window_start(self, frame_count: int) -> int:
        """Return the first frame's index of the window that ends after `frame_count` frames."""
        return self.alignment * math.ceil(max(0, frame_count - self.length) / self.alignment)

    def count_windows(self, frame_count: int) -> int:
        return 1 + math.ceil(max(0, frame_count - self.length) / self.stride)

    def slide_windows(self, frames: Iterable[Frame]) -> Iterator[list[Frame]]:
        window, frame_count = deque[Frame](maxlen=self.length), 0
        for frame_count, frame in enumerate(frames, start=1):
            window.append(frame)
            if self.is_window_end(frame_count):
                yield list(window)
        if frame_count and not self.is_window_end(frame_count):
            last_length = frame_count - self.get_window_start(frame_count)
            yield list(islice(window, len(window) - last_length, None))
