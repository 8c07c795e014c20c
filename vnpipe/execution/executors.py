"""Choosing an executor: Ray, embedded or external, or child processes for a small job."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from vnpipe.console import Console
from vnpipe.errors import InputError
from vnpipe.execution import child_processes
from vnpipe.execution.ray_backend.actors import assign_cluster_workers
from vnpipe.execution.ray_backend.connection import (
    RayStartError,
    connect_to_cluster,
    find_cluster_address,
    is_ray_initialized,
)
from vnpipe.execution.ray_backend.directories import remove_abandoned_ray_directories
from vnpipe.execution.ray_backend.executor import (
    create_actor_executor,
    start_embedded_ray,
    use_existing_ray,
)
from vnpipe.execution.ray_backend.nodes import list_node_resources
from vnpipe.execution.scheduling import TaskExecutor
from vnpipe.execution.threads import count_usable_cores
from vnpipe.execution.worker_placement import WorkerPlacement, assign_local_workers

RAY_MIN_CLIPS = 1000  # Ray takes 4 to 6 s to start and stop, which would dominate a smaller job


@dataclass(frozen=True)
class ExecutorOptions:
    """The values of `--workers`, `--cluster`, `--address` and `--device`."""

    workers: int | None = None  # by default, one for each core
    cluster: bool = False
    address: str | None = None
    device: str | None = None  # by default, the fastest one
    uses_device: bool = False  # whether the tasks load a model on `device`
    model_bytes: int = 0  # the size of the weights that each worker loads

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise InputError(f"--workers must be at least 1, got {self.workers}.")

    def count_local_workers(self, task_count: int) -> int:
        """Return the number of workers to start on this machine for `task_count` tasks."""
        return min(self.workers or count_usable_cores(), task_count)


def start_executor(
    options: ExecutorOptions, clip_count: int, console: Console
) -> AbstractContextManager[TaskExecutor]:
    """Return the executor for a job of `clip_count` clips. The caller's Ray takes precedence."""
    remove_abandoned_ray_directories()
    if is_ray_initialized():
        return _use_cluster(options, clip_count, None)
    is_ray_requested = options.cluster or options.address
    if is_ray_requested:
        if address := find_cluster_address(options.address):
            return _use_cluster(options, clip_count, address)
        console.print_message("No Ray cluster is named or running, so the embedded Ray is used.")
    workers = (
        assign_local_workers(options.device, options.workers, clip_count, options.model_bytes)
        if options.uses_device
        else options.count_local_workers(clip_count)
    )
    if not is_ray_requested and clip_count < RAY_MIN_CLIPS:
        return child_processes.start_child_processes(workers)
    return _start_ray_with_fallback(workers, console)


@contextmanager
def _use_cluster(
    options: ExecutorOptions, clip_count: int, address: str | None
) -> Iterator[TaskExecutor]:
    """Yield an executor on the cluster at `address`, or on the caller's Ray for None."""
    with ExitStack() as stack:
        if address:
            stack.enter_context(connect_to_cluster(address))
        if options.uses_device:
            placements = assign_cluster_workers(
                list_node_resources(),
                options.device,
                options.workers,
                clip_count,
                options.model_bytes,
            )
            yield stack.enter_context(create_actor_executor(placements))
        else:
            yield stack.enter_context(use_existing_ray(options.workers))


@contextmanager
def _start_ray_with_fallback(
    workers: int | Sequence[WorkerPlacement], console: Console
) -> Iterator[TaskExecutor]:
    with ExitStack() as stack:
        try:
            executor = stack.enter_context(start_embedded_ray(workers))
        except RayStartError as error:
            console.print_message(f"{error}\nFalling back to child processes.")
            executor = stack.enter_context(child_processes.start_child_processes(workers))
        yield executor
