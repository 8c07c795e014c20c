"""What a store records of each clip.

The fields of `ClipRecord` are serialized. A renamed field must keep its key with
`msgspec.field(name=...)`, which tests/stores/formats/test_serialization.py enforces.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec

from vnpipe.stores.catalog.annotations import (
    EMPTY_ANNOTATION,
    UNKNOWN,
    Annotation,
    Label,
    get_label_outside,
    hash_value,
    resolve_annotations,
    summarize_ranges,
)
from vnpipe.stores.catalog.annotations.label_track import FrameGrid, LabelTrack

MAX_STEP_COUNT = 1 << 24  # of one clip

# Both are serialized, and compared.
REMOVED_ERROR = "it is no longer in the source"
NOT_COMPUTED = "not computed"  # in `feature_errors`: no job has failed, and none is unfinished

AudioState = Literal["absent", "silent", "present"]

# msgspec enforces these bounds when it decodes a catalog.
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_StepCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_STEP_COUNT)]
_SizeBytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]


class Status(IntEnum):
    """The values of the `status` array."""

    PENDING = 0
    DONE = 1
    FAILED = 2
    PARTIAL = 3  # the clip lacks only features that are `NOT_COMPUTED`


@dataclass(frozen=True)
class WrittenFeature:
    digest: str  # XXH3-128 of the values, so it is independent of their compression
    size_bytes: int
    step_count: int | None  # None if every clip has the same count


class ClipRecord(msgspec.Struct, omit_defaults=True):
    """The source's annotations, the source metadata and the feature digests of one clip."""

    clip_id: str
    label: Label = UNKNOWN
    audio_label: Label = UNKNOWN
    visual_label: Label = UNKNOWN
    group: str = ""
    split: str = ""
    length: _Count = 0  # stored frames, without padding
    source_frames: _Count = 0  # before trimming
    frame_rate: float = 0.0
    frame_interval: int | float = 0.0  # seconds; decoding 1 as 1.0 would change the content digest
    width: _Count = 0
    height: _Count = 0
    audio: AudioState = "absent"
    concealed_frames: _Count = 0
    skipped_packets: _Count = 0
    source_hash: str = ""
    source_stamp: str = ""  # sizes and mtimes of the source files: if unchanged, hashing is skipped
    error: str = ""
    digests: dict[str, str] = msgspec.field(default_factory=dict)  # by feature
    sizes: dict[str, _SizeBytes] = msgspec.field(default_factory=dict)  # by feature
    # Releases up to 0.2.0 did not write the fields below.
    revision: int = 0  # the newest `EXTRACTOR_REVISION` known to produce these values
    source_directory_hash: str = ""  # distinguishes an edited video from another of the same name
    source_fps: float = 0.0  # `--source-fps` when the video was last probed; 0 if not given
    margins: list[float] | None = None  # black bars, as fractions of the width and the height
    is_external: bool = False  # whether `clip_id` omits the path to the video's directory
    audio_id: str = ""  # the relative path of the audio file that replaces the video's track
    category: str = ""
    start_seconds: float = 0.0  # of the stored frames, after the video's first frame
    end_seconds: float = 0.0
    has_irregular_times: bool = False  # whether `frame_interval` does not give the frames' times
    step_counts: dict[str, _StepCount] = msgspec.field(default_factory=dict)  # by variable feature
    # By feature, if `merge` kept steps that had been placed in a clip padded to this many frames.
    padded_frames: dict[str, _Count] = msgspec.field(default_factory=dict)
    feature_errors: dict[str, str] = msgspec.field(default_factory=dict)  # by missing feature
    # By field: a hash of each earlier id or source value, by which `merge` detects an older copy.
    superseded: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)
    annotations: tuple[Annotation, ...] = ()  # serialized in `ANNOTATIONS_KEY`, not in the catalog

    @property
    def is_tombstone(self) -> bool:
        """Whether the clip left the source before it had a feature. Rows are never deleted."""
        return self.error == REMOVED_ERROR and not self.digests

    def update_fields(self, **values: Any) -> None:
        """Set several fields atomically with respect to `KeyboardInterrupt`."""
        # Signal handlers run between bytecodes, and this loop executes none.
        list(map(self.__setattr__, values, values.values(), strict=True))

    def update_source_values(self, **values: int | str) -> None:
        """Set `clip_id` or annotation fields, and record the non-empty values that they replace."""
        superseded = {
            name: (*self.superseded.get(name, ()), hash_value(previous))
            for name, value in values.items()
            if self.digests and (previous := getattr(self, name)) not in (value, "", UNKNOWN)
        }
        self.update_fields(**values, superseded=self.superseded | superseded)

    def supersedes(self, other: ClipRecord, name: str) -> bool:
        """Return whether the field `name` had the value of `other`, and has changed since."""
        history = self.superseded.get(name, ())
        return hash_value(getattr(other, name)) in history[len(other.superseded.get(name, ())) :]

    def record_features(
        self,
        written: Mapping[str, WrittenFeature],
        removed: Collection[str] = (),
        **values: Any,
    ) -> None:
        """Atomically add the `written` features, drop the `removed` ones, and set other fields.

        The files of a removed feature are not deleted.
        """
        by_feature = {
            key: {
                name: value
                for name, value in getattr(self, key).items()
                if name not in written and name not in removed
            }
            for key in ("digests", "sizes", "step_counts", "padded_frames", "feature_errors")
        }
        for name, feature in written.items():
            by_feature["digests"][name] = feature.digest
            by_feature["sizes"][name] = feature.size_bytes
            if feature.step_count is not None:
                by_feature["step_counts"][name] = feature.step_count
        self.update_fields(**by_feature | values)

    def invalidate_features(self, *features: str) -> None:
        """Record `features` as missing. Their files are not deleted."""
        self.record_features({}, features)

    def apply_annotations(self) -> ClipRecord:
        """Return the record as users see it: with the values of `annotations` in its fields."""
        if not self.annotations:
            return self
        if not (ranges := self.list_ranges()):
            return msgspec.structs.replace(self, **resolve_annotations(self.annotations))
        values = self.get_whole_clip_values()
        values |= summarize_ranges(ranges, *self.bounds, values)
        values["label"] = self.get_span_label(*self.bounds)
        # `get_span_label` needs the source's label, which the result's `label` replaces.
        annotations = Annotation("source", label=self.label), *self.annotations
        return msgspec.structs.replace(self, annotations=annotations, **values)

    @property
    def bounds(self) -> tuple[float, float]:
        """The start and end of the stored frames in seconds. The end is infinite if unknown."""
        return self.start_seconds, self.end_seconds or math.inf

    @property
    def frame_grid(self) -> FrameGrid:
        return FrameGrid(self.start_seconds, self.frame_rate)

    def list_ranges(self) -> list[Annotation]:
        """Return the annotations of time ranges."""
        return [item for item in self.annotations if item.is_range]

    def get_whole_clip_values(self) -> dict[str, Any]:
        """Return the value of each annotation field, ignoring time ranges."""
        source_values = {name: getattr(self, name) for name in EMPTY_ANNOTATION}
        return {**source_values, **resolve_annotations(self.annotations)}

    def get_span_label(self, start_seconds: float, end_seconds: float) -> int:
        """Return the label of a time span, in seconds after the video's first frame.

        If the clip has no labeled range, every span has the clip's label. Time outside the ranges
        is non-violent if a range is violent, and otherwise has the whole-clip label. A span is 1 if
        at least half of it is violent or it contains a whole violent segment, 0 if all of it is
        non-violent, and otherwise `UNKNOWN`.
        """
        track = _build_track(self.annotations, self.label, self.frame_grid, self.bounds)
        if isinstance(track, int):
            return track
        return track.get_span_label(start_seconds, end_seconds)


@lru_cache(maxsize=256)
def _build_track(
    annotations: tuple[Annotation, ...], label: int, grid: FrameGrid, limits: tuple[float, float]
) -> LabelTrack | int:
    """Return a clip's label track, or its label if it has no labeled range."""
    label = int(resolve_annotations(annotations).get("label", label))
    if not (ranges := [item for item in annotations if item.is_range and item.label is not None]):
        return label
    return LabelTrack.from_ranges(ranges, get_label_outside(ranges, label), grid, limits)


def format_feature_errors(
    errors: Mapping[str, str], features: Collection[str] | None = None
) -> str:
    """Return the failures among `errors` as one line, for `features` or for all."""
    return "; ".join(
        f"{name}: {error}"
        for name, error in errors.items()
        if error != NOT_COMPUTED and (features is None or name in features)
    )
