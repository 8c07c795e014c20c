"""Running `extract` again after source changes, write errors, interrupts and kills."""

import os
import resource
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import zarr
from synthetic_videos import (
    CLI_COMMAND,
    extract_and_open,
    make_panning_frames,
    read_file_contents,
    run_cli_subprocess,
    write_class_directories,
    write_video,
)

import vnpipe
from vnpipe import InputError, VnpipeError
from vnpipe.stores.backends.directory import DirectoryBackend


def get_digests(store):
    return {clip.clip_id: clip.digests for clip in store.clips}


def test_a_finished_store_is_not_modified(clips):
    before = read_file_contents(store_path := extract_and_open(clips)[0].store)
    # With no recipe options, the stored recipe is used.
    assert vnpipe.extract(clips, out=store_path, quiet=True).extracted == 0
    assert read_file_contents(store_path) == before


def test_only_new_changed_and_failed_clips_are_extracted_again(clips, tmp_path):
    (clips / "fight/corrupt.mp4").write_text("not yet downloaded")
    extract_and_open(clips)
    write_video(clips / "fight/corrupt.mp4", make_panning_frames(10, seed=7))
    write_video(clips / "fight/0.mp4", make_panning_frames(10, seed=8))
    write_video(clips / "fight/new.mp4", make_panning_frames(40, seed=9))
    os.utime(clips / "normal/0.mp4", (0, 0))

    result, store = extract_and_open(clips)
    assert (result.extracted, result.failures, store.recipe.frames) == (3, {}, 10)
    assert store.clip_ids[-1] == "fight/new.mp4"
    assert get_digests(store) == get_digests(
        extract_and_open(clips, tmp_path / "fresh.zarr", frames=10)[1]
    )


def test_a_new_feature_is_added_without_rewriting_the_others(clips, tmp_path):
    store_path = extract_and_open(clips, features="flow")[0].store
    modification_times = {path: path.stat().st_mtime_ns for path in store_path.glob("flow/c*")}
    _, store = extract_and_open(clips, features="rgb")
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    assert get_digests(store) == get_digests(
        extract_and_open(clips, tmp_path / "b.zarr", features="flow,rgb")[1]
    )


def test_a_clip_moved_to_the_other_class_is_relabeled_not_duplicated(clips):
    extract_and_open(clips)
    (clips / "fight/1.mp4").rename(clips / "normal/moved.mp4")
    result, store = extract_and_open(clips)
    assert result.extracted == 0
    assert dict(zip(store.clip_ids, store.labels, strict=True))["normal/moved.mp4"] == 0
    assert len(store) == 4


def test_a_clip_whose_video_was_deleted_is_kept(clips):
    before = get_digests(extract_and_open(clips)[1])
    (clips / "fight/1.mp4").unlink()
    assert get_digests(extract_and_open(clips)[1]) == before
    store = extract_and_open(clips, features="spectrogram")[1]
    assert get_digests(store)["fight/1.mp4"] == before["fight/1.mp4"]
    selected_ids = store.select_clips(["spectrogram"]).clip_ids
    assert selected_ids == ["fight/0.mp4", "normal/0.mp4", "normal/1.mp4"]


def test_a_video_replaced_by_a_corrupt_one_fails_and_keeps_its_features(clips):
    before = extract_and_open(clips)[1].read("flow", 1)
    (clips / "fight/1.mp4").write_text("corrupt")
    result, store = extract_and_open(clips)
    assert list(result.failures) == ["fight/1.mp4"]
    np.testing.assert_array_equal(store.read("flow", 1), before)


@pytest.mark.parametrize("name", ["fight/0.mp4", "other.mp4"])
def test_a_different_dataset_is_rejected(clips, tmp_path, name):
    before = read_file_contents(store_path := extract_and_open(clips)[0].store)
    write_video(tmp_path / "other_source" / name, make_panning_frames(10, seed=50))
    with pytest.raises(InputError, match="contains other clips"):
        extract_and_open(tmp_path / "other_source")
    assert read_file_contents(store_path) == before


def test_a_second_writer_is_rejected(clips):
    store_path = extract_and_open(clips)[0].store
    with DirectoryBackend(store_path).acquire_lock():
        process = run_cli_subprocess("extract", clips, "--out", store_path)
    assert process.returncode == 1
    assert "Another process is writing" in process.stderr


