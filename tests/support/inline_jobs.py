"""Runs the real tasks of `extract` in the test process, and injects interrupts and kills."""

from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from itertools import count

import pytest
from typer.testing import CliRunner

from vnpipe.cli import app
from vnpipe.execution import child_processes, scheduling
from vnpipe.pipeline.extraction import job, runner, tasks
from vnpipe.stores.backends.base import LOCK_KEY
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.backends.s3 import S3Backend


class SimulatedKill(BaseException):
    pass


def submit_inline(task):
    future = Future()
    future.set_result(task())
    return future


def patch_executor(monkeypatch):
    """Replace the child processes with an executor that runs tasks synchronously."""
    executor = scheduling.TaskExecutor("this process", submit_inline, 1, ())
    monkeypatch.setattr(child_processes, "start_child_processes", lambda _: nullcontext(executor))
    # pytest's timeout uses SIGALRM, and the warm-up changes process-wide thread settings.
    monkeypatch.setattr(scheduling, "enforce_timeout", lambda _: nullcontext())
    monkeypatch.setattr(runner, "kill_after", lambda _: nullcontext())
    monkeypatch.setattr(runner, "warm_up_worker", tasks.load_extractor)


@contextmanager
def interrupt_after_clips(clip_count):
    """Raise `KeyboardInterrupt` after `clip_count` clips are recorded and one more is written."""
    extract_clip, call_indices = job.extract_clip, count()

    def extract_until_interrupt(*arguments, **options):
        result = extract_clip(*arguments, **options)
        if next(call_indices) == clip_count:
            raise KeyboardInterrupt
        return result

    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(job, "extract_clip", extract_until_interrupt)
        yield


@contextmanager
def kill_after_writes(write_count):
    """Simulate SIGKILL after `write_count` writes and moves: no later change takes effect."""
    attempted_write_count = 0

    def wrap_write(write):
        def write_until_killed(*arguments, **options):
            nonlocal attempted_write_count
            attempted_write_count += 1
            if attempted_write_count > write_count:
                raise SimulatedKill
            return write(*arguments, **options)

        return write_until_killed

    def wrap_delete(delete_file):
        def delete_until_killed(backend, key):
            if attempted_write_count <= write_count or key == LOCK_KEY:  # a lease would expire
                delete_file(backend, key)

        return delete_until_killed

    with pytest.MonkeyPatch.context() as patch, suppress(SimulatedKill):
        for backend_type in DirectoryBackend, S3Backend:
            for name in "open_atomic_writer", "move_file":
                patch.setattr(backend_type, name, wrap_write(getattr(backend_type, name)))
            patch.setattr(backend_type, "delete_file", wrap_delete(backend_type.delete_file))
        yield


def run_cli_in_process(*arguments):
    """Return the exit status and the output of the command line."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output
