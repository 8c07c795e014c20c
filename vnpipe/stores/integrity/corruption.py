"""Detect corrupt features, by comparing their values with the catalog's digests.

Corruption never changes the catalog: a file that is missing during a transfer may still arrive. It
is marked in a separate file, and each marked feature is read again before it counts as corrupt.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vnpipe.console import Console
from vnpipe.errors import DamagedStoreError
from vnpipe.execution.threads import map_rows
from vnpipe.stores.backends.base import StorageBackend
from vnpipe.stores.catalog.catalog import CATALOG_KEY, Catalog
from vnpipe.stores.formats.base import StoreFormat, verify_feature
from vnpipe.stores.formats.zarr_format import ZarrFormat

type FeatureKey = tuple[int, str]  # a row and a feature's name

_MARKS_KEY = "catalog/damaged"


@dataclass(frozen=True)
class CorruptFeature:
    clip_id: str
    feature: str
    problem: str
    row: int


def find_corrupt_features(
    store: StoreFormat, catalog: Catalog, console: Console
) -> list[CorruptFeature]:
    """Read every recorded feature of every clip, and return those that are corrupt."""

    def check_row(row: int) -> list[CorruptFeature]:
        clip = catalog.clips[row]
        problems = {name: describe_corruption(store, catalog, row, name) for name in clip.digests}
        return [
            CorruptFeature(clip.clip_id, name, problem, row)
            for name, problem in problems.items()
            if problem
        ]

    with map_rows(check_row, range(len(catalog.clips)), "Verifying", console) as results:
        return [corrupt for row_results in results for corrupt in row_results]


def describe_corruption(store: StoreFormat, catalog: Catalog, row: int, feature: str) -> str | None:
    """Read one clip's `feature`, and return a description of its corruption, or None."""
    clip = catalog.clips[row]
    try:
        verify_feature(store, catalog.get_layout(feature, clip), row, clip.digests[feature])
    except DamagedStoreError as error:
        return str(error)
    return None


def find_marked_corruption(store: StoreFormat, catalog: Catalog) -> set[FeatureKey]:
    """Return the features that were marked as corrupt, and still are."""
    return {key for key in _read_marks(store, catalog) if describe_corruption(store, catalog, *key)}


def find_corruption_by_stat(backend: StorageBackend, catalog: Catalog) -> set[FeatureKey]:
    """Return the corrupt features among those that are marked, missing, resized or modified."""
    store = ZarrFormat(backend)
    candidates = {*_read_marks(store, catalog), *_list_modified_features(backend, catalog)}
    return {key for key in candidates if describe_corruption(store, catalog, *key)}


def has_corruption_marks(store: StoreFormat) -> bool:
    return isinstance(store, ZarrFormat) and store.read_optional(_MARKS_KEY) is not None


def write_corruption_marks(backend: StorageBackend, corrupt_features: Iterable[FeatureKey]) -> None:
    """Replace the list of marked features. The caller holds the lock."""
    marks = sorted(corrupt_features)
    data = json.dumps(marks).encode() if marks else None
    if data == ZarrFormat(backend).read_optional(_MARKS_KEY):
        return
    if data is None:
        backend.delete_file(_MARKS_KEY)
    else:
        with backend.open_atomic_writer(_MARKS_KEY) as file:
            file.write(data)


def _read_marks(store: StoreFormat, catalog: Catalog) -> set[FeatureKey]:
    data = store.read_optional(_MARKS_KEY) if isinstance(store, ZarrFormat) else None
    try:
        marks = json.loads(data or "[]")
        return {(row, name) for row, name in marks if name in catalog.clips[row].digests}
    except ValueError, TypeError, IndexError, RecursionError:
        return set()


def _list_modified_features(backend: StorageBackend, catalog: Catalog) -> Iterator[FeatureKey]:
    """Yield the features whose files have the wrong size, or are newer than the catalog."""
    files_by_key = {file.key: file for file in backend.list_files()}
    catalog_modified_ns = (
        files_by_key[CATALOG_KEY].modified_ns if CATALOG_KEY in files_by_key else 0
    )
    for row, clip in enumerate(catalog.clips):
        for feature in clip.digests:
            keys = catalog.list_shard_keys(row, feature)
            files = [files_by_key[key] for key in keys if key in files_by_key]
            is_resized = sum(file.size_bytes for file in files) != clip.sizes[feature]
            if is_resized or any(file.modified_ns > catalog_modified_ns for file in files):
                yield row, feature
