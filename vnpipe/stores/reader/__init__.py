"""Read a store's clips: the `Store` class."""

import os
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, override

import numpy as np
import xxhash
from numpy.typing import NDArray

from vnpipe.console import Console, escape_line, format_names
from vnpipe.errors import DamagedStoreError, InputError
from vnpipe.stores.catalog.card import render_card
from vnpipe.stores.catalog.catalog import FORMAT_VERSION
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.standard import build_standard_specs
from vnpipe.stores.catalog.features.timing import FrameBounds
from vnpipe.stores.catalog.records import NOT_COMPUTED
from vnpipe.stores.formats.base import read_steps, require_matching_digest
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.integrity.corruption import FeatureKey, find_marked_corruption
from vnpipe.stores.integrity.edits import TableCheck, check_tables, describe_edits
from vnpipe.stores.locations import Location, get_store_name
from vnpipe.stores.reader.base import FeatureReader
from vnpipe.stores.reader.derived import RGB_SOURCES, compute_step_times, is_derived, rebuild_frames
from vnpipe.stores.reader.remote_cache import read_cached_steps
from vnpipe.stores.reader.summary import build_clip_table, summarize_catalog
from vnpipe.stores.transfer.staging_directory import open_format

if TYPE_CHECKING:
    from vnpipe.stores.transfer.added_features.job import AddedFeature


