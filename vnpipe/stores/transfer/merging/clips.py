"""Finds the clips that stores share, and merges their records and features."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial

from vnpipe.console import Console, escape_line, format_count, format_names
from vnpipe.errors import InputError
from vnpipe.execution.threads import map_rows
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.timing import Samples, Segments, Snippets
from vnpipe.stores.catalog.records import NOT_COMPUTED, ClipRecord, WrittenFeature
from vnpipe.stores.reader.derived import compute_regular_times
from vnpipe.stores.transfer.feature_sources import (
    ComputedFeature,
    FeatureSource,
    compute_feature_digest,
)
from vnpipe.stores.transfer.merging.headers import merge_headers
from vnpipe.stores.transfer.merging.labels import merge_labels
from vnpipe.stores.transfer.selection import ABSENT_ROW, StoreSelection

# These identify a clip's frames, which are compared separately, and vary with size and rounding.
_UNCOMPARED_FEATURES = ("fingerprint", "timestamps")
_ADVICE = {
    "videos": "Rename one of the videos and run its `extract` again",
    "frames": "Extract both with the same --frames, --fit and --fps",
    "labels": "Give both stores the same annotation with `vnpipe annotations import`",
}


@dataclass
class _Conflicts:
    """The clips on which one input contradicts the earlier ones."""

    descriptions: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    features: set[str] = field(default_factory=set)

    def add_conflict(self, kind: str, clip: ClipRecord, detail: str = "") -> None:
        self.descriptions[kind].append(f"{clip.clip_id} ({detail})" if detail else clip.clip_id)


class CatalogMerger:
    """Plans a merge without writing. The first input's clips keep their rows."""

    def __init__(self, inputs: Sequence[StoreSelection], console: Console) -> None:
        self._inputs, self._console = inputs, console
        self._catalog = merge_headers(inputs)
        self._overrides: dict[tuple[int, str], FeatureSource] = {}
        self.merged_rows: list[list[int]] = []  # for each clip of each input
        self.shared_groups: set[str] = set()  # names that unrelated clips have in two inputs

    def merge_inputs(self) -> StoreSelection:
        """Return the merged store. Raise `InputError` if the inputs contradict each other."""
        for selection in self._inputs:
            self._add_input(selection)
        catalog, first = self._catalog, self._inputs[0]
        shared_rows = set.intersection(*map(set, self.merged_rows))
        for row, clip in enumerate(catalog.clips):
            # `extract` would take an external clip of another source as removed from its manifest.
            clip.is_external &= row in shared_rows
            if clip.digests:
                catalog.omitted.pop(clip.clip_id, None)
                self._record_missing_features(row)
        overrides = {
            (catalog.clips[row].clip_id, name): source
            for (row, name), source in self._overrides.items()
        }
        added_rows = [ABSENT_ROW] * (len(catalog.clips) - len(first.source_rows))
        other_sources = tuple(selection.source for selection in self._inputs[1:])
        return StoreSelection(
            first.source, first.source_rows + added_rows, catalog, overrides, other_sources
        )

    def _record_missing_features(self, row: int) -> None:
        """Mark what no input has as not computed, unless the first input's job is unfinished."""
        clip, first_catalog = self._catalog.clips[row], self._inputs[0].catalog
        expected = first_catalog.specs if row < len(first_catalog.clips) else {}
        was_readable = bool(expected and first_catalog.clips[row].digests)
        for name in self._catalog.specs:
            if name not in clip.digests and not (was_readable and name in expected):
                clip.feature_errors.setdefault(name, NOT_COMPUTED)

    def _add_input(self, selection: StoreSelection) -> None:
        clips, conflicts = self._catalog.clips, _Conflicts()
        is_first, matched_rows = not self.merged_rows, self._match_clips(selection)
        groups = {clip.apply_annotations().group for clip in clips if clip.digests}
        self.merged_rows.append(rows := [])
        renamed_groups: dict[str, str] = {}
        for index, other in enumerate(self._convert_clips(selection)):
            rows.append(row := matched_rows.get(index, len(clips)))
            if row == len(clips):
                clips.append(other)
                new_features = list(other.digests)
            else:
                new_features = self._merge_record(row, other, selection.catalog, conflicts)
                if other.group and clips[row].supersedes(other, "group"):
                    renamed_groups[other.group] = clips[row].group
            for name in new_features:
                if name not in selection.catalog.clips[index].digests:
                    self._overrides[row, name] = _create_timestamps(other)
                elif not is_first or self._is_converted(selection.catalog, name):
                    self._overrides[row, name] = selection.get_source(index, name)
        shared_groups = {clips[row].apply_annotations().group for row in matched_rows.values()}
        for index, row in enumerate(rows):
            if index not in matched_rows:
                clips[row].group = renamed_groups.get(clips[row].group, clips[row].group)
                group = clips[row].apply_annotations().group
                if group and group in groups and group not in shared_groups:
                    self.shared_groups.add(group)
        rows_by_id: dict[str, int] = {}
        for row, clip in enumerate(clips):
            if clip.clip_id and rows_by_id.setdefault(clip.clip_id, row) != row:
                conflicts.add_conflict("videos", clip)
        if conflicts.descriptions:
            raise InputError(self._describe_conflicts(selection, conflicts))

    def _match_clips(self, selection: StoreSelection) -> dict[int, int]:
        """Return the merged row of each clip that is already present, by its index."""
        clips, others = self._catalog.clips, selection.catalog.clips
        rows_by_id = {clip.clip_id: row for row, clip in enumerate(clips)}
        matched_rows = {
            index: row
            for index, other in enumerate(others)
            if (row := rows_by_id.get(other.clip_id)) is not None
            and (clips[row].source_hash == other.source_hash or not clips[row].digests)
        }
        used_rows, rows_by_hash = set(matched_rows.values()), defaultdict[str, list[int]](list)
        for row, clip in enumerate(clips):
            if row not in used_rows and clip.digests and clip.source_hash:
                rows_by_hash[clip.source_hash].append(row)
        for index, other in enumerate(others):
            rows = [] if index in matched_rows else rows_by_hash.get(other.source_hash, [])
            for row in rows:
                if not _is_duplicate_file(clips[row], other):
                    matched_rows[index] = row
                    rows.remove(row)
                    break
        return matched_rows

    def _is_converted(self, catalog: Catalog, feature: str) -> bool:
        return catalog.is_variable(feature) != self._catalog.is_variable(feature)

    def _convert_clips(self, selection: StoreSelection) -> Iterator[ClipRecord]:
        """Yield a copy of each record, with the step counts and digests of the merged recipe."""
        clips = selection.catalog.clips
        if selection.catalog.recipe.frames == self._catalog.recipe.frames:
            yield from map(_copy_record, clips)
            return
        convert_clip = partial(self._remove_padding, selection)
        with map_rows(convert_clip, range(len(clips)), "Trimming", self._console) as results:
            yield from results

    def _remove_padding(self, selection: StoreSelection, index: int) -> ClipRecord:
        catalog = selection.catalog
        clip = _copy_record(catalog.clips[index])

        def convert_feature(name: str) -> None:
            spec, step_count = catalog.specs[name], catalog.get_layout(name, clip).step_count
            if isinstance(spec.timing, Snippets):
                clip.step_counts[name] = spec.timing.count_steps(clip.length)
                if clip.step_counts[name] < step_count:
                    source = selection.get_source(index, name)
                    layout = self._catalog.get_layout(name, clip)
                    clip.digests[name] = compute_feature_digest(source, layout)
            else:
                clip.step_counts[name] = step_count
                if (
                    not isinstance(spec.timing, Samples)
                    and clip.length < catalog.recipe.fixed_frames
                ):
                    clip.padded_frames[name] = catalog.recipe.fixed_frames

        with selection.report_corruption(index):
            for name in filter(partial(self._is_converted, catalog), list(clip.digests)):
                convert_feature(name)
        if clip.digests and "timestamps" not in clip.digests and not clip.has_irregular_times:
            layout = FeatureLayout(self._catalog.specs["timestamps"], clip.length, is_variable=True)
            digest = compute_feature_digest(_create_timestamps(clip), layout)
            clip.record_features({"timestamps": WrittenFeature(digest, 0, clip.length)})
        return clip

    def _merge_record(
        self, row: int, other: ClipRecord, other_catalog: Catalog, conflicts: _Conflicts
    ) -> list[str]:
        """Merge `other` into the record in `row`, and return the features that it adds."""
        clip = self._catalog.clips[row]
        if not clip.digests:  # it failed in the earlier inputs
            if conflict := merge_labels(other, clip):
                conflicts.add_conflict("labels", other, conflict)
            self._catalog.clips[row] = other
            return list(other.digests)
        is_same_recipe = other_catalog.recipe == self._catalog.recipe
        if conflict := _describe_frame_difference(clip, other, is_same_recipe=is_same_recipe):
            conflicts.add_conflict("frames", clip, conflict)
            return []
        if conflict := merge_labels(clip, other):
            conflicts.add_conflict("labels", clip, conflict)
        if features := [name for name in other.digests if self._is_different(clip, other, name)]:
            conflicts.add_conflict("values", clip, ", ".join(features))
            conflicts.features.update(features)
        new_features = [name for name in other.digests if name not in clip.digests]
        written = {
            name: WrittenFeature(
                other.digests[name], other.sizes[name], other.step_counts.get(name)
            )
            for name in new_features
        }
        clip.feature_errors = {
            name: error for name, error in other.feature_errors.items() if name not in clip.digests
        } | clip.feature_errors
        clip.record_features(written)
        clip.padded_frames |= {
            name: count for name, count in other.padded_frames.items() if name in written
        }
        if any(self._catalog.specs[name].provenance.extractor for name in new_features):
            clip.revision = min(clip.revision, other.revision)
        return new_features

    def _is_different(self, clip: ClipRecord, other: ClipRecord, name: str) -> bool:
        """Return whether both records have the same steps of a feature, with different values."""
        if name not in clip.digests or name in _UNCOMPARED_FEATURES:
            return False
        spec = self._catalog.specs[name]
        has_other_steps = any(
            getattr(clip, key).get(name) != getattr(other, key).get(name)
            for key in ("step_counts", "padded_frames")
        )
        # An extractor places these steps according to --frames, so both versions are right.
        if has_other_steps and isinstance(spec.timing, Segments) and spec.provenance.extractor:
            return False
        return clip.digests[name] != other.digests[name]

    def _describe_conflicts(self, selection: StoreSelection, conflicts: _Conflicts) -> str:
        earlier_stores = [str(item.source) for item in self._inputs[: len(self.merged_rows) - 1]]
        lines = [f"{selection.source} conflicts with {format_names(earlier_stores)}."]
        for kind, descriptions in conflicts.descriptions.items():
            advice = _ADVICE.get(kind) or _format_value_advice(selection, conflicts.features)
            lines.append(
                f"Different {kind} for {format_count(len(descriptions), 'clip')}: "
                f"{format_names(descriptions)}. {advice}, and merge again."
            )
        return "\n".join([*lines, "Nothing was written."])


