"""Resolve a store's path or URL to its format and storage backend."""

import os
from pathlib import Path, PurePosixPath
from typing import TypeGuard
from urllib.parse import urlsplit

from vnpipe.console import format_names
from vnpipe.errors import InputError, NotAStoreError
from vnpipe.stores.backends.base import StorageBackend
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.backends.zip_archive import ZipBackend
from vnpipe.stores.catalog.catalog import BACKUP_CATALOG_KEY, CATALOG_KEY
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.formats.zarr_format import ZarrFormat

Location = Path | str  # a string is a URL

HDF5_SUFFIXES = (".h5", ".hdf5")
SINGLE_FILE_SUFFIXES = (".zip", *HDF5_SUFFIXES)
STORE_SUFFIXES = (".zarr", ".zarr.zip", *HDF5_SUFFIXES)


def parse_location(name: str | os.PathLike[str]) -> Location:
    """Return `name` as a local path or a validated URL."""
    if "://" not in str(name):
        return Path(name).expanduser()
    url = urlsplit(str(name))
    if "@" in str(name) or url.query:  # the message omits the URL, which may contain a secret
        raise InputError("A store's URL takes no password or query. S3 uses your AWS settings.")
    if url.scheme not in ("s3", "http", "https") or not url.netloc:
        raise InputError(f"{name} is not an s3:// or https:// URL.")
    if is_single_file(Path(url.path)):
        raise InputError(
            f"{name}: a store at a URL is a Zarr directory. Single-file stores must be local."
        )
    return str(name).rstrip("/")


def get_store_name(location: Location) -> str:
    """Return the last path component without its suffixes: "a" for "features/a.zarr.zip"."""
    return PurePosixPath(PurePosixPath(location).name.removesuffix(".zip")).stem


def is_single_file(location: Location) -> TypeGuard[Path]:
    return isinstance(location, Path) and location.suffix.lower() in SINGLE_FILE_SUFFIXES


def create_format(location: Location) -> StoreFormat:
    """Return a reader for `location`, importing only the libraries that it needs."""
    if isinstance(location, str):
        if location.startswith("s3:"):
            return ZarrFormat(create_writable_backend(location))
        from vnpipe.stores.backends.http import HttpBackend

        return ZarrFormat(HttpBackend(location))
    if not location.exists():
        raise InputError(f"{location} does not exist. `vnpipe extract` creates a store.")
    if location.suffix.lower() in HDF5_SUFFIXES:
        from vnpipe.stores.formats.hdf5 import Hdf5Format

        return Hdf5Format(location)
    return ZarrFormat(
        ZipBackend(location) if is_single_file(location) else _open_directory(location)
    )


def create_writable_backend(location: Location) -> StorageBackend:
    """Return the backend of a Zarr store that is written file by file: a directory or S3."""
    if isinstance(location, Path):
        if location.suffix.lower() != ".zarr":
            raise InputError(f"{location}: a store's name ends in .zarr, .zarr.zip or .h5.")
        return _open_directory(location)
    if not location.startswith("s3:"):
        raise InputError(f"{location} can only be read. Write to a disk or to s3://.")
    from vnpipe.stores.backends.s3 import S3Backend

    return S3Backend(location)


def _open_directory(path: Path) -> DirectoryBackend:
    """Return the backend for `path`, or for its only child: unzipping can give a.zarr/a.zarr."""
    if not _is_store_directory(path):
        children = [child for child in path.glob("[!.]*") if child.name != "__MACOSX"]
        if stores := sorted(filter(_is_store_directory, children)):
            if len(children) == 1 and not stores[0].is_symlink():
                return DirectoryBackend(stores[0])
            names = format_names([str(store) for store in stores])
            raise NotAStoreError(
                f"{path} is not a store, but contains {names}. Give a store's path."
            )
    return DirectoryBackend(path)


def _is_store_directory(path: Path) -> bool:
    return os.path.lexists(path / CATALOG_KEY) or os.path.lexists(path / BACKUP_CATALOG_KEY)
