"""Lock a store and write its catalog. One process does this; workers write only shard files."""

import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import xxhash

from vnpipe.console import format_names
from vnpipe.errors import DamagedStoreError, InputError, NotAStoreError, VnpipeError
from vnpipe.stores.backends.base import JOB_PREFIX, LOCK_KEY, StorageBackend, WritableBackend
from vnpipe.stores.catalog.card import CARD_KEY, render_card
from vnpipe.stores.catalog.catalog import (
    ANNOTATIONS_KEY,
    BACKUP_ANNOTATIONS_KEY,
    BACKUP_CATALOG_KEY,
    CATALOG_KEY,
    FORMAT_VERSION,
    Catalog,
)
from vnpipe.stores.catalog.columns import list_reserved_names
from vnpipe.stores.catalog.serialization import encode_annotations, encode_catalog
from vnpipe.stores.files import CRC_BYTES, PARTIAL_SUFFIX
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.formats.journal import Replacement, apply_journal, read_journal, write_journal
from vnpipe.stores.formats.tables import render_tables
from vnpipe.stores.formats.user_metadata import UserMetadata, list_user_keys, read_user_metadata
from vnpipe.stores.formats.zarr_format import ZarrFormat

_MAX_COMMIT_TIME_FRACTION = 0.02  # of a job's wall time
_PARTIAL_KEY = re.compile(rf".*\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}")


def read_catalog_for_update(store: StoreFormat) -> Catalog:
    """Return the catalog of a store that is about to be written. Errors give advice for that."""
    try:
        return store.read_catalog(allow_backup=True)
    except NotAStoreError:
        raise InputError(
            f"{store} contains something other than a store. Choose another name."
        ) from None
    except DamagedStoreError:
        raise DamagedStoreError(
            f"{store} can't be updated, because its catalog is missing or damaged. "
            "Delete it, or choose another name."
        ) from None


def _is_temporary(key: str) -> bool:
    return key.startswith(JOB_PREFIX) or bool(_PARTIAL_KEY.fullmatch(key))


def _is_empty(backend: StorageBackend) -> bool:
    """Return whether it has no files, except those of a writer killed before its first commit."""
    return all(
        key.startswith((LOCK_KEY, ANNOTATIONS_KEY))
        or (key.startswith("catalog/") and _is_temporary(key))
        for key, _, _ in backend.list_files()
    )


def clean_up_job(backend: StorageBackend, skipped_features: Collection[str] = ()) -> None:
    """Apply an unfinished job's journal, and delete its other files. The caller holds the lock."""
    if replacements := read_journal(backend):
        with suppress(DamagedStoreError, NotAStoreError):  # without a catalog, none is committed
            apply_journal(
                backend, replacements, ZarrFormat(backend).read_catalog(allow_backup=True)
            )
    for key in [key for key, _, _ in backend.list_files(skipped_features) if _is_temporary(key)]:
        backend.delete_file(key)


@contextmanager
def lock_store(backend: StorageBackend, *, writes_shards: bool = True) -> Iterator[Catalog | None]:
    """Hold the write lock, and yield the existing catalog, or None if the location is empty."""
    if not _is_empty(backend) and not ZarrFormat(backend).has_format_marker():
        # Raise before locking, which would add a file to a directory that is not a store.
        read_catalog_for_update(ZarrFormat(backend))
    with backend.acquire_lock():
        catalog = None if _is_empty(backend) else read_catalog_for_update(ZarrFormat(backend))
        skipped_features = catalog.features if catalog and not writes_shards else ()
        clean_up_job(backend, skipped_features)
        try:
            yield catalog
        except BaseException:
            with suppress(VnpipeError):
                clean_up_job(backend, skipped_features)
            raise


def require_free_names(store_name: str, user_names: Collection[str]) -> None:
    """Raise `InputError` if there are `user_names`: additions whose names vnpipe's arrays need."""
    if user_names:
        raise InputError(
            f"{store_name} has {format_names(sorted(user_names))}, which vnpipe did not write and "
            "would overwrite. Rename or delete that, and run the command again."
        )


def delete_unrecorded_shards(backend: StorageBackend, catalog: Catalog) -> None:
    """Delete the shards that the committed `catalog` does not list. The caller holds the lock."""
    recorded_keys = {
        key
        for row, clip in enumerate(catalog.clips)
        for name in clip.digests
        for key in catalog.list_shard_keys(row, name)
    }
    prefixes = tuple(f"{name}/c." for name in catalog.features)
    for key in [file.key for file in backend.list_files()]:
        if key.startswith(prefixes) and key not in recorded_keys:
            backend.delete_file(key)


