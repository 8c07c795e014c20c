"""Caches of preprocessed clips between epochs: on the device if they fit, otherwise on disk."""

import math
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vnpipe.execution.devices import Device
from vnpipe.execution.process.cache_directory import get_cache_directory
from vnpipe.models.base import Batch, ClipArrays, InputPipeline
from vnpipe.models.data.examples import Example
from vnpipe.models.data.view_loader import create_tensor

_RESERVED_DISK_BYTES = 2 * 10**9
_ALIGNMENT_BYTES = 64

type _FileRegion = tuple[np.dtype[Any], int, tuple[int, ...]]  # dtype, offset and shape


class DeviceClipCache:
    """The clips' steps, concatenated in one tensor for each input. A batch is a gather."""

    def __init__(
        self,
        pipeline: InputPipeline,
        examples: Sequence[Example],
        first_clip: ClipArrays,
        device: Device,
    ) -> None:
        self._pipeline, self._device = pipeline, device.torch_device
        *offsets, step_count = accumulate(map(pipeline.count_steps, examples), initial=0)
        self._offsets = dict(zip(examples, offsets, strict=True))
        self._scalar_names = {name for name, values in first_clip.items() if not values.ndim}
        self._tensors = {  # a clip's scalars are repeated for each of its steps
            name: create_tensor(values, (step_count, *values.shape[1:]), device=self._device)
            for name, values in first_clip.items()
        }
        self._view_offsets = torch.arange(math.prod(pipeline.view_shape), device=self._device)
        self.missing_examples = set(examples)

    @classmethod
    def from_examples(
        cls, pipeline: InputPipeline, examples: Sequence[Example], device: Device
    ) -> Self | None:
        """Return an empty cache allocated for `examples`, or None if they do not fit."""
        first_clip = pipeline.read_clip(examples[0])
        step_bytes = sum(np.atleast_1d(values)[0].nbytes for values in first_clip.values())
        if step_bytes * sum(map(pipeline.count_steps, examples)) > device.get_cache_budget():
            return None
        return cls(pipeline, examples, first_clip, device)

    def upload_clips(self, examples: Sequence[Example]) -> None:
        """Read and upload each of `examples` that is not cached yet. Thread-safe."""
        for example in filter(self.missing_examples.__contains__, examples):
            start = self._offsets[example]
            steps = slice(start, start + self._pipeline.count_steps(example))
            for name, values in self._pipeline.read_clip(example).items():
                self._tensors[name][steps].copy_(torch.from_numpy(values))
            self.missing_examples.discard(example)

    def locate_views(self, examples: Sequence[Example], starts: NDArray[np.intp]) -> Tensor:
        """Return the index of each view's first step, on the device."""
        offsets = np.array([self._offsets[example] for example in examples])
        return torch.from_numpy(offsets + starts).to(self._device)

    def gather_views(self, first_steps: Tensor) -> Batch:
        """Return the batch of the views that `locate_views` gave."""
        steps = (first_steps[:, None] + self._view_offsets).flatten()
        batch_shape = len(first_steps), *self._pipeline.view_shape
        return {
            name: values.index_select(0, first_steps)
            if name in self._scalar_names
            else values.index_select(0, steps).unflatten(0, batch_shape)
            for name, values in self._tensors.items()
        }


class DiskClipCache:
    """Clips in one unlinked temporary file, which is freed even if the process is killed.

    A clip is memory-mapped only while in use, so memory is bounded and a view reads only its steps.
    """

    def __init__(self) -> None:
        self._directory = get_cache_directory()
        self._file = tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
        self._regions: dict[Example, dict[str, _FileRegion]] = {}
        self._lock, self._size_bytes = threading.Lock(), 0

    def get_clip(self, example: Example) -> ClipArrays | None:
        if example not in self._regions:
            return None
        return {
            name: np.memmap(self._file, dtype, "r", offset, shape)
            for name, (dtype, offset, shape) in self._regions[example].items()
        }

    def put_clip(self, example: Example, clip: ClipArrays) -> None:
        """Store `clip`, unless the disk is nearly full."""
        if shutil.disk_usage(self._directory).free > _RESERVED_DISK_BYTES:
            with suppress(OSError):
                self._regions[example] = {name: self._append_array(clip[name]) for name in clip}

    def close(self) -> None:
        self._file.close()

    def _append_array(self, values: NDArray[Any]) -> _FileRegion:
        with self._lock:
            offset = self._size_bytes
            self._size_bytes += math.ceil(values.nbytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        if os.pwrite(self._file.fileno(), values.ravel().data, offset) < values.nbytes:
            raise OSError("short write")
        return values.dtype, offset, values.shape