@pytest.mark.parametrize("kind", ["file", "directory", "zarr"])
def test_an_output_path_with_other_content_is_rejected(clips, tmp_path, kind):
    out = tmp_path / "user_data" / "out.zarr"
    if kind == "zarr":
        zarr.create_group(out).create_array("flow", data=np.ones(3))
    else:
        (path := out if kind == "file" else out / "notes.txt").parent.mkdir(parents=True)
        path.write_text("user_data")
    before = read_file_contents(out.parent)
    with pytest.raises(InputError, match="something other than a store"):
        extract_and_open(clips, out)
    assert read_file_contents(out.parent) == before


def test_insufficient_disk_space_is_an_error_before_extraction(clips, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(VnpipeError, match=r"needs about .* free\. --size"):
        extract_and_open(clips)
    assert not (tmp_path / "store.zarr").exists()
    assert extract_and_open(clips, space_check=False)[0].clips == 4


def test_a_write_that_fails_stops_the_job_and_loses_nothing(clips, tmp_path):
    # This is the only clip small enough to be written.
    write_video(clips / "fight/0.mp4", make_panning_frames(1))

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    options = ["--size", 128, "--frames", 10, "--features", "pseudo_flow", "--workers", 1]
    process = run_cli_subprocess(
        "extract", clips, "--out", "a.zarr", *options, preexec_fn=limit_file_size
    )
    assert process.returncode == 1
    assert "Can't write" in process.stderr
    assert "Traceback" not in process.stderr
    assert vnpipe.open_store("a.zarr").clip_ids == ["fight/0.mp4"]
    assert vnpipe.extract(clips, out="a.zarr", quiet=True).extracted == 3
    assert vnpipe.verify("a.zarr", quiet=True).ok


@pytest.fixture(scope="module")
def slow_source_and_digests(tmp_path_factory):
    """A source that takes several seconds to extract, and its digests without interruption."""
    source = write_class_directories(
        tmp_path_factory.mktemp("slow") / "videos", clips_per_class=16, frames=20
    )
    return source, get_digests(extract_and_open(source, size=224)[1])


def start_extraction(source):
    arguments = [*CLI_COMMAND, "extract", source, "--out", "a.zarr", "--workers", "1"]
    return psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_written_clips(tmp_path):
    while len(list(tmp_path.glob("a.zarr/flow/c*0"))) < 8:
        time.sleep(0.02)


def test_a_job_killed_at_random_times_resumes_to_the_same_digests(
    slow_source_and_digests, tmp_path
):
    source, expected = slow_source_and_digests
    rng = np.random.default_rng(0)
    for _ in range(int(os.environ.get("VNPIPE_TEST_KILLS", 3))):
        with start_extraction(source) as process:
            time.sleep(rng.uniform(0.3, 3.5))
            workers = process.children()
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(workers, timeout=2)
        with suppress(psutil.NoSuchProcess):
            assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in workers)
        if (tmp_path / "a.zarr/catalog/c").exists():
            store = vnpipe.open_store("a.zarr")
            assert get_digests(store).items() <= expected.items()
            assert not vnpipe.verify("a.zarr", quiet=True).damaged
    vnpipe.extract(source, out="a.zarr", quiet=True)
    assert get_digests(vnpipe.open_store("a.zarr")) == expected
    assert vnpipe.verify("a.zarr", quiet=True).ok
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_finished_clips(slow_source_and_digests, tmp_path, signal_number):
    with start_extraction(slow_source_and_digests[0]) as process:
        wait_for_written_clips(tmp_path)
        process.send_signal(signal_number)
        stderr = process.communicate()[1]
    assert process.returncode == 1
    assert "Run the command again" in stderr
    assert "Traceback" not in stderr
    assert 0 < len(vnpipe.open_store("a.zarr")) < len(slow_source_and_digests[1])


def test_no_clip_is_lost_when_a_worker_is_killed(slow_source_and_digests, tmp_path):
    with start_extraction(slow_source_and_digests[0]) as process:
        wait_for_written_clips(tmp_path)
        process.children()[0].kill()
        process.communicate()
    assert process.returncode == 0
    assert get_digests(vnpipe.open_store("a.zarr")) == slow_source_and_digests[1]
