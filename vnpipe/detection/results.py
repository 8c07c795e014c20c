"""The result types of `predict`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import astuple

from vnpipe.detection.schemas import DetectionSchema, IntervalSchema, RegionSchema, SpanSchema
from vnpipe.models.alarms.segments import Span as Span  # part of the public API
from vnpipe.pipeline.extractors.actions.layout import Region
from vnpipe.pipeline.media.timing.timeline import Timeline


class Interval(NamedTuple):
    """A time range of a video.

    Attributes:
        start: Seconds from the video's first frame to the start of the range.
        end: Seconds from the video's first frame to the end of the range.
    """

    start: float
    end: float


@dataclass(frozen=True)
class Detection:
    """The result of scoring one video.

    Attributes:
        video: The video's path.
        score: The highest smoothed window score, or None if the video could not be read.
        windows: The overlapping windows, each with its score before smoothing.
        segments: The violent segments, each with its highest smoothed score.
        error: Why the video could not be read or cut, or "" if there was no error.
        unscored: The gaps in the video's timestamps, which have no frames.
        notices: Messages about how the video was read, such as an assumed frame rate.
        timeline: The video's frame times, for internal use. None if the video could not be read,
            or if the result was loaded from an output directory.
        regions: For each of `windows`, the part of the whole upright frame that scored highest, or
            None if nothing moved. Empty unless the run is `builtin` or was trained from it.
        threshold: The score that a segment had to reach, or None if the video could not be read.
    """

    video: str
    score: float | None
    windows: list[Span] = field(default_factory=list)
    segments: list[Span] = field(default_factory=list)
    error: str = ""
    unscored: list[Interval] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    timeline: Timeline | None = field(default=None, repr=False, compare=False)
    regions: list[Region | None] = field(default_factory=list)
    threshold: float | None = None

    def as_json(self) -> dict[str, Any]:
        """Return the object that `predict --json` prints for this video."""
        return dict(msgspec.to_builtins(self.to_schema()))

    def to_schema(self) -> DetectionSchema:
        return DetectionSchema(
            video=self.video,
            score=self.score,
            windows=[SpanSchema(*map(float, window)) for window in self.windows],
            segments=[SpanSchema(*map(float, segment)) for segment in self.segments],
            unscored=[IntervalSchema(*map(float, gap)) for gap in self.unscored],
            notices=self.notices,
            error=self.error or None,
            regions=[region and RegionSchema(*region) for region in self.regions],
            threshold=self.threshold,
        )

    @classmethod
    def from_schema(cls, schema: DetectionSchema) -> Self:
        return cls(
            video=schema.video,
            score=schema.score,
            windows=[Span(span.start, span.end, span.score) for span in schema.windows],
            segments=[Span(span.start, span.end, span.score) for span in schema.segments],
            error=schema.error or "",
            unscored=[Interval(gap.start, gap.end) for gap in schema.unscored],
            notices=schema.notices,
            regions=[Region(*astuple(region)) if region else None for region in schema.regions],
            threshold=schema.threshold,
        )
