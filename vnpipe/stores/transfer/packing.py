"""Write a single-file store: zip or HDF5."""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from vnpipe.console import Console
from vnpipe.errors import VnpipeError
from vnpipe.execution.threads import map_rows
from vnpipe.stores.backends.base import JOB_PREFIX, require_free_space
from vnpipe.stores.backends.zip_archive import ZipWriterBackend
from vnpipe.stores.formats.base import StoreFormat, verify_feature
from vnpipe.stores.formats.user_metadata import UserMetadata
from vnpipe.stores.locations import HDF5_SUFFIXES, create_format
from vnpipe.stores.transfer.selection import StoreSelection
from vnpipe.stores.transfer.staging_directory import get_staging_directory
from vnpipe.stores.transfer.user_data import UserData
from vnpipe.stores.writer import TableWriter, require_free_names

_HDF5_SIZE_RATIO = 1.5  # deflate compresses less than Zarr's zstd

type _WriteFeature = Callable[[int, str], int]  # (row, feature) -> size in bytes


def replace_file(
    target: Path, selection: StoreSelection, user_data: UserData | None, console: Console
) -> None:
    """Replace `target` with an updated store. The caller holds its staging directory's lock."""
    if user_data:
        require_free_names(str(target), user_data.find_reserved_names(selection.catalog))
    with pack_store(selection, user_data, target, console) as temporary_path:
        if selection.overrides:
            _verify_overridden_features(create_format(temporary_path), selection, console)


def _verify_overridden_features(
    store: StoreFormat, selection: StoreSelection, console: Console
) -> None:
    """Read the new features. Packing has checked the others by their checksums."""
    catalog, features_by_row = store.read_catalog(), selection.list_overridden_features()

    def verify_row(row: int) -> None:
        clip = catalog.clips[row]
        with selection.report_corruption(row):
            for name in features_by_row[row]:
                verify_feature(store, catalog.get_layout(name, clip), row, clip.digests[name])

    with map_rows(verify_row, list(features_by_row), "Checking", console) as results:
        list(results)


@contextmanager
def pack_store(
    selection: StoreSelection, user_data: UserData | None, target: Path, console: Console
) -> Iterator[Path]:
    """Write a temporary file and yield its path. It replaces `target` if the block succeeds."""
    staging = get_staging_directory(target)
    temporary_key = f"{JOB_PREFIX}draft{target.suffix}"
    catalog, temporary_path = selection.catalog, staging.path / temporary_key
    is_hdf5 = target.suffix.lower() in HDF5_SUFFIXES
    open_writer = _open_hdf5_writer if is_hdf5 else _open_zip_writer
    require_free_space(staging, catalog.compute_size_bytes() * (_HDF5_SIZE_RATIO if is_hdf5 else 1))
    staging.delete_file(temporary_key)  # an existing one may be a symbolic link
    try:
        with open_writer(selection, user_data, temporary_path) as write_feature:

            def copy_row(row: int) -> dict[str, int]:
                return selection.copy_clip(write_feature, row, catalog.clips[row].digests)

            with map_rows(copy_row, range(len(catalog.clips)), "Packing", console) as results:
                for clip, sizes in zip(catalog.clips, results, strict=True):
                    clip.sizes = sizes
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise VnpipeError(
            f"Can't write {target}: {reason}. Fix that, and run the command again."
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _open_zip_writer(
    selection: StoreSelection, user_data: UserData | None, path: Path
) -> Iterator[_WriteFeature]:
    with zipfile.ZipFile(path, "w") as archive:
        backend = ZipWriterBackend(archive)
        yield partial(selection.write_shards, backend)
        user_metadata = user_data.write_zarr(backend) if user_data else UserMetadata()
        TableWriter(backend, selection.catalog, user_metadata).finalize_tables()


@contextmanager
def _open_hdf5_writer(
    selection: StoreSelection, user_data: UserData | None, path: Path
) -> Iterator[_WriteFeature]:
    from vnpipe.stores.formats.hdf5 import Hdf5Writer

    with closing(Hdf5Writer(path, selection.catalog)) as writer:
        yield lambda row, name: writer.write_feature(name, row, selection.iter_blocks(row, name))
        if user_data:
            user_data.write_hdf5(writer.file)
        writer.write_tables()
        if user_data:
            user_data.write_hdf5_array_attributes(writer.file)
