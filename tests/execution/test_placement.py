"""The placement of workers that load a model. The GPUs are declared, and need not exist."""

import os
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import fault_injection
import pytest
import torch
from fault_injection import describe_worker, inject_fault

from vnpipe import InputError
from vnpipe.console import Console
from vnpipe.errors import ClipError
from vnpipe.execution import devices, threads, worker_placement
from vnpipe.execution.executors import ExecutorOptions, start_executor
from vnpipe.execution.ray_backend.actors import assign_cluster_workers
from vnpipe.execution.ray_backend.connection import init_ray
from vnpipe.execution.ray_backend.environment import configure_isolated_ray
from vnpipe.execution.worker_placement import WorkerPlacement, assign_local_workers
from vnpipe.stores.files import write_text_atomically

GIB = 1 << 30
MODEL_BYTES = GIB // 2  # a worker with a GPU then needs 2 GiB


@pytest.fixture(autouse=True)
def _worker_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(fault_injection.__file__).parent), os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def declare_machine(monkeypatch):
    def patch_hardware(core_count, memory_gib, free_gpu_gib=()):
        monkeypatch.setattr(worker_placement, "count_usable_cores", lambda: core_count)
        monkeypatch.setattr(
            worker_placement, "get_available_memory_bytes", lambda: memory_gib * GIB
        )
        monkeypatch.setattr(worker_placement, "_has_gpu_driver", lambda: bool(free_gpu_gib))
        monkeypatch.setattr(devices, "_count_cuda_devices", lambda: (len(free_gpu_gib), ""))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free_gpu_gib))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda n: (free_gpu_gib[n] * GIB, 0))

    return patch_hardware


@pytest.mark.parametrize(
    ("memory_gib", "max_workers", "task_count", "expected"),
    [(500, None, 999, [1] * 64), (4, None, 999, [22, 21, 21]), (500, 8, 2, [4, 4]), (0, 2, 9, [2])],
)
def test_cores_without_a_worker_become_threads(
    declare_machine, memory_gib, max_workers, task_count, expected
):
    declare_machine(64, memory_gib)
    placements = assign_local_workers(None, max_workers, task_count, MODEL_BYTES)
    assert [placement.thread_count for placement in placements] == expected


@pytest.mark.parametrize(
    ("memory_gib", "free_gpu_gib", "device", "expected"),
    [
        (500, [80, 7, 1], None, {"0": 16, "1": 3}),
        (8, [80, 80], "cuda", {"0": 2, "1": 2}),
        (500, [80, 8], "cuda:1", {"1": 4}),
        (500, [0, 1], None, {"1": 1}),
        (500, [80], "cpu", {"": 64}),
    ],
)
def test_workers_fit_in_memory_and_use_every_gpu(
    declare_machine, memory_gib, free_gpu_gib, device, expected
):
    declare_machine(64, memory_gib, free_gpu_gib)
    placements = assign_local_workers(device, None, 999, MODEL_BYTES)
    assert Counter(placement.gpu_id for placement in placements) == expected


def test_a_missing_device_is_rejected_before_any_worker_starts(declare_machine):
    declare_machine(2, 8, [8])
    with pytest.raises(InputError, match="no device cuda:1 here"):
        start_executor(ExecutorOptions(device="cuda:1", uses_device=True), 5, Console())


def test_an_unusable_gpu_is_reported(declare_machine, monkeypatch):
    declare_machine(1, 8, [8])
    monkeypatch.setattr(devices, "_count_cuda_devices", lambda: (0, "old driver"))
    with start_executor(ExecutorOptions(uses_device=True), 5, Console()) as executor:
        assert executor.description.endswith("on the CPU (CUDA does not work: old driver)")


def test_the_assigned_gpu_replaces_the_index_in_a_worker(declare_machine, monkeypatch):
    declare_machine(2, 8, [8])
    for name, value in WorkerPlacement("cuda", gpu_id="1").environment.items():
        monkeypatch.setenv(name, value)
    assert str(devices.Device.from_name("cuda:1").torch_device) == "cuda:0"
    assert devices.Device.from_name("cpu").is_cpu


def test_a_containers_memory_limit_applies(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9000))
    write_text_atomically(tmp_path / "proc/self/cgroup", "0::/job/step\n")
    write_text_atomically(tmp_path / "sys/fs/cgroup/job/step/memory.max", "max\n")
    assert threads.get_available_memory_bytes(tmp_path) == 9000
    write_text_atomically(tmp_path / "sys/fs/cgroup/job/memory.max", "4096\n")
    assert threads.get_available_memory_bytes(tmp_path) == 4096


@pytest.mark.parametrize(
    ("device", "max_workers", "task_count", "expected"),
    [
        (None, None, 999, (8, 0.25)),
        ("cuda", 12, 999, (12, 0.1666)),
        (None, None, 1, (1, 1)),
        ("cpu", None, 999, (72, 0)),
    ],
)
def test_cluster_workers_share_the_gpus(device, max_workers, task_count, expected):
    nodes = [{"CPU": 64, "GPU": 2, "memory": 200 * GIB}, {"CPU": 64, "memory": 10 * GIB}]
    placements = assign_cluster_workers(nodes, device, max_workers, task_count, MODEL_BYTES)
    assert (len(placements), placements[0].gpu_fraction) == expected


def collect_workers(executor, count):
    """Run tasks until `count` workers have responded, and return the GPU of each process."""
    workers = set()
    while len(workers) < count:
        workers |= {result for _, result in executor.run_tasks(describe_worker, range(8))}
    assert len(dict(workers)) == count  # no process has changed its GPU
    return dict(workers)


def wait_for_free_gpus(expected):
    import ray

    deadline = time.monotonic() + 30
    while ray.available_resources().get("GPU", 0) != expected:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_child_processes_see_only_their_gpu(declare_machine, monkeypatch):
    declare_machine(2, 64, [8, 8])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with start_executor(ExecutorOptions(uses_device=True), 9, Console()) as executor:
        assert executor.description == "2 workers in child processes, with 2 GPUs"
        assert sorted(collect_workers(executor, 2).values()) == ["3", "5"]


def test_ray_workers_keep_their_process_and_their_share_of_a_gpu(declare_machine, monkeypatch):
    declare_machine(3, 64, [8, 8])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with start_executor(ExecutorOptions(cluster=True, uses_device=True), 9, Console()) as executor:
        assert sorted(collect_workers(executor, 3).values()) in (["3", "5", "5"], ["3", "3", "5"])
        wait_for_free_gpus(0)
        results = dict(executor.run_tasks(inject_fault, ["crash", "home", *range(9)]))
        assert isinstance(results.pop("crash"), ClipError)
        assert results == {"home": str(Path.home())} | {n: n for n in range(9)}


def test_a_clusters_gpu_is_reserved_for_the_job_and_then_released():
    options = {"num_cpus": 2, "num_gpus": 1, "resources": {"TPU": 0}, "include_dashboard": False}
    options |= {"object_store_memory": 100 << 20, "_memory": 8 * GIB}
    with configure_isolated_ray() as directory, init_ray("local", _temp_dir=directory, **options):
        with (
            pytest.raises(InputError, match="Ray chooses each worker's GPU"),
            start_executor(ExecutorOptions(device="cuda:1", uses_device=True), 9, Console()),
        ):
            pass
        with start_executor(ExecutorOptions(uses_device=True), 9, Console()) as executor:
            assert list(collect_workers(executor, 2).values()) == ["0", "0"]
            wait_for_free_gpus(0)
        wait_for_free_gpus(1)
