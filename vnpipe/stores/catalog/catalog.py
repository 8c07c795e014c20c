"""The catalog: all of a store's records in one file, so that each update is one atomic rename.

The per-clip arrays and the root attributes are derived from it: see `formats.tables`.
"""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import msgspec
import xxhash

from vnpipe.execution.process.garbage_collection import pause_garbage_collection
from vnpipe.stores.catalog.annotations import (
    UNKNOWN,
)
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.timing import FrameBounds
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.catalog.records import NOT_COMPUTED, ClipRecord, Status, format_feature_errors

FORMAT_VERSION = 2
DATASET_SEPARATOR = " + "  # in the `Origin.dataset` of a merged store

CATALOG_KEY = "catalog/c"  # the only chunk of a scalar string array
BACKUP_CATALOG_KEY = "catalog/spare"
ANNOTATIONS_KEY = "catalog/annotations"
BACKUP_ANNOTATIONS_KEY = "catalog/annotations.spare"

_get_digest_fields = attrgetter(
    "clip_id", "label", "audio_label", "visual_label", "group", "split", "length", "frame_interval"
)


class Origin(msgspec.Struct, frozen=True):
    """The dataset that a store was extracted from, with its attribution and licence."""

    dataset: str
    credit: str = ""
    licence: str = ""
    forbids_sharing: bool = False


@dataclass
class Catalog:
    """A store's recipe and clip records. A record's index in `clips` is its row in every array."""

    recipe: Recipe
    specs: dict[str, FeatureSpec]  # by name; `columns.add_specs` adds to it
    origin: Origin
    versions: dict[str, str] = field(default_factory=dict)  # by package
    clips: list[ClipRecord] = field(default_factory=list)
    # The digest of each table file. None while a writer is open, since the tables may be stale.
    tables: dict[str, str] | None = None
    source_fps: float = 0.0  # the last `--source-fps`; 0 if none was given
    omitted: dict[str, str] = field(default_factory=dict)  # why `copy` omitted a clip, by clip id
    format_version: int = FORMAT_VERSION  # of the files; a writer migrates them
    checksum: bytes = field(default=b"", compare=False)  # of the bytes that it was decoded from

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(self.specs)

    def is_variable(self, feature: str) -> bool:
        """Return whether each clip has its own number of steps of `feature`."""
        return self.recipe.frames == "all" or self.specs[feature].has_own_step_counts

    def get_layout(self, feature: str, clip: ClipRecord) -> FeatureLayout:
        """Return the layout of a `feature` that `clip` has."""
        if self.is_variable(feature):
            return FeatureLayout(self.specs[feature], clip.step_counts[feature], is_variable=True)
        return FeatureLayout.from_recipe(self.specs[feature], self.recipe)

    def list_frame_bounds(self, layout: FeatureLayout, clip: ClipRecord) -> FrameBounds:
        """Return the range of the clip's frames that each step covers, without the padding."""
        frame_count = clip.length if layout.is_variable else self.recipe.fixed_frames
        padded_count = clip.padded_frames.get(layout.name, frame_count)
        return layout.spec.timing.list_bounds(clip.length, layout.step_count, padded_count)

    def list_shard_keys(self, row: int, feature: str) -> list[str]:
        return self.get_layout(feature, self.clips[row]).list_shard_keys(row)

    def get_array_layout(self, feature: str) -> FeatureLayout:
        """Return the layout of a row of the array, which holds the longest clip."""
        spec = self.specs[feature]
        if not self.is_variable(feature):
            return FeatureLayout.from_recipe(spec, self.recipe)
        # xarray needs one size for all arrays that share a dimension.
        step_counts = (
            clip.step_counts.get(name, 1)
            for name, other in self.specs.items()
            if other.dimension_names[0] == spec.dimension_names[0]
            for clip in self.clips
        )
        return FeatureLayout(spec, max(step_counts, default=1), is_variable=True)

    def is_finished(self, clip: ClipRecord) -> bool:
        """Return whether `clip` is readable, and has a recorded reason for each missing feature."""
        return clip.digests.keys() == self.specs.keys() or (
            bool(clip.digests) and self.specs.keys() <= {*clip.digests, *clip.feature_errors}
        )

    def get_status(self, clip: ClipRecord) -> Status:
        if clip.digests.keys() == self.specs.keys():
            return Status.DONE
        if not self.specs.keys() <= {*clip.digests, *clip.feature_errors}:
            return Status.FAILED if clip.error else Status.PENDING
        has_failed = clip.error or any(
            error != NOT_COMPUTED for error in clip.feature_errors.values()
        )
        return Status.FAILED if has_failed else Status.PARTIAL

    def list_readable(self) -> list[ClipRecord]:
        """Return the clips that have at least one feature."""
        return [clip for clip in self.clips if clip.digests]

    def list_complete_features(self) -> tuple[str, ...]:
        """Return the features that every readable clip has."""
        clips = self.list_readable()
        return tuple(
            name for name in self.features if clips and all(name in clip.digests for clip in clips)
        )

    def list_pending(self) -> list[ClipRecord]:
        return [clip for clip in self.clips if self.get_status(clip) is Status.PENDING]

    def list_failures(self, features: Collection[str] | None = None) -> dict[str, str]:
        """Return the error of each clip that failed, as a whole or in one of `features`, by id."""
        errors = {
            clip.clip_id: clip.error or format_feature_errors(clip.feature_errors, features)
            for clip in self.clips
            if (clip.error or clip.feature_errors) and not clip.is_tombstone
        }
        return {clip_id: error for clip_id, error in errors.items() if error}

    def compute_size_bytes(self) -> int:
        return sum(sum(clip.sizes.values()) for clip in self.clips)

    def count_labels(self) -> dict[str, int]:
        labels = Counter(clip.apply_annotations().label for clip in self.list_readable())
        return {"violent": labels[1], "non_violent": labels[0], "unlabelled": labels[UNKNOWN]}

    @pause_garbage_collection()
    def compute_digest(self) -> str:
        """Return a digest of the recipe and the readable clips, whatever their order and format."""
        names = sorted(self.features)
        clips = [
            [*_get_digest_fields(clip), *map(clip.digests.get, names), *_list_details(clip)]
            for clip in map(ClipRecord.apply_annotations, self.list_readable())
        ]
        recipe = [self.recipe.frames, self.recipe.size, self.recipe.fit, self.recipe.flow]
        content = [recipe, float(self.recipe.fps or 0), names, sorted(clips)]
        # The digest is defined on the exact output of `json.dumps`. msgspec's differs.
        return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())

    def build_attributes(self) -> dict[str, Any]:
        """Return the root attributes of the store, by serialized key."""
        specs = {"feature_specs": msgspec.json.decode(msgspec.json.encode(self.specs))}
        return {
            "format": "vnpipe",
            "format_version": self.format_version,
            "recipe": self.recipe.to_dict(),
            "features": list(self.features),
            **(specs if self.format_version > 1 else {}),
            **msgspec.to_builtins(self.origin),
            "versions": self.versions,
            "digest": self.compute_digest(),
        }


def _list_details(clip: ClipRecord) -> list[object]:
    """Return the content that format 1 lacked. Without any, a clip has that format's digest."""
    ranges = [(item.start, item.end, item.values) for item in clip.annotations if item.is_range]
    return [clip.category, ranges] if clip.category or ranges else []
