"""Training, scoring and loading the clips of a `--frames all` store."""

from collections import Counter
from copy import replace

import numpy as np
import pytest
import torch
from example_extractors import FrameIndices
from inline_jobs import patch_executor
from safetensors.torch import load_file
from synthetic_videos import (
    extract_and_open,
    make_indexed_frames,
    make_texture,
    make_tone,
    write_video,
)
from torch.utils.data import DataLoader

import vnpipe
from vnpipe.console import Console
from vnpipe.detection.results import Span
from vnpipe.execution.devices import Device
from vnpipe.models.alarms.segments import smooth_scores
from vnpipe.models.data.examples import Example, list_examples
from vnpipe.models.data.window_layout import choose_window_frames
from vnpipe.models.data.windows import TrainingWindows, combine_window_scores, list_scoring_windows
from vnpipe.models.scorer import WindowScorer
from vnpipe.stores.catalog.annotations import Annotation
from vnpipe.trainers import loop
from vnpipe.trainers.data.duplicates import compute_group_ids

OPTIONS = {"epochs": 1, "quiet": True, "device": "cpu"}
LENGTHS = 12, 13, 12, 40, 12, 90


def write_clip(path, speeds, seed, rate=25):
    texture = make_texture(24, 24, seed)
    frames = [np.roll(texture, shift, 1) for shift in np.cumsum(speeds)]
    return write_video(
        path, frames, rate=rate, audio=make_tone(len(frames) / rate, 0.1 * speeds[0])
    )


