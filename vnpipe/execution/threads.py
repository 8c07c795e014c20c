"""Thread pools and prefetching. Compression, hashing, optical flow and I/O all release the GIL."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice, repeat, takewhile
from pathlib import Path

from vnpipe.console import Console

_MAX_ROW_THREADS = 16


def count_usable_cores() -> int:
    """Return the number of cores that this process may use, within its container's CPU quota."""
    return min([os.process_cpu_count() or 1, *map(math.ceil, read_cpu_quotas())])


def read_cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """Yield the quota, in cores, of this process's cgroup and of each ancestor that has one."""
    v1_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    for values in _read_cgroup_files(root, "cpu", v1_names, ["cpu.max"]):
        match values:
            case [quota, period] if quota.isdecimal():  # unlimited is "max" or -1
                yield int(quota) / int(period)


def get_available_memory_bytes(root: Path = Path("/")) -> int:
    """Return the memory that new processes may use, within this container's limit."""
    import psutil

    limits = _read_cgroup_files(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    byte_counts = [int(value) for value in chain.from_iterable(limits) if value.isdecimal()]
    return min([int(psutil.virtual_memory().available), *byte_counts])


def _read_cgroup_files(
    root: Path, controller: str, v1_names: Sequence[str], v2_names: Sequence[str]
) -> Iterator[list[str]]:
    """Yield the words in the named files, for this process's cgroup and for each ancestor."""
    for membership in _read_optional_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_names = "sys/fs/cgroup", v2_names
        elif controller in controllers.split(","):
            mount, file_names = f"sys/fs/cgroup/{controller}", v1_names
        else:
            continue
        group_path = Path(group.lstrip("/"))
        for level in group_path, *group_path.parents:
            paths = (root / mount / level / name for name in file_names)
            yield " ".join(map(_read_optional_text, paths)).split()


def _read_optional_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


class ThreadPool(ThreadPoolExecutor):
    """A pool that cancels its pending calls and joins its threads when its `with` block exits."""

    def __init__(self, thread_count: int) -> None:
        super().__init__(thread_count)
        self.thread_count = thread_count

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)


@contextmanager
def map_rows[Result](
    function: Callable[[int], Result], rows: Sequence[int], label: str, console: Console
) -> Iterator[Iterator[Result]]:
    """Apply `function` to `rows` in threads, with a progress bar. The results are in order."""
    with ThreadPool(min(_MAX_ROW_THREADS, 2 * count_usable_cores())) as pool:
        results = pool.map(function, rows, buffersize=pool.thread_count + _MAX_ROW_THREADS)
        yield console.track_progress(results, len(rows), label, "clips")


def prefetch_items[Item](
    items: Iterable[Item], count: int, *, batch_count: int = 1
) -> Iterator[Item]:
    """Yield `items`, while a background thread produces `batch_count` batches of `count` more."""
    remaining, pool = iter(items), ThreadPoolExecutor(1)
    try:
        batches = pool.map(
            lambda size: list(islice(remaining, size)), repeat(count), buffersize=batch_count
        )
        yield from chain.from_iterable(takewhile(bool, batches))
    finally:
        # Not joined: the thread may be blocked on a stream that sends nothing.
        pool.shutdown(wait=False, cancel_futures=True)
