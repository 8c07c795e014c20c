"""Read and write one clip's feature as Zarr v3 shard files.

zarr-python can read these files, but is not used here: it needs a whole shard in memory to write
it, and it reads a missing or empty shard as zeros.

A shard contains its chunks (Blosc, then CRC32C), then an index of their offsets and sizes, and the
index's CRC32C.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import xxhash
from numcodecs import blosc
from numpy.typing import NDArray

from vnpipe.errors import DamagedStoreError
from vnpipe.stores.backends.base import ReadableBackend, WritableBackend
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.records import WrittenFeature
from vnpipe.stores.files import CRC_BYTES, compute_crc, strip_verified_crc

# Flow values are small, so most bit planes are constant: bit shuffling is faster and smaller.
BLOSC_CONFIG = {"cname": "zstd", "clevel": 1, "blocksize": 1 << 18}
_ABSENT_CHUNK = 2**64 - 1  # as both the offset and the size in an index entry
_INDEX_ENTRY_BYTES = 16


class _UnfinishedShardError(Exception):
    """Makes an atomic writer delete its temporary file."""


class FeatureWriter:
    """Streams one clip's steps to shard files. Steps that are never allocated are zeros."""

    def __init__(self, backend: WritableBackend, layout: FeatureLayout, row: int) -> None:
        self._layout = layout
        self._shard_writers = map(backend.open_atomic_writer, layout.list_shard_keys(row))
        self._chunk = np.empty(layout.chunk_shape, layout.dtype)
        self._buffered_steps = self._flushed_steps = self._size_bytes = 0
        self._hasher = xxhash.xxh3_128()
        self._shard_context = ExitStack()
        self._shard_index: list[tuple[int, int]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        """Discard the shard that is open, unless `finish_feature` has completed it."""
        error = error or _UnfinishedShardError()
        self._shard_context.__exit__(type(error), error, error.__traceback__)

    def allocate_step(self) -> NDArray[Any]:
        """Return the buffer that the caller fills with the next step's values."""
        if self._buffered_steps == len(self._chunk):
            self._flush_chunk()
        self._buffered_steps += 1
        step: NDArray[Any] = self._chunk[self._buffered_steps - 1, ...]
        return step

    def write_steps(self, steps: NDArray[Any]) -> None:
        while len(steps):
            if self._buffered_steps == len(self._chunk):
                self._flush_chunk()
            part = steps[: len(self._chunk) - self._buffered_steps]
            self._chunk[self._buffered_steps : self._buffered_steps + len(part)] = part
            self._buffered_steps += len(part)
            steps = steps[len(part) :]

    def finish_feature(self) -> WrittenFeature:
        """Pad the feature with zeros to its step count, and write the remaining chunks."""
        while self._flushed_steps < self._layout.step_count:
            self._flush_chunk()
        step_count = self._layout.step_count if self._layout.is_variable else None
        return WrittenFeature(self._hasher.hexdigest(), self._size_bytes, step_count)

    def _flush_chunk(self) -> None:
        chunk = self._chunk
        remaining_steps = self._layout.step_count - self._flushed_steps
        chunk[self._buffered_steps : remaining_steps] = 0
        chunk[remaining_steps:] = self._layout.fill_value
        self._hasher.update(chunk[:remaining_steps].data)
        self._buffered_steps = 0
        self._flushed_steps += len(chunk)

        if not self._shard_index:
            self._file = self._shard_context.enter_context(next(self._shard_writers))
        codec, level, block_bytes = BLOSC_CONFIG.values()
        data = blosc.compress(chunk, str(codec).encode(), level, blosc.BITSHUFFLE, block_bytes)
        self._shard_index.append(self._append_with_crc(data))

        absent_count = self._layout.chunks_per_shard - len(self._shard_index)
        if not absent_count or self._flushed_steps >= self._layout.step_count:
            index = self._shard_index + [(_ABSENT_CHUNK, _ABSENT_CHUNK)] * absent_count
            self._append_with_crc(np.array(index, "<u8").tobytes())
            self._shard_index = []
            self._shard_context.close()

    def _append_with_crc(self, data: bytes) -> tuple[int, int]:
        """Append `data` and its CRC32C to the shard, and return their offset and size in bytes."""
        offset = self._file.tell()
        size_bytes = self._file.write(data) + self._file.write(compute_crc(data))
        self._size_bytes += size_bytes
        return offset, size_bytes


def write_blocks(
    backend: WritableBackend, layout: FeatureLayout, row: int, blocks: Iterable[NDArray[Any]]
) -> WrittenFeature:
    """Write one clip's feature from `blocks` of consecutive steps."""
    with FeatureWriter(backend, layout, row) as writer:
        for block in blocks:
            writer.write_steps(block)
        return writer.finish_feature()


def read_chunks(
    backend: ReadableBackend, layout: FeatureLayout, row: int, first_chunk: int, out: NDArray[Any]
) -> None:
    """Fill `out` with one clip's chunks from index `first_chunk` on, fetching only those."""
    per_shard = layout.chunks_per_shard
    for shard in range(first_chunk // per_shard, (first_chunk + len(out) - 1) // per_shard + 1):
        offset = first_chunk - shard * per_shard  # negative after the first shard
        key, buffers = (
            layout.format_shard_key(row, shard),
            out[max(0, -offset) : per_shard - offset],
        )
        is_whole = len(buffers) == min(per_shard, layout.chunk_count - shard * per_shard)
        indices = slice(max(0, offset), max(0, offset) + len(buffers))
        try:
            chunks = _fetch_compressed_chunks(backend, key, per_shard, indices, is_whole)
            for compressed, buffer in zip(chunks, buffers, strict=True):
                _decompress_chunk(strip_verified_crc(compressed), buffer)
        except FileNotFoundError:
            raise DamagedStoreError(f"{key} is missing") from None
        except DamagedStoreError as error:
            raise DamagedStoreError(f"{key} {error}") from None


def _fetch_compressed_chunks(
    backend: ReadableBackend,
    key: str,
    chunks_per_shard: int,
    chunk_indices: slice,
    is_whole_shard: bool,
) -> Iterator[bytes]:
    """Fetch chunks of one shard, with one request for the whole shard or two for a part."""
    index_bytes = _INDEX_ENTRY_BYTES * chunks_per_shard + CRC_BYTES
    data = backend.read(key, 0 if is_whole_shard else -index_bytes)
    if len(data) < index_bytes:
        raise DamagedStoreError("is truncated")
    index = np.frombuffer(strip_verified_crc(data[-index_bytes:]), "<u8").reshape(-1, 2)
    entries = index[chunk_indices].tolist()
    byte_ranges = [(offset, offset + size) for offset, size in entries]
    if max(stop for _, stop in byte_ranges) >= _ABSENT_CHUNK:
        raise DamagedStoreError("is missing a chunk")
    data_offset = 0 if is_whole_shard else min(byte_ranges)[0]
    data = data if is_whole_shard else backend.read(key, data_offset, max(byte_ranges)[1])
    return (data[start - data_offset : stop - data_offset] for start, stop in byte_ranges)


def _decompress_chunk(compressed: bytes, out: NDArray[Any]) -> None:
    # Blosc does not validate the sizes in its header: uncompressed at byte 4, compressed at 12.
    sizes = [int.from_bytes(compressed[offset : offset + 4], "little") for offset in (4, 12)]
    if sizes != [out.nbytes, len(compressed)]:
        raise DamagedStoreError("has a chunk of the wrong size")
    blosc.decompress(compressed, out)
