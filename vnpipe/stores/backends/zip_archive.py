"""The backends for a store in one zip file, which is read without being extracted."""

import errno
import io
import lzma
import threading
import zipfile
import zlib
from collections.abc import Collection, Iterator
from compression import zstd
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from vnpipe.console import format_names
from vnpipe.errors import DamagedStoreError, InputError, VnpipeError
from vnpipe.stores.backends.base import FileInfo, ProcessLocal

_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(EOFError, OSError, RuntimeError, ValueError),
)
_READABLE_METHODS = (
    *(zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2),
    *(zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD),
)
_METHOD_NAMES = {1: "Shrink", 6: "Implode", 9: "Deflate64", 95: "XZ", 98: "PPMd"}
_ENCRYPTED_FLAG = 1
_SINGLE_FILE_SUFFIXES = (".zarr.zip", ".h5", ".hdf5")
_STORE_MARKERS = ("/catalog/c", "/catalog/spare", "/catalog/zarr.json")


class ZipBackend:
    def __init__(self, path: Path) -> None:
        self._name = str(path)
        self._open = ProcessLocal(partial(_open_archive, path.absolute(), self._name))

    def __str__(self) -> str:
        return self._name

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        archive, members = self._open()
        if key not in members:
            raise FileNotFoundError(key)
        first, last, _ = slice(start, stop).indices(members[key].file_size)
        try:
            with archive.open(members[key]) as file:
                file.seek(first)
                return file.read(last - first)
        except _CORRUPTION_ERRORS as error:
            # A corrupt offset gives EINVAL. Any other errno is a failure of the disk or network.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise VnpipeError(f"Can't read {self}: {error.strerror}.") from None
            raise DamagedStoreError("cannot be decompressed") from None

    def list_files(self, skipped: Collection[str] = ()) -> Iterator[FileInfo]:
        return (FileInfo(key, member.file_size, 0) for key, member in self._open()[1].items())


def _open_archive(path: Path, name: str) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    """Return the archive, and the members of the store in it by key."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile, ValueError:
        raise InputError(f"{name} is truncated, or is not a zip file. Copy it again.") from None
    except NotImplementedError as error:
        raise _make_unzip_error(name, f"needs {error}") from None
    except OSError as error:
        raise InputError(f"Can't read {name}: {error.strerror}.") from None
    # Some Windows programs separate directories with backslashes.
    members_by_path = {member.filename.replace("\\", "/"): member for member in archive.infolist()}
    root = _find_store_root(name, members_by_path)
    members = {
        member_path.removeprefix(root): member
        for member_path, member in members_by_path.items()
        if member_path.startswith(root) and not member_path.endswith("/")
    }
    for member in members.values():
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise _make_unzip_error(name, "is encrypted with a password")
        if (method := member.compress_type) not in _READABLE_METHODS:
            method_name = _METHOD_NAMES.get(method, f"method {method}")
            raise _make_unzip_error(name, f"is compressed with {method_name}")
    return archive, members


def _make_unzip_error(name: str, reason: str) -> InputError:
    return InputError(
        f"{name} {reason}, which vnpipe can't read. Unzip it with a program such as 7-Zip, and "
        "give the store's directory."
    )


def _find_store_root(name: str, paths: Collection[str]) -> str:
    """Return the store's path prefix. Zip programs usually put a store in a directory."""
    roots = {
        path[: path.rindex("catalog/")] for path in paths if f"/{path}".endswith(_STORE_MARKERS)
    }
    single_file_stores = {
        path
        for path in paths
        if path.lower().endswith(_SINGLE_FILE_SUFFIXES)
        and not path.startswith((*roots, "__MACOSX/"))
    }
    if len(roots) > 1 or single_file_stores:
        stores = sorted(path.rstrip("/") or "its top level" for path in roots | single_file_stores)
        raise InputError(
            f"{name} contains {format_names(stores, 10)}. Unzip it, and give the path of one store."
        )
    zarr_roots = (
        path.removesuffix("zarr.json") for path in paths if f"/{path}".endswith("/zarr.json")
    )
    return min(roots or zarr_roots, key=len, default="")


class ZipWriterBackend:
    """A thread-safe writer. The files are already compressed, so it does not compress them."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._lock = archive, threading.Lock()

    @contextmanager
    def open_atomic_writer(self, key: str, *, durable: bool = False) -> Iterator[IO[bytes]]:
        yield (file := io.BytesIO())
        with self._lock:
            self._archive.writestr(key, file.getbuffer())
