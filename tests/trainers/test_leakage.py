"""Copies of a clip never count as held out, and similar clips are not classified as copies."""

import shutil
from copy import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from synthetic_videos import (
    extract_and_open,
    make_panning_frames,
    make_texture,
    remux_video,
    write_video,
)

import vnpipe
from vnpipe import InputError
from vnpipe.models.data.examples import list_examples
from vnpipe.models.runs import Run
from vnpipe.reports.text.runs import (
    format_audit_findings,
    format_evaluation_result,
    format_training_result,
)
from vnpipe.trainers.data.duplicates import ClipSignatures, VideoRangeIndex, compute_group_ids
from vnpipe.trainers.data.fingerprints import drop_redundant_frames, read_sampled_hashes
from vnpipe.trainers.data.splits import make_folds
from vnpipe.trainers.data.training_footage import TrainingFootage

FAST_OPTIONS = {"size": 16, "epochs": 1, "quiet": True}
CLASS_NAMES = ["normal", "fight"]


def draw_fixed_camera_frames(seed):
    """Return frames of one background, with a square at random positions."""
    frames = [make_texture(64, 64, seed=7) for _ in range(10)]
    for frame, (y, x) in zip(
        frames, np.random.default_rng(seed).integers(0, 56, (10, 2)), strict=True
    ):
        frame[y : y + 8, x : x + 8] = 255
    return frames


def get_names(examples):
    return {example.name for example in examples}


@pytest.fixture(scope="module")
def official_run(tmp_path_factory):
    """Return a run and its store. 3 of 9 training clips are copies of test clips."""
    root = tmp_path_factory.mktemp("official")
    for index in range(10):
        directory = root / "videos" / ("train" if index < 6 else "test") / CLASS_NAMES[index % 2]
        write_video(directory / f"{index}.mp4", make_panning_frames(10, 2, seed=index))
    train, test = root / "videos/train", root / "videos/test"
    shutil.copy(test / "normal/6.mp4", train / "normal/identical.mp4")
    remux_video(test / "fight/7.mp4", train / "fight/remuxed.mkv")
    write_video(train / "normal/trimmed.avi", make_panning_frames(10, 2, seed=8)[3:], "mpeg4")
    store = extract_and_open(root / "videos", size=64, frames=10)[1]
    return vnpipe.train("violencenet", store.path, out=root / "run", **FAST_OPTIONS), store


def test_an_official_split_drops_training_copies_of_test_clips(official_run):
    run, store = official_run
    (fold,) = make_folds(list_examples([store]), "official", 1, 0)
    assert {Path(name).stem for name in get_names(fold.train)} == set("012345")
    assert (run.metrics["left_out_copies"], run.metrics["clips"]) == (3, 4)
    assert len(run.read_fold(1).training_video_hashes) == 6
    assert "Left out 3 training clips" in format_training_result(run)
    assert "held out 40% of the clips" in format_training_result(run)


def test_evaluation_recognizes_remuxed_and_reencoded_training_clips(official_run, source):
    run, store = official_run
    write_video(source / "normal/new.mp4", make_panning_frames(10, 2, seed=50))
    remux_video(store.path.parent / "videos/train/normal/0.mp4", source / "normal/remuxed.mkv")
    rescaled = [cv2.resize(frame, (96, 80)) for frame in make_panning_frames(10, 2, seed=1)]
    write_video(source / "fight/rescaled.avi", rescaled, "mpeg4")
    metrics = vnpipe.evaluate(run, extract_and_open(source, size=48)[0].store, quiet=True)
    assert (metrics["clips"], metrics["left_out_trained_on"]) == (1, 2)

    write_video(
        source / "long.mp4",
        make_panning_frames(70, seed=51)
        + make_panning_frames(10, 2, seed=2)
        + make_panning_frames(70, seed=52),
    )
    (source / "corrupt.mp4").write_text("not a video")
    names = ["normal/remuxed.mkv", "long.mp4", "normal/new.mp4", "corrupt.mp4", "missing.mp4"]
    is_seen = TrainingFootage(run).find_seen_videos([source / name for name in names])
    assert is_seen.tolist() == [True, True, False, False, False]