def _format_value_advice(selection: StoreSelection, features: set[str]) -> str:
    cause = "Another processor or version can give slightly different values. "
    is_extracted = any(selection.catalog.specs[name].provenance.extractor for name in features)
    others = ",".join(name for name in selection.catalog.specs if name not in features)
    command = f"vnpipe copy {escape_line(str(selection.source))} NEW.zarr --features {others}"
    advice = f"Omit these features with `{command}`" if others else "Compute them only once"
    return cause * is_extracted + advice


def _copy_record(clip: ClipRecord) -> ClipRecord:
    (record := copy(clip)).record_features({})  # gives it its own dictionaries
    return record


def _create_timestamps(clip: ClipRecord) -> FeatureSource:
    return ComputedFeature(partial(compute_regular_times, clip))


def _is_duplicate_file(clip: ClipRecord, other: ClipRecord) -> bool:
    """Return whether two ids of the same content are two files, rather than one renamed file.

    Datasets contain duplicates. If either record adds something to the other, they are one clip.
    """
    return not (
        clip.source_stamp == other.source_stamp
        or clip.supersedes(other, "clip_id")
        or other.supersedes(clip, "clip_id")
        or clip.digests.keys() != other.digests.keys()
        or clip.annotations != other.annotations
    )


def _describe_frame_difference(clip: ClipRecord, other: ClipRecord, *, is_same_recipe: bool) -> str:
    if clip.length != other.length:
        return f"{clip.length:,} and {other.length:,} frames"
    if not math.isclose(clip.frame_interval, other.frame_interval, rel_tol=1e-4):
        return f"{clip.frame_interval:g} and {other.frame_interval:g} s between frames"
    # Format 1 has only an estimate of the start, so it is compared only where it can differ.
    is_same_range = is_same_recipe or clip.length == clip.source_frames
    if (
        not is_same_range
        and abs(clip.start_seconds - other.start_seconds) > clip.frame_interval / 2
    ):
        return f"starting at {clip.start_seconds:g} and {other.start_seconds:g} s"
    return ""
