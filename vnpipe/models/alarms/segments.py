"""Smoothing window scores and merging them into segments, incrementally for live sources."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple

_BOUNDARY_SCORE = 0.5  # a segment extends while violence is more likely than not
_MAX_DIP_SECONDS = 1.0  # of scores below the boundary, inside one segment
_TOLERANCE_SECONDS = 1e-6


class Span(NamedTuple):
    """A time range with a score: a window or a segment.

    Attributes:
        start: Seconds from the video's first frame to the start of the range.
        end: Seconds from the video's first frame to the end of the range.
        score: The calibrated probability of violence, from 0 to 1.
    """

    start: float
    end: float
    score: float


def smooth_scores(windows: Iterable[Span]) -> Iterator[Span]:
    """Yield disjoint spans, each with the mean score of the windows that cover it."""
    active: list[Span] = []
    cursor = 0.0

    def advance_cursor(target: float) -> Iterator[Span]:
        nonlocal active, cursor
        while (
            active := [window for window in active if window.end > cursor + _TOLERANCE_SECONDS]
        ) and cursor < target:
            end = min(target, *(window.end for window in active))
            yield Span(cursor, end, fmean(window.score for window in active))
            cursor = end
        cursor = target

    for window in windows:
        yield from advance_cursor(window.start)
        active.append(window)
    yield from advance_cursor(math.inf)


def track_segments(spans: Iterable[Span], threshold: float) -> Iterator[tuple[Span, bool]]:
    """Yield `(segment, has_ended)` when a segment reaches `threshold`, and again when it ends.

    `spans` are smoothed. A segment's score is the highest of its spans so far.
    """
    boundary_score, segment = min(_BOUNDARY_SCORE, threshold), None
    for span in spans:
        is_active = span.score >= boundary_score
        if segment and (span.start if is_active else span.end) - segment.end > _MAX_DIP_SECONDS:
            if segment.score >= threshold:
                yield segment, True
            segment = None
        if is_active:
            previous = segment or span._replace(score=-1)
            segment = Span(previous.start, span.end, max(previous.score, span.score))
            if previous.score < threshold <= segment.score:
                yield segment, False
    if segment and segment.score >= threshold:
        yield segment, True


def find_segments(windows: Iterable[Span], threshold: float) -> list[Span]:
    """Return the segments whose smoothed score reaches `threshold`."""
    updates = track_segments(smooth_scores(windows), threshold)
    return [segment for segment, has_ended in updates if has_ended]


def list_segment_peaks(spans: Sequence[Span]) -> list[float]:
    """Return each threshold at which lowering it adds a segment. `spans` are smoothed.

    At a threshold of 0.5 or more, the count of segments is that of the peaks that reach it. Below
    0.5, it is at most that count, because segments also merge.
    """

    def is_local_maximum(index: int) -> bool:
        start, end, score = spans[index]
        earlier = takewhile(
            lambda span: start - span.end <= _MAX_DIP_SECONDS,
            map(spans.__getitem__, reversed(range(index))),
        )
        later = takewhile(
            lambda span: span.start - end <= _MAX_DIP_SECONDS,
            map(spans.__getitem__, range(index + 1, len(spans))),
        )
        return all(span.score < score for span in earlier) and all(
            span.score <= score for span in later
        )

    updates = track_segments(spans, _BOUNDARY_SCORE)
    return [segment.score for segment, has_ended in updates if has_ended] + [
        span.score
        for index, span in enumerate(spans)
        if span.score < _BOUNDARY_SCORE and is_local_maximum(index)
    ]
