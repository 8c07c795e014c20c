"""Running a task on many items, with bounded concurrency, retries and failure isolation."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from vnpipe.errors import ClipError, VnpipeError, WorkerLostError
from vnpipe.execution.process.watchdog import enforce_timeout


@dataclass(frozen=True)
class TaskExecutor:
    """A scheduler over a set of workers. Child processes and Ray each supply these fields."""

    description: str
    submit: Callable[[Callable[[], Any]], Future[Any]]
    max_pending_count: int  # batches that are submitted and not yet finished
    worker_crash_errors: tuple[type[BaseException], ...]  # what a future raises if its worker dies
    is_cluster: bool = False  # whether the workers may be on other machines

    def run_tasks[Item, Result](
        self,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        batch_size: int = 1,
        max_attempts: int = 2,
        timeout_seconds: float | None = None,
        warm_up: Callable[[], None] | None = None,
    ) -> Iterator[tuple[Item, Result | ClipError]]:
        """Yield each item with `task(item)`, or with the reason it failed, in completion order.

        Args:
            task: A picklable function. If it raises, only that item fails.
            items: The picklable arguments of `task`.
            batch_size: The maximum number of items sent to a worker at once.
            max_attempts: How often an item is run before a worker crash counts as its failure.
            timeout_seconds: The limit for one item. With a limit, `task` must send heartbeats.
            warm_up: Runs before each item, outside the timeout, for slow imports and compilation.

        Raises:
            VnpipeError: `task` raised one that is not a `ClipError`, which stops the whole job.
        """
        item_queue, retry_queue = deque(items), deque[tuple[list[Item], int]]()
        pending_futures: dict[Future[Any], tuple[list[Item], int]] = {}
        while item_queue or retry_queue or pending_futures:
            while (item_queue or retry_queue) and len(pending_futures) < self.max_pending_count:
                if retry_queue:
                    batch, attempt = retry_queue.popleft()
                else:  # batches shrink toward the end, so that the workers finish together
                    max_size = math.ceil(len(item_queue) / (4 * self.max_pending_count))
                    batch = [item_queue.popleft() for _ in range(min(batch_size, max_size))]
                    attempt = 1
                future = self.submit(partial(_run_batch, task, batch, timeout_seconds, warm_up))
                pending_futures[future] = batch, attempt

            for future in wait(pending_futures, return_when=FIRST_COMPLETED).done:
                batch, attempt = pending_futures.pop(future)
                try:
                    results = future.result()
                except self.worker_crash_errors:
                    if attempt < max_attempts:
                        # Any item of the batch, or none, may be the cause: retry each one alone.
                        retry_queue.extend(([item], attempt + 1) for item in batch)
                        continue
                    attempts = f" in each of {max_attempts} attempts" if max_attempts > 1 else ""
                    results = [
                        WorkerLostError(f"the worker crashed or hung{attempts}") for _ in batch
                    ]
                for item, result in zip(batch, results, strict=False):
                    if isinstance(result, VnpipeError) and not isinstance(result, ClipError):
                        raise result
                    yield item, result


def _run_batch[Item, Result](
    task: Callable[[Item], Result],
    batch: list[Item],
    timeout_seconds: float | None,
    warm_up: Callable[[], None] | None,
) -> list[Result | VnpipeError]:
    """Return each item's result or error. An error that must stop the job ends the list."""
    results: list[Result | VnpipeError] = []
    for item in batch:
        try:
            if warm_up is not None:
                warm_up()
            with nullcontext() if timeout_seconds is None else enforce_timeout(timeout_seconds):
                results.append(task(item))
        except ClipError as error:
            results.append(error)
        except VnpipeError as error:  # not specific to this item
            return [*results, error]
        except ImportError as error:
            return [*results, VnpipeError(f"A worker cannot start: {error}. Reinstall vnpipe.")]
        except OSError as error:  # the full message may hold an absolute path
            results.append(ClipError(f"I/O error ({error.strerror})"))
        except Exception as error:
            results.append(ClipError(f"unexpected {type(error).__name__}: {error}"))
    return results
