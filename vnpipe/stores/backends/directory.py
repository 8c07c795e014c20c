"""The backend for a store in a local directory.

A received store may contain symbolic links. Reading follows them, since download caches and
git-annex keep every file as a link, and digests verify what is read. Writing and deleting never
follow them.
"""

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import IO

from vnpipe.console import escape_line
from vnpipe.errors import InputError, VnpipeError
from vnpipe.stores.backends.base import LOCK_KEY, FileInfo, ReadableBackend
from vnpipe.stores.files import acquire_exclusive_lock, open_atomic_writer


class DirectoryBackend:
    def __init__(self, path: Path, display_path: Path | None = None) -> None:
        """With `display_path`, the user did not choose `path`, so it must not be a link either."""
        self.path, self._name = path.absolute(), str(display_path or path)
        self._may_be_symlink = display_path is None
        self._has_lost_lock = False

    def __str__(self) -> str:
        return self._name

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            with open(f"{self.path}/{key}", "rb", opener=_open_nonblocking) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise FileNotFoundError
                first, last, _ = slice(start, stop).indices(status.st_size)
                file.seek(first)
                return file.read(max(0, last - first))
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            raise FileNotFoundError(key) from None
        except OSError as error:
            raise VnpipeError(f"Can't read {self}/{key}: {error.strerror}.") from None

    def open_atomic_writer(
        self, key: str, *, durable: bool = False
    ) -> AbstractContextManager[IO[bytes]]:
        return open_atomic_writer(self._get_writable_path(key), durable=durable)

    def list_files(self, skipped: Collection[str] = ()) -> Iterator[FileInfo]:
        """Yield every file. A link to a directory counts as one file, and is not followed."""
        if self.path.is_file():
            yield FileInfo("", 0, 0)
        for directory, subdirectories, names in self.path.walk():
            if directory == self.path:
                subdirectories[:] = [name for name in subdirectories if name not in skipped]
            prefix = f"{directory.relative_to(self.path)}/".removeprefix("./")
            for name in names:
                with suppress(FileNotFoundError):
                    status = _read_file_status(f"{directory}/{name}")
                    yield FileInfo(prefix + name, status.st_size, status.st_mtime_ns)

    def delete_file(self, key: str) -> None:
        try:
            self._get_writable_path(key).unlink(missing_ok=True)
        except OSError as error:
            raise VnpipeError(f"Can't delete {self}/{key}: {error.strerror}.") from None

    def move_file(self, source_key: str, target_key: str) -> None:
        source, target = map(self._get_writable_path, (source_key, target_key))
        try:
            target.parent.mkdir(exist_ok=True)
            source.replace(target)
        except FileNotFoundError:
            raise FileNotFoundError(source_key) from None
        except OSError as error:
            raise VnpipeError(f"Can't write {self}/{target_key}: {error.strerror}.") from None

    def get_free_bytes(self) -> float:
        return shutil.disk_usage(self.path).free

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the write lock. If nothing is written, remove the directories that it created."""
        self._has_lost_lock = False
        did_exist, lock_path = self.path.exists(), self._get_writable_path(LOCK_KEY)
        for child in self.path.glob("*"):  # reject a linked array before anything is changed
            if not child.is_file():
                self._get_writable_path(f"{child.name}/zarr.json")
        with acquire_exclusive_lock(lock_path, self._name, self._mark_lock_lost):
            try:
                yield
            finally:
                if all(file.key == LOCK_KEY for file in self.list_files()):
                    shutil.rmtree(lock_path.parent if did_exist else self.path, ignore_errors=True)

    def _mark_lock_lost(self) -> None:
        self._has_lost_lock = True

    def _get_writable_path(self, key: str) -> Path:
        """Return the path of `key`, after checking that no parent directory is a link.

        The file itself may be a link: rename and unlink act on the link, not on its target.
        """
        if self._has_lost_lock:
            raise VnpipeError(f"Another process has taken over the lock of {self}. Stopping.")
        if key.startswith("/") or ".." in key.split("/"):
            raise InputError(f"The key {escape_line(key)} is outside {self}.")
        root = [] if self._may_be_symlink else [str(self.path)]
        for directory in *root, *_list_path_prefixes(self.path, key)[:-1]:
            if os.path.islink(directory):  # noqa: PTH114
                raise InputError(
                    f"{escape_line(directory)} is a symbolic link, and vnpipe never writes through "
                    "one. Delete the link, or replace it with a directory."
                )
        return self.path / key


def has_symlink(backend: ReadableBackend, key: str) -> bool:
    """Return whether reading `key` follows a link. Such a file must be verified before a copy."""
    return isinstance(backend, DirectoryBackend) and any(
        map(os.path.islink, _list_path_prefixes(backend.path, key))
    )


def _list_path_prefixes(root: Path, key: str) -> list[str]:
    """Return the path of each component of `key`. `Path` objects would cost more than the I/O."""
    return list(accumulate(key.split("/"), "{}/{}".format, initial=str(root)))[1:]


def _open_nonblocking(path: str, flags: int) -> int:
    """Open with `O_NONBLOCK`, so that a named pipe does not block until it has a writer."""
    return os.open(path, flags | os.O_NONBLOCK)


def _read_file_status(path: str) -> os.stat_result:
    """Return the status of a link's target, or of the link itself if it is dangling."""
    try:
        return os.stat(path)  # noqa: PTH116 (twice as fast)
    except OSError:
        return os.lstat(path)
