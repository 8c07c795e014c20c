"""Keeps a function's results on disk until all are known: they determine the feature's spec."""

import marshal
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from vnpipe.errors import DamagedStoreError, VnpipeError
from vnpipe.stores.files import acquire_exclusive_lock
from vnpipe.stores.formats.base import require_matching_digest
from vnpipe.stores.locations import Location


class Result(msgspec.Struct, frozen=True):
    """The description of one clip's values, which follow it in the file."""

    job_key: str
    index: int
    dtype: str
    shape: tuple[int, ...]
    digest: str
    read_features: frozenset[str]  # that the function read from a store


class ResultLog:
    """An append-only file of results. It keeps those of an interrupted job with the same key."""

    def __init__(self, file: BinaryIO, job_key: str) -> None:
        self._file, self._job_key = file, job_key
        self.results: dict[int, Result] = {}  # by the clip's index
        self._offsets: dict[int, int] = {}
        self._size_bytes = 0
        file.seek(0)
        with suppress(ValueError, TypeError, DamagedStoreError):  # the end, or a partial write
            while (result := msgspec.json.decode(file.readline(), type=Result)).job_key == job_key:
                offset = file.tell()
                self._size_bytes = file.seek(self._read_array(result, offset).nbytes, os.SEEK_CUR)
                self.results[result.index], self._offsets[result.index] = result, offset
        file.truncate(self._size_bytes)

    def append_result(self, index: int, values: NDArray[Any], read_features: set[str]) -> None:
        digest = xxhash.xxh3_128_hexdigest(values.data)
        result = Result(
            self._job_key, index, values.dtype.name, values.shape, digest, frozenset(read_features)
        )
        try:
            offset = self._size_bytes + self._file.write(msgspec.json.encode(result) + b"\n")
            self._size_bytes = offset + self._file.write(values.data)
            self._file.flush()
        except OSError as error:
            raise VnpipeError(f"Can't write {self._file.name}: {error.strerror}.") from None
        self.results[index], self._offsets[index] = result, offset

    def read_values(self, index: int) -> NDArray[Any]:
        """Return a clip's values. It is thread-safe."""
        return self._read_array(self.results[index], self._offsets[index])

    def clear_results(self) -> None:
        self.results.clear()
        self._size_bytes = self._file.truncate(0)

    def _read_array(self, result: Result, offset: int) -> NDArray[Any]:
        values = np.empty(result.shape, result.dtype)
        buffer = values.data.cast("B")
        while buffer and (count := os.preadv(self._file.fileno(), [buffer], offset)):
            buffer, offset = buffer[count:], offset + count
        require_matching_digest("result", result.digest, xxhash.xxh3_128_hexdigest(values.data))
        return values


@contextmanager
def open_result_log(location: Location, feature: str, job_key: str) -> Iterator[ResultLog]:
    """Lock a hidden directory beside the store. It stays only if an error leaves results in it."""
    path = Path(location)
    parent = path.parent if path == location and os.access(path.parent, os.W_OK) else Path.cwd()
    directory = parent / f".{path.name[:32]}.{feature}.results"
    log_path = directory / "log"
    if directory.is_symlink() or log_path.is_symlink():
        raise VnpipeError(f"{directory} has a symbolic link. Delete it.")
    with (
        acquire_exclusive_lock(directory / "lock", f"{feature} of {location}"),
        log_path.open("a+b") as file,
    ):
        log = ResultLog(file, job_key)
        try:
            yield log
            log.clear_results()
        finally:
            if not log.results:
                shutil.rmtree(directory, ignore_errors=True)


def hash_function(function: object) -> str:
    """Return a hash of the code of `function`, and of the constants and functions that it uses."""
    hasher, pending, visited = xxhash.xxh3_64(), [function], {}
    module = getattr(function, "__module__", None)
    while pending:
        if isinstance(item := pending.pop(), bool | int | float | str | bytes | np.generic):
            hasher.update(ascii(item).encode())
            continue
        if id(item) in visited:
            continue
        visited[id(item)] = item  # the reference keeps its id unique
        match item:
            case CodeType():
                hasher.update(item.co_code + marshal.dumps(item.co_names, 0))
                pending += item.co_consts
            case FunctionType() if item.__module__ == module:
                pending += [item.__code__, item.__defaults__, *_list_references(item)]
            case MethodType():
                module = module or item.__module__
                pending += [item.__func__, *getattr(item.__self__, "__dict__", {}).values()]
            case partial():
                module = getattr(item.func, "__module__", None) if item is function else module
                pending += [item.func, item.args, *item.keywords.values()]
            case tuple():
                pending += item
            case np.ndarray() if not item.dtype.hasobject and item.flags.c_contiguous:
                hasher.update(item.reshape(-1).view(np.uint8).data)
            case FunctionType():
                hasher.update(ascii(item.__qualname__).encode())
            case _ if item is function and callable(item):
                pending.append(item.__call__)
    return hasher.hexdigest()


def _list_references(function: FunctionType) -> Iterator[object]:
    """Yield the values of the global and closure variables of `function`, and its defaults."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from map(function.__globals__.get, code.co_names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not assigned yet
            yield cell.cell_contents
    yield from (function.__kwdefaults__ or {}).values()
