"""Batches of views on a device. Threads prefetch clips: decoding and resizing release the GIL."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vnpipe.execution.devices import Device
from vnpipe.execution.threads import ThreadPool, count_usable_cores
from vnpipe.models.base import Batch, ClipArrays, InputPipeline
from vnpipe.models.data.examples import Example

_MAX_THREAD_COUNT = 16
_PREFETCH_COUNT = 2  # results, in addition to one per thread


class ViewLoader:
    """Streams clips through `pipeline` to `device`. A context manager that activates `device`."""

    def __init__(
        self,
        pipeline: InputPipeline,
        device: Device,
        *,
        thread_count: int | None = None,
        activate_device: bool = True,
    ) -> None:
        self.pipeline, self.device, self._activate_device = pipeline, device, activate_device
        self.blocked_seconds = 0.0  # time spent waiting for the reader threads
        self._thread_count = thread_count or min(count_usable_cores(), _MAX_THREAD_COUNT)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._activate_device:
                stack.enter_context(self.device.activate())
            self._thread_pool = stack.enter_context(ThreadPool(self._thread_count))
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def read_clip(self, example: Example) -> ClipArrays:
        """Return the whole clip, in host memory."""
        return self.pipeline.read_clip(example)

    def iter_scoring_batches(
        self, examples: Sequence[Example], batch_size: int
    ) -> Iterator[tuple[list[int], Batch]]:
        """Yield every clip's scoring views in order, with each view's index in `examples`."""
        view_starts = [self.pipeline.list_view_starts(example) for example in examples]
        clip_indices = (index for index, starts in enumerate(view_starts) for _ in starts)
        index_batches = map(list, batched(clip_indices, batch_size, strict=False))
        batches = self._load_scoring_batches(examples, view_starts, batch_size)
        return zip(index_batches, batches, strict=True)

    def _load_scoring_batches(
        self, examples: Sequence[Example], view_starts: list[list[int]], batch_size: int
    ) -> Iterable[Batch]:
        """Return the batches of the views that start at `view_starts[i]` in `examples[i]`."""
        clips = zip(self._prefetch_results(self.read_clip, examples), view_starts, strict=True)
        views = (self._select_view(clip, start) for clip, starts in clips for start in starts)
        host_batches = map(self._stack_views, batched(views, batch_size, strict=False))
        return map(self._upload_batch, host_batches)

    def _select_view(self, clip: ClipArrays, start: int) -> ClipArrays:
        shape = self.pipeline.view_shape
        steps = slice(start, start + shape[0]) if shape else start
        return {name: values[steps] if values.ndim else values for name, values in clip.items()}

    def _stack_views(self, views: Sequence[ClipArrays]) -> Batch:
        batch = {}
        for name, first_values in views[0].items():
            shape = len(views), *first_values.shape
            batch[name] = create_tensor(first_values, shape, pin_memory=self.device.is_cuda)
            np.stack([view[name] for view in views], out=batch[name].numpy())
        return batch

    def _upload_batch(self, batch: Batch) -> Batch:
        device, is_pinned = self.device.torch_device, self.device.is_cuda
        return {name: values.to(device, non_blocking=is_pinned) for name, values in batch.items()}

    def _prefetch_results[Item, Result](
        self, read: Callable[[Item], Result], items: Iterable[Item], count: int = _PREFETCH_COUNT
    ) -> Iterator[Result]:
        """Yield `read(item)` in order, submitting `count` more calls than there are threads."""
        start_time = time.perf_counter()
        for result in self._thread_pool.map(read, items, buffersize=self._thread_count + count):
            self.blocked_seconds += time.perf_counter() - start_time
            yield result
            start_time = time.perf_counter()


def create_tensor(like: NDArray[Any], shape: tuple[int, ...], **options: Any) -> Tensor:
    """Return an uninitialized tensor with the dtype of `like`."""
    return torch.empty(shape, dtype=getattr(torch, like.dtype.name), **options)
