"""Training folds as Ray tasks, with one GPU each if the cluster has GPUs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from vnpipe.console import Console
from vnpipe.errors import ClipError, VnpipeError
from vnpipe.execution.ray_backend.actors import select_gpu_nodes
from vnpipe.execution.ray_backend.connection import (
    connect_to_cluster,
    find_cluster_address,
    is_ray_initialized,
)
from vnpipe.execution.ray_backend.executor import use_existing_ray
from vnpipe.execution.ray_backend.nodes import NodeCheck, check_nodes, list_node_resources
from vnpipe.models.options import TrainOptions
from vnpipe.models.runs import SENTINEL_NAME
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.backends.sentinel import StorageSentinel, write_sentinel
from vnpipe.stores.locations import Location
from vnpipe.stores.reader import Store
from vnpipe.trainers.folds.job import TrainingJob

_MAX_CORES_PER_FOLD = 8  # the data loader uses no more
_MAX_FOLD_ATTEMPTS = 4  # a fold whose worker or node is lost resumes from its checkpoint


@dataclass(frozen=True)
class ClusterTrainer:
    """Trains each fold in a Ray task that reserves `cores_per_fold` cores, and a GPU if any."""

    has_gpus: bool
    cores_per_fold: int

    def train_folds(
        self, jobs: Sequence[TrainingJob], stores: Sequence[Store], console: Console
    ) -> None:
        """Verify that every node sees the run directory and `stores`, then train `jobs`."""
        fold_jobs = [fold_job for job in jobs for fold_job in self.split_job(job)]
        with (
            write_sentinel(DirectoryBackend(jobs[0].run.path), SENTINEL_NAME) as sentinel,
            use_existing_ray(
                len(fold_jobs), cores_per_task=self.cores_per_fold, gpus_per_task=int(self.has_gpus)
            ) as executor,
        ):
            _check_shared_storage(sentinel, stores)
            task = partial(_train_fold, sentinel, self.cores_per_fold)
            results = executor.run_tasks(task, fold_jobs, max_attempts=_MAX_FOLD_ATTEMPTS)
            for job, error in console.track_progress(results, len(fold_jobs), "Training", "folds"):
                if isinstance(error, ClipError):
                    (fold_number,) = job.folds
                    raise VnpipeError(f"Fold {fold_number} of {job.run.path} failed: {error}")

    def split_job(self, job: TrainingJob) -> list[TrainingJob]:
        """Return one job for each fold, with an absolute path and the worker's device."""
        # Ray shows a task only its reserved GPU, but hides none from a task that reserved none.
        device = job.device if self.has_gpus else "cpu"
        run = replace(job.run, path=job.run.path.absolute())
        return [
            replace(job, run=run, folds={fold_number: fold}, device=device)
            for fold_number, fold in job.folds.items()
        ]


@contextmanager
def open_cluster_trainer(
    options: TrainOptions, console: Console
) -> Iterator[ClusterTrainer | None]:
    """Connect to the requested cluster and yield its trainer, or None to train in this process."""
    with ExitStack() as stack:
        is_requested = options.cluster or bool(options.address)
        if is_requested and not is_ray_initialized():
            if address := find_cluster_address(options.address):
                stack.enter_context(connect_to_cluster(address))
            else:
                console.print_message("No Ray cluster is named or running, so training is local.")
        if is_requested and is_ray_initialized():
            yield plan_fold_resources(list_node_resources(), options.device)
        else:
            yield None


def plan_fold_resources(
    node_resources: Sequence[Mapping[str, float]], device: str | None
) -> ClusterTrainer:
    """Return a trainer whose reservation for a fold fits the nodes and `--device`."""
    gpu_nodes = select_gpu_nodes(node_resources, device)
    cores_per_gpu = [node.get("CPU", 0) / node["GPU"] for node in gpu_nodes]
    cores_per_node = [node["CPU"] for node in node_resources if node.get("CPU")]
    core_count = int(min(cores_per_gpu or cores_per_node or [1]))
    return ClusterTrainer(bool(cores_per_gpu), min(_MAX_CORES_PER_FOLD, core_count))


def _check_shared_storage(sentinel: StorageSentinel, stores: Sequence[Store]) -> None:
    checks: dict[str, NodeCheck] = {f"does not share {sentinel.backend}": sentinel.is_visible}
    for store in stores:
        checks[f"does not see {store.path}"] = partial(_read_clip_ids, store.path)
    check_nodes(checks)


def _read_clip_ids(location: Location) -> list[str]:
    return Store(location).clip_ids


def _train_fold(sentinel: StorageSentinel, core_count: int, job: TrainingJob) -> None:
    torch.set_num_threads(max(1, core_count))
    sentinel.require_visible()
    job.train_folds(Console(quiet=True))
