"""Where a copy reads one clip's feature: in a store, or in any other array."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from vnpipe.stores.backends.base import WritableBackend
from vnpipe.stores.backends.directory import has_symlink
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.formats.base import StoreFormat, iter_verified_blocks
from vnpipe.stores.formats.shards import write_blocks
from vnpipe.stores.formats.zarr_format import ZarrFormat


class FeatureSource(Protocol):
    def iter_blocks(self, layout: FeatureLayout) -> Iterator[NDArray[Any]]:
        """Yield the steps of `layout`. Every block but the last has a whole number of chunks."""

    def write_shards(self, target: WritableBackend, layout: FeatureLayout, row: int) -> int:
        """Write the steps of `layout`, and return their size in bytes."""


@dataclass(frozen=True)
class ComputedFeature:
    """Values that fit in memory, and are loaded only when they are written."""

    load_values: Callable[[], NDArray[Any]]

    def iter_blocks(self, layout: FeatureLayout) -> Iterator[NDArray[Any]]:
        values = np.ascontiguousarray(self.load_values(), layout.dtype)
        if padding_steps := layout.step_count - len(values):
            values = np.pad(values, [(0, padding_steps), *[(0, 0)] * (values.ndim - 1)])
        yield values

    def write_shards(self, target: WritableBackend, layout: FeatureLayout, row: int) -> int:
        return write_blocks(target, layout, row, self.iter_blocks(layout)).size_bytes


@dataclass(frozen=True)
class StoredFeature:
    """One clip's feature in a store. A layout with fewer steps omits the last ones."""

    store: StoreFormat
    layout: FeatureLayout
    row: int
    digest: str

    def iter_blocks(self, layout: FeatureLayout) -> Iterator[NDArray[Any]]:
        """Yield the steps of `layout`, then verify the digest of all stored steps."""
        blocks = iter_verified_blocks(self.store, self.layout, self.row, self.digest)
        return blocks if layout == self.layout else _align_blocks(blocks, layout)

    def write_shards(self, target: WritableBackend, layout: FeatureLayout, row: int) -> int:
        """Copy the shards of a Zarr store without decoding them, if their layout is unchanged."""
        store, source_keys = self.store, self.layout.list_shard_keys(self.row)
        # A link's target may be a private file, so its content is copied only by decoding it.
        if (
            isinstance(store, ZarrFormat)
            and layout.signature == self.layout.signature
            and not any(
                has_symlink(store.backend, key) or key in store.shard_backend.temporary_keys
                for key in source_keys
            )
        ):
            size_bytes = 0
            for source_key, key in zip(source_keys, layout.list_shard_keys(row), strict=True):
                with target.open_atomic_writer(key) as file:
                    size_bytes += file.write(store.backend.read(source_key))
            return size_bytes
        return write_blocks(target, layout, row, self.iter_blocks(layout)).size_bytes


def compute_feature_digest(source: FeatureSource, layout: FeatureLayout) -> str:
    hasher = xxhash.xxh3_128()
    for block in source.iter_blocks(layout):
        hasher.update(block.data)
    return hasher.hexdigest()


def _align_blocks(blocks: Iterable[NDArray[Any]], layout: FeatureLayout) -> Iterator[NDArray[Any]]:
    """Yield the first steps of `blocks` in whole chunks of `layout`, and consume the others."""
    remaining_steps, remainder = layout.step_count, None
    for block in blocks:
        steps = block if remainder is None else np.concatenate([remainder, block])
        count = min(len(steps), remaining_steps)
        if count < remaining_steps:
            count -= count % layout.chunk_steps
        remaining_steps -= count
        remainder = steps[count:] if remaining_steps and count < len(steps) else None
        if count:
            yield steps[:count]
