"""`TaskExecutor` on child processes and on the embedded Ray, and the choice between them."""

import ipaddress
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import fault_injection
import psutil
import pytest
from fault_injection import inject_fault, simulate_crashes
from synthetic_videos import extract_and_open, run_cli_subprocess

import vnpipe
from vnpipe.console import Console
from vnpipe.errors import ClipError
from vnpipe.execution.child_processes import start_child_processes
from vnpipe.execution.executors import RAY_MIN_CLIPS, ExecutorOptions, start_executor
from vnpipe.execution.ray_backend.directories import create_ray_directory
from vnpipe.execution.ray_backend.environment import configure_isolated_ray
from vnpipe.execution.ray_backend.executor import start_embedded_ray


@pytest.fixture(autouse=True)
def _worker_environment(monkeypatch, tmp_path):
    """Hide any cluster that runs on this machine, and let workers import `fault_injection`."""
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(fault_injection.__file__).parent), os.pathsep)


@pytest.mark.parametrize("start_workers", [start_child_processes, start_embedded_ray])
def test_crash_hang_timeout_or_exception_fails_only_its_item(start_workers):
    items = [*range(20), "crash", "hang", "slow", "raise", *range(20, 40)]
    with start_workers(2) as executor:
        results = dict(executor.run_tasks(inject_fault, items, batch_size=4, timeout_seconds=0.5))
    errors = {item: str(error) for item, error in results.items() if isinstance(error, ClipError)}
    assert [results[item] for item in range(40)] == list(range(40))
    assert "crashed" in errors["crash"]
    assert "hung" in errors["hang"]
    assert "--time-limit" in errors["slow"]
    assert "invalid file" in errors["raise"]


@pytest.mark.parametrize(
    ("crash_count", "expected"), [(2, "3"), (3, "the worker crashed or hung in each of 3 attempts")]
)
def test_crashed_item_is_retried_up_to_max_attempts(tmp_path, crash_count, expected):
    task, counter_path = partial(simulate_crashes, crash_count), tmp_path / "attempts"
    with start_child_processes(1) as executor:
        [(_, result)] = executor.run_tasks(task, [counter_path], max_attempts=3)
    assert (str(result), counter_path.stat().st_size) == (expected, 3)


def test_warm_up_does_not_count_toward_the_timeout():
    options = {"timeout_seconds": 0.2, "warm_up": partial(time.sleep, 0.5)}
    with start_child_processes(1) as executor:
        assert dict(executor.run_tasks(inject_fault, ["a"], **options)) == {"a": "a"}


def test_embedded_ray_uses_only_loopback_and_restores_the_process():
    environment, sigterm_handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
    file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    existing_children = psutil.Process().children(recursive=True)
    with start_embedded_ray(1) as executor:
        results = dict(executor.run_tasks(inject_fault, ["home"]))
        daemons = set(psutil.Process().children(recursive=True)) - set(existing_children)
        connections = []
        for process in [psutil.Process(), *daemons]:
            with suppress(psutil.NoSuchProcess):
                connections += process.net_connections("tcp")

    assert sum(connection.status == psutil.CONN_LISTEN for connection in connections) >= 3
    for connection in connections:
        for endpoint in filter(None, [connection.laddr, connection.raddr]):
            assert ipaddress.ip_address(endpoint.ip.removeprefix("::ffff:")).is_loopback
    assert results == {"home": str(Path.home())}
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == (environment, sigterm_handler)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == file_limits
    for process in psutil.wait_procs(daemons, timeout=10)[1]:
        assert process.status() == psutil.STATUS_ZOMBIE


def test_without_a_cluster_the_embedded_ray_writes_the_same_store(clips):
    process = run_cli_subprocess("extract", clips, "--out", "ray.zarr", "--size", 32, "--cluster")
    assert process.returncode == 0, process.stderr
    assert "No Ray cluster is named or running" in process.stderr
    assert "workers on Ray" in process.stderr or "worker on Ray" in process.stderr
    assert vnpipe.open_store("ray.zarr").clips == extract_and_open(clips)[1].clips


def test_unreachable_named_cluster_is_an_error(clips):
    with socket.socket() as idle_socket:
        idle_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{idle_socket.getsockname()[1]}"
        process = run_cli_subprocess("extract", clips, "--address", address)
    assert process.returncode == 1
    assert f"No Ray cluster responds at {address}" in process.stderr


EXISTING_RAY_SCRIPT = """
import subprocess, sys, vnpipe
from vnpipe.execution.ray_backend.environment import configure_isolated_ray

with configure_isolated_ray() as ray_directory:
    import ray
    options = {"include_dashboard": False, "resources": {"TPU": 0}, "_temp_dir": ray_directory}
    address = ray.init("local", num_cpus=1, **options).address_info["gcs_address"]
    arguments = ["extract", "videos", "--out", "joined.zarr", "--size", "32", "--address", address]
    subprocess.run([sys.executable, "-m", "vnpipe", *arguments], check=True)
    vnpipe.extract("videos", out="shared.zarr", size=32)
    assert ray.is_initialized()
    ray.shutdown()
"""


def test_running_cluster_is_joined_and_the_callers_ray_stays_initialized(clips):
    command = [sys.executable, "-c", EXISTING_RAY_SCRIPT]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("1 worker on the Ray cluster") == 2
    expected = extract_and_open(clips)[1].clips
    assert vnpipe.open_store("joined.zarr").clips == expected
    assert vnpipe.open_store("shared.zarr").clips == expected


def test_ray_startup_timeout_falls_back_to_child_processes(monkeypatch, capsys):
    daemons = []

    def simulate_timeout(*_, _temp_dir, **__):
        """Raise a plain `Exception` and leave a daemon running, as `ray.init` does."""
        command = [sys.executable, "-c", "input()", _temp_dir]
        daemons.append(subprocess.Popen(command, stdin=subprocess.PIPE))
        raise Exception("The current node timed out during startup.")

    with configure_isolated_ray():
        monkeypatch.setattr("ray.init", simulate_timeout)
    with start_executor(ExecutorOptions(workers=1), RAY_MIN_CLIPS, Console()) as executor:
        assert dict(executor.run_tasks(inject_fault, ["a"])) == {"a": "a"}
    assert "timed out during startup.\nFalling back to child processes" in capsys.readouterr().err
    assert daemons[0].wait(timeout=10) == -signal.SIGKILL


KILLED_JOB_SCRIPT = """
import os, signal
from vnpipe.execution.ray_backend.directories import create_ray_directory

with create_ray_directory() as directory:
    print(directory, end="", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_next_job_removes_only_the_ray_directory_of_a_killed_job():
    command = [sys.executable, "-c", KILLED_JOB_SCRIPT]
    abandoned = Path(subprocess.run(command, capture_output=True, text=True).stdout)
    with (
        create_ray_directory() as in_use,
        tempfile.TemporaryDirectory(prefix="vn", dir=abandoned.parent) as unrelated,
        start_executor(ExecutorOptions(workers=1), 1, Console()),
    ):
        assert not abandoned.exists()
        assert Path(in_use).exists()
        assert Path(unrelated).exists()
