import json
import shutil
import threading
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from scenes import add_black_bars, assert_one_segment, make_scene, write_timed_video
from synthetic_videos import make_panning_frames, write_video

import vnpipe
from vnpipe.detection import detector
from vnpipe.execution.devices import Device
from vnpipe.models.alarms.calibration import Calibration
from vnpipe.models.runs import get_labels_and_scores
from vnpipe.models.scorer import compute_scores
from vnpipe.reports.text.detections import format_detections


def test_a_source_video_gets_its_stored_clips_calibrated_score(trained_run, learnable_store):
    predictions = trained_run.read_predictions()[:3]
    videos = [learnable_store.path.parent / "videos" / row.clip_id for row in predictions]
    validation = trained_run.read_fold(1).validation_predictions
    calibration = Calibration.fit_scores(*get_labels_and_scores(validation))
    detections = vnpipe.predict(trained_run, videos)
    expected = [calibration(row.score) for row in predictions]
    assert [detection.score for detection in detections] == pytest.approx(expected, abs=1e-3)
    assert [len(detection.windows) for detection in detections] == [1, 1, 1]


def test_the_score_covers_the_whole_video(trained_run):
    fights = {"first.mp4": (0, 1), "last.mp4": (1, 2), "none.mp4": (0, 0)}
    videos = [write_video(name, make_scene(25, 2, fight)) for name, fight in fights.items()]
    first, last, non_violent = vnpipe.predict(trained_run, videos)
    assert last.score == pytest.approx(first.score, abs=0.05)
    assert non_violent.score < 0.5 < 0.8 < last.score == last.segments[0].score


def test_no_window_spans_a_gap_and_the_gap_is_reported(trained_run):
    times = np.arange(51) / 25 + np.repeat([0, 30, 60], [25, 25, 1])
    video = write_timed_video("a.mp4", make_scene(25, 2.04, (1, 2)), times)
    (detection,) = vnpipe.predict(trained_run, video, out="results")
    assert_one_segment(detection.segments, 31, 32)
    assert max(end - start for start, end, _ in detection.windows) < 0.3
    assert detection.unscored == [pytest.approx((1, 31)), pytest.approx((32, 62))]
    assert detection.windows[-1][:2] == pytest.approx((62, 62.04))
    assert "no frames from 00:00:01.000 to 00:00:31.000" in format_detections([detection])


def test_frames_with_stalled_timestamps_are_scored(trained_run):
    times = np.minimum(np.arange(75), 25) / 25 + np.arange(75) / 90_000
    video = write_timed_video("a.mp4", make_scene(25, 3, (2, 3)), times)
    assert_one_segment(vnpipe.predict(trained_run, video)[0].segments, 2, 3)


def test_the_end_of_a_short_fast_video_is_scored(trained_run):
    frames = make_scene(60, 0.28, (0.12, 1))  # as long as a training clip, with 17 frames for its 7
    videos = [
        write_video("a.mp4", frames, rate=60),
        write_video("b.mp4", make_scene(60, 0.28), rate=60),
    ]
    late_fight, non_violent = vnpipe.predict(trained_run, videos)
    assert late_fight.score > non_violent.score + 0.05
    assert late_fight.windows[-1].end == pytest.approx(17 / 60, abs=0.002)


def test_a_frame_directory_is_timed_by_source_fps(trained_run, capsys):
    Path("frames").mkdir()
    for index, frame in enumerate(make_scene(20, 2, (1, 2))):
        cv2.imwrite(f"frames/{index}.png", frame[..., ::-1])
    (default_rate,) = vnpipe.predict(trained_run, "frames")
    assert default_rate.windows[-1].end == 1.6
    assert "--source-fps" in default_rate.notices[0]
    assert default_rate.notices[0] in capsys.readouterr().err
    (detection,) = vnpipe.predict(trained_run, "frames", source_fps=20, out="results", cut=True)
    assert_one_segment(detection.segments, 1, 2)
    assert (detection.notices, detection.error) == ([], "")


def test_a_video_with_an_unlisted_extension_is_scored(trained_run):
    videos = [
        write_video(f"in/{name}", make_panning_frames(7), format="mp4")
        for name in ("a.insv", "b", "c.mp4")
    ]
    assert [
        Path(detection.video).absolute() for detection in vnpipe.predict(trained_run, "in")
    ] == videos


