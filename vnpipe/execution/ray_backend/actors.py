"""Workers that keep a model loaded, as Ray actors.

Tasks are unsuitable: a task's reservation of a GPU ends when it returns, but its process keeps the
model on that GPU, and may next be given another one.
"""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vnpipe.errors import InputError
from vnpipe.execution.worker_placement import WorkerPlacement, count_fitting_workers, divide_gpu

type NodeResources = Mapping[str, float]
type SubmitFunction = Callable[[Callable[[], Any]], Future[Any]]

_DEFAULT_WORKERS_PER_GPU = 4  # Ray does not report a GPU's memory; four fit in 8 GB


def select_gpu_nodes(nodes: Sequence[NodeResources], device: str | None) -> list[NodeResources]:
    """Return the nodes whose GPUs `--device` selects. Raise `InputError` if it cannot be met."""
    device = device and device.lower()
    if device not in (None, "cpu", "cuda"):
        raise InputError(
            f"On a cluster, --device must be cuda or cpu, got {device}: Ray chooses each worker's "
            "GPU. To limit the GPUs, set CUDA_VISIBLE_DEVICES for `ray start`."
        )
    gpu_nodes = [node for node in nodes if node.get("GPU") and device != "cpu"]
    if device == "cuda" and not gpu_nodes:
        raise InputError("No node of the Ray cluster has a GPU. Omit --device cuda.")
    return gpu_nodes


def assign_cluster_workers(
    nodes: Sequence[NodeResources],
    device: str | None,
    max_workers: int | None,
    task_count: int,
    model_bytes: int,
) -> list[WorkerPlacement]:
    """Return the placement of each worker. If the cluster has GPUs, every worker shares one."""

    def count_node_workers(node: NodeResources) -> int:
        memory_limit = count_fitting_workers(node.get("memory", 0), model_bytes, bool(gpu_nodes))
        return min(int(node.get("CPU", 0)), max(1, memory_limit))

    max_count = max(1, min(max_workers or task_count, task_count))
    gpu_nodes = [node for node in select_gpu_nodes(nodes, device) if node.get("CPU")]
    if not gpu_nodes:
        worker_count = max(1, min(max_count, sum(map(count_node_workers, nodes))))
        return [WorkerPlacement(device or "cpu")] * worker_count
    gpu_count = int(sum(node["GPU"] for node in gpu_nodes))
    node_limit = min(int(count_node_workers(node) // node["GPU"]) for node in gpu_nodes)
    workers_per_gpu = min(node_limit, max_count // gpu_count)
    workers_per_gpu = max(
        1, workers_per_gpu if max_workers else min(workers_per_gpu, _DEFAULT_WORKERS_PER_GPU)
    )
    placement = WorkerPlacement("cuda", gpu_fraction=divide_gpu(workers_per_gpu))
    return [placement] * min(max_count, gpu_count * workers_per_gpu)


class _Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        os.environ.update(environment)

    def run_task(self, task: Callable[[], Any]) -> Any:
        return task()


class _ActorPool:
    """Gives each task to an idle actor. An actor that Ray has not yet scheduled gets none."""

    def __init__(
        self, placements: Sequence[WorkerPlacement], environment: Mapping[str, str]
    ) -> None:
        import ray

        self._actor_type: Any = ray.remote(_Worker)
        self._environment = environment
        self._lock, self._is_stopped = threading.Lock(), False
        self._placements: dict[Any, WorkerPlacement] = {}
        self._idle_actors = queue.SimpleQueue[Any]()
        # Ray fills one GPU after another, so equal fractions must be adjacent.
        for placement in sorted(placements, key=lambda placement: placement.gpu_fraction):
            self._start_actor(replace(placement, gpu_id=""))  # Ray chooses the GPU

    def run_task(self, task: Callable[[], Any]) -> Any:
        import ray

        if (actor := self._idle_actors.get()) is None:
            self._idle_actors.put(None)
            raise CancelledError
        try:
            result = ray.get(actor.run_task.remote(task))
        except ray.exceptions.RayError:
            self._replace_actor(actor)
            raise
        self._idle_actors.put(actor)
        return result

    def stop_actors(self) -> None:
        import ray

        with self._lock:
            self._is_stopped = True
            self._idle_actors.put(None)  # wakes the threads that wait for an actor
            for actor in self._placements:
                ray.kill(actor)

    def _replace_actor(self, actor: Any) -> None:
        import ray

        with self._lock:
            if not self._is_stopped:
                ray.kill(actor)
                self._start_actor(self._placements.pop(actor))

    def _start_actor(self, placement: WorkerPlacement) -> None:
        actor = self._actor_type.options(num_cpus=1, num_gpus=placement.gpu_fraction).remote(
            {**self._environment, **placement.environment}
        )
        self._placements[actor] = placement
        # An actor that fails to start is queued too, so that a task reports its error.
        actor.__ray_ready__.remote().future().add_done_callback(
            lambda _: self._idle_actors.put(actor)
        )


@contextmanager
def start_actors(
    placements: Sequence[WorkerPlacement], environment: Mapping[str, str]
) -> Iterator[SubmitFunction]:
    """Yield a function that submits a task. The actors are killed when the block exits."""
    actor_pool, thread_pool = (
        _ActorPool(placements, environment),
        ThreadPoolExecutor(len(placements)),
    )
    try:
        yield lambda task: thread_pool.submit(actor_pool.run_task, task)
    finally:
        actor_pool.stop_actors()
        thread_pool.shutdown(cancel_futures=True)
