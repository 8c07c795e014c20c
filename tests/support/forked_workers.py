"""Starts the worker processes of `extract` by forking a server that has imported their modules.

A new interpreter takes about a second to import them. A forked worker is still a separate process
with the same pipes, timeouts and crash handling.
"""

import multiprocessing
import os
import sys

from vnpipe.execution import child_processes

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["__main__", __name__, "worker_preload"])


class ForkedProcess:
    """The part of `subprocess.Popen` that `_WorkerProcess` uses."""

    def __init__(self, environment):
        task_reader, task_writer = _CONTEXT.Pipe(duplex=False)
        result_reader, result_writer = _CONTEXT.Pipe(duplex=False)
        with task_reader, task_writer, result_reader, result_writer:
            arguments = task_reader, result_writer, environment
            self._process = _CONTEXT.Process(target=_run_worker, args=arguments)
            self._process.start()  # it inherits the working directory and `sys.path`
            self.stdin = os.fdopen(os.dup(task_writer.fileno()), "wb")
            self.stdout = os.fdopen(os.dup(result_reader.fileno()), "rb")

    def kill(self):
        self._process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.join()
        self.stdout.close()
        self.stdin.close()


def _run_worker(task_reader, result_writer, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(result_writer.fileno(), 1)
    sys.stdin = os.fdopen(task_reader.fileno())
    child_processes.serve_tasks()


def fork_worker(worker):
    """A replacement for `_WorkerProcess._spawn_process`."""
    return ForkedProcess(os.environ | worker._environment)
