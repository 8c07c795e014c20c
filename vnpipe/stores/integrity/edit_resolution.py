"""Keep or discard the edits of a store's annotation arrays: `vnpipe verify --edits`."""

from typing import Literal

from vnpipe.console import Console, format_count
from vnpipe.errors import InputError
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.integrity.edits import apply_edits, check_tables
from vnpipe.stores.locations import Location
from vnpipe.stores.transfer.annotation_update import update_annotations
from vnpipe.stores.transfer.staging_directory import open_format


def resolve_edits(location: Location, action: Literal["keep", "discard"], console: Console) -> None:
    if action not in ("keep", "discard"):
        raise InputError(f"--edits takes keep or discard, not {action}.")
    store = open_format(location)
    if not (edits := check_tables(store, store.read_catalog(allow_backup=True)).edits):
        return

    def update_catalog(store: StoreFormat, catalog: Catalog) -> bool:
        if action == "keep":
            apply_edits(catalog, check_tables(store, catalog).edits)
        return True

    update_annotations(location, update_catalog, console)
    verb = "Kept" if action == "keep" else "Discarded"
    console.print_message(f"{verb} {format_count(len(edits), 'edited value')}.")
