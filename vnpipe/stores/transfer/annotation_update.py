"""Change the annotations of a store in any format, atomically."""

from collections.abc import Callable

from vnpipe.console import Console
from vnpipe.stores.catalog.catalog import ANNOTATIONS_KEY, BACKUP_ANNOTATIONS_KEY, Catalog
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.locations import Location, create_writable_backend, is_single_file
from vnpipe.stores.transfer.locking import lock_existing_store
from vnpipe.stores.transfer.packing import replace_file
from vnpipe.stores.transfer.selection import StoreSelection
from vnpipe.stores.transfer.user_data import UserData
from vnpipe.stores.writer import write_annotations


def update_annotations(
    location: Location, update: Callable[[StoreFormat, Catalog], bool], console: Console
) -> None:
    """Lock the store, call `update` with it and its catalog, and save the records' `annotations`.

    `update` returns whether the tables must be written even if no annotation has changed.
    """
    with lock_existing_store(location, writes_shards=False) as (store, catalog):
        previous = [clip.annotations for clip in catalog.clips]
        if update(store, catalog) or _has_outdated_backup(store):
            catalog.tables = None
        if catalog.tables is not None and previous == [clip.annotations for clip in catalog.clips]:
            return
        if is_single_file(location):
            selection = StoreSelection.from_catalog(store, catalog)
            replace_file(location, selection, UserData(store, catalog), console)
        else:
            write_annotations(create_writable_backend(location), catalog)


def _has_outdated_backup(store: StoreFormat) -> bool:
    """Return whether the two copies of the annotations differ: one is damaged or stale."""
    return isinstance(store, ZarrFormat) and (
        store.read_optional(ANNOTATIONS_KEY) != store.read_optional(BACKUP_ANNOTATIONS_KEY)
    )
