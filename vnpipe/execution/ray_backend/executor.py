"""A `TaskExecutor` on Ray: an embedded instance, an external cluster, or the caller's session."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from vnpipe.console import format_count
from vnpipe.errors import VnpipeError
from vnpipe.execution.ray_backend.actors import start_actors
from vnpipe.execution.ray_backend.connection import init_ray
from vnpipe.execution.ray_backend.environment import configure_isolated_ray, patch_environment
from vnpipe.execution.scheduling import TaskExecutor
from vnpipe.execution.worker_placement import WorkerPlacement, describe_workers, list_gpu_ids

_OBJECT_STORE_BYTES = 100 << 20  # only small records pass through the object store


@contextmanager
def start_embedded_ray(workers: int | Sequence[WorkerPlacement]) -> Iterator[TaskExecutor]:
    """Yield an executor on a private Ray that listens only on loopback.

    `workers` is the number of workers, or the placement of each if they load a model.
    """
    home_directory = str(Path.home())
    worker_count, gpu_ids = (
        (workers, []) if isinstance(workers, int) else (len(workers), list_gpu_ids(workers))
    )
    with (
        configure_isolated_ray() as ray_directory,
        patch_environment({"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)} if gpu_ids else {}),
        init_ray(
            "local",
            num_cpus=worker_count,
            num_gpus=len(gpu_ids),
            resources={"TPU": 0},  # detecting TPUs would query a cloud metadata address
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=ray_directory,
        ),
    ):
        os.environ["HOME"] = home_directory  # the daemons have inherited the temporary HOME by now
        description = f"{format_count(worker_count, 'worker')} on Ray"
        with (
            _create_executor(description, 2 * worker_count, home_directory)
            if isinstance(workers, int)
            else create_actor_executor(workers, home_directory)
        ) as executor:
            yield executor


@contextmanager
def create_actor_executor(
    placements: Sequence[WorkerPlacement], home_directory: str | None = None
) -> Iterator[TaskExecutor]:
    """Yield an executor whose workers are actors. Only an embedded Ray sets the home."""
    is_cluster = home_directory is None
    environment = {} if home_directory is None else {"HOME": home_directory}
    with _convert_ray_errors(), start_actors(placements, environment) as submit_task:
        yield TaskExecutor(
            description=describe_workers(
                placements, "on the Ray cluster" if is_cluster else "on Ray"
            ),
            submit=submit_task,
            max_pending_count=2 * len(placements),
            worker_crash_errors=_get_crash_errors(),
            is_cluster=is_cluster,
        )


def use_existing_ray(
    max_workers: int | None, *, cores_per_task: int = 1, gpus_per_task: int = 0
) -> AbstractContextManager[TaskExecutor]:
    """Return an executor on the Ray that this process is connected to. It leaves Ray running."""
    import ray

    core_count = max(1, int(ray.cluster_resources().get("CPU", 0)))
    worker_count = min(max_workers or core_count, core_count)
    return _create_executor(
        f"{format_count(worker_count, 'worker')} on the Ray cluster",
        max_workers or 2 * core_count,
        cores_per_task=cores_per_task,
        gpus_per_task=gpus_per_task,
    )


@contextmanager
def _create_executor(
    description: str,
    max_pending_count: int,
    home_directory: str | None = None,
    *,
    cores_per_task: int = 1,
    gpus_per_task: int = 0,
) -> Iterator[TaskExecutor]:
    """Yield an executor, and cancel its tasks on exit. Only an embedded Ray sets the home."""
    import ray

    # `TaskExecutor` does the retries, so Ray's are disabled.
    decorator = ray.remote(num_cpus=cores_per_task, num_gpus=gpus_per_task, max_retries=0)
    remote_function = decorator(_run_task)
    pending_references: dict[Future[Any], Any] = {}

    def submit_task(task: Callable[[], Any]) -> Future[Any]:
        reference = remote_function.remote(task, home_directory)
        future: Future[Any] = reference.future()
        pending_references[future] = reference
        future.add_done_callback(pending_references.pop)
        return future

    try:
        with _convert_ray_errors():
            yield TaskExecutor(
                description=description,
                submit=submit_task,
                max_pending_count=max_pending_count,
                worker_crash_errors=_get_crash_errors(),
                is_cluster=home_directory is None,
            )
    finally:
        for reference in pending_references.copy().values():
            ray.cancel(reference, force=True)


def _get_crash_errors() -> tuple[type[BaseException], ...]:
    from ray import exceptions

    return (
        exceptions.WorkerCrashedError,
        exceptions.RayActorError,
        exceptions.NodeDiedError,
        exceptions.OutOfMemoryError,
        exceptions.ObjectLostError,
    )


@contextmanager
def _convert_ray_errors() -> Iterator[None]:
    from ray.exceptions import RayError

    try:
        yield
    except RayError as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise VnpipeError(f"Ray could not run the job: {reason}") from error


def _run_task(task: Callable[[], Any], home_directory: str | None) -> Any:
    if home_directory is not None:
        os.environ["HOME"] = home_directory  # for caches and S3 settings
    return task()
