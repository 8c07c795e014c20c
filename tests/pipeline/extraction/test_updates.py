"""Updating a store: labels match the source, and no update loses a feature."""

import os
import shutil
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import pytest
from inline_jobs import interrupt_after_clips, kill_after_writes, patch_executor, run_cli_in_process
from synthetic_videos import (
    decode_frame_indices,
    extract_and_open,
    make_indexed_frames,
    make_panning_frames,
    read_file_contents,
    write_class_directories,
    write_video,
)

import vnpipe
from vnpipe import DamagedStoreError, InputError
from vnpipe.errors import ClipError
from vnpipe.pipeline.extraction import job
from vnpipe.pipeline.media.timing import scan
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.writer import write_catalog

STORE_PATH = Path("a.zarr")
CLI_OPTIONS = ["--out", STORE_PATH, "--size", 16, "--features", "rgb"]


@pytest.fixture(autouse=True)
def run_inline(monkeypatch):
    patch_executor(monkeypatch)


def update_store(source, out=STORE_PATH, **options):
    return extract_and_open(source, out, **{"size": 16, "features": "rgb", **options})


def write_manifest(path, *lines):
    path.write_text("\n".join(lines))
    return path


def get_labels(store):
    return dict(zip(store.clip_ids, store.labels.tolist(), strict=True))


def read_feature(store, feature="rgb"):
    return {name: store.read(feature, index).tobytes() for index, name in enumerate(store.clip_ids)}


def raise_clip_error(*_, **__):
    raise ClipError("the decoder crashed")


def test_an_edited_range_leaves_no_old_violent_window(source):
    write_video(source / "a.mp4", make_indexed_frames(80), rate=5)
    manifest = write_manifest(source / "times.csv", "path,start,end", "a.mp4,10,14")
    before = read_feature(update_store(manifest, window=2)[1])
    write_manifest(manifest, "path,start,end", "a.mp4,13,14")
    store = update_store(manifest, window=2)[1]
    expected = get_labels(update_store(manifest, "fresh.zarr", window=2)[1])
    assert {
        clip_id: label for clip_id, label in get_labels(store).items() if label >= 0
    } == expected
    assert before.items() <= read_feature(store).items()

    (source / "a.mp4").unlink()
    assert get_labels(update_store(manifest, window=2)[1]) == get_labels(store)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_deleted_row_loses_its_label_unless_its_video_is_missing(clips, is_absolute):
    prefix = f"{clips}/" if is_absolute else "videos/"
    rows = [
        f"{prefix}{name}/{index}.mp4,{name}" for name in ("fight", "normal") for index in (0, 1)
    ]
    update_store(manifest := write_manifest(Path("list.csv"), "path,label", *rows))
    (clips / "normal/1.mp4").unlink()
    result, store = update_store(write_manifest(manifest, "path,label", *rows[:2]))
    assert (store.labels.tolist(), result.relabelled) == ([1, 1, -1, 0], 1)


@pytest.mark.parametrize("out", ["a.zarr", "a.zarr.zip", "a.h5"])
def test_a_deleted_absolute_row_among_relative_rows_loses_its_label(clips, out):
    Path("lists/local").mkdir(parents=True)
    (clips / "normal/0.mp4").rename("lists/local/local.mp4")
    names = "fight/0.mp4", "fight/1.mp4", "normal/1.mp4"
    rows = ["path,label", "local.mp4,0", *(f"{clips / name},1" for name in names)]
    update_store(manifest := write_manifest(Path("lists/local/list.csv"), *rows), out)
    (clips / "fight/1.mp4").unlink()
    store = update_store(write_manifest(manifest, *rows[:3]), out)[1]
    assert store.labels.tolist() == [0, 1, 1, -1]

    Path("lists/local/local.mp4").unlink()
    store = update_store(write_manifest(manifest, "path,label", "local.mp4,1"), out)[1]
    assert store.labels.tolist() == [1, 1, 1, -1]


def test_moved_and_copied_clips_get_the_label_in_the_source(clips):
    shutil.copy(clips / "fight/0.mp4", clips / "normal/copy.mp4")
    update_store(clips)
    (clips / "fight/0.mp4").unlink()
    (clips / "unsure").mkdir()
    (clips / "fight/1.mp4").rename(clips / "unsure/1.mp4")
    labels = get_labels(update_store(clips)[1])
    assert (labels["fight/0.mp4"], labels["unsure/1.mp4"], len(labels)) == (0, -1, 5)


