"""From a source's frames to window scores: `network` for most runs, `actions` for the rest."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from vnpipe.detection.results import Span
from vnpipe.detection.sources.frames import FrameSampling, FrameSequence
from vnpipe.detection.sources.live import LiveSource
from vnpipe.pipeline.extractors.actions.layout import Region
from vnpipe.pipeline.media.timing.timeline import Timeline


class ScoredWindow(NamedTuple):
    span: Span
    region: Region | None = None

    @classmethod
    def from_times(
        cls, start: float, end: float, score: float, region: Region | None = None
    ) -> Self:
        """Round `start` and `end` to the nearest millisecond."""
        start, end = round(start, 3), round(end, 3)
        return cls(Span(start, max(end, start + 0.001), score), region)


class FrameScorer(Protocol):
    """A loaded run. Its methods are thread-safe, and yield windows in order."""

    sampling: FrameSampling
    has_overlap: bool  # between consecutive windows
    has_regions: bool

    def load_models(self) -> None:
        """Load now whatever would otherwise be loaded on first use."""

    def count_windows(self, timeline: Timeline) -> int:
        """Return the number of windows that `score_file` yields."""

    def score_file(
        self, path: Path, timeline: Timeline, notices: set[str], *, is_parallel: bool
    ) -> Iterator[ScoredWindow]:
        """Yield a video's windows, and add to `notices`. `is_parallel` reads it with all cores."""

    def create_live_source(self, source: str) -> LiveSource:
        """Return a source whose sequences `score_live_sequence` can read."""

    def score_live_sequence(self, sequence: FrameSequence) -> Iterator[ScoredWindow]:
        """Yield each window without waiting for later frames."""
