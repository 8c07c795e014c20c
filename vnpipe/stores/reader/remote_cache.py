"""A local cache of a remote store's features. It is keyed by digest, so it is never stale."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from vnpipe.errors import DamagedStoreError
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.formats.base import read_steps, verify_feature
from vnpipe.stores.formats.zarr_format import ZarrFormat

_VERIFIED_MARKER_KEY = "checked"


def read_cached_steps(
    cache_directory: Path,
    store: ZarrFormat,
    layout: FeatureLayout,
    row: int,
    digest: str,
    start: int,
    stop: int,
) -> NDArray[Any]:
    """Return steps `start` to `stop` of a feature. A cache miss downloads the whole feature."""
    entry_name = "-".join(
        map(str, [*layout.shape, layout.chunk_steps, layout.shard_steps, int(digest, 16)])
    )
    backend = DirectoryBackend(cache_directory / entry_name)
    cached_store = ZarrFormat(backend)
    if (backend.path / _VERIFIED_MARKER_KEY).exists():
        with suppress(DamagedStoreError):
            return read_steps(cached_store, layout, 0, start, stop)

    remote_keys, local_keys = layout.list_shard_keys(row), layout.list_shard_keys(0)
    for remote_key, local_key in zip(remote_keys, local_keys, strict=True):
        with suppress(FileNotFoundError):  # `verify_feature` reports it
            data = store.shard_backend.read(remote_key)
            with backend.open_atomic_writer(local_key) as file:
                file.write(data)
    verify_feature(cached_store, layout, 0, digest)
    with backend.open_atomic_writer(_VERIFIED_MARKER_KEY):
        pass
    return read_steps(cached_store, layout, 0, start, stop)
