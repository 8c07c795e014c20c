"""The training data loader, which caches preprocessed clips between epochs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Self, override

import numpy as np
from numpy.typing import NDArray

from vnpipe.execution.devices import Device
from vnpipe.models.base import Batch, ClipArrays, InputPipeline
from vnpipe.models.data.examples import Example
from vnpipe.models.data.view_loader import ViewLoader
from vnpipe.trainers.data.clip_cache import DeviceClipCache, DiskClipCache


class BatchLoader(ViewLoader):
    """A `ViewLoader` that also samples training batches, and caches `cached_examples`.

    The cache is on the device if the clips fit there, and otherwise on disk. The batches are
    identical either way. Any other clip is read again on each use.
    """

    def __init__(
        self,
        pipeline: InputPipeline,
        device: Device,
        cached_examples: Sequence[Example] = (),
        *,
        thread_count: int | None = None,
    ) -> None:
        super().__init__(pipeline, device, thread_count=thread_count)
        self._cached_examples = dict.fromkeys(cached_examples)
        self._device_cache: DeviceClipCache | None = None
        self._disk_cache: DiskClipCache | None = None

    @override
    def __enter__(self) -> Self:
        super().__enter__()
        with ExitStack() as cleanup_on_error:
            cleanup_on_error.callback(self.__exit__)
            if examples := list(self._cached_examples):
                self._device_cache = DeviceClipCache.from_examples(
                    self.pipeline, examples, self.device
                )
                if self._device_cache is None:
                    self._disk_cache = DiskClipCache()
            cleanup_on_error.pop_all()
        return self

    @override
    def __exit__(self, *_: object) -> None:
        super().__exit__()  # first, because it joins the threads that use the caches
        if self._disk_cache is not None:
            self._disk_cache.close()
        self._device_cache = self._disk_cache = None

    def sample_batches(
        self, examples: Sequence[Example], batch_size: int, rng: np.random.Generator
    ) -> Iterator[tuple[slice, Batch]]:
        """Yield one random view of each clip, in order, with each batch's slice of `examples`."""
        batch_slices = split_evenly(len(examples), batch_size)
        step_counts = np.array([self.pipeline.count_steps(example) for example in examples])
        starts = rng.integers(step_counts - math.prod(self.pipeline.view_shape) + 1)

        def read_batch(batch_slice: slice) -> Batch:
            clips = map(self.read_clip, examples[batch_slice])
            views = map(self._select_view, clips, starts[batch_slice], strict=True)
            return self._stack_views(list(views))

        batches: Iterator[Batch]
        if self._device_cache is None:
            batches = map(self._upload_batch, self._prefetch_results(read_batch, batch_slices))
        else:
            batches = self._gather_batches(examples, starts, batch_slices)
        return zip(batch_slices, batches, strict=True)

    @override
    def read_clip(self, example: Example) -> ClipArrays:
        is_cached = example in self._cached_examples and self.pipeline.is_worth_caching(example)
        if self._disk_cache is None or not is_cached:
            return self.pipeline.read_clip(example)
        if (clip := self._disk_cache.get_clip(example)) is None:
            self._disk_cache.put_clip(example, clip := self.pipeline.read_clip(example))
        return clip

    @override
    def _load_scoring_batches(
        self, examples: Sequence[Example], view_starts: list[list[int]], batch_size: int
    ) -> Iterable[Batch]:
        if self._device_cache is None or not all(map(self._cached_examples.__contains__, examples)):
            return super()._load_scoring_batches(examples, view_starts, batch_size)
        view_examples = [
            example for example, starts in zip(examples, view_starts, strict=True) for _ in starts
        ]
        batch_slices = [
            slice(start, start + batch_size) for start in range(0, len(view_examples), batch_size)
        ]
        return self._gather_batches(view_examples, np.concatenate(view_starts), batch_slices)

    def _gather_batches(
        self, examples: Sequence[Example], starts: NDArray[np.intp], batch_slices: Sequence[slice]
    ) -> Iterator[Batch]:
        """Yield batches from the device cache, each as soon as its clips are uploaded."""
        cache = self._device_cache
        assert cache is not None
        first_steps = cache.locate_views(examples, starts)
        uploads = iter([None] * len(batch_slices))
        if not cache.missing_examples.isdisjoint(examples):
            groups = [examples[batch_slice] for batch_slice in batch_slices]
            uploads = self._prefetch_results(cache.upload_clips, groups, len(groups))
        for batch_slice, _ in zip(batch_slices, uploads, strict=True):
            yield cache.gather_views(first_steps[batch_slice])


def split_evenly(length: int, max_size: int) -> list[slice]:
    """Split `range(length)` into slices of at most `max_size`, whose sizes differ by at most 1."""
    chunks = np.array_split(np.arange(length), math.ceil(length / max_size))
    return [slice(int(chunk[0]), int(chunk[-1]) + 1) for chunk in chunks]