def test_a_run_holds_no_frames_and_no_fingerprint_bits(official_run):
    run, store = official_run
    assert "image/jpeg" not in (run.path / "report.html").read_text()
    (fold,) = make_folds(list_examples([store]), "official", 1, 0)
    fingerprints = [drop_redundant_frames(read_sampled_hashes(example)) for example in fold.train]
    fingerprint_bits = np.unpackbits(np.concatenate(fingerprints), 1)
    sketch_bits = np.unpackbits(load_file(run.sketches_path)["sketches"], 1)
    for half in np.hsplit(fingerprint_bits, 2):
        assert (half == sketch_bits).mean() == pytest.approx(0.5, abs=0.05)


def test_corrupt_sketches_are_an_input_error(official_run):
    run = Run.open(Path(shutil.copytree(official_run[0], "run")))
    run.sketches_path.write_bytes(b"truncated")
    with pytest.raises(InputError, match="is corrupt"):
        TrainingFootage(run)


def test_copies_share_a_fold_regardless_of_their_count(source):
    for index in range(8):
        write_video(
            source / CLASS_NAMES[index % 2] / f"{index}.mp4", make_panning_frames(8, 2, seed=index)
        )
    for index in range(12):
        codec, suffix = [("mpeg4", "avi"), ("libx264", "mkv")][index % 2]
        write_video(
            source / f"fight/copy{index}.{suffix}",
            make_panning_frames(12, 2, seed=99)[index % 5 :],
            codec,
        )
    examples = list_examples([extract_and_open(source, size=64)[1]])
    copy_counts = [
        sum("copy" in name for name in get_names(fold.test))
        for fold in make_folds(examples, "grouped", 3, 0)
    ]
    assert sorted(copy_counts) == [0, 0, 12]


def test_clips_from_one_fixed_camera_are_not_copies(source):
    for index in range(20):
        write_video(
            source / CLASS_NAMES[index % 2] / f"{index}.mp4", draw_fixed_camera_frames(index)
        )
    write_video(source / "fight/copy.avi", draw_fixed_camera_frames(1), "mpeg4")
    examples = list_examples([extract_and_open(source, size=64)[1]])
    fight, normal = examples[:11], examples[11:]
    is_shared = ClipSignatures.from_examples([*normal, fight[0]]).find_shared_clips(
        ClipSignatures.from_examples(fight[1:])
    )
    assert is_shared.tolist() == [False] * 9 + [True]
    assert np.bincount(compute_group_ids(examples)).max() <= 5


def draw_shaking_camera_frames(seed):
    """Return frames of a texture that pans by 0 to 2 pixels on each axis in each frame."""
    shifts = np.random.default_rng(seed).integers(0, 3, (24, 2)).cumsum(axis=0)
    return [np.roll(make_texture(64, 64, seed), shift, (0, 1)) for shift in shifts]


def draw_moving_patch_frames(seed, noise_seed=0):
    """Return noisy frames of one background, with a small patch that moves along a random line."""
    rng, noise_rng = np.random.default_rng(seed), np.random.default_rng(noise_seed)
    frames = make_texture(64, 64, seed=7) + noise_rng.normal(0, 12, (32, 64, 64, 3))
    positions = np.linspace(*rng.integers(0, 52, (2, 2)), len(frames)).astype(int)
    for frame, (y, x) in zip(frames, positions, strict=True):
        frame[y : y + 12, x : x + 12] = make_texture(12, 12, seed)
    return list(frames.clip(0, 255).astype(np.uint8))


