"""Calls the user's function for each clip, then saves all results in one atomic update."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vnpipe.console import Console, escape_line, format_count, format_names
from vnpipe.errors import FeatureError, InputError, VnpipeError
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.columns import add_specs
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.specs import FeatureSpec, Provenance
from vnpipe.stores.catalog.features.timing import Segments, sample_even_indices
from vnpipe.stores.catalog.records import NOT_COMPUTED, ClipRecord, WrittenFeature
from vnpipe.stores.formats.base import read_steps
from vnpipe.stores.integrity.corruption import describe_corruption
from vnpipe.stores.locations import create_format, create_writable_backend, is_single_file
from vnpipe.stores.reader.base import track_read_features
from vnpipe.stores.transfer.added_features import inference
from vnpipe.stores.transfer.added_features.results import ResultLog, hash_function, open_result_log
from vnpipe.stores.transfer.feature_sources import (
    ComputedFeature,
    FeatureSource,
    compute_feature_digest,
)
from vnpipe.stores.transfer.rewriting import rewrite_store
from vnpipe.stores.transfer.selection import StoreSelection
from vnpipe.stores.transfer.user_data import UserData
from vnpipe.stores.writer import require_free_names

if TYPE_CHECKING:
    from vnpipe.stores.reader import Store

_PROBE_CLIP_COUNT = 10  # if the first clips fail, this many others are tried before the job stops
_RECHECK_CLIP_COUNT = 2  # of earlier results, since a function's hash omits its mutable state
_TOLERANCE_EPSILONS = 100  # relative to the largest value: threads and GPUs reorder sums


@dataclass(frozen=True)
class AddedFeature:
    """The result of `Store.add_feature`.

    Attributes:
        spec: The feature's `FeatureSpec`.
        added: The number of clips whose values this call saved.
        failures: The error message of each clip that failed, by clip id.
    """

    spec: FeatureSpec
    added: int
    failures: dict[str, str]


class FeatureAddition:
    """One call of `Store.add_feature`. `rows` has the store's row for each clip of `store`."""

    def __init__(
        self,
        store: Store,
        rows: list[int],
        name: str,
        function: Callable[[int], object],
        console: Console,
    ) -> None:
        if not isinstance(name, str) or not callable(function):
            raise InputError("add_feature takes a name, and a function of a clip's index.")
        if not is_single_file(store.path):
            create_writable_backend(store.path)  # raises if it is read-only
        self._store, self._rows, self._console = store, rows, console
        self._name, self._function, self._function_hash = name, function, hash_function(function)
        self._format = create_format(store.path)
        self._catalog = self._format.read_catalog()
        self._clips = self._get_clips(self._catalog)
        self._errors: dict[int, tuple[str, str]] = {}  # the message to report, and the one to store
        self._first_error: Exception | None = None

    def run(self, timing: str | None, *, overwrite: bool) -> AddedFeature:
        self._require_free_name()
        existing = None if overwrite else self._catalog.specs.get(self._name)
        timing_source = self._find_timing_source(timing, existing)
        intact_indices = self._list_intact_clips() if existing else []
        indices = sorted(set(range(len(self._clips))).difference(intact_indices))
        if existing:
            self._require_same_function(existing, intact_indices)
        job_key = f"{self._function_hash} {self._store.digest}"
        with open_result_log(self._store.path, self._name, job_key) as log:
            self._recheck_results(log)
            self._compute_results(log, indices, is_new=not existing)
            spec, timing_source = self._choose_spec(log, indices, existing, timing_source)
            plan_content = partial(self._plan_content, log, indices, spec, timing_source, overwrite)
            rewrite_store(self._store.path, plan_content, self._console)
        failures = {
            self._clips[index].clip_id: self._errors[index][0] for index in sorted(self._errors)
        }
        if failures:
            descriptions = [f"{clip_id}: {error}" for clip_id, error in failures.items()]
            self._console.report_warning(
                f"{self._name} failed for {format_count(len(failures), 'clip')}: "
                f"{format_names(descriptions)}. `select_clips([{self._name!r}])` has the others."
            )
        return AddedFeature(spec, len(indices) - len(failures), failures)

    def _get_clips(self, catalog: Catalog) -> list[ClipRecord]:
        """Return the current records of the clips. Raise if one has other frames by now."""
        clips = [catalog.clips[row] for row in self._rows if row < len(catalog.clips)]
        if catalog.recipe != self._store.recipe or [
            (clip.source_hash, clip.length) for clip in clips
        ] != [(clip.source_hash, clip.length) for clip in self._store.clips]:
            raise VnpipeError(
                f"The clips of {self._store.path} changed after it was opened. Open it again."
            )
        return clips

    def _require_free_name(self) -> None:
        existing = self._catalog.specs.get(self._name)
        if existing and existing.provenance.extractor:
            raise InputError(
                f"{self._store.path} has {self._name} from `vnpipe extract`. Choose another name."
            )
        catalog = replace(self._catalog)
        add_specs(catalog, [FeatureSpec(self._name, "bool", (), Segments())])
        user_data = UserData(self._format, self._catalog)
        require_free_names(str(self._store.path), user_data.find_reserved_names(catalog))

    def _find_timing_source(
        self, timing: str | None, existing: FeatureSpec | None
    ) -> FeatureSpec | None:
        sources = inference.list_timing_sources(self._catalog)
        if timing is not None and timing not in sources:
            raise InputError(f"timing takes one of {', '.join(sources)}; not {timing!r}.")
        if timing and existing and sources[timing].timing != existing.timing:
            raise self._make_conflict_error("another timing")
        if timing or not existing or existing.has_own_step_counts:
            return sources[timing] if timing else None
        return next(source for source in sources.values() if source.timing == existing.timing)

    def _make_conflict_error(self, difference: str) -> InputError:
        return InputError(
            f"{self._store.path} already has {self._name}, with {difference}. Pass overwrite=True "
            "to replace it, or choose another name."
        )

    def _list_intact_clips(self) -> list[int]:
        """Return the indices of the clips whose stored values match their digest."""
        return [
            index
            for index, (row, clip) in enumerate(zip(self._rows, self._clips, strict=True))
            if self._name in clip.digests
            and not describe_corruption(self._format, self._catalog, row, self._name)
        ]

    def _require_same_function(self, spec: FeatureSpec, indices: list[int]) -> None:
        """Raise unless the function reproduces the stored values of the clips at `indices`."""
        is_same_code = spec.provenance.revision == self._function_hash
        if not (indices or is_same_code):
            raise self._make_conflict_error("values of another function in other clips")
        if is_same_code and len(indices) < len(self._clips):
            indices = _sample_evenly(indices, _RECHECK_CLIP_COUNT)
        for index in self._console.track_progress(indices, len(indices), "Comparing", "clips"):
            layout = self._catalog.get_layout(self._name, clip := self._clips[index])
            stored = read_steps(self._format, layout, self._rows[index], 0, layout.step_count)
            if not self._is_reproduced(index, stored, is_padded=not layout.is_variable):
                difference = f"other values for {escape_line(clip.clip_id)}"
                raise self._make_conflict_error(difference) from self._first_error

    def _recheck_results(self, log: ResultLog) -> None:
        """Discard the results of an interrupted call, unless the function reproduces them."""
        for index in _sample_evenly(list(log.results), _RECHECK_CLIP_COUNT):
            if not self._is_reproduced(index, log.read_values(index), is_padded=False):
                log.clear_results()
                self._errors.clear()
                return
        if log.results:
            self._console.print_message(f"Resuming after {format_count(len(log.results), 'clip')}.")

    def _is_reproduced(self, index: int, expected: NDArray[Any], *, is_padded: bool) -> bool:
        if (values := self._call_function(index)) is None:
            return False
        if is_padded and not expected[len(values) :].any():
            expected = expected[: len(values)]
        if values.shape != expected.shape or expected.dtype.kind != "f":
            return np.array_equal(values, expected)
        epsilon = min(np.finfo(expected.dtype).eps, np.finfo(np.float32).eps) * _TOLERANCE_EPSILONS
        tolerance = float(epsilon) * float(np.abs(expected).max())
        return np.allclose(values, expected, rtol=np.finfo(expected.dtype).eps, atol=tolerance)

    def _call_function(self, index: int) -> NDArray[Any] | None:
        """Return the clip's values, or None after recording its error."""
        try:
            return inference.convert_result(self._function(index))
        except FeatureError as error:
            self._record_error(index, str(error))
        except Exception as error:  # its message may have private paths, so it is not stored
            summary = f"the function raised {type(error).__name__}"
            self._errors[index] = f"{summary}: {error}", summary
            self._first_error = self._first_error or error
        return None

    def _record_error(self, index: int, message: str) -> None:
        self._errors[index] = message, message

    def _compute_results(self, log: ResultLog, indices: list[int], *, is_new: bool) -> None:
        def compute_clips(clip_indices: Iterable[int]) -> None:
            for index in clip_indices:
                if index not in log.results and index not in self._errors:
                    with track_read_features() as read_features:
                        values = self._call_function(index)
                    if values is not None:
                        log.append_result(index, values, read_features)

        if is_new:
            compute_clips(indices[:_PROBE_CLIP_COUNT])
            if not log.results:
                compute_clips(_sample_evenly(indices[_PROBE_CLIP_COUNT:], _PROBE_CLIP_COUNT))
            if not log.results:
                raise self._make_failure_error() from self._first_error
        title = f"Computing {self._name}"
        compute_clips(self._console.track_progress(indices, len(indices), title, "clips"))

    def _make_failure_error(self) -> InputError:
        descriptions = (
            f"{self._clips[index].clip_id}: {error}" for index, (error, _) in self._errors.items()
        )
        cause = escape_line(next(descriptions, "the store has no readable clip"))
        return InputError(
            f"{self._name} failed for every clip that was tried, so nothing was saved. {cause}"
        )

    def _choose_spec(
        self,
        log: ResultLog,
        indices: list[int],
        existing: FeatureSpec | None,
        timing_source: FeatureSpec | None,
    ) -> tuple[FeatureSpec, FeatureSpec | None]:
        """Return the spec and the feature whose timing it has. Fail the clips that do not fit."""
        results = {index: log.results[index] for index in indices if index in log.results}
        step_shape = (
            existing.step_shape if existing else inference.find_common_step_shape(results.values())
        )
        for index, result in results.items():
            counts = {result.shape[0]}
            if timing_source:
                counts = inference.list_step_counts(
                    self._catalog, timing_source, self._clips[index]
                )
            if result.shape[1:] != step_shape or result.shape[0] not in counts:
                expected = (max(counts, default=0), *step_shape)
                self._record_error(
                    index, f"the function returned the shape {result.shape}, not {expected}"
                )
            elif existing and (problem := existing.describe_invalid_values(log.read_values(index))):
                self._record_error(index, f"the function returned {problem}")
        if existing:
            return existing, timing_source
        results = {index: result for index, result in results.items() if index not in self._errors}
        if not results:
            log.clear_results()
            raise self._make_failure_error() from self._first_error
        source = timing_source or inference.infer_timing_source(self._catalog, self._clips, results)
        spec = FeatureSpec(
            self._name,
            np.result_type(*{result.dtype for result in results.values()}).name,
            step_shape,
            source.timing if source else Segments(),
            shows_people=any(
                map(inference.is_image_shaped, {item.shape for item in results.values()})
            ),
            provenance=Provenance(revision=self._function_hash),
        )
        return spec, source

    def _plan_content(
        self,
        log: ResultLog,
        indices: list[int],
        spec: FeatureSpec,
        timing_source: FeatureSpec | None,
        overwrite: bool,
        user_data: UserData,
    ) -> StoreSelection:
        """Return the store's content with the results. The store is locked."""
        name = self._name
        selection = StoreSelection.from_catalog(user_data.source, user_data.catalog)
        catalog, clips = selection.catalog, self._get_clips(selection.catalog)
        if not overwrite and catalog.specs.get(name) != self._catalog.specs.get(name):
            raise self._make_conflict_error("values that another process has just added")
        add_specs(catalog, [spec])
        for clip in catalog.list_readable():
            if overwrite:
                clip.invalidate_features(name)
            if name not in clip.digests:
                clip.feature_errors.setdefault(name, NOT_COMPUTED)
        overrides: dict[tuple[str, str], FeatureSource] = {}
        for index in indices:
            clip = clips[index]
            if index in self._errors:
                clip.invalidate_features(name)  # it may have corrupt values
                clip.feature_errors[name] = self._errors[index][1]
                continue
            result, is_variable = log.results[index], catalog.is_variable(name)
            layout = FeatureLayout(spec, result.shape[0], is_variable=True)
            if not is_variable:
                layout = FeatureLayout.from_recipe(spec, catalog.recipe)
            overrides[clip.clip_id, name] = source = ComputedFeature(
                partial(log.read_values, index)
            )
            is_unchanged = (result.dtype, result.shape) == (layout.dtype, layout.shape)
            digest = result.digest if is_unchanged else compute_feature_digest(source, layout)
            size_bytes = layout.step_count * spec.step_bytes
            step_count = layout.step_count if is_variable else None
            clip.record_features({name: WrittenFeature(digest, size_bytes, step_count)})
            if timing_source and timing_source.name in clip.padded_frames:
                clip.padded_frames[name] = clip.padded_frames[timing_source.name]
        return replace(selection, overrides=overrides)


def _sample_evenly(indices: list[int], count: int) -> list[int]:
    positions = sample_even_indices(min(count, len(indices)), len(indices))
    return [indices[position] for position in positions]