@pytest.mark.parametrize("bars", [(32, 0), (0, 48)])
def test_black_bars_do_not_change_the_scores(trained_run, bars):
    frames, lossless = make_scene(25, 2, (1, 2)), {"qp": "0"}
    write_video("plain.mp4", frames, options=lossless)
    write_video("bars.mp4", add_black_bars(frames, *bars), options=lossless)
    plain, letterboxed = vnpipe.predict(trained_run, ["plain.mp4", "bars.mp4"])
    np.testing.assert_allclose(letterboxed.windows, plain.windows, atol=0.02)


def test_bars_wider_than_those_of_the_training_clips_do_not_change_the_scores(trained_run):
    fold_path = shutil.copytree(trained_run.path, Path("run")) / "fold-1.json"
    fold_path.write_text(json.dumps(json.loads(fold_path.read_text()) | {"margins": [0, 0.2]}))
    frames, lossless = make_scene(25, 2, (1, 2)), {"qp": "0"}
    write_video("narrow.mp4", add_black_bars(frames, 20, 0), options=lossless)
    write_video("wide.mp4", add_black_bars(frames, 48, 0), options=lossless)
    narrow_bars, wide_bars = vnpipe.predict("run", ["narrow.mp4", "wide.mp4"])
    np.testing.assert_allclose(wide_bars.windows, narrow_bars.windows, atol=1e-3)


def test_the_reason_for_an_unusable_gpu_is_printed(trained_run, monkeypatch, capsys):
    monkeypatch.setattr("vnpipe.execution.devices._count_cuda_devices", lambda: (0, "old driver"))
    vnpipe.predict(trained_run, write_video("a.mp4", make_panning_frames(7)))
    assert "CUDA does not work: old driver" in capsys.readouterr().err


def test_unrecorded_bars_are_kept_unless_the_training_store_is_nearby(trained_run, learnable_store):
    fold_path = shutil.copytree(trained_run.path, Path("run")) / "fold-1.json"
    fold = json.loads(fold_path.read_text())
    del fold["margins"]
    fold_path.write_text(json.dumps(fold))
    video = write_video("a.mp4", add_black_bars(make_panning_frames(7, 4)))
    (detection,) = vnpipe.predict("run", video)
    assert detection.score == vnpipe.predict("run", video, crop=(0, 0, 64, 128))[0].score
    assert "black bars" in detection.notices[0]
    shutil.copytree(learnable_store.path, Path("features", learnable_store.path.name))
    assert vnpipe.predict("run", video) == vnpipe.predict(trained_run, video)


def test_two_threads_never_run_the_network_at_once_on_a_gpu(trained_run, monkeypatch):
    lock, overlaps = threading.Lock(), []

    def score_slowly(*arguments):
        overlaps.append(lock.locked())
        with lock:
            time.sleep(0.02)
            return compute_scores(*arguments)

    monkeypatch.setattr("vnpipe.models.scorer.compute_scores", score_slowly)
    monkeypatch.setattr(Device, "is_cpu", False)
    monkeypatch.setattr(detector, "count_usable_cores", lambda: 4)
    vnpipe.predict(trained_run, [write_video("a.mp4", make_panning_frames(7))] * 6)
    assert overlaps == [False] * 6


@pytest.mark.parametrize("rate", [25, 50, 20])
def test_segment_times_are_correct_at_any_frame_rate(trained_run, rate):
    (detection,) = vnpipe.predict(
        trained_run.path, write_video("a.mp4", make_scene(rate), rate=rate)
    )
    assert_one_segment(detection.segments)
    assert (detection.windows[0].start, detection.windows[-1].end) == pytest.approx(
        (0, 6), abs=0.05
    )


def test_a_crop_is_in_upright_pixels(trained_run):
    rotated_frames = [
        np.rot90(np.hstack(pair), -1).copy()
        for pair in zip(make_panning_frames(150), make_scene(), strict=True)
    ]
    write_video(
        "a.mp4", rotated_frames, configure_stream=lambda _, video: video.set_display_rotation(90)
    )
    assert_one_segment(vnpipe.predict(trained_run.path, "a.mp4", crop="64,0,64,64")[0].segments)
    assert not vnpipe.predict(trained_run.path, "a.mp4", crop=(0, 0, 64, 64))[0].segments
    (out_of_bounds,) = vnpipe.predict(trained_run.path, "a.mp4", crop="65,0,64,64")
    assert "128x64" in out_of_bounds.error