@pytest.mark.parametrize("name", ["a.zarr", "a.h5"])
def test_a_manifest_corrects_labels_without_the_videos(clips, name):
    rows = ["fight/0.mp4,1,cam1,train", "normal/0.mp4,0,cam2,test"]
    update_store(write_manifest(clips / "all.csv", "path,label,group,split", *rows), name)
    shutil.rmtree(clips)
    corrections = write_manifest(Path("fix.csv"), "path,label", "fight/0.mp4,0")
    status, output = run_cli_in_process("extract", corrections, "--out", name)
    assert status == 0
    assert "Changing the label of 1 clip." in output
    assert "2 clips, 0 failed, 1 relabelled" in output
    assert [(clip.label, clip.group, clip.split) for clip in vnpipe.open_store(name).clips] == [
        (0, "cam1", "train"),
        (0, "cam2", "test"),
    ]


def test_trimming_reports_the_fraction_of_dropped_frames(clips):
    output = run_cli_in_process("extract", clips, *CLI_OPTIONS, "--frames", 4)[1]
    assert "4 clips to 4 frames drops 60% of the frames" in output
    assert "--fit spread" in output
    assert "--frames all" in output
    write_video(clips / "fight/long.mp4", make_panning_frames(40))
    assert "1 clip to 4 frames drops 90%" in run_cli_in_process("extract", clips, *CLI_OPTIONS)[1]


@pytest.mark.parametrize("changed_count", [1, 4])
def test_different_videos_with_the_same_ids_require_overwrite(clips, changed_count):
    update_store(clips)
    before, other_source = (
        read_file_contents(STORE_PATH),
        shutil.copytree(clips, Path("siteB/videos")),
    )
    for seed, path in enumerate(sorted(other_source.glob("*/*"))[:changed_count], start=50):
        write_video(path, make_panning_frames(10, seed=seed))
    with pytest.raises(InputError, match=r"contains other clips.*fight/0\.mp4.*--overwrite"):
        update_store(other_source)
    assert read_file_contents(STORE_PATH) == before
    assert update_store(other_source, overwrite=True)[0].extracted == changed_count


def test_a_moved_source_directory_is_not_extracted_again(clips):
    update_store(clips)
    moved_source = clips.rename("moved")
    assert update_store(moved_source)[0].extracted == 0
    write_video(moved_source / "fight/0.mp4", make_panning_frames(10, seed=50))
    assert update_store(moved_source)[0].extracted == 1


def test_an_interrupted_new_feature_leaves_every_feature_readable(clips):
    before = read_feature(update_store(clips)[1])
    with interrupt_after_clips(2):
        update_store(clips, features="keyframes")
    store = vnpipe.open_store(STORE_PATH)
    assert read_feature(store) == before
    assert len(vnpipe.torch_dataset(store, "rgb")) == 4
    with pytest.warns(UserWarning, match="Leaving out 2 clips"):
        assert len(vnpipe.torch_dataset(store, "keyframes")) == 2
    with pytest.raises(InputError, match=r"normal/1\.mp4 has no keyframes"):
        store.read("keyframes", 3)
    assert vnpipe.preview(store).exists()
    with pytest.raises(vnpipe.VnpipeError, match="--features rgb,fingerprint"):
        vnpipe.copy(store, "b.zarr", quiet=True)
    assert vnpipe.copy(store, "b.zarr", features="rgb,fingerprint", quiet=True).intact == 4


def test_a_new_feature_without_the_videos_changes_nothing(clips):
    manifest = write_manifest(clips / "list.csv", "path,label", "fight/0.mp4,1")
    update_store(manifest)
    before = read_file_contents(STORE_PATH)
    (clips / "fight/0.mp4").unlink()
    with pytest.raises(InputError, match="new feature needs the videos"):
        update_store(manifest, features="keyframes")
    assert read_file_contents(STORE_PATH) == before


