"""The bounded queue between the thread that receives a stream and the one that scores it."""

import threading
from collections import deque

from vnpipe.detection.sources.frames import Frame

_MAX_SOURCE_BYTES = 128 << 20  # an extractor may take frames at their full resolution
_MIN_CAPACITY = 8


class Backlog:
    """A queue of frames, with None at the end of each sequence. When full, it drops the oldest."""

    def __init__(self, capacity: int) -> None:
        self._items = deque[Frame | None]()
        self._capacity, self._dropped_count = capacity, 0
        self._condition = threading.Condition()
        self.is_closed = False

    def put_frame(self, frame: Frame, timeout_seconds: float | None) -> None:
        """Wait for free space for at most `timeout_seconds`, and then drop the oldest frames."""
        frame_limit = _MAX_SOURCE_BYTES // max(1, frame.count_source_bytes())
        capacity = min(self._capacity, max(_MIN_CAPACITY, frame_limit))
        with self._condition:
            self._condition.wait_for(
                lambda: len(self._items) < capacity or self.is_closed, timeout_seconds
            )
            while len(self._items) >= capacity:
                self._dropped_count += self._items.popleft() is not None
            self._items.append(frame)
            self._condition.notify_all()

    def finish_sequence(self) -> None:
        with self._condition:
            if not self._items or self._items[-1] is not None:
                self._items.append(None)
                self._condition.notify_all()

    def take_items(self, timeout_seconds: float | None) -> tuple[list[Frame | None], int]:
        """Remove and return every item, with the count of frames dropped just before them.

        Taking all items at once keeps the frames consecutive, even for a slow consumer. The list
        is empty after a timeout, or if the backlog is closed and has no items left.
        """
        with self._condition:
            self._condition.wait_for(lambda: self._items or self.is_closed, timeout_seconds)
            items, dropped_count, self._dropped_count = list(self._items), self._dropped_count, 0
            self._items.clear()
            self._condition.notify_all()
        return items, dropped_count

    def close(self) -> None:
        with self._condition:
            self.is_closed = True
            self._condition.notify_all()
