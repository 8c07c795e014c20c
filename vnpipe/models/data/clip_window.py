"""A frame range of a stored clip, presented as an ordinary clip of a fixed length."""

from collections.abc import Iterable
from copy import replace
from functools import cached_property
from typing import Any, override

import numpy as np
import xxhash
from numpy.typing import NDArray

from vnpipe.pipeline.extractors.audio_images import AUDIO_RENDERERS
from vnpipe.stores.catalog.features.standard import AUDIO_IMAGE_SIZE
from vnpipe.stores.catalog.features.timing import Samples, Snippets, StepTiming, sample_even_indices
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.reader import Store
from vnpipe.stores.reader.base import FeatureReader
from vnpipe.stores.reader.derived import compute_step_times, is_derived

MIN_INTERVAL_SECONDS = 1e-3


class ClipWindow(FeatureReader):
    """A reader with one clip, at index 0: `frame_count` frames of a stored clip, from `start`.

    Each feature has the shape and the padding that `extract --frames <frame_count>` gives it. Only
    the steps that cover the window are read. Windows of the same frames are equal.

    - Steps of single frames or frame pairs are exact.
    - Longer snippets are the stored ones, from the snippet that starts nearest to `start`.
    - `keyframes` are exact if the clip has `rgb`, stored or derived.
    - Audio images are resampled along their time axis.
    - Any other step is the stored step that is nearest in time.
    """

    def __init__(self, store: Store, index: int, start: int, frame_count: int) -> None:
        self.store, self.index, self.start, self.frame_count = store, index, start, frame_count
        self.path, self.specs, self.origin = store.path, store.specs, store.origin
        self._source = store.clips[index]
        self.length = min(frame_count, self._source.length - start)  # without padding

    def __hash__(self) -> int:
        return hash((self.store, self.index, self.start, self.frame_count))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClipWindow) and (
            (self.store, self.index, self.start, self.frame_count)
            == (other.store, other.index, other.start, other.frame_count)
        )

    @cached_property
    def recipe(self) -> Recipe:  # type: ignore[override]
        return replace(self.store.recipe, frames=self.frame_count)

    @cached_property
    def complete_features(self) -> tuple[str, ...]:
        return self.store.complete_features

    @cached_property
    def clips(self) -> list[ClipRecord]:  # type: ignore[override]
        """The window's record. Its digests identify the window's values, as cache keys."""
        source, (start_seconds, end_seconds) = self._source, self.time_range
        interval = source.frame_interval
        if source.has_irregular_times:
            interval = max((end_seconds - start_seconds) / self.length, MIN_INTERVAL_SECONDS)
        record = replace(
            source,
            label=self.label,
            length=self.length,
            frame_interval=interval,
            start_seconds=start_seconds,
            end_seconds=end_seconds,
            digests={feature: self._compute_digest(feature) for feature in source.digests},
        )
        return [record]

    @cached_property
    def time_range(self) -> tuple[float, float]:
        """The start and the end, in seconds after the video's first frame."""
        source = self._source
        if source.has_irregular_times and "timestamps" in source.digests:
            times = self.read_stored("timestamps", 0)[: self.length]
            return float(times[0]), float(times[-1]) + source.frame_interval
        start_seconds = source.start_seconds + self.start * source.frame_interval
        return start_seconds, start_seconds + self.length * source.frame_interval

    @property
    def label(self) -> int:
        return self._source.get_span_label(*self.time_range)

    @override
    def count_steps(self, feature: str, index: int | str) -> int:
        # A feature whose step count is not fixed by its timing gets one step for each frame.
        return self._get_timing(feature).count_steps(self.frame_count) or self.frame_count

    @override
    def read_stored(
        self, feature: str, index: int | str, steps: slice = slice(None)
    ) -> NDArray[Any]:
        timing = self._get_timing(feature)
        if isinstance(timing, Snippets):
            return self._read_snippets(feature, timing, steps)
        if feature in AUDIO_RENDERERS:
            return self._read_audio_images(feature)[steps]
        if feature == "keyframes" and self._can_read_rgb:
            return self._read_keyframes(steps)
        return read_step_indices(
            self.store, feature, self.index, self._locate_steps(feature)[steps]
        )

    def read_timestamps(self, feature: str) -> NDArray[np.float64]:
        """Return the seconds at which each step starts, as `Store.read_timestamps` does."""
        timing, step_count = self._get_timing(feature), self.count_steps(feature, 0)
        bounds = self.start + timing.list_bounds(self.length, step_count, self.frame_count)
        if not (feature in AUDIO_RENDERERS or (feature == "keyframes" and self._can_read_rgb)):
            stored_bounds = self.store.list_frame_bounds(feature, self.index)
            bounds = stored_bounds[self._locate_steps(feature)[: len(bounds)]]
        times = compute_step_times(self.store, self.index, bounds)
        return np.pad(times, (0, step_count - len(times)), constant_values=np.nan)

    def _locate_steps(self, feature: str) -> NDArray[np.intp]:
        """Return each step's nearest stored step. Snippets that are padding have none."""
        timing, step_count = self._get_timing(feature), self.count_steps(feature, 0)
        if isinstance(timing, Snippets):
            stored_count = timing.count_steps(self._source.length)
            real_count = min(timing.count_steps(self.length), stored_count)
            nearest = round(self.start / (timing.frames - timing.overlap))
            return min(nearest, stored_count - real_count) + np.arange(real_count)
        if isinstance(timing, Samples):
            positions = sample_even_indices(step_count, self.length) + 0.5
        else:
            positions = (np.arange(step_count) + 0.5) * (self.frame_count / step_count)
        centers = self.store.list_frame_bounds(feature, self.index).mean(axis=1)
        return np.searchsorted((centers[:-1] + centers[1:]) / 2, self.start + positions)

    @property
    def _can_read_rgb(self) -> bool:
        return "rgb" in self._source.digests or is_derived("rgb", self._source.digests)

    def _get_timing(self, feature: str) -> StepTiming:
        if feature not in self.specs:
            self.store.count_steps(feature, self.index)  # raises `InputError`, unless it is `rgb`
            return Snippets()
        return self.specs[feature].timing

    def _compute_digest(self, feature: str) -> str:
        sources = ("keyframes", "pseudo_flow", "rgb") if feature == "keyframes" else (feature,)
        key = *map(self._source.digests.get, sources), self.start, self.length, self.frame_count
        return xxhash.xxh3_128_hexdigest(repr(key).encode())

    def _read_snippets(self, feature: str, timing: Snippets, steps: slice) -> NDArray[Any]:
        stored_indices = self._locate_steps(feature)
        offsets = np.arange(timing.count_steps(self.frame_count))[steps]
        indices = stored_indices.take(offsets, mode="clip")
        values = read_step_indices(self.store, feature, self.index, indices)
        if feature != "rgb":  # whose padding repeats the last frame
            values[offsets >= len(stored_indices)] = 0
        return values

    def _read_keyframes(self, steps: slice) -> NDArray[Any]:
        positions = sample_even_indices(self.count_steps("keyframes", 0), self.length) + self.start
        stored_positions = self.store.list_frame_bounds("keyframes", self.index)[:, 0]
        if np.array_equal(positions, stored_positions):
            return self.store.read_stored("keyframes", self.index, steps)
        return read_step_indices(self.store, "rgb", self.index, positions[steps])

    def _read_audio_images(self, feature: str) -> NDArray[np.uint8]:
        """Return images whose columns are the stored columns that are nearest in time."""
        size, step_count = AUDIO_IMAGE_SIZE, self.count_steps(feature, 0)
        offsets = (np.arange(step_count * size) + 0.5) * (self.frame_count / (step_count * size))
        bounds = self.store.list_frame_bounds(feature, self.index)
        # All steps are as long as the first. The last one's bounds exclude its padding.
        positions = (self.start + offsets[offsets < self.length]) / bounds[0, 1]
        stored_columns = (positions * size).astype(np.intp).clip(max=len(bounds) * size - 1)
        step_indices, column_indices = np.divmod(stored_columns, size)
        first, stop = int(step_indices[0]), int(step_indices[-1]) + 1
        images = self.store.read_stored(feature, self.index, slice(first, stop))
        columns = np.empty((len(offsets), size), np.uint8)
        columns[: len(positions)] = images[step_indices - first, :, column_indices]
        if len(positions) < len(offsets):
            columns[len(positions) :] = AUDIO_RENDERERS[feature](np.zeros(size, np.float32))[:, 0]
        return np.ascontiguousarray(columns.reshape(step_count, size, size).transpose(0, 2, 1))


def read_step_indices(
    store: FeatureReader, feature: str, index: int, step_indices: Iterable[int]
) -> NDArray[Any]:
    """Return the stored values of a clip's `step_indices`, from one read of their range."""
    indices = np.fromiter(step_indices, np.intp)
    if not len(indices):
        return store.read_stored(feature, index, slice(0))
    first = int(indices.min())
    values = store.read_stored(feature, index, slice(first, int(indices.max()) + 1))
    is_whole_range = np.array_equal(indices - first, np.arange(len(values)))
    return values if is_whole_range else values[indices - first]
