"""Checksums, atomic writes and locks for local files."""

import errno
import fcntl
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import xxhash
from numcodecs import VLenUTF8, Zstd
from numpy.typing import NDArray

from vnpipe.console import escape_line
from vnpipe.errors import DamagedStoreError, InputError, VnpipeError

CRC_BYTES = 4
PARTIAL_SUFFIX = ".partial"
_PARTIAL_PREFIX_LENGTH = 56  # characters of up to 4 bytes each: a file name has at most 255 bytes
LEASE_SECONDS = 30.0  # a lease expires if it is not renewed for this long
_LEASE_MARGIN_SECONDS = 3.0


def compute_crc(data: bytes) -> bytes:
    """Return the checksum that Zarr's crc32c codec appends to `data`."""
    return int(google_crc32c.value(data)).to_bytes(CRC_BYTES, "little")


def strip_verified_crc(data: bytes) -> bytes:
    """Return `data` without its trailing CRC32C. Raise `DamagedStoreError` on a mismatch."""
    body = data[:-CRC_BYTES]
    if not body or compute_crc(body) != data[-CRC_BYTES:]:
        raise DamagedStoreError("fails its checksum")
    return body


def encode_table_chunk(values: NDArray[Any]) -> bytes:
    """Return numbers or strings encoded with Zarr's zstd and crc32c codecs."""
    data = VLenUTF8().encode(values.astype(object)) if values.dtype.kind in "OT" else values
    compressed = bytes(Zstd(level=1).encode(data))
    return compressed + compute_crc(compressed)


def get_file_signature(status: os.stat_result) -> str:
    """Return the size and mtime, which detect a change far more cheaply than a digest."""
    return f"{status.st_size}@{status.st_mtime_ns}"


def compute_file_digest(path: Path, on_progress: Callable[[], None] = lambda: None) -> str:
    """Return the XXH3-128 of a file, calling `on_progress` after reading each MiB."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            on_progress()
            digest.update(block)
    return digest.hexdigest()


def require_writable(path: Path, *, is_directory: bool = False) -> None:
    """Raise `InputError` if the output file or directory `path` cannot be written.

    The check uses a temporary file, since permission bits do not reflect ACLs or read-only mounts.
    """
    try:
        existing = next(filter(_is_present, [path, *path.absolute().parents]))
        if existing == path and not is_directory:
            if path.is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            existing = path.parent
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"{_describe_write_error(path, error)} Choose another path.") from None


def _is_present(path: Path) -> bool:
    """Like `Path.exists`, but raise if the name is too long or a parent is a file."""
    try:
        path.lstat()
    except FileNotFoundError:
        return False
    return True


def _describe_write_error(path: Path, error: OSError) -> str:
    return f"Can't write {escape_line(str(path))}: {error.strerror or error}."


@contextmanager
def open_atomic_writer(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success. `durable` calls fsync first."""
    prefix = path.name[:_PARTIAL_PREFIX_LENGTH]
    partial_path = path.parent / f"{prefix}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial_path.replace(path)
    except BaseException as error:
        with suppress(OSError):
            partial_path.unlink()
        # A backend reports a missing key with no errno: the block failed to read, not to write.
        if isinstance(error, OSError) and error.errno is not None:
            raise VnpipeError(
                f"{_describe_write_error(path, error)} Fix that, and run the command again."
            ) from error
        raise


def write_text_atomically(path: Path, text: str) -> None:
    with open_atomic_writer(path, durable=True) as file:
        file.write(text.encode())


@contextmanager
def acquire_exclusive_lock(
    lock_path: Path, description: str, on_lost: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Hold a lock that does not outlive this process. Errors name the resource by `description`.

    Where the file system has no `flock`, the lock is a lease that this process renews. `on_lost` is
    called if another process acquires the lease, which can happen while this one is suspended.
    """
    import filelock

    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        if lock_path.is_symlink():
            lock_path.unlink()
        lock: AbstractContextManager[object]
        if _has_flock_support(lock_path.parent):
            lock = filelock.FileLock(lock_path).acquire(blocking=False)
        else:
            _mark_unowned(lock_path)
            lock = filelock.SoftFileLease(
                lock_path, lease_duration=LEASE_SECONDS, on_compromise=lambda _: on_lost()
            ).acquire(timeout=LEASE_SECONDS + _LEASE_MARGIN_SECONDS)
    except filelock.Timeout:
        raise VnpipeError(
            f"Another process is writing {description}. Wait for it to finish."
        ) from None
    except OSError as error:
        raise InputError(f"Can't write {description}: {error.strerror}.") from None
    with lock:
        yield


def _has_flock_support(directory: Path) -> bool:
    try:
        with tempfile.TemporaryFile(suffix=PARTIAL_SUFFIX, dir=directory) as file:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
    return True


def _mark_unowned(lock_path: Path) -> None:
    """Write to the empty file that `flock` leaves: filelock reclaims only a non-empty one."""
    with suppress(FileNotFoundError):
        if not lock_path.stat().st_size:
            with lock_path.open("ab") as file:
                file.write(b"\n")
