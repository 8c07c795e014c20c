"""The disk cache of the values that a model computes once for each stored clip."""

import io
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from vnpipe.errors import DamagedStoreError
from vnpipe.execution.process.cache_directory import get_cache_directory
from vnpipe.models.data.examples import Example
from vnpipe.stores.files import compute_crc, open_atomic_writer, strip_verified_crc


class EncodingCache:
    """The entries in the directory `name`. `load_model` is called, untimed, on each miss."""

    def __init__(self, name: str, load_model: Callable[[], object] = lambda: None) -> None:
        self._directory, self._load_model = get_cache_directory("encodings", name), load_model
        self._encoding_seconds: dict[Example, dict[str, float]] = defaultdict(dict)

    def get_or_compute(
        self,
        example: Example,
        features: Sequence[str],
        cache_tag: str,
        compute: Callable[[], NDArray[Any]],
        *,
        is_augmented: bool = False,
    ) -> NDArray[Any]:
        """Return `compute()`, cached by `cache_tag` and the digests of the clip's `features`.

        All stores and runs share the cache. Augmented copies do not count toward encoding time.
        """
        record = example.record
        if not record.digests:  # a window of a video or stream, which is scored only once
            return compute()
        key = cache_tag, record.length, record.frame_interval, *map(record.digests.get, features)
        path = self._directory / f"{xxhash.xxh3_128_hexdigest(repr(key).encode())}.npy"
        entry = None
        with suppress(FileNotFoundError, DamagedStoreError):
            entry = strip_verified_crc(path.read_bytes())
        if entry is None:
            entry = self._compute_entry(compute)
            with open_atomic_writer(path) as file:
                file.write(entry + compute_crc(entry))
        stream = io.BytesIO(entry)
        values: NDArray[Any] = np.load(stream)
        if not is_augmented:
            self._encoding_seconds[example][cache_tag] = float(np.load(stream))
        return values

    def get_encoding_seconds(self, example: Example) -> float:
        """Return the time that encoding `example` took, even if it was then read from the cache."""
        return sum(self._encoding_seconds[example].values())

    def _compute_entry(self, compute: Callable[[], NDArray[Any]]) -> bytes:
        """Return two serialized arrays: `compute()`, and its duration in seconds."""
        self._load_model()
        start_time, stream = time.perf_counter(), io.BytesIO()
        np.save(stream, compute())
        np.save(stream, time.perf_counter() - start_time)
        return stream.getvalue()