def test_mirrored_cropped_and_nearly_static_copies_are_detected(source):
    originals = [draw_shaking_camera_frames(seed) for seed in range(20, 24)]
    originals += [draw_moving_patch_frames(seed, noise_seed=seed) for seed in range(5)]
    copies = [
        [frame[:, ::-1].copy() for frame in originals[0][6:]],
        [cv2.resize(frame[3:61, 3:61], (64, 64)) for frame in originals[1]],
        [cv2.resize(frame[10:, :56], (64, 64)) for frame in originals[2][1:]],
        [cv2.resize(frame[:54, :7:-1], (64, 64)) for frame in originals[3]],
        draw_moving_patch_frames(0, noise_seed=99),
    ]
    for index, frames in enumerate(originals):
        write_video(source / f"fight/{index}.mp4", frames)
    for index, frames in enumerate(copies):
        write_video(source / f"normal/{index}.mp4", frames)
    store = extract_and_open(source, size=64, frames=32, features="fingerprint")[1]
    examples = list_examples([store])

    group_ids = compute_group_ids(examples)
    assert group_ids[9:].tolist() == group_ids[:5].tolist()
    assert len(set(group_ids[:5])) == 5
    signatures = ClipSignatures.from_examples(examples[:9])
    is_shared = ClipSignatures.from_examples(examples[9:]).find_shared_clips(signatures)
    assert is_shared.tolist() == [True] * 5 + [False] * 4
    run_signatures = replace(ClipSignatures.from_examples(examples[:5]), sampled_hashes=())
    is_shared = run_signatures.find_shared_clips(ClipSignatures.from_examples(examples))
    assert is_shared.tolist() == [True] * 5 + [False] * 4 + [True] * 5
    near_duplicates = vnpipe.audit(store.path)["near_duplicates"]
    for index in range(5):
        assert [f"fight/{index}.mp4", f"normal/{index}.mp4"] in near_duplicates


def test_overlapping_ranges_of_a_video_share_a_group(source):
    write_video(
        source / "a.mp4", [np.full((32, 32, 3), 4 * index, np.uint8) for index in range(50)]
    )
    rows = [
        f"a.mp4,1,{times},{index}"
        for index, times in enumerate(["0,1", ".2,.4", ".8,1.2", "1.2,2"])
    ]
    (source / "clips.csv").write_text("\n".join(["path,label,start,end,group", *rows]))
    examples = sorted(
        list_examples([extract_and_open(source)[1]]), key=lambda example: example.record.group
    )
    groups = compute_group_ids(examples)
    assert (groups == groups[0]).tolist() == [True, True, True, False]


RANGES = st.tuples(st.sampled_from("ab"), st.integers(0, 20), st.integers(1, 8))


@given(st.lists(RANGES), RANGES)
def test_the_range_index_agrees_with_comparing_every_range(ranges, query):
    def format_hash(file_hash, start, duration):
        return f"{file_hash}#t={start},{start + duration}"

    def expand_seconds(file_hash, start, duration):
        return {(file_hash, second) for second in range(start, start + duration)}

    expected = any(expand_seconds(*item) & expand_seconds(*query) for item in ranges)
    range_index = VideoRangeIndex(format_hash(*item) for item in ranges)
    assert range_index.has_overlap(format_hash(*query)) == expected


def test_each_command_reports_what_it_cannot_check_without_fingerprints(official_run):
    vnpipe.copy(official_run[1].path, "private.zarr", features="flow", quiet=True)
    findings = vnpipe.audit("private.zarr")
    assert (findings["clips_without_fingerprint"], len(findings["duplicates"])) == (13, 1)
    assert "near-identical frame: not checked" in format_audit_findings(findings)

    run = vnpipe.train("violencenet", "private.zarr", split="grouped", **FAST_OPTIONS)
    for output in format_training_result(run), (run.path / "report.html").read_text():
        assert "No fingerprint for 13 clips" in output
    assert "could not be checked" in format_evaluation_result(vnpipe.evaluate(run, "private.zarr"))


@pytest.mark.parametrize(
    ("violent_count", "method", "fold_count", "expected_options"),
    [(1, "random", 1, []), (1, "grouped", 1, []), (2, "random", 3, ["--folds"])],
)
def test_split_errors_give_only_advice_that_applies(
    learnable_store, violent_count, method, fold_count, expected_options
):
    examples = list_examples([learnable_store])[40 - violent_count :]
    with pytest.raises(InputError, match=f"only {violent_count} clip") as error_info:
        make_folds(examples, method, fold_count, 0)
    assert [word for word in str(error_info.value).split() if "--" in word] == expected_options
