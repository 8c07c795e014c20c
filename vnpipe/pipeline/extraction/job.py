"""Updates a store: probes the stale clips, chooses the recipe, extracts, and records results."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping
from copy import copy, replace
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from vnpipe.console import Console, format_count, format_names
from vnpipe.errors import ClipError, InputError, NoReadableClipError
from vnpipe.execution.executors import start_executor
from vnpipe.execution.process.library_versions import get_library_versions
from vnpipe.execution.ray_backend.nodes import NodeCheck, check_nodes
from vnpipe.execution.scheduling import TaskExecutor
from vnpipe.pipeline.datasets.clips import Clip, Dataset
from vnpipe.pipeline.extraction.estimates import check_store_size, report_trimming
from vnpipe.pipeline.extraction.features import FeatureSelection
from vnpipe.pipeline.extraction.options import ExtractOptions
from vnpipe.pipeline.extraction.reconciliation import Reconciler
from vnpipe.pipeline.extraction.runner import ClipRunner
from vnpipe.pipeline.extraction.source_files import read_source_states
from vnpipe.pipeline.extraction.tasks import (
    ClipProbe,
    ClipResult,
    ClipTask,
    ProbeResults,
    WorkerConfig,
    extract_clip,
    probe_file,
)
from vnpipe.pipeline.extractors.base import FeatureExtractor
from vnpipe.pipeline.limits import MAX_MEAN_FRAMES
from vnpipe.stores.backends.base import JOB_PREFIX, StorageBackend
from vnpipe.stores.backends.sentinel import StorageSentinel, write_sentinel
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.formats.journal import Replacement
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.integrity.corruption import (
    FeatureKey,
    find_corruption_by_stat,
    write_corruption_marks,
)
from vnpipe.stores.integrity.edits import require_no_edits
from vnpipe.stores.locations import Location, is_single_file
from vnpipe.stores.transfer.staged_update import update_store
from vnpipe.stores.writer import delete_unrecorded_shards, open_catalog_writer, write_catalog

_NODE_CHECK_CLIP_COUNT = 32  # at most this many clips' files are checked on each cluster node
_SINGLE_FILE_SPACE_FACTOR = 2.5  # a single-file store and its staging directory coexist on disk


@dataclass(frozen=True)
class Extraction:
    """The result of `vnpipe.extract`.

    Attributes:
        store: The path or URL of the store.
        recipe: The store's `frames`, `size`, `fit`, `fps` and `flow`.
        clips: The number of readable clips in the store.
        extracted: The number of clips that this call extracted.
        frames: The number of frames that this call extracted, without padding.
        relabelled: The number of previously stored clips whose label this call changed.
        pruned: The number of clips that `prune` removed.
        failures: The error message of each clip of the source that failed, as a whole or in one
            feature, by clip id.
        all_failed: Whether every clip of the source is in `failures`.
        notices: For each warning, such as a missing frame rate, the ids of the affected clips.
        size_bytes: The size of the store.
        seconds: The elapsed time, without dataset discovery and windowing.
    """

    store: Location
    recipe: Recipe
    clips: int
    extracted: int
    frames: int
    relabelled: int
    pruned: int
    failures: dict[str, str]
    all_failed: bool
    notices: dict[str, list[str]]
    size_bytes: int
    seconds: float


class ExtractionJob:
    """One update of a store from a dataset. No record is written until all checks have passed."""

    def __init__(
        self,
        dataset: Dataset,
        store_location: Location,
        features: FeatureSelection,
        options: ExtractOptions,
        console: Console,
    ) -> None:
        self._start_time = time.perf_counter()
        self._dataset = dataset
        self._store_location = store_location
        self._features = features
        self._options = options
        self._console = console
        self._source_states = read_source_states(dataset.clips)
        self._extracted_clip_count = self._extracted_frame_count = 0
        self._failures: dict[str, str] = {}  # of new features that were removed again
        self._clip_ids_by_notice = defaultdict[str, list[str]](list)

    def run(self) -> Extraction:
        """Update the store, and return a summary."""
        location = self._store_location
        update_store(location, self._update_store, self._console, self._is_up_to_date)
        size_bytes = (
            location.stat().st_size
            if is_single_file(location)
            else self._catalog.compute_size_bytes()
        )
        clip_ids = {clip.clip_id for clip in self._dataset.clips}
        all_failures = self._failures | self._catalog.list_failures(
            self._features.computable_features
        )
        failures = {key: error for key, error in all_failures.items() if key in clip_ids}
        return Extraction(
            store=location,
            recipe=self._catalog.recipe,
            clips=len(self._catalog.list_readable()),
            extracted=self._extracted_clip_count,
            frames=self._extracted_frame_count,
            relabelled=self._reconciler.changes.counts_by_field["label"],
            pruned=len(self._reconciler.changes.pruned_ids),
            failures=failures,
            all_failed=failures.keys() == clip_ids,
            notices=dict(self._clip_ids_by_notice),
            size_bytes=size_bytes,
            seconds=time.perf_counter() - self._start_time,
        )

    def _is_up_to_date(self, stored_catalog: Catalog) -> bool:
        """Return whether the job would change nothing, so a single-file store needs no rewrite."""
        self._initialize_catalog(stored_catalog, set())
        if self._reconciler.list_stale_clips():
            return False
        self._plan_tasks({})
        is_unchanged = self._catalog == stored_catalog
        if is_unchanged:
            self._print_changes()
        return is_unchanged

    def _update_store(self, backend: StorageBackend, stored_catalog: Catalog | None) -> None:
        """Update a locked Zarr store. `stored_catalog` is None for a new store."""
        corrupt_tables, corrupt_features = list[str](), set[FeatureKey]()
        if stored_catalog:
            corrupt_tables = require_no_edits(ZarrFormat(backend), stored_catalog)
            corrupt_features = find_corruption_by_stat(backend, stored_catalog)
        self._initialize_catalog(stored_catalog, corrupt_features)
        if corrupt_features:
            self._console.print_message(
                f"Found {format_count(len(corrupt_features), 'damaged feature')} to repair."
            )
        if stale_clips := self._reconciler.list_stale_clips():
            self._extract_clips(backend, stale_clips)
        else:
            self._plan_tasks({})
            self._print_changes()
            if corrupt_tables or self._catalog.tables is None or self._catalog != stored_catalog:
                write_catalog(backend, self._catalog)
        write_corruption_marks(backend, self._reconciler.corrupt_features)
        has_gaps = any(clip.feature_errors for clip in self._catalog.clips)
        if self._options.prune or (
            stale_clips and (has_gaps or self._catalog.recipe.frames == "all")
        ):
            delete_unrecorded_shards(backend, self._catalog)

    def _print_changes(self) -> None:
        self._reconciler.changes.print_summary(self._console)
        for name, clip_ids in self._reconciler.dropped_ids.items():
            self._console.print_message(
                f"Dropping {name} of {format_names(clip_ids)}, whose frames have changed."
            )
        for name in self._catalog.specs.keys() - self._features.computable_features:
            count = sum(name not in clip.digests for clip in self._catalog.list_readable())
            count += sum(name == feature for _, feature in self._reconciler.corrupt_features)
            if count:
                self._console.print_message(
                    f"{name} is missing or damaged for {format_count(count, 'clip')}. To compute "
                    "it, name its extractor with --features, or call `add_feature` again."
                )

    def _initialize_catalog(
        self, stored_catalog: Catalog | None, corrupt_features: set[FeatureKey]
    ) -> None:
        """Create the working catalog: a copy of `stored_catalog`, plus the requested features."""
        options, self._stored_catalog = self._options, stored_catalog
        if stored_catalog is None:
            self._catalog = Catalog(options.to_recipe(), {}, self._dataset.origin)
        else:
            self._require_same_recipe(stored_catalog.recipe)
            self._catalog = replace(stored_catalog, clips=list(map(copy, stored_catalog.clips)))
        self._catalog.source_fps = float(options.source_fps or self._catalog.source_fps)
        self._features.add_features(self._catalog)
        self._reconciler = Reconciler(
            self._catalog,
            self._dataset,
            self._source_states,
            corrupt_features,
            self._features.computable_features,
            prune=options.prune,
            overwrite=options.overwrite,
        )

    def _require_same_recipe(self, stored_recipe: Recipe) -> None:
        for name, value in self._options.recipe_values.items():
            if value != (stored_value := getattr(stored_recipe, name)):
                setting = (
                    f"without --{name}" if stored_value is None else f"with --{name} {stored_value}"
                )
                raise InputError(
                    f"{self._store_location} was created {setting}, so it can't take "
                    f"--{name} {value}. Choose another --out."
                )

    def _extract_clips(self, backend: StorageBackend, clips: list[Clip]) -> None:
        extractors = self._features.get_extractors(self._features.computable_features)
        with (
            write_sentinel(backend, f"{JOB_PREFIX}sentinel") as sentinel,
            start_executor(
                self._options.to_executor_options(extractors.values()),
                len(clips),
                self._console,
            ) as executor,
        ):
            self._console.print_message(f"Using {executor.description}.")
            if executor.is_cluster:
                self._check_nodes(sentinel, clips)
            tasks = self._plan_tasks(self._probe_clips(executor, clips))
            if tasks:
                self._check_tasks(backend, tasks)
                self._record_library_versions()
            try:
                self._run_tasks(executor, sentinel, tasks, extractors)
            finally:  # an interrupted job commits its changes too
                self._print_changes()

    def _check_nodes(self, sentinel: StorageSentinel, clips: list[Clip]) -> None:
        """Verify that every cluster node can access the store and a sample of the source files."""
        file_checks: dict[str, NodeCheck] = {
            f"does not see {path}": partial(os.path.getsize, path)
            for clip in clips[:: len(clips) // _NODE_CHECK_CLIP_COUNT + 1]
            for path in clip.files
        }
        check_nodes(
            {f"does not share the store {self._store_location}": sentinel.is_visible, **file_checks}
        )

    def _probe_clips(self, executor: TaskExecutor, clips: list[Clip]) -> ProbeResults:
        """Probe `clips`, with one task for each video file."""
        clips_by_path = defaultdict(list)
        for clip in clips:
            clips_by_path[clip.path].append(clip)
        results = executor.run_tasks(
            partial(probe_file, self._catalog.recipe.fps, source_fps=self._source_fps),
            list(clips_by_path.values()),
            batch_size=32,
            timeout_seconds=self._options.get_timeout_seconds(),
        )
        results = self._console.track_progress(results, len(clips_by_path), "Probing", "files")
        probes: dict[Clip, ClipProbe | ClipError] = {}
        for file_clips, result in results:
            file_probes = [result] * len(file_clips) if isinstance(result, ClipError) else result
            probes.update(zip(file_clips, file_probes, strict=True))
        return probes

    @property
    def _source_fps(self) -> float | None:
        return self._catalog.source_fps or None

    def _plan_tasks(self, probes: ProbeResults) -> list[ClipTask]:
        """Update the working catalog, and return the remaining tasks in execution order."""
        catalog, stored_catalog = self._catalog, self._stored_catalog
        self._reconciler.require_same_videos(str(self._store_location), probes)
        if stored_catalog is None:
            catalog.recipe = self._choose_recipe(probes)
        tasks = self._reconciler.plan_tasks(probes)
        if stored_catalog and not tasks and catalog.features != stored_catalog.features:
            raise NoReadableClipError(
                "A new feature needs the videos, and none can be read. "
                f"{_format_errors(catalog.list_failures())}."
            )
        # Order by video, then by time: a worker keeps its last video open and decodes forward.
        first_row_by_path = {task.clip.path: task.row_index for task in reversed(tasks)}
        return sorted(
            tasks, key=lambda task: (first_row_by_path[task.clip.path], task.timeline.times[0])
        )

    def _choose_recipe(self, probes: ProbeResults) -> Recipe:
        """Return a new store's recipe, in which `frames` defaults to the mean frame count."""
        frame_counts = [
            len(probe.timeline) for probe in probes.values() if isinstance(probe, ClipProbe)
        ]
        if not frame_counts:
            errors = {
                clip.clip_id: probes.get(clip, state) for clip, state in self._source_states.items()
            }
            raise NoReadableClipError(f"No clip can be read. {_format_errors(errors)}.")
        if self._options.frames is not None:
            return self._catalog.recipe
        if (mean_frame_count := fmean(frame_counts)) > MAX_MEAN_FRAMES:
            raise InputError(
                f"These videos average {mean_frame_count:,.0f} frames, over the limit of "
                f"{MAX_MEAN_FRAMES:,}. Pass --frames all, or a number of --frames with --fit, or "
                "cut them by time ranges in a CSV manifest."
            )
        return replace(self._catalog.recipe, frames=max(2, round(mean_frame_count)))

    def _check_tasks(self, backend: StorageBackend, tasks: list[ClipTask]) -> None:
        """Print the planned work. Raise if the flow method or the disk space is unavailable."""
        recipe = self._catalog.recipe
        if recipe.flow == "tvl1" and any("flow" in task.features for task in tasks):
            from vnpipe.pipeline.extractors.flow import require_tvl1

            require_tvl1()
        self._console.print_message(f"{format_count(len(tasks), 'clip')} to extract: {recipe}.")
        report_trimming(tasks, recipe, self._console)
        space_factor = _SINGLE_FILE_SPACE_FACTOR if is_single_file(self._store_location) else 1
        check_store_size(
            backend,
            tasks,
            self._catalog,
            self._console,
            space_factor=space_factor if self._options.space_check else 0,
        )

    def _record_library_versions(self) -> None:
        """Append each library's current version to the versions that the catalog lists."""
        catalog = self._catalog
        for library, version in get_library_versions().items():
            versions = dict.fromkeys([*catalog.versions.get(library, "").split(), version])
            # A new dict, because the old one is shared with the stored catalog.
            catalog.versions = catalog.versions | {library: " ".join(versions)}

    def _run_tasks(
        self,
        executor: TaskExecutor,
        sentinel: StorageSentinel,
        tasks: list[ClipTask],
        extractors: Mapping[str, FeatureExtractor],
    ) -> None:
        """Run `tasks`, and commit their results to the catalog periodically."""
        catalog, requested = self._catalog, {name for task in tasks for name in task.features}
        features = tuple(name for name in catalog.features if name in requested)
        extractors = {name: extractors[name] for name in features if name in extractors}
        config = WorkerConfig.from_extractors(
            catalog.recipe, features, self._options.device, extractors
        )
        frame_counts = [len(task.timeline) for task in tasks if catalog.recipe.frames == "all"]
        runner = ClipRunner(
            executor,
            config,
            partial(extract_clip, sentinel, config, source_fps=self._source_fps),
            self._options.get_timeout_seconds(max(frame_counts, default=0)),
        )
        runner.load_models(len(tasks))  # first, so that one that fails does not change the store
        with open_catalog_writer(sentinel.backend, catalog) as writer:
            for task, result in self._console.track_progress(
                runner.run_tasks(tasks), len(tasks), "Extracting", "clips"
            ):
                if isinstance(result, ClipResult):
                    if task.is_replacement:
                        for name, written in result.written_features.items():
                            writer.replace_on_commit(
                                Replacement(sentinel.job_id, task.row_index, name, written.digest)
                            )
                    self._update_statistics(task.clip, result)
                self._reconciler.record_result(task, result)
                writer.commit_if_due()
            # A plug-in that never worked would otherwise leave every clip unfinished for good.
            stored_features = {name for clip in catalog.clips for name in clip.digests}
            if stored_features and (unused_features := extractors.keys() - stored_features):
                self._failures = catalog.list_failures()
                writer.remove_features(unused_features)

    def _update_statistics(self, clip: Clip, result: ClipResult) -> None:
        if not (result.written_features and result.metadata):
            return
        self._extracted_clip_count += 1
        self._extracted_frame_count += result.metadata["length"]
        for notice in result.notices:
            self._clip_ids_by_notice[notice].append(clip.clip_id)


def _format_errors(errors: Mapping[str, object]) -> str:
    return format_names([f"{clip_id}: {error}" for clip_id, error in errors.items()])
