"""A clip's label as a function of time."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple, Self

from vnpipe.stores.catalog.annotations import UNKNOWN, Annotation

_TOLERANCE_SECONDS = 1e-3  # many containers round timestamps to milliseconds
_LABELS_BY_PRIORITY = 0, UNKNOWN, 1  # where ranges overlap, the last of these applies


class FrameGrid(NamedTuple):
    """The start times of a video's frames. A frame is in a range if it starts in it."""

    origin_seconds: float  # the start of any frame
    frame_rate: float  # 0 if unknown

    def round_up(self, seconds: float) -> float:
        """Return the start of the first frame at or after `seconds`."""
        index = (seconds - self.origin_seconds - _TOLERANCE_SECONDS) * self.frame_rate
        if not (self.frame_rate and math.isfinite(index)):
            return seconds
        return self.origin_seconds + math.ceil(index) / self.frame_rate

    def has_frame(self, *spans: tuple[float, float]) -> bool:
        """Return whether a frame is in all of `spans`."""
        starts, ends = zip(*spans, strict=True)
        return self.round_up(max(starts)) < self.round_up(min(ends))


@dataclass(frozen=True)
class LabelTrack:
    """Consecutive segments, each with one label that differs from the previous segment's."""

    grid: FrameGrid
    boundaries: list[float]  # in seconds; one more than `labels`
    labels: list[int]

    @classmethod
    def from_ranges(
        cls,
        ranges: Collection[Annotation],
        default_label: int,
        grid: FrameGrid,
        limits: tuple[float, float] = (-math.inf, math.inf),
    ) -> Self:
        """Label the time within `limits` from `ranges`, and elsewhere with `default_label`."""
        start, end = map(grid.round_up, limits)
        spans = [
            (label, [min(max(grid.round_up(time), start), end) for time in item.bounds])
            for label in _LABELS_BY_PRIORITY
            for item in ranges
            if item.label == label
        ]
        times = sorted({start, end, *(time for _, bounds in spans for time in bounds)})
        labels = [default_label] * (len(times) - 1)
        for label, (span_start, span_end) in spans:
            first, stop = bisect_left(times, span_start), bisect_left(times, span_end)
            labels[first:stop] = [label] * (stop - first)
        segments = [next(run) for _, run in groupby(enumerate(labels), key=lambda pair: pair[1])]
        boundaries = [*(times[index] for index, _ in segments), end]
        return cls(grid, boundaries, [label for _, label in segments])

    def get_span_label(self, start_seconds: float, end_seconds: float) -> int:
        """Return the label of a span, as `ClipRecord.get_span_label` defines it."""
        start = max(self.grid.round_up(start_seconds), self.boundaries[0])
        end = min(self.grid.round_up(end_seconds), self.boundaries[-1])
        if start >= end:
            return UNKNOWN
        first, stop = bisect_right(self.boundaries, start) - 1, bisect_left(self.boundaries, end)
        labels, violent_seconds = self.labels[first:stop], 0.0
        for label, (left, right) in zip(
            labels, pairwise(self.boundaries[first : stop + 1]), strict=True
        ):
            if label == 1 and start <= left and right <= end:
                return 1
            if label == 1:
                violent_seconds += min(right, end) - max(left, start)
        if violent_seconds and 2 * violent_seconds >= end - start - _TOLERANCE_SECONDS:
            return 1
        return UNKNOWN if any(labels) else 0
