"""Read arrays that the user wrote with zarr-python, which may use any of its codecs.

Importing zarr takes 0.4 s, so this module is imported only when a store has such an array.
"""

import math
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.core.buffer import Buffer, default_buffer_prototype
from zarr.storage import MemoryStore

from vnpipe.errors import DamagedStoreError, VnpipeError
from vnpipe.stores.backends.base import ReadableBackend

_MAX_CHUNK_VALUES = 1 << 26


class _BackendMapping(MutableMapping[str, Buffer]):
    """Adapts a backend to the mapping that zarr's `MemoryStore` takes. It is read-only."""

    def __init__(self, backend: ReadableBackend) -> None:
        self._backend = backend
        self.missing_keys: set[str] = set()

    def __getitem__(self, key: str) -> Buffer:
        try:
            return default_buffer_prototype().buffer.from_bytes(self._backend.read(key))
        except FileNotFoundError:
            self.missing_keys.add(key)
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Buffer) -> None:
        raise NotImplementedError

    def __delitem__(self, key: str) -> None:
        raise NotImplementedError

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


def read_array(
    backend: ReadableBackend, name: str, max_size: int
) -> tuple[NDArray[Any], dict[str, Any]] | None:
    """Return the values and attributes of an array of up to `max_size` values, or None."""
    with _skip_invalid_array():
        array = _open_array(_BackendMapping(backend), name, max_size)
        return np.asarray(array[...]), dict(array.attrs)
    return None


def read_column(backend: ReadableBackend, name: str, row_count: int) -> list[Any] | None:
    """Return the values of a per-clip array, or None if it is corrupt."""
    with _skip_invalid_array():
        array = _open_array(files := _BackendMapping(backend), name, row_count)
        values = np.asarray(array[...]).reshape(row_count)
        # zarr deletes a chunk that contains only the fill value. If that is 0, it is a label.
        if not files.missing_keys or array.fill_value == 0:
            return list(values.tolist())
    return None


def _open_array(files: _BackendMapping, name: str, max_size: int) -> Any:
    array = zarr.open_array(MemoryStore(files, read_only=True), path=name, mode="r", zarr_format=3)
    if array.size > max_size or math.prod(array.chunks) > _MAX_CHUNK_VALUES:
        raise ValueError(f"{name} has shape {array.shape} and chunks {array.chunks}: too large")
    return array


@contextmanager
def _skip_invalid_array() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the metadata parser and each codec raise their own types
        if isinstance(error, VnpipeError) and not isinstance(error, DamagedStoreError):
            raise  # the backend is unreachable
