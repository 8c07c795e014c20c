"""How many workers load a model on this machine, and the GPU and the threads of each."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

from vnpipe.console import format_count
from vnpipe.execution.threads import count_usable_cores, get_available_memory_bytes

DEVICE_VARIABLE = "VNPIPE_WORKER_DEVICE"
_THREAD_COUNT_VARIABLE = "VNPIPE_WORKER_THREADS"
# The memory of a worker without its weights: libraries, a batch, and any CUDA context.
_CPU_WORKER_BYTES, _GPU_WORKER_BYTES = 768 << 20, 1536 << 20
_MAX_WORKERS_PER_GPU = 16  # processes take turns on a GPU, so more only add decoding capacity


@dataclass(frozen=True)
class WorkerPlacement:
    """What one worker uses. A worker with a GPU sees no other, so its device is `cuda:0`."""

    device: str = ""  # "cpu", "cuda", "mps", or "" for the worker's own choice
    thread_count: int = 1
    gpu_id: str = ""  # as in CUDA_VISIBLE_DEVICES; "" if Ray chooses it
    gpu_fraction: float = 0  # to reserve on Ray
    cuda_error: str = ""  # why the worker uses the CPU on a machine that has a GPU

    @property
    def environment(self) -> dict[str, str]:
        variables = {DEVICE_VARIABLE: self.device, _THREAD_COUNT_VARIABLE: str(self.thread_count)}
        return variables | ({"CUDA_VISIBLE_DEVICES": self.gpu_id} if self.gpu_id else {})


def is_worker_process() -> bool:
    return DEVICE_VARIABLE in os.environ


def get_worker_thread_count() -> int:
    """Return the number of single-threaded calls of a model that this process may run at once."""
    return int(os.environ.get(_THREAD_COUNT_VARIABLE, 1))


def count_fitting_workers(memory_bytes: float, model_bytes: int, uses_gpu: bool) -> int:
    """Return how many workers fit in a host's or a GPU's `memory_bytes`."""
    return int(
        memory_bytes // (model_bytes + (_GPU_WORKER_BYTES if uses_gpu else _CPU_WORKER_BYTES))
    )


def assign_local_workers(
    device_name: str | None, max_workers: int | None, task_count: int, model_bytes: int
) -> list[WorkerPlacement]:
    """Return the placement of each worker, within the memory of this machine and its GPUs.

    On a CPU, the cores that get no worker of their own are divided among the workers as threads.
    """
    core_count = max_workers or count_usable_cores()
    device, cuda_error, free_bytes_by_gpu = _query_device(device_name)
    memory_limit = count_fitting_workers(
        get_available_memory_bytes(), model_bytes, device == "cuda"
    )
    worker_count = max(1, min(core_count, task_count, memory_limit))
    if not free_bytes_by_gpu:
        thread_count, remainder = divmod(core_count, worker_count)
        return [
            WorkerPlacement(device, thread_count + (n < remainder), cuda_error=cuda_error)
            for n in range(worker_count)
        ]
    gpu_slots = [
        [gpu_id] * min(count_fitting_workers(free_bytes, model_bytes, True), _MAX_WORKERS_PER_GPU)
        for gpu_id, free_bytes in free_bytes_by_gpu.items()
    ]
    gpu_ids = list(filter(None, chain.from_iterable(zip_longest(*gpu_slots))))[:worker_count]
    gpu_ids = gpu_ids or [max(free_bytes_by_gpu, key=free_bytes_by_gpu.__getitem__)]
    return [
        WorkerPlacement(device, 1, gpu_id, divide_gpu(gpu_ids.count(gpu_id))) for gpu_id in gpu_ids
    ]


def divide_gpu(worker_count: int) -> float:
    """Return each worker's fraction of a GPU, rounded down to Ray's resolution."""
    return 10_000 // worker_count / 10_000


def list_gpu_ids(placements: Sequence[WorkerPlacement]) -> list[str]:
    return list(dict.fromkeys(placement.gpu_id for placement in placements if placement.gpu_id))


def describe_workers(placements: Sequence[WorkerPlacement], location: str) -> str:
    """Return a phrase such as "8 workers on Ray, with 2 GPUs"."""
    gpu_count = round(sum(placement.gpu_fraction for placement in placements))
    gpus = f", with {format_count(gpu_count, 'GPU')}" if gpu_count else ""
    if placements and placements[0].cuda_error:
        gpus = f", on the CPU (CUDA does not work: {placements[0].cuda_error})"
    return f"{format_count(len(placements), 'worker')} {location}{gpus}"


def _query_device(name: str | None) -> tuple[str, str, dict[str, int]]:
    """Validate `name`. Return its type, any CUDA error, and the free bytes of each GPU to use."""
    if name == "cpu" or not (name or _has_gpu_driver()):  # importing PyTorch takes seconds
        return name or "", "", {}
    import torch

    from vnpipe.execution.devices import Device

    chosen = Device.from_name(name)
    device = chosen.torch_device
    if not chosen.is_cuda:
        return device.type, chosen.cuda_error, {}
    indices = [device.index] if ":" in (name or "") else range(torch.cuda.device_count())
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = {n: visible_ids.split(",")[n].strip() if visible_ids else str(n) for n in indices}
    return "cuda", "", {gpu_ids[n]: torch.cuda.mem_get_info(n)[0] for n in indices}


def _has_gpu_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # AMD's, which PyTorch also calls cuda
    return True