def extract_inline(source, out, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch_executor(patch)
        return extract_and_open(source, out, **{"size": 16} | options)[1]


def annotate_violence(store, index, start, end):
    annotation = Annotation("import", start, end, label=1)
    store.clips[index] = replace(store.clips[index], annotations=(annotation,)).apply_annotations()


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    root = tmp_path_factory.mktemp("long") / "videos"
    for label, name in enumerate(["normal", "fight"]):
        for index, length in enumerate(LENGTHS):
            write_clip(root / name / f"{index}.mp4", [1 + 3 * label] * length, 10 * label + index)
    return root


@pytest.fixture(scope="module")
def store_path(videos):
    return extract_inline(videos, videos.parent / "all.zarr", frames="all").path


@pytest.fixture
def store(store_path):
    return vnpipe.open_store(store_path)


def test_a_stored_clip_has_the_score_that_predict_gives_its_video(store, videos):
    run = vnpipe.train("violencenet", store, **OPTIONS)
    assert run.recipe.frames == 12
    clips = [clip for clip in list_examples([store]) if clip.name.startswith("fight")]
    with WindowScorer(run, Device.from_name("cpu")) as scorer:
        result = scorer.score_clips(clips, Console(quiet=True))
    detections = vnpipe.predict(run, [videos / clip.name for clip in clips], quiet=True)
    expected = [window.score for detection in detections for window in detection.windows]
    np.testing.assert_allclose(result.window_scores, expected, atol=1e-5)
    np.testing.assert_allclose(result.scores, [item.score for item in detections], atol=1e-5)


@pytest.mark.parametrize("frame_count", [7, 12, 88])
def test_window_scores_are_smoothed_as_in_predict(store, frame_count):
    windows = list_scoring_windows(Example(store, 5, ""), frame_count)
    for scores in np.random.default_rng(0).random((20, len(windows))):
        spans = [
            Span(*window.store.time_range, score)
            for window, score in zip(windows, scores, strict=True)
        ]
        expected = max(span.score for span in smooth_scores(spans))
        assert combine_window_scores(windows, scores) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "preset"), [("violencenet", "paper"), ("fusion", "tuned"), ("probe", "tuned")]
)
def test_every_model_trains_on_both_kinds_of_store(source, tiny_encoder, model, preset):
    for index, length in enumerate([6, 3, 4, 4]):
        directory = source / ["all", "fixed"][index // 2] / ["normal", "fight"][index % 2]
        write_clip(directory / "a.mp4", [1] * length, index)
    store = extract_inline(source / "all", "all.zarr", frames="all")
    fixed_store = extract_inline(source / "fixed", "fixed.zarr")
    options = {"preset": preset} if model == "violencenet" else {"encoder": str(tiny_encoder)}
    run = vnpipe.train(model, [store, fixed_store], folds=2, **OPTIONS, **options)
    assert run.recipe.frames == 4
    expected_names = [example.name for example in list_examples([store, fixed_store])]
    assert sorted(item.clip_id for item in run.read_predictions()) == expected_names


def test_clips_of_one_length_give_the_weights_of_a_fixed_store(source):
    for index in range(6):
        write_clip(source / ["normal", "fight"][index % 2] / f"{index}.mp4", [1] * 12, index)
    runs = [
        vnpipe.train(
            "violencenet", extract_inline(source, f"{frames}.zarr", frames=frames), **OPTIONS
        )
        for frames in ("all", 12)
    ]
    assert runs[0].read_predictions() == runs[1].read_predictions()
    torch.testing.assert_close(
        *(load_file(run.get_weights_path(1)) for run in runs), rtol=0, atol=0
    )


def test_an_hour_of_video_gives_a_few_windows_of_each_label(store):
    store.clips[0] = replace(store.clips[0], length=90_000, end_seconds=3600.0)
    annotate_violence(store, 0, 1000, 1020)
    windows, clips = TrainingWindows(50), [Example(store, 0, "")]
    epochs = [windows.sample_windows(clips, np.random.default_rng(seed)) for seed in range(2)]
    assert epochs[0] != epochs[1]
    assert Counter(window.record.label for window in epochs[0]) == {0: 6, 1: 5}
    for window in windows.list_windows(clips):
        start, end = window.store.time_range
        assert window.record.label == (start < 1020 and end > 1000)


def test_the_window_is_no_longer_than_the_clips_of_the_shorter_class(store):
    store.clips[:] = [replace(clip, length=30 if clip.label else 5000) for clip in store.clips]
    assert choose_window_frames([store]) == 30
    store.clips[:] = [replace(clip, length=5000) for clip in store.clips]
    assert choose_window_frames([store], ["flow", "keyframes"]) == 50
    assert choose_window_frames([store], ["envelope"]) == 256


def test_videos_that_all_contain_violence_are_learned_from_their_ranges(source):
    for index in range(6):
        write_clip(source / f"{index}.mp4", [1] * 16 + [4] * 16, index, rate=4)
    store = extract_inline(source, "a.zarr", frames="all", features="pseudo_flow")
    for index in range(6):
        annotate_violence(store, index, 4, 8)
    options = OPTIONS | {"epochs": 8, "batch_size": 4}
    run = vnpipe.train("violencenet", store, **options)
    assert run.metrics["window_roc_auc"] > 0.9
    assert vnpipe.evaluate(run, store, quiet=True)["window_roc_auc"] > 0.9
    annotate_violence(store, 0, 5, 8)
    with pytest.raises(vnpipe.InputError, match="differs from this run"):
        vnpipe.train("violencenet", store, out=run.path, **options)


def test_a_resumed_run_samples_the_same_windows(store, monkeypatch):
    options = OPTIONS | {"epochs": 2}
    expected = vnpipe.train("violencenet", store, out="a", **options).read_predictions()
    save_checkpoint = loop.Trainer._save_checkpoint

    def save_and_interrupt(trainer, path):
        save_checkpoint(trainer, path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(loop.Trainer, "_save_checkpoint", save_and_interrupt)
        vnpipe.train("violencenet", store, out="b", **options)
    assert vnpipe.train("violencenet", store, out="b", **options).read_predictions() == expected


def test_a_run_from_a_fixed_store_evaluates_long_clips(trained_run, videos):
    store = extract_inline(videos, "a.zarr", frames="all", size=32)
    metrics = vnpipe.evaluate(trained_run, store, quiet=True)
    assert metrics["clips"] + metrics["left_out_trained_on"] == len(store)
    assert metrics["roc_auc"] > 0.9


def test_too_few_keyframes_for_a_window_are_refused(videos, tiny_encoder):
    store = extract_inline(videos, "a.zarr", frames="all", features="flow,keyframes")
    with pytest.raises(vnpipe.InputError, match="--features pseudo_flow"):
        vnpipe.train("probe", store, encoder=str(tiny_encoder), **OPTIONS)


def test_an_excerpt_between_a_long_clips_sampled_frames_is_found_without_flow(source):
    frames = [make_texture(32, 32, seed) for seed in range(3000)]
    write_video(source / "long.mkv", frames, "ffv1")
    write_video(source / "excerpt.mp4", frames[1005:1040])  # frames 1000 and 1047 are sampled
    write_video(source / "other.mp4", [make_texture(32, 32, 5000 + seed) for seed in range(30)])
    store = extract_inline(source, "a.zarr", frames="all", features="keyframes", size=32)
    assert vnpipe.audit(store)["near_duplicates"] == [["excerpt.mp4", "long.mkv"]]
    excerpt, long_clip, other = compute_group_ids(list_examples([store]))
    assert excerpt == long_clip != other


def test_snippets_of_a_window_are_the_stored_ones_that_cover_it(source):
    write_video(source / "a.mp4", make_indexed_frames(100))
    store = extract_inline(
        source, "a.zarr", frames="all", features=[FrameIndices(), "rgb"], size=32
    )
    dataset = vnpipe.torch_dataset(store, "indices,rgb", window_frames=48, stride_frames=32)
    (batch,) = DataLoader(dataset, 3)
    assert batch["indices"][..., 0].tolist() == [[8, 24, 40], [40, 56, 72], [72, 88, 98]]
    torch.testing.assert_close(batch["indices_timestamps"], batch["rgb_timestamps"][:, ::16])
    with pytest.raises(vnpipe.InputError, match="multiple of 16"):
        vnpipe.torch_dataset(store, "indices", window_frames=48, stride_frames=24)


def test_a_dataset_serves_whole_clips_with_their_timestamps(store):
    item = vnpipe.torch_dataset(store, "flow,rgb")[5]
    assert (len(item["flow"]), len(item["rgb"]), item["length"]) == (89, 90, 90)
    np.testing.assert_allclose(item["rgb_timestamps"], np.arange(90) / 25)


def test_a_data_loader_batches_aligned_windows(store):
    annotate_violence(store, 5, 32 / 25, 64 / 25)
    dataset = vnpipe.torch_dataset(store, "flow,rgb,keyframes,envelope", window_frames=32)
    (batch,) = DataLoader(dataset, len(dataset))
    rows = [row for row, clip_id in enumerate(batch["clip_id"]) if clip_id == store.clip_ids[5]]
    assert batch["length"][rows].tolist() == [32, 32, 26]
    assert batch["label"][rows].tolist() == [0, 1, 0]
    np.testing.assert_array_equal(batch["rgb"][rows].flatten(0, 1)[:90], store.read("rgb", 5))
    np.testing.assert_array_equal(batch["flow"][rows[1]], store.read("flow", 5)[32:63])
    expected_times = np.append(np.arange(90) / 25, [np.nan] * 6)
    np.testing.assert_allclose(batch["rgb_timestamps"][rows].flatten(), expected_times)
    np.testing.assert_allclose(batch["envelope_timestamps"][rows[1]], 1.28 + np.arange(20) * 0.064)


@pytest.mark.parametrize(
    "options",
    [{"window_frames": 1}, {"stride_frames": 4}, {"window_frames": 8, "stride_frames": 0}],
)
def test_invalid_window_options_are_refused(store, options):
    with pytest.raises(vnpipe.InputError, match="_frames"):
        vnpipe.torch_dataset(store, **options)
