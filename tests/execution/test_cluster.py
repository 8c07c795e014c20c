"""A real Ray cluster of two nodes, on loopback."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from synthetic_videos import (
    CLI_COMMAND,
    extract_and_open,
    make_panning_frames,
    run_cli_subprocess,
    write_class_directories,
    write_video,
)

import vnpipe
from vnpipe import InputError, VnpipeError
from vnpipe.execution.ray_backend.environment import configure_isolated_ray
from vnpipe.pipeline.extraction.tasks import extract_clip
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.backends.sentinel import write_sentinel
from vnpipe.trainers.folds.cluster import plan_fold_resources


@pytest.fixture(scope="module")
def cluster():
    with configure_isolated_ray() as ray_directory:
        from ray.cluster_utils import Cluster

        os.environ["RAY_TMPDIR"] = ray_directory  # so that other processes do not discover it
        node_options = {
            "num_cpus": 1,
            "num_gpus": 0,
            "resources": {"TPU": 0},
            "object_store_memory": 100 << 20,
        }
        head_options = {**node_options, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head_options)
        cluster.second_node = cluster.add_node(**node_options)
        try:
            yield cluster
        finally:
            cluster.shutdown()


def list_workers(node):
    return psutil.Process(node.all_processes["raylet"][0].process.pid).children()


def kill_busy_worker(node):
    """Kill a worker of `node` that is running a task, and return whether there was one."""
    for worker in list_workers(node):
        with suppress(psutil.Error):
            if "ray::_run_task" in " ".join(worker.cmdline()):
                worker.kill()
                return True
    return False


def wait_until(condition, process):
    """Poll `condition`, and fail if `process` exits first."""
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def test_folds_are_retried_after_a_worker_crash_and_match_local_training(cluster, clips):
    write_video(clips / "fight/1.mp4", make_panning_frames(30, 3, seed=101))  # several windows
    store = extract_and_open(clips, frames="all")[0].store
    options = {"folds": 2, "epochs": 2, "size": 16}
    command = [*CLI_COMMAND, "train", "violencenet", "--store", store, "--out", "remote"]
    command += [f"--{name}={value}" for name, value in options.items()]
    command += ["--address", cluster.address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: kill_busy_worker(cluster.head_node), process)
        stderr = process.stderr.read()
    assert process.returncode == 0, stderr
    assert "Training: 2/2" in stderr
    vnpipe.train("violencenet", store, out="local", quiet=True, **options)
    assert Path("remote/predictions.csv").read_text() == Path("local/predictions.csv").read_text()


def test_path_that_resolves_differently_on_the_nodes_is_rejected(cluster, clips, tmp_path):
    Path("local.zarr").mkdir()
    # /proc/self differs between processes, as /tmp does between nodes.
    process = run_cli_subprocess(
        "extract", clips, "--out", "/proc/self/cwd/local.zarr", "--address", cluster.address
    )
    assert process.returncode == 1
    assert "The node " in process.stderr
    assert "does not share the store" in process.stderr
    process = run_cli_subprocess(
        "extract", "/proc/self/cwd/videos", "--out", "a.zarr", "--address", cluster.address
    )
    assert "does not see /proc/self/cwd/videos/" in process.stderr
    assert not list(tmp_path.glob("*.zarr/*"))


def test_node_that_joins_late_does_not_write_to_unshared_storage(tmp_path):
    with write_sentinel(DirectoryBackend(tmp_path), "sentinel") as sentinel:
        (tmp_path / "sentinel").write_text("the token of an earlier job")
        with pytest.raises(VnpipeError, match="does not see"):
            extract_clip(sentinel, None, None)


def test_both_nodes_extract_and_a_node_failure_loses_no_clip(cluster, source):
    write_class_directories(source, clips_per_class=30, frames=16)

    def is_extracting(node):
        with suppress(psutil.Error):
            files = (file for worker in list_workers(node) for file in worker.open_files())
            return any("remote.zarr" in file.path for file in files)

    command = [*CLI_COMMAND, "extract", source, "--out", "remote.zarr"]
    command += ["--address", cluster.address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: is_extracting(cluster.head_node), process)
        wait_until(lambda: is_extracting(cluster.second_node), process)
        cluster.remove_node(cluster.second_node, allow_graceful=False)
        assert process.wait() == 0, process.stderr.read()
    _, local_store = extract_and_open(source, size=224, workers=2)
    assert vnpipe.verify("remote.zarr", quiet=True).digest == local_store.digest


@dataclass(frozen=True)
class FakeRun:
    path: Path


@dataclass(frozen=True)
class FakeJob:
    run: FakeRun
    folds: dict
    device: str | None


@pytest.mark.parametrize(
    ("gpu_count", "device", "expected"),
    [(0, None, (False, 8, "cpu")), (4, "CPU", (False, 8, "cpu")), (4, "cuda", (True, 4, "cuda"))],
)
def test_fold_uses_a_gpu_only_if_it_reserves_one(gpu_count, device, expected):
    trainer = plan_fold_resources([{"CPU": 16, "GPU": gpu_count}], device)
    [fold_job] = trainer.split_job(FakeJob(FakeRun(Path("run")), {1: None}, device))
    assert (trainer.has_gpus, trainer.cores_per_fold, fold_job.device) == expected


@pytest.mark.parametrize(
    ("gpu_count", "device", "expected"),
    [(2, "cuda:1", "CUDA_VISIBLE_DEVICES"), (0, "cuda", "No node"), (0, "mps", "cuda or cpu")],
)
def test_device_that_the_cluster_cannot_provide_is_rejected(gpu_count, device, expected):
    with pytest.raises(InputError, match=expected):
        plan_fold_resources([{"CPU": 4, "GPU": gpu_count}], device)