def test_videos_with_a_new_mtime_keep_their_features_if_probing_fails(clips, monkeypatch):
    before = read_feature(update_store(clips)[1])
    for path in clips.glob("*/*"):
        os.utime(path, (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(scan, "scan_timeline", raise_clip_error)
        assert run_cli_in_process("extract", clips, *CLI_OPTIONS)[0] == 1
    assert read_feature(vnpipe.open_store(STORE_PATH)) == before
    result = update_store(clips)[0]
    assert (result.extracted, result.failures) == (0, {})


def test_a_deleted_pending_video_leaves_a_complete_store(clips):
    with interrupt_after_clips(1):
        update_store(clips)
    (clips / "fight/1.mp4").unlink()
    info = update_store(clips)[1].info()
    assert [info[key] for key in ("clips", "done", "pending", "failed")] == [3, 3, 0, 0]
    assert vnpipe.copy(STORE_PATH, "b.h5", quiet=True).digest == info["digest"]


def test_a_replacement_keeps_the_old_feature_until_it_is_recorded(clips):
    old_store = update_store(clips)[1]
    before = read_feature(old_store)
    write_video(clips / "fight/0.mp4", make_indexed_frames(10))
    with interrupt_after_clips(0):
        update_store(clips)
    assert read_feature(vnpipe.open_store(STORE_PATH)) == before
    assert decode_frame_indices(update_store(clips)[1].read("rgb", 0)) == list(range(10))

    for steps in np.s_[:], np.s_[2:4]:
        with pytest.raises(DamagedStoreError, match="was replaced"):
            old_store.read("rgb", 0, steps)
    assert old_store.read("rgb", 1, np.s_[2:4]).shape == (2, 3, 16, 16)


def test_a_kill_at_any_write_leaves_a_replaced_clip_entirely_old_or_new(clips):
    def read_clip(path):
        store = vnpipe.open_store(path)
        features = [store.read(name, 0).tobytes() for name in store.features]
        return features, store.read("rgb", 0, np.s_[2:4]).tobytes()

    update_store(clips, "old.zarr", frames=10)
    write_video(clips / "fight/0.mp4", make_indexed_frames(10))
    update_store(clips, "new.zarr", frames=10)
    old_clip, new_clip = read_clip("old.zarr"), read_clip("new.zarr")
    journal_count = 0
    for write_count in count():
        path = Path(shutil.copytree("old.zarr", f"{write_count}.zarr"))
        with kill_after_writes(write_count):
            update_store(clips, path)
            break
        clip = read_clip(path)
        assert clip in (old_clip, new_clip)
        if clip == new_clip and (path / "catalog/job.journal").exists():
            journal_count += 1
            vnpipe.copy(path, copy_path := f"copy-{path}", quiet=True)
            assert read_clip(copy_path) == new_clip
            assert update_store(clips, path)[0].extracted == 0
            assert not list(path.glob("catalog/job.*"))
            assert read_clip(path) == new_clip
    assert journal_count == 2  # one kill before each move: of `rgb`, and of `fingerprint`


@pytest.mark.parametrize("stage", [(scan, "scan_timeline"), (job, "extract_clip")])
def test_a_job_in_which_every_clip_fails_clears_no_label(source, stage):
    write_video(source / "a.mp4", make_indexed_frames(50))
    manifest = write_manifest(source / "list.csv", "path,start,end,label", "a.mp4,0,1,fight")
    update_store(manifest)
    write_manifest(manifest, "path,start,end,label", "a.mp4,1,2,normal")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*stage, raise_clip_error)
        result, store = update_store(manifest)
    assert (result.all_failed, result.relabelled, store.labels.tolist()) == (True, 0, [1])
    assert update_store(manifest)[1].labels.tolist() == [-1, 0]


@pytest.mark.parametrize(("revision", "expected_count"), [(0, 1), (1, 0)])
def test_only_clips_affected_by_a_newer_extractor_revision_are_recomputed(
    source, revision, expected_count, monkeypatch
):
    intra_refresh = {"x264-params": "intra-refresh=1:keyint=10:bframes=0:scenecut=0"}
    write_video(source / "refresh.mp4", make_indexed_frames(50), options=intra_refresh)
    write_video(source / "plain.mp4", make_indexed_frames(50))
    rows = ["refresh.mp4,1.2,1.4", "plain.mp4,1.2,1.4"]
    update_store(manifest := write_manifest(source / "list.csv", "path,start,end", *rows))
    catalog = ZarrFormat(DirectoryBackend(STORE_PATH)).read_catalog()
    catalog.versions["vnpipe"] = ["0.1.0", "0.2.0"][revision]
    for clip in catalog.clips:
        clip.revision, clip.source_directory_hash = revision, ""
    write_catalog(DirectoryBackend(STORE_PATH), catalog)

    assert update_store(manifest)[0].extracted == expected_count
    # An up-to-date clip is not probed again.
    monkeypatch.setattr(scan, "scan_timeline", raise_clip_error)
    assert update_store(manifest)[0].failures == {}


def test_source_fps_sets_and_persists_the_frame_rate_of_an_image_sequence(clips):
    (frame_directory := clips / "fight/frames").mkdir()
    for frame_index, frame in enumerate(make_indexed_frames(10)):
        cv2.imwrite(str(frame_directory / f"{frame_index}.png"), frame)
    assert "1 clip: no frame rate" in run_cli_in_process("extract", clips, *CLI_OPTIONS)[1]
    assert (
        "Extracted 1 clip "
        in run_cli_in_process("extract", clips, *CLI_OPTIONS, "--source-fps", 10)[1]
    )
    cv2.imwrite(str(frame_directory / "9.png"), make_indexed_frames(1, first_index=77)[0])
    result, store = update_store(clips)
    assert (result.extracted, result.notices) == (1, {})
    index = store.clip_ids.index("fight/frames")
    assert store.clips[index].frame_rate == pytest.approx(10)
    assert decode_frame_indices(store.read("rgb", index))[-1] == 77


def test_a_job_in_which_every_clip_fails_exits_1(clips, monkeypatch):
    monkeypatch.setattr(job, "extract_clip", raise_clip_error)
    assert run_cli_in_process("extract", clips, *CLI_OPTIONS)[0] == 1
    monkeypatch.setattr(scan, "scan_timeline", raise_clip_error)
    with pytest.raises(InputError, match="No clip can be read") as error:
        update_store(clips, "b.zarr")
    assert error.value.exit_status == 1


def test_tvl1_without_opencv_contrib_is_one_error(clips, monkeypatch):
    monkeypatch.delattr(cv2, "optflow")
    with pytest.raises(InputError, match="needs the package opencv-contrib-python-headless"):
        update_store(clips, features="flow", flow="tvl1")
    assert not STORE_PATH.exists()


def test_a_newline_in_a_file_name_is_escaped(clips):
    (clips / "fight/a\nforged.mp4").write_text("corrupt")
    outputs = [
        run_cli_in_process("extract", clips, *CLI_OPTIONS)[1],
        run_cli_in_process("info", STORE_PATH)[1],
        run_cli_in_process("copy", STORE_PATH, "b.zarr")[1],
    ]
    assert all("fight/a\\nforged.mp4" in output and "\nforged" not in output for output in outputs)


@pytest.mark.parametrize("name", ["a.h5", "a.zarr.zip"])
def test_a_rejected_job_leaves_no_staging_directory(clips, name):
    update_store(clips, name)
    write_video("other/fight/9.mp4", make_panning_frames(10, seed=50))
    with pytest.raises(InputError, match="contains other clips"):
        update_store("other", name)
    assert not list(Path().glob(".*"))


def test_an_interrupted_single_file_job_reports_its_staging_directory_and_resumes(clips):
    update_store(write_class_directories(Path("other"), 1, 4))
    with interrupt_after_clips(2):
        update_store(clips, "st.h5")
    for operation in (
        lambda: vnpipe.open_store("st.h5"),
        lambda: vnpipe.verify("st.h5"),
        lambda: vnpipe.copy(STORE_PATH, "st.h5"),
        lambda: update_store(clips, "st.h5", size=32),
    ):
        with pytest.raises(InputError, match=r"in \.st\.h5\.staging.*resume.*delete"):
            operation()
    assert update_store(clips, "st.h5")[0].extracted == 2
    assert not list(Path().glob(".*"))


def test_a_job_with_no_work_deletes_stale_temporary_files(clips):
    update_store(clips)
    before = read_file_contents(STORE_PATH)
    for key in "rgb/c.0.0.0.0.0.0123abcd.partial", "catalog/job.sentinel":
        (STORE_PATH / key).write_text("temporary")
    update_store(clips)
    assert read_file_contents(STORE_PATH) == before
