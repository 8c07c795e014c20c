import pytest

from vnpipe.execution.child_processes import _WorkerProcess

SPAWN_PROCESS = _WorkerProcess._spawn_process


@pytest.fixture(autouse=True)
def _spawned_workers(monkeypatch):
    """Start workers in new interpreters, instead of forking them as in the other tests."""
    monkeypatch.setattr(_WorkerProcess, "_spawn_process", SPAWN_PROCESS)