class Store(FeatureReader):
    """An open feature store, with the clips that had at least one feature when it was opened.

    A clip is readable in every feature that it has. If some clips lack a feature,
    `complete_features` and `select_clips` give what can be read.

    A store can be shared between threads, used after a fork, and pickled. `len(store)` is its
    clip count.

    Attributes:
        clip_ids: Each clip's id: its path relative to the source.
        labels: Each clip's label, as int8 (N,): 1 violent, 0 non-violent, -1 unknown.
        features: The names of the store's features.
        specs: Each feature's `FeatureSpec`, by name.
        recipe: The extraction settings: `frames`, `size`, `fit`, `fps` and `flow`.
        path: The store's absolute path, or its URL.
    """

    def __init__(self, location: Location) -> None:
        self._parent: Store | None = None  # of a view
        self._format = store = open_format(location)
        self._catalog = self._latest_catalog = catalog = store.read_catalog()
        tables = check_tables(store, catalog) if catalog.tables else TableCheck([], [])
        # If the catalog has changed too, a writer has started, and the tables are not corrupt.
        if (tables.edits or tables.corrupt_keys) and store.read_catalog() == catalog:
            raise DamagedStoreError(
                describe_edits(str(store), tables.edits)
                if tables.edits
                else f"{store}: missing or changed: {format_names(tables.corrupt_keys)}. "
                f"Run `vnpipe verify {store}`."
            )
        self.path = location if isinstance(location, str) else location.absolute()
        self.name = get_store_name(self.path)
        self.recipe, self.specs, self.origin = catalog.recipe, catalog.specs, catalog.origin
        self._set_rows([row for row, clip in enumerate(catalog.clips) if clip.digests])

    def _set_rows(self, rows: list[int]) -> None:
        self._rows = rows
        self.clips = [self._catalog.clips[row].apply_annotations() for row in rows]
        self.clip_ids = [clip.clip_id for clip in self.clips]
        self._indices_by_id = {clip_id: index for index, clip_id in enumerate(self.clip_ids)}
        self.labels = np.array([clip.label for clip in self.clips], np.int8)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self)} clips of {', '.join(self.features)}>"

    def __fspath__(self) -> str:
        """Let a `Store` be passed wherever its path is accepted."""
        return str(self.path)

    @property
    def digest(self) -> str:
        """The content digest: equal for the same clips, labels and values in any format."""
        return replace(self._catalog, clips=self.clips).compute_digest()

    @property
    def card(self) -> str:
        """The data card, as Markdown."""
        return render_card(self._catalog, self._catalog.compute_digest())

    @cached_property
    def complete_features(self) -> tuple[str, ...]:
        """The features that every clip has."""
        return replace(self._catalog, clips=self.clips).list_complete_features()

    @cached_property
    def _corrupt_features(self) -> set[FeatureKey]:
        return find_marked_corruption(self._format, self._catalog)

    def select_clips(self, features: Iterable[str]) -> Self:
        """Select the clips that can be read in all the given features.

        Args:
            features: The names of the required features.

        Returns:
            A view of the store without the clips that lack one of `features`, or in which `verify`
            marked one of them as damaged.

        Raises:
            InputError: The store does not have one of `features`.
        """
        names = set(features)
        for name in sorted(names):
            self._require_feature(name)
        corrupt_features = self._corrupt_features
        rows = [
            row
            for row, clip in zip(self._rows, self.clips, strict=True)
            if all(
                source in clip.digests and (row, source) not in corrupt_features
                for name in names
                for source in (RGB_SOURCES if is_derived(name, clip.digests) else [name])
            )
        ]
        if len(rows) == len(self):
            return self
        view = copy(self)
        vars(view).pop("complete_features", None)
        view._parent = self
        view._set_rows(rows)
        return view

    def add_feature(
        self,
        name: str,
        function: Callable[[int], object],
        *,
        timing: str | None = None,
        overwrite: bool = False,
        quiet: bool = False,
    ) -> AddedFeature:
        """Compute a feature in Python, and save it in the store. It needs no videos.

        The store changes in one step, after the last clip, and this object then reads the feature.
        If the call is interrupted, the same call resumes.

        Args:
            name: The feature's name: lowercase letters, digits and underscores.
            function: Takes a clip's index in `clip_ids`, and returns an array, a tensor, a list or
                a number. The first axis is the steps, and its length may differ between clips. A
                number is saved as one step. The function may read the store.
            timing: The name of a feature that has the same steps, or "rgb" for one step for each
                frame. By default it is inferred from the step counts. If they are ambiguous, the
                steps divide each clip evenly.
            overwrite: Whether to replace a feature that `add_feature` saved under `name`. Without
                it, `function` must reproduce the saved values, and completes the clips whose values
                are missing or corrupt.
            quiet: Whether to suppress messages and progress. Failed clips are then reported as a
                Python warning.

        Returns:
            The feature's spec, and the clips for which `function` raised, or returned NaN, infinity
            or another shape than for most clips. Those clips lack the feature.

        Raises:
            InputError: `name` is invalid or taken, the store is read-only, or `function` failed for
                every clip that was tried. The function's first exception is the `__cause__`.
            VnpipeError: The store is locked or can't be written.
        """
        from vnpipe.stores.transfer.added_features.job import FeatureAddition

        addition = FeatureAddition(self, self._rows, name, function, Console(quiet))
        result = addition.run(timing, overwrite=overwrite)
        self._adopt_catalog(Store(self.path))
        return result

    def _adopt_catalog(self, current: Store) -> None:
        """Read the store as `current` does, with the same clips. A view updates its parent too."""
        rows, parent = self._rows, self._parent
        self.__dict__ = vars(current) | {"_parent": parent}
        self._set_rows(rows)
        if parent is not None:
            parent._adopt_catalog(current)

    @override
    def count_steps(self, feature: str, index: int | str) -> int:
        """Count a clip's steps without reading them.

        Args:
            feature: The name of a feature.
            index: The clip's id, or its index in `clip_ids`.

        Returns:
            The length of the array that `read` returns.
        """
        return self._get_layout(feature, self._get_index(index)).step_count

    @override
    def list_frame_bounds(self, feature: str, index: int | str) -> FrameBounds:
        """Return the range of the clip's frames that each step covers, without the padding."""
        clip = self.clips[index := self._get_index(index)]
        return self._catalog.list_frame_bounds(self._get_layout(feature, index), clip)

    def read_timestamps(self, feature: str, index: int | str) -> NDArray[np.float64]:
        """Read the time at which each of a clip's steps starts.

        Args:
            feature: The name of a feature.
            index: The clip's id, or its index in `clip_ids`.

        Returns:
            One value for each step that `read` returns, in seconds after the video's first frame.
            A step that is padding has NaN.

        Raises:
            InputError: The clip does not have `feature`. Or its frames are irregular, and the store
                has neither `--frames all` nor the feature `timestamps`.
        """
        index = self._get_index(index)
        times = compute_step_times(self, index, self.list_frame_bounds(feature, index))
        return np.pad(
            times, (0, self.count_steps(feature, index) - len(times)), constant_values=np.nan
        )

    @override
    def read_stored(
        self, feature: str, index: int | str, steps: slice = slice(None)
    ) -> NDArray[Any]:
        clip = self.clips[index := self._get_index(index)]
        layout = self._get_layout(feature, index)
        if not isinstance(steps, slice):
            raise InputError(f"steps takes a slice, such as slice(0, 2); not {steps!r}.")
        step_indices = range(layout.step_count)[steps]
        if not step_indices:
            return np.empty((0, *layout.spec.step_shape), layout.dtype)
        start, last = sorted([step_indices[0], step_indices[-1]])
        if feature not in clip.digests:
            return rebuild_frames(self, index, start, last + 1)[:: step_indices.step]
        try:
            values = self._read_steps(layout, index, start, last + 1)
        except DamagedStoreError as error:
            problem = f"is damaged: {error}. Run `vnpipe verify`, then `vnpipe extract`"
            if self._is_replaced(feature, index):
                problem = "was replaced after the store was opened. Open the store again"
            raise DamagedStoreError(
                f"{self.path}: clip {escape_line(clip.clip_id)} {problem}."
            ) from None
        return values[:: step_indices.step]

    def _get_index(self, index: int | str) -> int:
        if isinstance(index, str):
            if index not in self._indices_by_id:
                raise InputError(
                    f"{self.path} has no clip {escape_line(index)}. Its ids are like "
                    f"{format_names(self.clip_ids[:2])}."
                )
            return self._indices_by_id[index]
        if not hasattr(index, "__index__") or np.ndim(index):
            raise InputError(f"index takes one clip's id or integer index, not {index!r}.")
        return index

    def _get_layout(self, feature: str, index: int) -> FeatureLayout:
        self._require_feature(feature)
        clip = self.clips[index]
        if feature in clip.digests:
            return self._catalog.get_layout(feature, clip)
        if is_derived(feature, clip.digests):
            spec = build_standard_specs(self.recipe)[feature]
            return FeatureLayout.from_recipe(spec, self.recipe, clip.length)
        error = clip.feature_errors.get(feature, NOT_COMPUTED)
        reason = "" if error == NOT_COMPUTED else f" ({escape_line(error)})"
        raise InputError(
            f"{self.path}: clip {escape_line(clip.clip_id)} has no {feature}{reason}. Run `vnpipe "
            f"extract` again, or read `store.select_clips([{feature!r}])`."
        )

    def _require_feature(self, feature: str) -> None:
        if feature not in self.specs and not is_derived(feature, self.specs):
            raise InputError(
                f"{self.path} has no {feature}, only {', '.join(self.features)}. "
                "`vnpipe extract --features` adds a feature."
            )

    def _read_steps(self, layout: FeatureLayout, index: int, start: int, stop: int) -> NDArray[Any]:
        store, row = self._format, self._rows[index]
        digest = self.clips[index].digests[layout.name]
        is_partial = stop - start < layout.step_count
        cache_path = os.environ.get("VNPIPE_STORE_CACHE")
        if cache_path and isinstance(self.path, str) and isinstance(store, ZarrFormat):
            values = read_cached_steps(Path(cache_path), store, layout, row, digest, start, stop)
        else:
            values = read_steps(store, layout, row, start, stop)
            # A range of steps has no digest, so only the catalog shows that it was replaced.
            if is_partial and self._is_replaced(layout.name, index):
                raise DamagedStoreError(f"{layout.name} was replaced")
        if not is_partial:
            require_matching_digest(layout.name, digest, xxhash.xxh3_128_hexdigest(values.data))
        return values

    def _is_replaced(self, feature: str, index: int) -> bool:
        """Return whether the clip's digest of `feature` has changed since the store was opened."""
        if self._format.read_catalog_checksum() != self._latest_catalog.checksum:
            self._latest_catalog = self._format.read_catalog(allow_backup=True)
        row, clips = self._rows[index], self._latest_catalog.clips
        expected = self.clips[index].digests[feature]
        return row >= len(clips) or clips[row].digests.get(feature) != expected

    def info(self) -> dict[str, Any]:
        """Summarize the whole store, as `vnpipe info --json` does.

        Returns:
            The root attributes, such as `recipe` and `digest`; the clip counts `clips`, `done`,
            `partial`, `pending`, `failed`, `damaged` and `concealed_clips`; the counts by class in
            `labels` and by state in `audio`; each feature's shape, dtype and size in `arrays`; and
            the `clip_id` and `reason` of each clip in `failures` and `omitted`.
        """
        return summarize_catalog(self._catalog, self._corrupt_features)

    def to_pandas(self) -> Any:
        """Build the clip table.

        Returns:
            A `pandas.DataFrame` with a row for each of `clip_ids`, in that order, and a column for
            each per-clip array, such as `clip_id`, `label`, `category`, `split` and `length`.
        """
        catalog = replace(self._catalog, clips=self.clips, format_version=FORMAT_VERSION)
        return build_clip_table(catalog)
