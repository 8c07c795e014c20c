"""The protocol that every store format implements, and the reads that are built on it."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from vnpipe.console import escape_line
from vnpipe.errors import DamagedStoreError, VnpipeError
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.features.layout import FeatureLayout

_BLOCK_BYTES = 32 << 20


class StoreFormat(Protocol):
    """Read access to a store in one format. `str()` returns the name that the user gave."""

    def read_catalog(self, *, allow_backup: bool = False) -> Catalog:
        """Return the catalog, with its annotations. `allow_backup` replaces a corrupt file."""

    def read_catalog_checksum(self) -> bytes:
        """Return the current catalog's `checksum`, without reading the catalog."""

    def find_changed_tables(self, catalog: Catalog) -> list[str]:
        """Return the keys of the metadata and per-clip arrays that differ from their digests."""

    def read_column(self, name: str, row_count: int) -> list[Any] | None:
        """Return a per-clip array as plain zarr or h5py reads it, or None if it is corrupt."""

    def read_chunks(
        self, layout: FeatureLayout, row: int, first_chunk: int, out: NDArray[Any]
    ) -> None:
        """Fill `out` (chunk count, *chunk shape) with a clip's chunks from `first_chunk` on."""


def read_steps(
    store: StoreFormat, layout: FeatureLayout, row: int, start: int, stop: int
) -> NDArray[Any]:
    """Return steps `start` to `stop` of one clip, reading only the chunks that contain them."""
    first_chunk, last_chunk = start // layout.chunk_steps, (stop - 1) // layout.chunk_steps
    try:
        chunks = np.empty((last_chunk - first_chunk + 1, *layout.chunk_shape), layout.dtype)
    except MemoryError:
        raise VnpipeError(
            f"{store}: {stop - start:,} steps of {layout.name} do not fit in memory. "
            "Read a smaller range of steps."
        ) from None
    store.read_chunks(layout, row, first_chunk, chunks)
    offset = first_chunk * layout.chunk_steps
    return chunks.reshape(-1, *layout.shape[1:])[start - offset : stop - offset]


def iter_verified_blocks(
    store: StoreFormat, layout: FeatureLayout, row: int, digest: str
) -> Iterator[NDArray[Any]]:
    """Yield all steps of one clip in blocks of whole chunks, then verify their `digest`."""
    hasher = xxhash.xxh3_128()
    block_steps = layout.chunk_steps * max(1, _BLOCK_BYTES // layout.chunk_bytes)
    for start in range(0, layout.step_count, block_steps):
        block = read_steps(store, layout, row, start, min(start + block_steps, layout.step_count))
        hasher.update(block.data)
        yield block
    require_matching_digest(layout.name, digest, hasher.hexdigest())


def verify_feature(store: StoreFormat, layout: FeatureLayout, row: int, digest: str) -> None:
    """Read all steps of one clip, and raise `DamagedStoreError` if they are corrupt."""
    for _ in iter_verified_blocks(store, layout, row, digest):
        pass


def require_matching_digest(feature: str, expected: str, actual: str) -> None:
    if actual != expected:
        raise DamagedStoreError(
            f"{feature} digest mismatch: expected {escape_line(expected)}, got {actual}"
        )
