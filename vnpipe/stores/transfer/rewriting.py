"""Change a store's clips and features in one atomic step, in any format."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from vnpipe.console import Console
from vnpipe.execution.threads import map_rows
from vnpipe.stores.backends.base import StorageBackend, require_free_space
from vnpipe.stores.formats.base import verify_feature
from vnpipe.stores.formats.journal import (
    JournalOverlay,
    Replacement,
    ReplacementBackend,
    list_temporary_keys,
)
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.integrity.edits import require_no_edits
from vnpipe.stores.locations import Location, create_writable_backend, is_single_file
from vnpipe.stores.transfer.locking import lock_existing_store
from vnpipe.stores.transfer.packing import replace_file
from vnpipe.stores.transfer.selection import StoreSelection
from vnpipe.stores.transfer.user_data import UserData
from vnpipe.stores.writer import (
    CatalogWriter,
    delete_unrecorded_shards,
)

type _PlanContent = Callable[[UserData], StoreSelection]


def rewrite_store(location: Location, plan_content: _PlanContent, console: Console) -> None:
    """Lock an existing store, and give it the content that `plan_content` returns.

    `plan_content` takes the store's `UserData`, which has its reader and its catalog. The content
    must keep every row's index. If the job is killed, the store has all of it or none of it.
    """
    with lock_existing_store(location) as (store, catalog):
        has_current_tables = not require_no_edits(store, catalog) and catalog.tables is not None
        selection = plan_content(user_data := UserData(store, catalog))
        user_data.select_rows(selection)
        has_new_data = selection.overrides or user_data.has_included
        has_same_records = selection.catalog == replace(catalog, tables=None)
        if has_current_tables and has_same_records and not has_new_data:
            return
        if is_single_file(location):
            replace_file(location, selection, user_data, console)
        else:
            _rewrite_backend(create_writable_backend(location), selection, user_data, console)


def _rewrite_backend(
    backend: StorageBackend, selection: StoreSelection, user_data: UserData, console: Console
) -> None:
    """Write and verify the changed features under temporary keys, then commit them."""
    catalog, job_id = selection.catalog, secrets.token_hex(8)
    features_by_row = selection.list_overridden_features()
    rows = list(features_by_row)
    require_free_space(
        backend,
        sum(catalog.clips[row].sizes[name] for row in rows for name in features_by_row[row]),
    )
    writer, temporary_backend = CatalogWriter(backend, catalog), ReplacementBackend(backend, job_id)

    def write_feature(row: int, name: str) -> int:
        layout = catalog.get_layout(name, clip := catalog.clips[row])
        size_bytes = selection.write_shards(temporary_backend, row, name)
        replacement = Replacement(job_id, row, name, clip.digests[name], layout.signature)
        overlay = JournalOverlay(backend, list_temporary_keys([replacement], catalog))
        verify_feature(ZarrFormat(overlay), layout, row, replacement.digest)
        writer.replace_on_commit(replacement)
        return size_bytes

    def copy_row(row: int) -> dict[str, int]:
        return selection.copy_clip(write_feature, row, features_by_row[row])

    with map_rows(copy_row, rows, "Writing", console) as results:
        for row, sizes in zip(rows, results, strict=True):
            catalog.clips[row].sizes |= sizes
    writer.commit_catalog()
    delete_unrecorded_shards(backend, catalog)
    writer.user_metadata = user_data.write_included_zarr(backend, writer.user_metadata)
    writer.finalize_tables()
