"""One threshold for `train`, `evaluate`, `predict` and `watch`, and choosing it from a rate."""

import json
import math
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from fake_action_models import draw_shaking_patch, use_color_encoders
from hypothesis import given
from hypothesis import strategies as st
from inline_jobs import patch_executor
from scenes import make_scene
from synthetic_videos import extract_and_open, make_panning_frames, remux_video, write_video

import vnpipe
from vnpipe import InputError
from vnpipe.models.actions import BUILTIN_DIRECTORY
from vnpipe.models.alarms.segments import Span, find_segments
from vnpipe.models.alarms.thresholds import choose_threshold, summarize_non_violent_scores
from vnpipe.models.runs import NonViolentScores
from vnpipe.reports.text import format_threshold
from vnpipe.reports.text.runs import format_evaluation_result, format_training_result


def copy_run(source, **fold_values):
    """Copy a run to `run`, and set keys of its fold-1.json."""
    fold_path = shutil.copytree(source, Path("run")) / "fold-1.json"
    fold_path.write_text(json.dumps(json.loads(fold_path.read_text()) | fold_values))
    return "run"


@pytest.fixture
def calibrated_run(trained_run):
    """A run whose calibration is far from the identity: it maps a raw 0.3 to over 0.6."""
    validation = [["", 1, index % 2, (0.02, 0.3)[index % 2]] for index in range(40)]
    return copy_run(trained_run.path, validation=validation, threshold=0.3)


def count_flagged_clips(metrics):
    return round(metrics["recall"] * metrics["clips"])


@given(st.lists(st.integers(1, 19), min_size=1, max_size=30), st.sampled_from([0.3, 2]))
def test_the_peaks_count_the_segments_at_every_threshold(levels, stride):
    windows = [Span(stride * i, stride * (i + 2), level / 20) for i, level in enumerate(levels)]
    scores = summarize_non_violent_scores([windows])
    assert scores.seconds == pytest.approx(windows[-1].end)
    for threshold in np.arange(0.01, 1, 0.05):
        segment_count = len(find_segments(windows, threshold))
        peak_count = sum(peak >= threshold for peak in scores.peaks)
        assert segment_count == peak_count if threshold > 0.5 else segment_count <= peak_count


def test_the_rate_on_new_footage_is_the_requested_one():
    rng = np.random.default_rng(0)
    # An hour has 100 uniformly distributed peaks, so a threshold t gives 100 (1 - t) alarms.
    thresholds = [
        choose_threshold(NonViolentScores(3600, rng.random(100).tolist()), 5) for _ in range(500)
    ]
    assert 100 * (1 - np.mean(thresholds)) == pytest.approx(5, abs=0.3)
    assert [float(format_threshold(threshold)) for threshold in thresholds] == thresholds


def test_a_continuous_alarm_does_not_count_as_one_false_alarm():
    windows = [Span(2 * i, 2 * i + 2, (0.2, 0.4)[i % 2]) for i in range(1800)]
    assert len(find_segments(windows, 0.1)) == 1
    assert 0.4 < choose_threshold(summarize_non_violent_scores([windows]), 2) < 0.41


def test_predict_flags_exactly_the_clips_that_evaluate_flags(calibrated_run, monkeypatch):
    patch_executor(monkeypatch)
    for index, fight in enumerate([(0, 0), (0.4, 0.5), (0.4, 0.56), (0.3, 0.7)]):
        write_video(f"videos/fight/{index}.mp4", make_scene(25, 1, fight))
    store = extract_and_open("videos", frames="all")[1]
    detections = vnpipe.predict(calibrated_run, "videos")
    metrics = vnpipe.evaluate(calibrated_run, store)
    assert 0.6 < metrics["threshold"] == detections[0].threshold
    assert count_flagged_clips(metrics) == sum(bool(item.segments) for item in detections)
    assert f"{metrics['threshold']:.3f}".rstrip("0") in format_evaluation_result(metrics)
    # Averaging raw scores, not calibrated ones, would move these clips' scores by over 0.003.
    scores = np.array([detection.score for detection in detections])
    for threshold in *(scores[1:3] - 0.003), *(scores[1:3] + 0.003):
        metrics = vnpipe.evaluate(calibrated_run, store, threshold=threshold)
        assert count_flagged_clips(metrics) == sum(scores >= threshold)


def test_the_users_videos_choose_the_threshold_and_are_not_evaluated(trained_run, monkeypatch):
    patch_executor(monkeypatch)
    for seed in range(4):
        write_video(f"videos/normal/{seed}.mp4", make_panning_frames(25, 1, seed=100 + seed))
    write_video("videos/fight/a.mp4", make_scene(25, 1, (0, 1)))
    remux_video("videos/normal/0.mp4", "videos/normal/copy.mkv")
    options = {
        "false_alarms_per_hour": 2400,  # two alarms in three seconds
        "non_violent": [f"videos/normal/{seed}.mp4" for seed in range(3)],
    }
    detections = vnpipe.predict(trained_run, options["non_violent"], **options)
    threshold = detections[0].threshold
    assert sum(len(detection.segments) for detection in detections) <= 1
    assert threshold == pytest.approx(sorted(item.score for item in detections)[-2], rel=0.1)

    Path("times.csv").write_text(
        "path,start,end\nvideos/fight/a.mp4,0,1\n"
        + "".join(f"{path},,\n" for path in Path("videos/normal").iterdir())
    )
    store = extract_and_open("videos")[1]
    for source, count_key in ({"store": store}, "clips"), ({"videos": "times.csv"}, "videos"):
        metrics = vnpipe.evaluate(trained_run, **source, **options)
        assert (metrics[count_key], metrics["left_out_chose_threshold"]) == (2, 4)
        assert metrics["threshold"] == threshold


