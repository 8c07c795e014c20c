"""Lock an existing store, in any format, for an update that is one atomic step."""

from collections.abc import Iterator
from contextlib import contextmanager

from vnpipe.errors import InputError
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.locations import Location, create_writable_backend, is_single_file
from vnpipe.stores.transfer.staging_directory import (
    clear_staging_directory,
    describe_unfinished_job,
    has_new_features,
    lock_staging_directory,
    open_format,
)
from vnpipe.stores.writer import lock_store


@contextmanager
def lock_existing_store(
    location: Location, *, writes_shards: bool = True
) -> Iterator[tuple[StoreFormat, Catalog]]:
    """Hold the write lock, and yield the store's reader and its catalog."""
    open_format(location).read_catalog_checksum()  # locking would create a missing store
    if is_single_file(location):
        with lock_staging_directory(location) as staging:
            if has_new_features(staging, location):  # unlocking deletes the staging directory
                raise InputError(describe_unfinished_job(location))
            clear_staging_directory(staging)
            yield (store := open_format(location)), store.read_catalog(allow_backup=True)
        return
    backend = create_writable_backend(location)
    with lock_store(backend, writes_shards=writes_shards) as catalog:
        if catalog is None:
            raise InputError(f"{location} is not a vnpipe store.")
        yield ZarrFormat(backend), catalog
