"""The protocols that storage backends implement.

Every backend can be pickled, and used after a fork. A missing file raises `FileNotFoundError`. An
unreachable backend raises `VnpipeError`, so that an outage is never reported as corruption.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple, Protocol, runtime_checkable

from vnpipe.console import format_size
from vnpipe.errors import VnpipeError

LOCK_KEY = "catalog/lock"
JOB_PREFIX = "catalog/job."  # of temporary files, which exist only while a job runs


class FileInfo(NamedTuple):
    key: str
    size_bytes: int
    modified_ns: int


class ReadableBackend(Protocol):
    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        """Return bytes `start` to `stop` of a file. A negative `start` counts from its end."""


class WritableBackend(Protocol):
    def open_atomic_writer(
        self, key: str, *, durable: bool = False
    ) -> AbstractContextManager[IO[bytes]]:
        """Open a file that replaces `key` atomically if the `with` block succeeds."""


@runtime_checkable
class StorageBackend(ReadableBackend, WritableBackend, Protocol):
    """A backend in which a store can be updated file by file."""

    def list_files(self, skipped: Collection[str] = ()) -> Iterator[FileInfo]:
        """Yield every file. Those under the top-level directories `skipped` may be omitted."""

    def delete_file(self, key: str) -> None: ...

    def move_file(self, source_key: str, target_key: str) -> None:
        """Replace the target atomically. Raise `FileNotFoundError` if the source is missing."""

    def get_free_bytes(self) -> float: ...

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Hold the exclusive write lock. It is released, or expires, if the process terminates."""


class ProcessLocal[Handle]:
    """A file handle or connection pool that each process creates on first use."""

    def __init__(self, create_handle: Callable[[], Handle]) -> None:
        self._create_handle = create_handle
        self._handles_by_pid: dict[int, Handle] = {}

    def __call__(self) -> Handle:
        if (pid := os.getpid()) not in self._handles_by_pid:
            self._handles_by_pid.setdefault(pid, self._create_handle())
        return self._handles_by_pid[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLocal, (self._create_handle,)


def require_free_space(backend: StorageBackend, required_bytes: float, advice: str = "") -> None:
    """Raise `VnpipeError`, ending in `advice`, if `backend` has less than `required_bytes` free."""
    if required_bytes > (free_bytes := backend.get_free_bytes()):
        raise VnpipeError(
            f"{backend} needs about {format_size(required_bytes)}, and its disk has "
            f"{format_size(free_bytes)} free. {advice}".rstrip()
        )


def format_range_header(start: int, stop: int | None) -> str:
    """Return the HTTP `Range` value for the arguments of `ReadableBackend.read`."""
    return f"bytes={start}" if start < 0 else f"bytes={start}-{'' if stop is None else stop - 1}"
