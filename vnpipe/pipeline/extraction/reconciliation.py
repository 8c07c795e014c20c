"""Reconciles a store's catalog with the source, and plans the tasks for what is missing.

An outdated or corrupt feature is kept until its replacement is complete.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from itertools import chain
from typing import Any

from vnpipe.console import format_names
from vnpipe.errors import ClipError, InputError
from vnpipe.pipeline.datasets.clips import Clip, Dataset
from vnpipe.pipeline.extraction.annotations import AnnotationChanges, Annotator
from vnpipe.pipeline.extraction.source_files import (
    MissingFileError,
    SourceState,
    get_video_hash,
    get_video_id,
)
from vnpipe.pipeline.extraction.tasks import ClipProbe, ClipResult, ClipTask, ProbeResults
from vnpipe.pipeline.limits import EXTRACTOR_REVISION
from vnpipe.stores.catalog.annotations import UNKNOWN
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.records import (
    NOT_COMPUTED,
    REMOVED_ERROR,
    ClipRecord,
    format_feature_errors,
)
from vnpipe.stores.integrity.corruption import FeatureKey

# This revision changed the audio downmix. Probing does not read a separate audio file, so every
# older clip that has one is recomputed.
_AUDIO_FILE_REVISION = 2


class Reconciler:
    """Updates `catalog` in memory. Rows are never removed or reordered: a pruned row is empty."""

    def __init__(
        self,
        catalog: Catalog,
        dataset: Dataset,
        source_states: Mapping[Clip, SourceState | ClipError],
        corrupt_features: set[FeatureKey],
        computable_features: tuple[str, ...],
        *,
        prune: bool,
        overwrite: bool,
    ) -> None:
        self._catalog, self._computable_features, self._prune = catalog, computable_features, prune
        self._source_states, self._overwrite = source_states, overwrite
        self.corrupt_features = corrupt_features
        self._annotator = Annotator(dataset)
        self._rows_by_clip_id = {
            record.clip_id: row_index for row_index, record in enumerate(catalog.clips)
        }
        self._unlisted_rows_by_hash = defaultdict[str, list[int]](list)
        listed_ids = {clip.clip_id for clip in dataset.clips}
        for row_index, record in enumerate(catalog.clips):
            if record.clip_id not in listed_ids:
                self._unlisted_rows_by_hash[record.source_hash].append(row_index)
        self._probes: ProbeResults = {}
        # By what a replaced video loses: a feature that this job cannot compute, or annotations.
        self.dropped_ids = defaultdict[str, list[str]](list)
        self._deferred_update: Callable[[], None] | None = None

    @property
    def changes(self) -> AnnotationChanges:
        return self._annotator.changes

    def list_stale_clips(self) -> list[Clip]:
        """Return the clips whose files must be probed."""
        return [
            clip
            for clip, state in self._source_states.items()
            if isinstance(state, SourceState) and not self._is_current(clip, state)
        ]

    def require_same_videos(self, store_name: str, probes: ProbeResults) -> None:
        """Raise `InputError` if the source is a different dataset than the stored one.

        Clip ids can collide across datasets, so this compares content hashes.
        """
        stored_records = self._catalog.list_readable()
        stored_hashes = {get_video_hash(record.source_hash) for record in stored_records}
        shared_ids = set[str]()  # videos that the store already has
        changed_ids = set[str]()  # videos whose id is stored with different content
        relocated_ids = set[str]()  # changed videos that are in a different directory
        unlocated_ids = set[str]()  # changed videos whose original directory is unknown
        for clip, state in self._source_states.items():
            probe, record = probes.get(clip), self._get_readable_record(clip)
            if not isinstance(probe, ClipProbe):  # unchanged, missing or unreadable
                if record or clip.video_id in self._stored_video_ids:
                    shared_ids.add(clip.video_id)
                continue
            if get_video_hash(probe.source_hash) in stored_hashes:
                shared_ids.add(clip.video_id)
            if record and get_video_hash(probe.source_hash) != get_video_hash(record.source_hash):
                assert isinstance(state, SourceState)
                changed_ids.add(clip.video_id)
                if not record.source_directory_hash:  # stored by release 0.2.0 or earlier
                    unlocated_ids.add(clip.video_id)
                elif record.source_directory_hash != state.directory_hash:
                    relocated_ids.add(clip.video_id)

        if stored_records and not shared_ids and not changed_ids:
            names = format_names([record.clip_id for record in stored_records])
            raise InputError(
                f"{store_name} contains other clips ({names}) and none of these. "
                "Choose another --out."
            )
        is_all_new = not shared_ids and (len(changed_ids) > 1 or len(stored_hashes) > 1)
        if not self._overwrite and (
            is_all_new or relocated_ids or len(unlocated_ids) > len(shared_ids)
        ):
            raise InputError(
                f"{store_name} contains other clips under the ids "
                f"{format_names(sorted(changed_ids))}. "
                "Choose another --out, or pass --overwrite to replace them."
            )

    def plan_tasks(self, probes: ProbeResults) -> list[ClipTask]:
        """Update the records, and return the remaining tasks. `probes` covers the stale clips."""
        self._probes, tasks = probes, []
        source_hashes: dict[Clip, str] = {}
        unreadable_video_ids = set()
        for clip, state in self._source_states.items():
            probe = state if isinstance(state, ClipError) else probes.get(clip)
            row_index = self._assign_row(
                clip, probe.source_hash if isinstance(probe, ClipProbe) else ""
            )
            record = self._catalog.clips[row_index]
            self._annotator.annotate_listed(record, clip)
            if isinstance(probe, ClipError):
                self._record_error(row_index, clip, probe)
                # This may be a long video that could not be cut into windows.
                if not (clip.error or clip.time_range) and clip.label == UNKNOWN:
                    unreadable_video_ids.add(clip.video_id)
                continue
            source_hashes[clip] = (probe or record).source_hash
            if probe and (task := self._plan_task(row_index, clip, probe)):
                tasks.append(task)
            else:
                record.feature_errors = self._list_feature_errors(record, record.digests)

        omitted = self._catalog.omitted
        self._catalog.omitted = {
            clip_id: reason
            for clip_id, reason in omitted.items()
            if clip_id not in self._rows_by_clip_id
        }
        unlisted_rows = sorted(chain.from_iterable(self._unlisted_rows_by_hash.values()))
        unlisted_records = [self._catalog.clips[row_index] for row_index in unlisted_rows]
        for record in unlisted_records:  # an unfinished record would otherwise stay pending
            record.error = "" if self._catalog.is_finished(record) else REMOVED_ERROR
        readable_records = [record for record in unlisted_records if record.digests]
        self._deferred_update = (
            partial(self._prune_rows, unlisted_rows, unreadable_video_ids)
            if self._prune
            else partial(
                self._annotator.annotate_unlisted,
                readable_records,
                source_hashes,
                unreadable_video_ids,
            )
        )
        listed_rows = {self._rows_by_clip_id[clip.clip_id] for clip in self._source_states}
        rows_without_task = listed_rows - {task.row_index for task in tasks}
        if not all(self._catalog.clips[row_index].error for row_index in rows_without_task):
            self._update_unlisted()
        return tasks

    def record_result(self, task: ClipTask, result: ClipResult | ClipError) -> None:
        """Update the task's record with its digests and metadata, or with its error."""
        record = self._catalog.clips[task.row_index]
        if isinstance(result, ClipError):
            self._record_error(task.row_index, task.clip, result)
            return
        written, probe = result.written_features, self._probes[task.clip]
        assert isinstance(probe, ClipProbe)
        if not (written and result.metadata):
            if task.is_outdated or not record.digests:
                record.error = format_feature_errors(result.feature_errors)
            else:
                errors = self._list_feature_errors(record, record.digests, result.feature_errors)
                record.feature_errors = errors
            return
        stale_features = set(record.digests) if task.is_outdated else set()
        if (record.source_hash, record.length) == (probe.source_hash, result.metadata["length"]):
            stale_features &= set(task.features)  # only vnpipe's own computation has changed
        features = (record.digests.keys() - stale_features) | written.keys()
        is_other_video = get_video_hash(record.source_hash) != get_video_hash(probe.source_hash)
        if (
            self._overwrite
            and is_other_video
            and record.annotations != (kept := task.clip.range_annotations)
        ):
            record.annotations = tuple(kept)
            self.dropped_ids["the annotations"].append(record.clip_id)
        record.record_features(
            written,
            stale_features,
            **result.metadata,
            **self._describe_source(task.clip),
            feature_errors=self._list_feature_errors(record, features, result.feature_errors),
        )
        self.corrupt_features -= {(task.row_index, name) for name in {*written, *stale_features}}
        for name in stale_features - set(task.features):
            self.dropped_ids[name].append(record.clip_id)
        self._update_unlisted()

    def _list_feature_errors(
        self, record: ClipRecord, features: Collection[str], errors: Mapping[str, str] = {}
    ) -> dict[str, str]:
        """Return why the clip lacks each feature that is not in `features`, after its job."""
        reasons = record.feature_errors | dict(errors)
        return {
            name: reasons.get(name, NOT_COMPUTED)
            for name in self._catalog.specs
            if name not in features
        }

    def _update_unlisted(self) -> None:
        """Run once a listed clip has succeeded, so that a job that fails removes nothing."""
        if self._deferred_update:
            self._deferred_update()
            self._deferred_update = None

    def _prune_rows(self, rows: list[int], unreadable_video_ids: Collection[str]) -> None:
        """Empty `rows`, except the windows of a video that could not be cut."""
        for row_index in rows:
            record = self._catalog.clips[row_index]
            if get_video_id(record.clip_id) not in unreadable_video_ids:
                self._catalog.clips[row_index] = ClipRecord("", error=REMOVED_ERROR)
                self.corrupt_features -= {(row_index, name) for name in record.digests}
                self.changes.pruned_ids += [record.clip_id] * bool(record.digests)

    @cached_property
    def _stored_video_ids(self) -> set[str]:
        return {get_video_id(record.clip_id) for record in self._catalog.list_readable()}

    def _get_readable_record(self, clip: Clip) -> ClipRecord | None:
        if (row_index := self._rows_by_clip_id.get(clip.clip_id)) is None:
            return None
        record = self._catalog.clips[row_index]
        return record if record.digests else None

    def _is_current(self, clip: Clip, state: SourceState) -> bool:
        """Return whether the stored clip is complete and its source files are unchanged."""
        record = self._get_readable_record(clip)
        return (
            record is not None
            and state == SourceState(record.source_stamp, record.source_directory_hash)
            and record.revision >= EXTRACTOR_REVISION
            and record.source_fps == self._catalog.source_fps
            and not record.error
            and not self._list_missing_features(self._rows_by_clip_id[clip.clip_id])
        )

    def _list_missing_features(self, row_index: int) -> tuple[str, ...]:
        digests = self._catalog.clips[row_index].digests
        return tuple(
            name
            for name in self._computable_features
            if name not in digests or (row_index, name) in self.corrupt_features
        )

    def _assign_row(self, clip: Clip, source_hash: str) -> int:
        """Return the clip's row index. A moved or renamed clip reuses its old row."""
        if clip.clip_id not in self._rows_by_clip_id:
            if source_hash and (row_indices := self._unlisted_rows_by_hash.get(source_hash)):
                self._rows_by_clip_id[clip.clip_id] = row_indices.pop(0)
            else:
                self._rows_by_clip_id[clip.clip_id] = len(self._catalog.clips)
                self._catalog.clips.append(ClipRecord(clip.clip_id))
        return self._rows_by_clip_id[clip.clip_id]

    def _plan_task(self, row_index: int, clip: Clip, probe: ClipProbe) -> ClipTask | None:
        """Return the task that completes or replaces the clip's features, if one is needed."""
        record = self._catalog.clips[row_index]
        record.error = ""
        if record.digests and self._is_outdated(record, clip, probe):
            features = self._computable_features
            return ClipTask(
                clip, probe.timeline, row_index, features, is_replacement=True, is_outdated=True
            )
        record.update_fields(**self._describe_source(clip))
        features = self._list_missing_features(row_index)
        if not features:
            return None
        is_trimmed = self._catalog.recipe.frames == "all" and record.length < record.source_frames
        return ClipTask(
            clip,
            probe.timeline,
            row_index,
            features,
            is_replacement=not record.digests.keys().isdisjoint(features),
            frame_limit=record.length if is_trimmed and record.digests else None,
        )

    def _is_outdated(self, record: ClipRecord, clip: Clip, probe: ClipProbe) -> bool:
        """Return whether extracting the clip now would give different features."""
        has_new_rate = record.source_fps != self._catalog.source_fps and not math.isclose(
            record.frame_rate, probe.timeline.frame_rate, rel_tol=1e-4
        )
        return (
            has_new_rate
            or record.source_hash != probe.source_hash
            or record.revision < probe.timeline.min_revision
            or (clip.audio is not None and record.revision < _AUDIO_FILE_REVISION)
        )

    def _describe_source(self, clip: Clip) -> dict[str, Any]:
        """Return the record fields that identify the probed files."""
        state, probe = self._source_states[clip], self._probes[clip]
        assert isinstance(state, SourceState)
        assert isinstance(probe, ClipProbe)
        return {
            "source_hash": probe.source_hash,
            "source_stamp": state.stamp,
            "source_directory_hash": state.directory_hash,
            "revision": EXTRACTOR_REVISION,
            "source_fps": self._catalog.source_fps,
        }

    def _record_error(self, row_index: int, clip: Clip, error: ClipError) -> None:
        record = self._catalog.clips[row_index]
        if isinstance(error, MissingFileError) and not self._list_missing_features(row_index):
            record.error = ""  # all features are stored, so the file is not needed
            record.feature_errors = self._list_feature_errors(record, record.digests)
            self.changes.kept_ids.append(clip.clip_id)
        elif clip.annotation_location and error is not self._source_states[clip]:
            record.error = f"{clip.annotation_location}: {error}"
        else:
            record.error = str(error)
