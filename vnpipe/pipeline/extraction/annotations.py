"""Updates the labels, groups and splits of stored clips to match the source.

After an extraction, every clip has the source's current values. There are two exceptions: a clip
whose video was removed keeps its values, and a field that the source lacks is unchanged. Imported
annotations are kept, and still outrank these values.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from posixpath import basename, dirname

from vnpipe.console import Console, format_count, format_names
from vnpipe.pipeline.datasets.clips import Clip, Dataset
from vnpipe.pipeline.extraction.source_files import (
    get_path_stamp,
    get_video_hash,
    get_video_id,
    hash_directory,
)
from vnpipe.stores.catalog.annotations import EMPTY_ANNOTATION, Annotation
from vnpipe.stores.catalog.annotations.editing import set_manifest_ranges
from vnpipe.stores.catalog.records import ClipRecord


@dataclass
class AnnotationChanges:
    """The annotation changes to clips that already have features."""

    counts_by_field: Counter[str] = field(default_factory=Counter)
    cleared_ids: list[str] = field(default_factory=list)  # unlisted; annotations were cleared
    kept_ids: list[str] = field(default_factory=list)  # clips whose videos are missing
    outranked_ids: list[str] = field(default_factory=list)  # an annotation hides a source change
    pruned_ids: list[str] = field(default_factory=list)

    def print_summary(self, console: Console) -> None:
        if self.kept_ids:
            console.print_message(
                f"Keeping {format_count(len(self.kept_ids), 'clip')} without a video: "
                f"{format_names(self.kept_ids)}."
            )
        if self.pruned_ids:
            console.print_message(
                f"Removing {format_count(len(self.pruned_ids), 'clip')} that the source no longer "
                f"has: {format_names(self.pruned_ids)}."
            )
        if self.cleared_ids:
            console.print_message(
                f"Clearing the labels of {format_count(len(self.cleared_ids), 'clip')} that the "
                f"source no longer lists: {format_names(self.cleared_ids)}. "
                "Their features are kept, and listing them again restores the labels."
            )
        if self.outranked_ids:
            console.print_message(
                f"The source changed {format_count(len(self.outranked_ids), 'clip')} whose "
                f"annotations outrank it, and are kept: {format_names(self.outranked_ids)}."
            )
        for name, count in sorted(self.counts_by_field.items()):
            console.print_message(f"Changing the {name} of {format_count(count, 'clip')}.")


class Annotator:
    """Copies annotations from a dataset to clip records, and counts the changes."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self.changes = dataset, AnnotationChanges()

    def annotate_listed(self, record: ClipRecord, clip: Clip) -> None:
        """Set the id and annotations of `record` from `clip`, which may have been renamed."""
        fields, old_video_id = set(self._dataset.annotation_fields), get_video_id(record.clip_id)
        if not clip.annotation_location and dirname(old_video_id) != dirname(clip.video_id):
            fields.add("label")  # the clip was moved out of its class directory
        if clip.group and record.group == old_video_id:
            fields.add("group")  # a range's default group is its video id, which may have changed
        fields |= {
            name
            for name, empty_value in EMPTY_ANNOTATION.items()
            if getattr(record, name) == empty_value
        }
        record.update_source_values(clip_id=clip.clip_id)
        record.is_external = clip.is_external
        record.audio_id = clip.audio_id
        ranges = clip.range_annotations if self._dataset.has_time_columns else None
        self._set_values(record, {name: getattr(clip, name) for name in fields}, ranges)

    def annotate_unlisted(
        self,
        records: Iterable[ClipRecord],
        source_hashes: Mapping[Clip, str],
        unreadable_video_ids: Collection[str],
    ) -> None:
        """Clear or keep the annotations of the records that the source does not list.

        `source_hashes` has the listed clips whose files were read. The windows of the videos in
        `unreadable_video_ids` may be unknown, so their records are unchanged.
        """
        clips_by_hash = defaultdict(list)
        for clip, source_hash in source_hashes.items():
            clips_by_hash[source_hash].append(clip)
        video_hashes = set(map(get_video_hash, clips_by_hash))
        fields = self._dataset.annotation_fields
        for record in records:
            has_video = self._has_video(record, are_videos_present=bool(source_hashes))
            if not has_video and (clips := clips_by_hash.get(record.source_hash)):
                clip = next((clip for clip in clips if clip.label == record.label), clips[0])
                self._set_values(record, {name: getattr(clip, name) for name in fields})
                self.changes.kept_ids.append(record.clip_id)
            elif get_video_id(record.clip_id) in unreadable_video_ids or not (
                has_video or get_video_hash(record.source_hash) in video_hashes
            ):
                self.changes.kept_ids.append(record.clip_id)
            elif self._set_values(record, {name: EMPTY_ANNOTATION[name] for name in fields}):
                self.changes.cleared_ids.append(record.clip_id)

    @cached_property
    def _directories_by_hash(self) -> dict[str, Path]:
        directories = {clip.path.parent for clip in self._dataset.clips}
        return {hash_directory(directory): directory for directory in directories}

    def _has_video(self, record: ClipRecord, *, are_videos_present: bool) -> bool:
        """Return whether the record's video exists, or `are_videos_present` if that is unknown."""
        root, video_id = self._dataset.root, get_video_id(record.clip_id)
        if record.is_external:
            directory = self._directories_by_hash.get(record.source_directory_hash)
            if directory is None:
                return are_videos_present
            return bool(_find_stamp(directory / basename(video_id)))
        # Deleting rows from a manifest of absolute paths can make a subdirectory the new root.
        return bool(_find_stamp(root / video_id)) or any(
            _find_stamp(parent / video_id) == record.source_stamp.partition("+")[0]
            for parent in root.parents
        )

    def _set_values(
        self,
        record: ClipRecord,
        values: Mapping[str, int | str],
        ranges: Iterable[Annotation] | None = None,
    ) -> bool:
        """Set the source's `values` and `ranges`, and return whether users see another value."""
        changed_fields = [name for name, value in values.items() if getattr(record, name) != value]
        previous = copy(record).apply_annotations()
        record.update_source_values(**values)
        if ranges is not None or "label" in changed_fields:
            set_manifest_ranges(record, ranges or ())
        current = record.apply_annotations()
        visible_fields = [
            name for name in EMPTY_ANNOTATION if getattr(previous, name) != getattr(current, name)
        ]
        if record.digests:
            self.changes.counts_by_field.update(visible_fields)
            if any(getattr(current, name) != values[name] for name in changed_fields):
                self.changes.outranked_ids.append(record.clip_id)
        return bool(visible_fields)


def _find_stamp(path: Path) -> str | None:
    """Return the stamp of `path`, or None if it can't be read."""
    with suppress(OSError, ValueError):
        return get_path_stamp(path)
    return None
