"""How one clip's steps are divided into chunks and shard files."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.timing import TimedSegments
from vnpipe.stores.catalog.recipe import Recipe

_CHUNK_STEPS = 8
_MAX_SINGLE_CHUNK_VALUES = 1 << 20
_SHARD_STEPS = 256
_VARIABLE_CHUNK_BYTES = 1 << 15  # small steps are grouped up to this size
_VARIABLE_CHUNKS_PER_SHARD = _SHARD_STEPS // _CHUNK_STEPS


@dataclass(frozen=True)
class FeatureLayout:
    """One clip's row of a feature array.

    If `is_variable`, clips differ in `step_count`, so the chunks do not depend on it.
    """

    spec: FeatureSpec
    step_count: int
    is_variable: bool = False

    @classmethod
    def from_recipe(
        cls, spec: FeatureSpec, recipe: Recipe, frame_count: int = 0, frame_interval: float = 0
    ) -> Self:
        """Return the layout that extraction gives a clip. Only variable ones need its length."""
        if isinstance(spec.timing, TimedSegments):
            return cls(spec, spec.timing.count_timed_steps(frame_count, frame_interval), True)
        if recipe.frames == "all":
            return cls(spec, spec.timing.count_steps(frame_count, is_variable=True), True)
        return cls(spec, spec.timing.count_steps(recipe.frames))

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.step_count, *self.spec.step_shape

    @property
    def fill_value(self) -> float:
        """What plain zarr and h5py read after a clip's last step, and for a missing clip."""
        return math.nan if np.dtype(self.dtype).kind == "f" else 0

    @property
    def chunk_steps(self) -> int:
        if self.is_variable:
            return max(_CHUNK_STEPS, _VARIABLE_CHUNK_BYTES // self.spec.step_bytes)
        is_small = (
            math.prod(self.shape) <= _MAX_SINGLE_CHUNK_VALUES and self.step_count <= _SHARD_STEPS
        )
        return self.step_count if is_small else min(self.step_count, _CHUNK_STEPS)

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.chunk_steps, *self.spec.step_shape

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_steps * self.spec.step_bytes

    @property
    def chunk_count(self) -> int:
        return math.ceil(self.step_count / self.chunk_steps)

    @property
    def chunks_per_shard(self) -> int:
        if self.is_variable:
            return _VARIABLE_CHUNKS_PER_SHARD
        return math.ceil(min(self.step_count, _SHARD_STEPS) / self.chunk_steps)

    @property
    def shard_steps(self) -> int:
        return self.chunks_per_shard * self.chunk_steps

    @property
    def signature(self) -> str:
        """Equal for two layouts that encode the same values as the same shard files."""
        return f"{self.dtype} {self.shape} {self.chunk_steps} {self.chunks_per_shard}"

    def format_shard_key(self, row: int, shard_index: int) -> str:
        return f"{self.name}/c.{row}.{shard_index}{'.0' * len(self.spec.step_shape)}"

    def list_shard_keys(self, row: int) -> list[str]:
        """Return the keys of the shard files of the clip in `row`, in step order."""
        shard_count = math.ceil(self.step_count / self.shard_steps)
        return [self.format_shard_key(row, index) for index in range(shard_count)]
