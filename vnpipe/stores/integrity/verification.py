"""`vnpipe verify`: read all data, and mark corrupt features for `extract` to recompute."""

from dataclasses import dataclass, replace

from vnpipe.console import Console
from vnpipe.errors import DamagedCatalogError, VnpipeError
from vnpipe.stores.backends.base import StorageBackend
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.records import Status
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.integrity.corruption import (
    CorruptFeature,
    find_corrupt_features,
    has_corruption_marks,
    write_corruption_marks,
)
from vnpipe.stores.integrity.edits import AnnotationEdit, check_tables
from vnpipe.stores.writer import lock_store, write_catalog


@dataclass(frozen=True)
class Verification:
    """The result of `verify` or `copy`.

    Attributes:
        ok: Whether nothing is damaged, edited or unfinished. Failed clips do not count.
        intact: The number of finished clips whose features all match their digests.
        damaged: The corrupt features, each with `clip_id`, `feature`, `problem` and `row`.
        damaged_tables: The keys of the corrupt metadata files and per-clip arrays.
        edits: The annotations that were changed outside vnpipe, each with `clip_id`, `field`,
            the `recorded` value and the `edited` value.
        unfinished: The ids of the pending clips.
        failed: The number of clips whose extraction failed.
        digest: The content digest, computed from the catalog.
        omitted: The error of each failed clip that this copy omits, by clip id.
        recorded: Whether the damage was marked in the store, and corrupt tables were rewritten.
        write_error: Why the damage could not be marked, or "".
    """

    intact: int
    damaged: list[CorruptFeature]
    damaged_tables: list[str]
    edits: list[AnnotationEdit]
    unfinished: list[str]
    failed: int
    digest: str
    omitted: dict[str, str]
    recorded: bool = False
    write_error: str = ""

    @property
    def ok(self) -> bool:
        return not (self.damaged or self.damaged_tables or self.edits or self.unfinished)


def verify_store(store: StoreFormat, console: Console) -> Verification:
    """Verify every file. If the store is writable, mark corrupt features and repair the tables."""
    try:
        catalog, corrupt_catalog_keys = store.read_catalog(), []
    except DamagedCatalogError as error:
        catalog, corrupt_catalog_keys = store.read_catalog(allow_backup=True), [error.key]
    tables = check_tables(store, catalog)
    corrupt_features = find_corrupt_features(store, catalog, console)
    corrupt_rows = {corrupt.row for corrupt in corrupt_features}
    statuses = [None if clip.is_tombstone else catalog.get_status(clip) for clip in catalog.clips]
    result = Verification(
        intact=sum(
            catalog.is_finished(clip) and row not in corrupt_rows
            for row, clip in enumerate(catalog.clips)
        ),
        damaged=corrupt_features,
        damaged_tables=corrupt_catalog_keys + tables.corrupt_keys,
        edits=tables.edits,
        unfinished=[clip.clip_id for clip in catalog.list_pending()],
        failed=statuses.count(Status.FAILED),
        digest=catalog.compute_digest(),
        omitted=catalog.omitted,
    )
    if not (corrupt_features or result.damaged_tables or has_corruption_marks(store)):
        return result
    try:
        _record_corruption(store, catalog, result)
    except VnpipeError as error:
        return replace(result, write_error=str(error))
    return replace(result, recorded=True)


def _record_corruption(store: StoreFormat, catalog: Catalog, result: Verification) -> None:
    if not (isinstance(store, ZarrFormat) and isinstance(backend := store.backend, StorageBackend)):
        raise VnpipeError(f"{store} is a single-file store, or on an HTTP server.")
    with lock_store(backend) as current_catalog:
        if current_catalog != catalog:
            raise VnpipeError(f"Another process changed {store} during verification.")
        write_corruption_marks(
            backend, [(corrupt.row, corrupt.feature) for corrupt in result.damaged]
        )
        if result.damaged_tables:
            if result.edits:
                raise VnpipeError("Rewriting the tables would discard the edits.")
            write_catalog(backend, catalog)
