"""`vnpipe copy`: copy clips from one store to another, in any format."""

from copy import replace
from functools import partial
from pathlib import Path

from vnpipe.console import Console, format_names
from vnpipe.errors import InputError
from vnpipe.execution.threads import map_rows
from vnpipe.stores.backends.base import StorageBackend, require_free_space
from vnpipe.stores.catalog.annotations.editing import agrees_with_annotations
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.integrity.corruption import find_corrupt_features
from vnpipe.stores.integrity.edits import require_no_edits
from vnpipe.stores.integrity.verification import Verification, verify_store
from vnpipe.stores.locations import Location, create_format, create_writable_backend, is_single_file
from vnpipe.stores.transfer.packing import pack_store
from vnpipe.stores.transfer.selection import CopyOptions, StoreSelection
from vnpipe.stores.transfer.staging_directory import (
    UNPACKED_KEY,
    clear_staging_directory,
    describe_unfinished_job,
    has_new_features,
    lock_staging_directory,
    open_format,
    open_target,
    read_staged_catalog,
)
from vnpipe.stores.transfer.user_data import UserData
from vnpipe.stores.writer import (
    clean_up_job,
    lock_store,
    open_catalog_writer,
    read_catalog_for_update,
)


def copy_clips(
    source: Location, target: Location, options: CopyOptions, console: Console
) -> Verification:
    """Copy the finished clips that match `options`, and return the verification of the copy."""
    store = open_format(source)
    source_catalog = store.read_catalog()
    selection = StoreSelection.from_catalog(store, source_catalog, options)
    require_no_edits(store, source_catalog)
    selection = selection.select_finished()
    selection.report_sharing_warnings(console)
    user_data = UserData(store, source_catalog)
    if options.has_filter:  # the additions may describe clips or features that the filter omits
        user_data.skip_additions()
    result = write_selection(selection, user_data, target, console)
    report_skipped(user_data, console)
    return result


def write_selection(
    selection: StoreSelection, user_data: UserData, target: Location, console: Console
) -> Verification:
    """Write a new store, or complete an earlier copy of `selection`, and verify it."""
    user_data.skipped |= user_data.find_reserved_names(selection.catalog)
    if is_single_file(target):
        return _copy_to_file(selection, user_data, target, console)
    return _copy_to_backend(selection, user_data, create_writable_backend(target), console)


def report_skipped(user_data: UserData, console: Console) -> None:
    if user_data.skipped:
        names = format_names(sorted(user_data.skipped), len(user_data.skipped))
        console.report_warning(f"These additions to {user_data.source} were not copied: {names}.")


def _copy_to_backend(
    selection: StoreSelection, user_data: UserData, backend: StorageBackend, console: Console
) -> Verification:
    target = ZarrFormat(backend)
    with lock_store(backend) as target_catalog:
        if target_catalog:
            require_no_edits(target, target_catalog)
            selection = selection.align_rows(target_catalog)
            user_data.skip_conflicts(UserData(target, target_catalog))
        user_data.select_rows(selection)
        copy_rows(selection, backend, target_catalog, console, user_data)
    return _verify_copy(target, selection, console)


def _copy_to_file(
    selection: StoreSelection, user_data: UserData, target: Path, console: Console
) -> Verification:
    user_data.select_rows(selection)
    with lock_staging_directory(target) as staging:
        clean_up_job(staging)
        staged_store, staged_catalog = ZarrFormat(staging), read_staged_catalog(staging)
        is_extracting = staged_store.read_optional(UNPACKED_KEY) is not None
        if staged_catalog and (is_extracting or not _is_prefix(staged_catalog, selection.catalog)):
            if has_new_features(staging, target):
                raise InputError(describe_unfinished_job(target))
            clear_staging_directory(staging)
            staged_catalog = None
        if target.exists() and (result := _verify_existing(target, selection, console)):
            existing_names = _list_additions(target)
            for item in user_data.list_sources():
                item.skipped |= set(item.list_names()) - existing_names
            return result
        # A remote source is staged first, so that an interrupted copy downloads nothing twice.
        sources = selection.source, *selection.other_sources
        if staged_catalog or any("://" in str(source) for source in sources):
            copy_rows(selection, staging, staged_catalog, console)
            _verify_copy(staged_store, selection, console)
            selection = StoreSelection.from_catalog(staged_store, selection.catalog)
        with pack_store(selection, user_data, target, console) as temporary_path:
            return _verify_copy(create_format(temporary_path), selection, console)


