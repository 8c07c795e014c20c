"""The JSON objects that `predict` prints and saves. This module defines every serialized key.

Use `msgspec.to_builtins` and `msgspec.convert` with the standard `json` module. `msgspec.json`
rejects the lone surrogates in file names that are not valid UTF-8.
"""

from typing import Literal

from msgspec import Struct, field


class IntervalSchema(Struct, frozen=True):
    start: float
    end: float


class SpanSchema(Struct, frozen=True):
    start: float
    end: float
    score: float


class RegionSchema(Struct, frozen=True):
    x: float
    y: float
    width: float
    height: float


class DetectionSchema(Struct, frozen=True):
    """One element of `predict --json`."""

    video: str
    score: float | None
    windows: list[SpanSchema]
    segments: list[SpanSchema]
    unscored: list[IntervalSchema]
    notices: list[str]
    error: str | None
    regions: list[RegionSchema | None] = field(default_factory=list)
    threshold: float | None = None


class EventSchema(Struct, frozen=True):
    """One output line of a live source."""

    event: Literal["start", "end"]
    time: str  # ISO 8601, in the local time zone
    source: str
    start: float
    end: float
    score: float
    region: RegionSchema | None
    threshold: float


class SettingsSchema(Struct, frozen=True):
    """Everything except the video that a saved result depends on. Keys appear in error messages."""

    run_digests: list[str] = field(name="run")
    threshold: float = field(name="--threshold")
    crop: tuple[int, ...] | None = field(name="--crop")
    source_fps: float | None = field(name="--source-fps")


class SavedResultSchema(Struct, frozen=True):
    """One video's file in `.results/`."""

    # Relative to the output directory, so that it can be moved together with the videos.
    relative_path: str = field(name="path")
    detection: DetectionSchema
    settings: SettingsSchema
    video_stamp: str = field(name="stamp")  # read before the video was scored
    output_stem: str = field(name="name", default="")  # of its subtitle and clip files
    filmstrips: list[str] = field(default_factory=list)  # a data URI or "" for each segment