class TableWriter:
    """Writes a catalog in the current format, and the files that are derived from it."""

    def __init__(
        self, backend: WritableBackend, catalog: Catalog, user_metadata: UserMetadata
    ) -> None:
        self._backend, self._catalog, self.user_metadata = backend, catalog, user_metadata
        self._written_digests: dict[str, str] = {}
        catalog.format_version = FORMAT_VERSION

    def finalize_tables(self) -> None:
        """Update the tables, and write the catalog with their digests."""
        self._catalog.tables = None
        self._write_annotations()
        self._write_changed_files({BACKUP_CATALOG_KEY: encode_catalog(self._catalog)})
        self._catalog.tables = self._write_tables()
        self._write_catalog()

    def commit_annotations(self) -> None:
        """Write the annotations and the tables that they change. The catalog's file is current."""
        self._written_digests, self._catalog.tables = dict(self._catalog.tables or {}), None
        self._write_annotations(with_tables=True)
        self._catalog.tables = self._write_tables()
        self._write_annotations(with_tables=True)

    def _write_catalog(self) -> bytes:
        self._write_file(CATALOG_KEY, data := encode_catalog(self._catalog))
        self._catalog.checksum = data[-CRC_BYTES:]
        return data

    def _write_annotations(self, *, with_tables: bool = False) -> None:
        data = encode_annotations(self._catalog, with_tables=with_tables)
        self._write_changed_files({ANNOTATIONS_KEY: data, BACKUP_ANNOTATIONS_KEY: data})

    def _write_tables(self) -> dict[str, str]:
        """Write the card and the tables, and return the digests of the files to verify, by key."""
        catalog, user = self._catalog, self.user_metadata
        attributes = catalog.build_attributes()
        if not user.is_card_edited:
            card = render_card(catalog, attributes["digest"])
            self._write_changed_files({CARD_KEY: card.encode()})
        tables = render_tables(
            catalog, user.attributes | attributes, user.nodes, user.array_attributes
        )
        self._write_changed_files(tables)
        digests = self._written_digests.items()
        return {
            key: digest for key, digest in digests if key in tables or key == BACKUP_CATALOG_KEY
        }

    def _write_changed_files(self, files: dict[str, bytes]) -> None:
        for key, data in files.items():
            digest = xxhash.xxh3_128_hexdigest(data)
            if self._written_digests.get(key) != digest:
                self._write_file(key, data)
                self._written_digests[key] = digest

    def _write_file(self, key: str, data: bytes) -> None:
        is_durable = key in (CATALOG_KEY, ANNOTATIONS_KEY)
        with self._backend.open_atomic_writer(key, durable=is_durable) as file:
            file.write(data)


class CatalogWriter(TableWriter):
    """Commits `catalog` periodically while a job modifies it."""

    def __init__(self, backend: StorageBackend, catalog: Catalog) -> None:
        super().__init__(backend, catalog, UserMetadata())
        self._storage, self._next_commit_time = backend, 0.0
        self._replacements: list[Replacement] = []
        self._committed_annotations: object = None
        store = ZarrFormat(backend)
        with suppress(DamagedStoreError, NotAStoreError):  # the store is being created
            stored_catalog = store.read_catalog(allow_backup=True)
            catalog.checksum = stored_catalog.checksum
            if new_names := list_reserved_names(catalog) - list_reserved_names(stored_catalog):
                user_keys = list_user_keys(store, stored_catalog)
                user_names = {key.partition("/")[0] for key in user_keys}
                require_free_names(str(backend), user_names & new_names)
            self.user_metadata = read_user_metadata(store, catalog)

    def replace_on_commit(self, replacement: Replacement) -> None:
        """Add `replacement` to the next commit. Call this before recording its digest."""
        self._replacements.append(replacement)

    def commit_catalog(self) -> None:
        """Write the catalog durably, move the replacement files, and update the tables."""
        start_time = time.monotonic()
        self._catalog.tables = None
        if self._replacements:
            write_journal(self._storage, self._replacements)
        annotations = [clip.annotations for clip in self._catalog.clips]
        if annotations != self._committed_annotations:  # first: a catalog needs this file to open
            self._write_annotations(with_tables=True)
            self._committed_annotations = annotations
        catalog_data = self._write_catalog()
        if self._replacements:
            apply_journal(self._storage, self._replacements, self._catalog)
            self._replacements.clear()
        self._write_changed_files({BACKUP_CATALOG_KEY: catalog_data})
        self._write_tables()
        end_time = time.monotonic()
        self._next_commit_time = end_time + max(
            1.0, (end_time - start_time) / _MAX_COMMIT_TIME_FRACTION
        )

    def remove_features(self, names: Collection[str]) -> None:
        """Delete the arrays of features that no clip has."""
        catalog, previous_names = self._catalog, list_reserved_names(self._catalog)
        self.commit_catalog()  # while the tables have no digests, a missing one is not damage
        catalog.specs = {name: spec for name, spec in catalog.specs.items() if name not in names}
        for clip in catalog.clips:
            clip.invalidate_features(*names)
        array_names = previous_names - list_reserved_names(catalog)
        for key in [file.key for file in self._storage.list_files()]:
            if key.partition("/")[0] in array_names:
                self._storage.delete_file(key)

    def commit_if_due(self) -> None:
        if time.monotonic() > self._next_commit_time:
            self.commit_catalog()

    def finalize_tables(self) -> None:
        if self._replacements:
            self.commit_catalog()
        super().finalize_tables()


@contextmanager
def open_catalog_writer(backend: StorageBackend, catalog: Catalog) -> Iterator[CatalogWriter]:
    """Commit `catalog` on entry and on exit, even after an error. The caller holds the lock."""
    writer = CatalogWriter(backend, catalog)
    writer.commit_catalog()
    try:
        yield writer
    except BaseException:
        with suppress(VnpipeError):  # on a full disk, the previous commit remains valid
            writer.finalize_tables()
        raise
    writer.finalize_tables()


def write_catalog(backend: StorageBackend, catalog: Catalog) -> None:
    """Write `catalog` and its tables. The caller holds the lock."""
    with open_catalog_writer(backend, catalog):
        pass


def write_annotations(backend: StorageBackend, catalog: Catalog) -> None:
    """Write a `catalog` in which only annotations have changed. The caller holds the lock."""
    if catalog.format_version < FORMAT_VERSION or catalog.tables is None:
        write_catalog(backend, catalog)
    else:
        user_metadata = read_user_metadata(ZarrFormat(backend), catalog)
        TableWriter(backend, catalog, user_metadata).commit_annotations()