def test_training_videos_do_not_choose_the_threshold(trained_run, learnable_store):
    clip_id = trained_run.read_fold(2).test_predictions[0].clip_id
    video = learnable_store.path.parent / "videos" / clip_id
    with pytest.raises(InputError, match="--non-violent have none"):
        vnpipe.predict(trained_run, video, false_alarms_per_hour=1e5, non_violent=video)


def test_a_rate_uses_the_scores_that_the_run_records(monkeypatch):
    use_color_encoders(monkeypatch)
    run = copy_run(BUILTIN_DIRECTORY, non_violent={"seconds": 1200, "peaks": [0.9, 0.7, 0.2]})
    video = write_video("a.mp4", draw_shaking_patch(10))
    with vnpipe.load_detector(run, false_alarms_per_hour=6) as detector:
        assert detector.score_video(video).threshold == 0.701
    with pytest.raises(InputError, match=r"needs 60 min .* have 20 min.* at least 3\."):
        vnpipe.predict(run, video, false_alarms_per_hour=1)


def test_train_saves_the_threshold_for_a_rate(learnable_store):
    options = {"epochs": 1, "size": 16, "out": "run", "quiet": True}
    with pytest.raises(InputError, match=r"needs 6 min of non-violent footage.* have 0.\d+ s"):
        vnpipe.train("violencenet", learnable_store, false_alarms_per_hour=10, **options)
    assert not Path("run/run.json").exists()

    run = vnpipe.train("violencenet", learnable_store, false_alarms_per_hour=9000, **options)
    fold = run.read_fold(1)
    scores = [row.score for row in fold.validation_predictions if row.label == 0]
    assert fold.non_violent_scores.seconds == pytest.approx(len(scores) * 7 / 25)
    assert sum(score >= fold.threshold for score in scores) < int(9000 * len(scores) * 0.28 / 3600)
    assert format_threshold(run.metrics["threshold"]) in format_training_result(run)
    expected = [row.score >= fold.threshold for row in fold.test_predictions]
    videos = [learnable_store.path.parent / "videos" / row.clip_id for row in fold.test_predictions]
    detections = vnpipe.predict(run, videos)
    assert [bool(detection.segments) for detection in detections] == expected
    assert detections[0].threshold == run.metrics["threshold"]
    for rate in None, 9001:
        with pytest.raises(InputError, match="differs from this run in its false_alarms_per_hour"):
            vnpipe.train("violencenet", learnable_store, false_alarms_per_hour=rate, **options)


def test_a_probe_chooses_its_threshold_from_non_violent_windows(monkeypatch):
    use_color_encoders(monkeypatch)
    patch_executor(monkeypatch)
    rows = ["path,label,split"]
    for seed, (label, split) in enumerate(product((0, 1), ("train", "test"))):
        frames = draw_shaking_patch(6, ("blue", "red")[label], seed=seed)
        rows.append(f"{write_video(f'{seed}.mp4', frames, rate=10).name},{label},{split}")
    frames = draw_shaking_patch(80, "blue", seed=9) + draw_shaking_patch(40, "red", seed=9)
    write_video("long.mp4", frames, rate=10)
    Path("clips.csv").write_text("\n".join([*rows, "long.mp4,1,val"]))
    store = extract_and_open("clips.csv", features="action_embeddings", frames="all")[1].path
    Path("times.csv").write_text("path,start,end,label\nlong.mp4,8,12,1\n")
    vnpipe.import_annotations(store, "times.csv")
    run = vnpipe.train("probe", store, init_from="builtin", false_alarms_per_hour=450, quiet=True)
    assert run.read_fold(1).non_violent_scores.seconds == pytest.approx(8)
    (detection,) = vnpipe.predict(run, "long.mp4")
    assert (
        detection.threshold == run.metrics["threshold"] == vnpipe.evaluate(run, store)["threshold"]
    )
    assert detection.threshold < 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"false_alarms_per_hour": rate}, "must be above 0") for rate in (0, math.nan, math.inf)),
        ({"false_alarms_per_hour": 1, "threshold": 0.5}, "not both"),
        ({"non_violent": "a.mp4"}, "requires --false-alarms-per-hour"),
        ({"false_alarms_per_hour": 1}, "the run records none"),
        ({"false_alarms_per_hour": 0.25, "non_violent": "a.mp4"}, r"needs 4.0 h .* have 0.28 s"),
    ],
)
def test_invalid_options_are_rejected(trained_run, learnable_store, options, message):
    video = write_video("a.mp4", make_panning_frames(7))
    with pytest.raises(InputError, match=message):
        vnpipe.predict(trained_run, video, **options)
    with pytest.raises(InputError, match=message):
        vnpipe.evaluate(trained_run, learnable_store, **options)
