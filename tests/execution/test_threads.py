"""Thread pools, prefetching and the number of usable cores."""

import threading
import time

import pytest

from vnpipe.console import Console
from vnpipe.execution import threads
from vnpipe.stores.files import write_text_atomically


def test_leaving_map_rows_early_cancels_pending_rows_and_waits_for_running_ones():
    started_rows, finished_rows = set(), set()

    def process_row(row):
        started_rows.add(row)
        time.sleep(0.05)
        finished_rows.add(row)
        return row

    with threads.map_rows(process_row, range(1000), "Testing", Console(quiet=True)) as results:
        assert [next(results), next(results)] == [0, 1]
    assert started_rows == finished_rows
    assert len(started_rows) < 100


def test_prefetching_keeps_the_order_and_raises_the_producers_error():
    def generate_items():
        yield from range(6)
        raise ValueError("invalid frame")

    assert list(threads.prefetch_items(range(7), 3)) == list(range(7))
    items = threads.prefetch_items(generate_items(), 3)
    assert [next(items) for _ in range(6)] == list(range(6))
    with pytest.raises(ValueError, match="invalid frame"):
        next(items)


def test_closing_a_prefetcher_does_not_wait_for_a_blocked_producer():
    blocked, released, finished = (threading.Event() for _ in range(3))

    def generate_items():
        yield 0
        blocked.set()
        released.wait(timeout=30)
        finished.set()

    items = threads.prefetch_items(generate_items(), 1)
    assert next(items) == 0
    assert blocked.wait(timeout=30)
    items.close()
    assert not finished.is_set()
    released.set()


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, [4]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 1000"}, [1.5]),
        (  # Docker mounts the container's own cgroup as the root
            "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            [0.5],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cpu_quotas_are_read_from_either_cgroup_version(tmp_path, membership, limits, expected):
    write_text_atomically(tmp_path / "proc/self/cgroup", f"{membership}\n")
    for name, text in limits.items():
        write_text_atomically(tmp_path / "sys/fs/cgroup" / name, f"{text}\n")
    assert list(threads.read_cpu_quotas(tmp_path)) == expected


@pytest.mark.parametrize(("quotas", "expected"), [([], 64), ([8, 3.5], 4), ([0.1], 1), ([99], 64)])
def test_the_core_count_stays_within_the_quota(monkeypatch, quotas, expected):
    monkeypatch.setattr(threads.os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(threads, "read_cpu_quotas", lambda: quotas)
    assert threads.count_usable_cores() == expected
