"""Runs clip tasks so that a model that hangs or crashes its worker fails only its own feature."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from vnpipe.errors import ClipError, InputError, WorkerLostError
from vnpipe.execution.process.watchdog import STALL_TIMEOUT_SECONDS, kill_after
from vnpipe.execution.scheduling import TaskExecutor
from vnpipe.pipeline.extraction.tasks import ClipResult, ClipTask, WorkerConfig, warm_up_worker
from vnpipe.stores.catalog.features.standard import STANDARD_FEATURES

type TaskResult = tuple[ClipTask, ClipResult | ClipError]

_BATCH_SIZE = 8


@dataclass(frozen=True)
class ClipRunner:
    executor: TaskExecutor
    config: WorkerConfig
    extract_clip: Callable[[ClipTask], ClipResult]
    timeout_seconds: float  # for one clip

    def load_models(self, task_count: int) -> None:
        """Load the models in each worker. Raise `InputError` if that fails."""
        names = [name for name in self.config.features if name not in STANDARD_FEATURES]
        worker_count = min(task_count, self.executor.max_pending_count // 2 or 1) if names else 0
        load = partial(_load_with_timeout, max(self.timeout_seconds, STALL_TIMEOUT_SECONDS))
        for _, error in self.executor.run_tasks(load, [self.config] * worker_count, max_attempts=1):
            if error:
                raise InputError(f"{', '.join(names)} can't be loaded: {error}.")

    def run_tasks(self, tasks: Sequence[ClipTask]) -> Iterator[TaskResult]:
        """Yield each task with its result.

        A clip is decoded once for all its features. Only if that loses the worker is it run again,
        in one part for the standard features and one for each of the others.
        """
        lost_tasks: dict[int, ClipTask] = {}
        for task, result in self._submit_tasks(tasks, _BATCH_SIZE, max_attempts=2):
            if not isinstance(result, WorkerLostError):
                yield task, result
            elif len(_split_task(task)) == 1:
                yield task, _combine_results([(task, result)])
            else:
                lost_tasks[task.row_index] = task

        parts = [part for task in lost_tasks.values() for part in _split_task(task)]
        results_by_row = defaultdict[int, list[TaskResult]](list)
        for part, result in self._submit_tasks(parts, 1, max_attempts=1):
            task, results = lost_tasks[part.row_index], results_by_row[part.row_index]
            results.append((part, result))
            if len(results) == len(_split_task(task)):  # a replacement is committed as a whole
                yield task, _combine_results(results)

    def _submit_tasks(
        self, tasks: Sequence[ClipTask], batch_size: int, *, max_attempts: int
    ) -> Iterator[TaskResult]:
        return self.executor.run_tasks(
            self.extract_clip,
            tasks,
            batch_size=batch_size,
            max_attempts=max_attempts,
            timeout_seconds=self.timeout_seconds,
            warm_up=partial(warm_up_worker, self.config),
        )


def _load_with_timeout(timeout_seconds: float, config: WorkerConfig) -> None:
    with kill_after(timeout_seconds):
        warm_up_worker(config)


def _split_task(task: ClipTask) -> list[ClipTask]:
    standard = tuple(name for name in task.features if name in STANDARD_FEATURES)
    groups = [standard, *((name,) for name in task.features if name not in standard)]
    return [replace(task, features=features) for features in groups if features]


def _combine_results(results: list[TaskResult]) -> ClipResult | ClipError:
    combined = ClipResult(None, {}, {}, ())
    for part, result in results:
        if isinstance(result, ClipError):
            if part.features[0] in STANDARD_FEATURES:
                return result  # the video is the cause
            result = ClipResult(None, {}, {part.features[0]: str(result)}, ())
        combined = ClipResult(
            combined.metadata or result.metadata,
            combined.written_features | result.written_features,
            combined.feature_errors | result.feature_errors,
            combined.notices or result.notices,
        )
    return combined
