"""A `TaskExecutor` whose workers are child processes.

`multiprocessing` is unsuitable: one crash breaks its whole pool, and its workers re-import the
caller's script.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from vnpipe.execution.scheduling import TaskExecutor
from vnpipe.execution.worker_placement import WorkerPlacement, describe_workers

SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_WORKER_CRASH_ERRORS = (EOFError, BrokenPipeError, pickle.UnpicklingError)


class _WorkerProcess:
    """One child process, which is restarted if it crashes."""

    def __init__(self, placement: WorkerPlacement) -> None:
        self._environment = SINGLE_THREAD_ENVIRONMENT | placement.environment
        self._lock = threading.Lock()
        self._is_stopped = False
        self._process = self._spawn_process()

    def run_task(self, task: Callable[[], Any]) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            # Pickled twice, so that the worker imports the task's modules on its main thread.
            pickle.dump(pickle.dumps(task), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except _WORKER_CRASH_ERRORS:
            with self._lock:
                if not self._is_stopped:
                    self.reap_process()
                    self._process = self._spawn_process()
            raise

    def stop_process(self) -> None:
        """Kill the process and prevent its restart."""
        with self._lock:
            self._is_stopped = True
            self._process.kill()

    def reap_process(self) -> None:
        """Kill the process, close its pipes and wait for it to exit."""
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _spawn_process(self) -> subprocess.Popen[bytes]:
        # Imports ignore entries of other types, such as the `Path` objects that notebooks append.
        import_path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve_tasks; serve_tasks()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **self._environment, "PYTHONPATH": import_path},
            start_new_session=True,  # only the driver receives Ctrl-C
        )


@contextmanager
def start_child_processes(placements: int | Sequence[WorkerPlacement]) -> Iterator[TaskExecutor]:
    """Yield an executor with a process for each placement, or with that number of processes.

    The processes are killed when the block exits.
    """
    if isinstance(placements, int):
        placements = [WorkerPlacement()] * placements
    workers, worker_count = list(map(_WorkerProcess, placements)), len(placements)
    idle_workers = queue.SimpleQueue[_WorkerProcess]()
    for worker in workers:
        idle_workers.put(worker)

    def dispatch_task(task: Callable[[], Any]) -> Any:
        worker = idle_workers.get()
        try:
            return worker.run_task(task)
        finally:
            idle_workers.put(worker)

    thread_pool = ThreadPoolExecutor(worker_count)
    try:
        yield TaskExecutor(
            description=describe_workers(placements, "in child processes"),
            submit=lambda task: thread_pool.submit(dispatch_task, task),
            max_pending_count=2 * worker_count,  # so that no worker idles while the driver commits
            worker_crash_errors=_WORKER_CRASH_ERRORS,
        )
    finally:
        for worker in workers:
            worker.stop_process()
        thread_pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.reap_process()


def serve_tasks() -> None:
    """Run a worker's main loop: read tasks from stdin, and exit as soon as the driver closes it."""
    result_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # output from libraries must not corrupt the results
    pickled_tasks = queue.SimpleQueue[bytes]()

    def receive_tasks() -> None:
        try:
            while True:
                pickled_tasks.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=receive_tasks, daemon=True).start()
    while True:
        result = pickle.loads(pickled_tasks.get())()
        with suppress(BrokenPipeError):
            pickle.dump(result, result_pipe)
            result_pipe.flush()