def _verify_existing(
    target: Path, selection: StoreSelection, console: Console
) -> Verification | None:
    """Verify `target`. Return None if it is a corrupt or outdated copy of `selection`."""
    catalog = read_catalog_for_update(store := open_target(target))
    require_no_edits(store, catalog)
    if catalog.compute_digest() != selection.catalog.compute_digest():
        lacks_only_annotations = catalog.features == selection.catalog.features and (
            len(catalog.clips) == len(selection.catalog.clips)
            and _is_prefix(catalog, selection.catalog)
        )
        if lacks_only_annotations and not _list_additions(target):
            return None
        raise _make_conflict_error(target, catalog, selection.catalog)
    if (result := verify_store(store, console)).ok:
        return result
    if _list_additions(target):
        raise InputError(f"{target} is damaged, and has additions. Save them, and delete it.")
    return None


def _list_additions(target: Path) -> set[str]:
    store = create_format(target)
    return set(UserData(store, read_catalog_for_update(store)).list_names())


def copy_rows(
    selection: StoreSelection,
    target: StorageBackend,
    target_catalog: Catalog | None,
    console: Console,
    user_data: UserData | None = None,
) -> None:
    """Copy the features that are missing or corrupt in `target`. The caller holds its lock."""
    expected = selection.catalog
    if target_catalog and not _is_prefix(target_catalog, expected):
        raise _make_conflict_error(target, target_catalog, expected)
    clips = [replace(clip, digests={}, sizes={}) for clip in expected.clips]
    catalog = replace(expected, clips=clips)
    if target_catalog:
        catalog.tables = target_catalog.tables
        for clip, existing in zip(clips, target_catalog.clips, strict=False):
            clip.digests, clip.sizes = existing.digests, existing.sizes
        for corrupt in find_corrupt_features(ZarrFormat(target), target_catalog, console):
            clip = clips[corrupt.row]
            del clip.digests[corrupt.feature], clip.sizes[corrupt.feature]
    missing_features = {
        row: names
        for row, clip in enumerate(expected.clips)
        if (names := [name for name in clip.digests if name not in clips[row].digests])
    }
    rows = list(missing_features)
    require_free_space(
        target,
        sum(expected.clips[row].sizes[name] for row in rows for name in missing_features[row]),
    )
    write_feature = partial(selection.write_shards, target)

    def copy_row(row: int) -> dict[str, int]:
        return selection.copy_clip(write_feature, row, missing_features[row])

    with (
        open_catalog_writer(target, catalog) as writer,
        map_rows(copy_row, rows, "Copying", console) as results,
    ):
        for row, sizes in zip(rows, results, strict=True):
            clips[row].sizes |= sizes
            clips[row].digests |= {name: expected.clips[row].digests[name] for name in sizes}
            writer.commit_if_due()
        if user_data:
            writer.user_metadata = user_data.write_zarr(target).merge_metadata(writer.user_metadata)


def _is_prefix(prefix: Catalog, catalog: Catalog) -> bool:
    """Return whether `catalog` only adds rows and features to `prefix`."""
    return (
        prefix.recipe == catalog.recipe
        and all(catalog.specs.get(name, spec) == spec for name, spec in prefix.specs.items())
        and len(prefix.clips) <= len(catalog.clips)
        and all(
            (prefix_clip.clip_id, prefix_clip.label) == (clip.clip_id, clip.label)
            and agrees_with_annotations(clip, prefix_clip)
            and prefix_clip.digests.items() <= clip.digests.items()
            for prefix_clip, clip in zip(prefix.clips, catalog.clips, strict=False)
        )
    )


def _make_conflict_error(
    target: Path | StorageBackend, target_catalog: Catalog, catalog: Catalog
) -> InputError:
    clips_by_id = {clip.clip_id: clip for clip in catalog.clips}
    if clip_ids := [
        clip.clip_id
        for clip in target_catalog.clips
        if not agrees_with_annotations(clips_by_id.get(clip.clip_id, clip), clip)
    ]:
        return InputError(
            f"{target} has other annotations for {format_names(clip_ids)}. To keep them, run "
            "`vnpipe annotations export` on it and import that file into the source, or use "
            "`vnpipe merge`. Otherwise choose another name, or delete it."
        )
    return InputError(f"{target} contains a different store. Choose another name, or delete it.")


def _verify_copy(target: StoreFormat, selection: StoreSelection, console: Console) -> Verification:
    result = verify_store(target, console)
    if not result.ok or result.digest != selection.catalog.compute_digest():
        clip_ids = [corrupt.clip_id for corrupt in result.damaged]
        raise selection.make_corruption_error(clip_ids or result.damaged_tables)
    return result
