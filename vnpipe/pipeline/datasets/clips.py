"""The result types of dataset discovery: clips, their annotations, and the dataset."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

from vnpipe.errors import ClipError
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.stores.catalog.annotations import UNKNOWN, Annotation
from vnpipe.stores.catalog.catalog import Origin

type TimeUnit = Literal["frames", "seconds"]  # both are 0 at the video's first frame

ANNOTATION_FIELDS = frozenset({"label", "group", "split", "audio_label", "visual_label"})

_CLIP_ID_SUFFIX = re.compile(r"(#(?:t|frames)=[\d.,e+-]+)?(#audio=.*)?\Z", re.DOTALL)


class ClipIdParts(NamedTuple):
    video_id: str
    time_range: str = ""
    audio_suffix: str = ""


def split_clip_id(clip_id: str) -> ClipIdParts:
    """Return the parts whose concatenation is `clip_id`."""
    match = _CLIP_ID_SUFFIX.search(clip_id) if "#" in clip_id else None
    return (
        ClipIdParts(clip_id[: match.start()], *match.groups("")) if match else ClipIdParts(clip_id)
    )


def format_time_range(start: float | None, end: float | None, unit: TimeUnit) -> str:
    """Return `#t=1.5,4` as in a media fragment URI, `#frames=0,50`, or "" for a whole video."""
    if not start and end is None:
        return ""
    suffix = "" if end is None else f",{end:.12g}"
    return f"#{'t' if unit == 'seconds' else 'frames'}={start or 0:.12g}{suffix}"


def convert_range(
    start: float | None, end: float | None, unit: TimeUnit, video_timeline: Timeline
) -> tuple[float | None, float | None]:
    """Return `start` and `end` in seconds. None means the start or the end of the video."""
    if unit == "seconds":
        return start, end
    frame_count = len(video_timeline)
    if (start or 0) >= frame_count:
        raise ClipError(f"its range contains no frame of the video, which has {frame_count} frames")
    start, end = (
        round(float(video_timeline.times[int(index)]) - video_timeline.origin, 6)
        if index and index < frame_count
        else None
        for index in (start, end)
    )
    return start, end


@dataclass(frozen=True)
class LabeledRange:
    """A time range of a long video, and its labels."""

    start: float | None  # inclusive; None is the start of the video
    end: float | None  # exclusive; None is the end of the video
    unit: TimeUnit
    label: int = 1
    audio_label: int = UNKNOWN
    visual_label: int = UNKNOWN
    annotation_location: str = ""  # the file and line that define the range
    category: str = ""

    @property
    def is_whole_video(self) -> bool:
        return not self.start and self.end is None


@dataclass(frozen=True)
class TemporalAnnotations:
    """The labeled ranges of a long video. Frames outside all ranges are non-violent."""

    ranges: tuple[LabeledRange, ...] = ()

    @classmethod
    def from_violent_frames(
        cls, frame_ranges: Iterable[tuple[int, int]], annotation_location: str
    ) -> Self:
        """Build violent ranges from (start, exclusive end) frame indices, skipping empty ones."""
        return cls(
            tuple(
                LabeledRange(start, end, "frames", annotation_location=annotation_location)
                for start, end in frame_ranges
                if start < end
            )
        )

    @property
    def is_fully_labeled(self) -> bool:
        return all(labeled_range.label != UNKNOWN for labeled_range in self.ranges)


@dataclass(frozen=True)
class Clip:
    """A video, or a time range of one, that becomes one row of a store."""

    clip_id: str
    path: Path  # a video file, or a directory of numbered images
    label: int = UNKNOWN
    group: str = ""  # clips of one group are assigned to the same split
    split: str = ""
    start: float | None = None  # inclusive, in `unit`
    end: float | None = None  # exclusive, in `unit`
    unit: TimeUnit = "seconds"
    audio: Path | None = None  # an audio file that replaces the video's audio track
    audio_label: int = UNKNOWN
    visual_label: int = UNKNOWN
    category: str = ""
    annotation_location: str = ""  # the manifest and line that define the clip, if any
    temporal_annotations: TemporalAnnotations | None = None  # of a long video, if known
    error: str = ""  # why the clip fails before probing; includes `annotation_location`
    is_external: bool = False  # whether `path` was given as absolute, outside `Dataset.root`
    audio_id: str = ""  # the relative path of `audio`
    range_annotations: tuple[Annotation, ...] = ()  # the time ranges that an export gives the clip

    @property
    def files(self) -> list[Path]:
        """The video path, followed by the audio path if there is one."""
        return [self.path] if self.audio is None else [self.path, self.audio]

    @property
    def time_range(self) -> str:
        """The suffix of `clip_id` that gives its range."""
        return format_time_range(self.start, self.end, self.unit)

    @property
    def video_id(self) -> str:
        """`clip_id` without its range and audio suffixes."""
        has_audio_suffix = self.audio is not None and "#audio=" in self.clip_id
        clip_id = self.clip_id.rpartition("#audio=")[0] if has_audio_suffix else self.clip_id
        return clip_id.removesuffix(self.time_range)

    def convert_to_seconds(self, video_timeline: Timeline) -> Self:
        """Return a copy of the clip whose range is in seconds."""
        start, end = convert_range(self.start, self.end, self.unit, video_timeline)
        return replace(self, start=start, end=end, unit="seconds")

    def select_frames(self, video_timeline: Timeline) -> Timeline:
        """Return the frames of `video_timeline` that are in the clip's range."""
        start, end = convert_range(self.start, self.end, self.unit, video_timeline)
        return video_timeline.select_time_range(start, end)


@dataclass(frozen=True)
class Dataset:
    """The clips of one source."""

    origin: Origin
    clips: list[Clip]
    notes: list[str] = field(default_factory=list)  # messages on how the source was interpreted
    has_long_videos: bool = False  # whether `clips` are whole videos with `temporal_annotations`
    # The `Clip` fields that the source specifies. A store keeps its values of the other fields.
    annotation_fields: frozenset[str] = ANNOTATION_FIELDS
    root: Path = Path()  # the directory that clip ids are relative to
    has_time_columns: bool = False  # whether the source is a manifest with start or end columns
    name: str = ""  # the name of the public dataset, or else of the source

    @property
    def is_public(self) -> bool:
        return bool(self.origin.credit)
