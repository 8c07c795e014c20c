"""A directory in which vnpipe replaces only the files that it wrote, and that are unchanged."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash

from vnpipe.console import format_names
from vnpipe.errors import InputError
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.files import (
    PARTIAL_SUFFIX,
    acquire_exclusive_lock,
    compute_file_digest,
    get_file_signature,
)

_STATE_DIRECTORY = ".vnpipe"
_PARTIAL_NAME = re.compile(rf".*\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}")


class _LogEntry(msgspec.Struct, array_like=True):
    key: str
    content_id: str  # identifies what the file was made from
    signature: str
    digest: str


class OutputDirectory:
    def __init__(self, backend: DirectoryBackend, log_file: BinaryIO) -> None:
        self._backend, self._log_file, self._lock = backend, log_file, threading.Lock()
        self._entries_by_key = defaultdict[str, list[_LogEntry]](list)
        log_file.seek(0)
        for line in log_file:
            with suppress(ValueError):  # a kill may have truncated it
                entry = msgspec.json.decode(line, type=_LogEntry)
                self._entries_by_key[entry.key].append(entry)

    def list_outdated(self, content_ids: Mapping[str, str]) -> set[str]:
        """Return the keys that must be written. Raise if one has a file from elsewhere."""
        outdated_keys, foreign_keys = set(), []
        for key, content_id in content_ids.items():
            if not os.path.lexists(path := self._backend.path / key):
                outdated_keys.add(key)
            elif not (entries := self._find_entries(key, path)):
                foreign_keys.append(key)
            elif all(entry.content_id != content_id for entry in entries):
                outdated_keys.add(key)
        if foreign_keys:
            raise InputError(
                f"{self._backend} has {format_names(foreign_keys)}, which vnpipe did not write or "
                "which changed since. Delete that, or choose another directory."
            )
        return outdated_keys

    def _find_entries(self, key: str, path: Path) -> list[_LogEntry]:
        if not (entries := self._entries_by_key.get(key)) or not path.is_file():
            return []
        signature = get_file_signature(path.lstat())
        if unchanged := [entry for entry in entries if entry.signature == signature]:
            return unchanged
        digest = compute_file_digest(path)  # copying the directory changes modification times
        return [entry for entry in entries if entry.digest == digest]

    def delete_partial_files(self, keys: Iterable[str]) -> None:
        """Delete the temporary files that a killed job left beside `keys`."""
        for directory in {key[: key.rfind("/") + 1] for key in keys}:
            for path in (self._backend.path / directory).glob(f"*{PARTIAL_SUFFIX}"):
                if _PARTIAL_NAME.fullmatch(path.name):
                    self._backend.delete_file(directory + path.name)

    def write_file(self, key: str, content_id: str, parts: Iterable[bytes | memoryview]) -> None:
        """Write a file atomically, after logging it. It is thread-safe."""
        hasher = xxhash.xxh3_128()
        with self._backend.open_atomic_writer(key) as file:
            for part in parts:
                hasher.update(part)
                file.write(part)
            file.flush()
            signature = get_file_signature(os.fstat(file.fileno()))
            entry = _LogEntry(key, content_id, signature, hasher.hexdigest())
            with self._lock:
                self._log_file.write(b"\n" + msgspec.json.encode(entry))
                self._log_file.flush()


@contextmanager
def open_output_directory(path: Path) -> Iterator[OutputDirectory]:
    log_path = path / _STATE_DIRECTORY / "files.jsonl"
    if log_path.is_symlink() or log_path.parent.is_symlink():
        raise InputError(f"{log_path.parent} has a symbolic link. Delete it.")
    with (
        acquire_exclusive_lock(log_path.with_name("lock"), str(path)),
        log_path.open("a+b") as file,
    ):
        yield OutputDirectory(DirectoryBackend(path), file)
