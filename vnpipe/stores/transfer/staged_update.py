"""Update a store in any format. A single file is unpacked, updated and packed again."""

from collections.abc import Callable
from pathlib import Path

from vnpipe.console import Console
from vnpipe.errors import InputError
from vnpipe.stores.backends.base import StorageBackend
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.features.standard import STANDARD_FEATURES
from vnpipe.stores.catalog.records import NOT_COMPUTED
from vnpipe.stores.files import get_file_signature
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.integrity.corruption import find_corrupt_features
from vnpipe.stores.integrity.edits import require_no_edits
from vnpipe.stores.locations import Location, create_format, create_writable_backend, is_single_file
from vnpipe.stores.transfer.copying import copy_rows
from vnpipe.stores.transfer.packing import replace_file
from vnpipe.stores.transfer.selection import StoreSelection
from vnpipe.stores.transfer.staging_directory import (
    UNPACKED_KEY,
    clear_staging_directory,
    describe_unfinished_job,
    lock_staging_directory,
    open_target,
    read_staged_catalog,
)
from vnpipe.stores.transfer.user_data import UserData
from vnpipe.stores.writer import (
    clean_up_job,
    lock_store,
    read_catalog_for_update,
)


def update_store(
    location: Location,
    update: Callable[[StorageBackend, Catalog | None], None],
    console: Console,
    is_current: Callable[[Catalog], bool] = lambda _: False,
) -> None:
    """Lock the store, and call `update` with its Zarr files and its catalog, or None if it is new.

    If `is_current` accepts the catalog of an intact single-file store, it is not rewritten.
    """
    if is_single_file(location):
        _update_single_file(location, is_current, update, console)
    else:
        with lock_store(backend := create_writable_backend(location)) as catalog:
            update(backend, catalog)


def _update_single_file(
    target: Path,
    is_current: Callable[[Catalog], bool],
    update: Callable[[DirectoryBackend, Catalog | None], None],
    console: Console,
) -> None:
    """Call `update` on an unpacked copy of `target`, unless it is intact and `is_current`.

    `target` is unchanged until the final rename. An interrupted job resumes from its staging
    directory.
    """
    with lock_staging_directory(target) as staging:
        clean_up_job(staging)
        target_signature = (
            get_file_signature(target.stat()) if target.exists() else "none"
        ).encode()
        is_resumed = ZarrFormat(staging).read_optional(UNPACKED_KEY) == target_signature
        if not is_resumed:
            clear_staging_directory(staging)
            if target.exists() and not _unpack_if_needed(target, staging, is_current, console):
                return
            with staging.open_atomic_writer(UNPACKED_KEY) as file:
                file.write(target_signature)
        staged_catalog = read_staged_catalog(staging)
        try:
            update(staging, staged_catalog)
        except InputError as error:
            if (
                is_resumed
                and staged_catalog
                and staged_catalog.list_readable()
                and not target.exists()
            ):
                raise InputError(f"{error}\n{describe_unfinished_job(target)}") from None
            raise
        user_data = None
        if target.exists():
            user_data = UserData(store := create_format(target), read_catalog_for_update(store))
        selection = StoreSelection.from_catalog(
            ZarrFormat(staging), ZarrFormat(staging).read_catalog()
        )
        replace_file(target, selection, user_data, console)


def _unpack_if_needed(
    target: Path, staging: DirectoryBackend, is_current: Callable[[Catalog], bool], console: Console
) -> bool:
    """Unpack `target` if it is outdated or corrupt, and return whether it was.

    A single-file store has no corruption marks, so this verifies every feature.
    """
    store = open_target(target)
    catalog = read_catalog_for_update(store)
    has_corrupt_tables = bool(require_no_edits(store, catalog)) or catalog.tables is None
    is_up_to_date, corrupt_features = (
        is_current(catalog),
        find_corrupt_features(store, catalog, console),
    )
    if is_up_to_date and not corrupt_features and not has_corrupt_tables:
        return False
    for corrupt in corrupt_features:
        (clip := catalog.clips[corrupt.row]).invalidate_features(corrupt.feature)
        if corrupt.feature not in STANDARD_FEATURES:  # `update` may be unable to compute it
            clip.feature_errors[corrupt.feature] = NOT_COMPUTED
    copy_rows(StoreSelection.from_catalog(store, catalog), staging, None, console)
    return True
