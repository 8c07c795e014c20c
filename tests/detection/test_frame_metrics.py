from pathlib import Path

import pytest
from scenes import make_scene
from synthetic_videos import remux_video, write_video

import vnpipe


@pytest.fixture
def training_video(trained_run, learnable_store):
    """The path of a video that the first fold was trained on."""
    clip_id = trained_run.read_fold(2).test_predictions[0].clip_id
    return learnable_store.path.parent / "videos" / clip_id


def test_frames_are_evaluated_against_a_csv_of_ranges(trained_run, training_video):
    write_video("violent.mp4", make_scene(), options={"crf": "11"})
    write_video("false_alarm.mp4", make_scene(), options={"crf": "12"})
    Path("times.csv").write_text(
        f"path;start;end;category\nviolent.mp4;2;4;kick\nfalse_alarm.mp4;;\n{training_video};;\n"
    )
    metrics = vnpipe.evaluate(trained_run.path, videos="times.csv")
    assert (metrics["videos"], metrics["frames"], metrics["left_out_trained_on"]) == (2, 300, 1)
    assert (metrics["false_alarms"], metrics["false_alarms_per_hour"]) == (1, pytest.approx(360))
    assert (metrics["precision"], metrics["recall"]) == pytest.approx((0.5, 1), abs=0.15)
    assert metrics["roc_auc"] > 0.8
    assert metrics["categories"] == {
        "kick": {"frames": 50, "recall": metrics["recall"], "false_positive_rate": None}
    }
    assert metrics["calm_hours"] == pytest.approx(10 / 3600)
    assert metrics["footage_hours"] == pytest.approx(12 / 3600)


def test_a_remuxed_training_video_is_excluded(trained_run, training_video):
    remux_video(training_video, "a.mkv")
    write_video("b.mp4", make_scene(25, 0.3))
    Path("times.csv").write_text("path,start,end\na.mkv,,\nb.mp4,0,0.1\n")
    metrics = vnpipe.evaluate(trained_run, videos="times.csv")
    assert (metrics["videos"], metrics["left_out_trained_on"]) == (1, 1)


def test_a_continuous_alarm_is_counted_in_false_alarm_seconds(trained_run):
    write_video("a.mp4", make_scene(25, 2, (0, 2)))
    write_video("short.mp4", make_scene(25, 0.3))
    Path("times.csv").write_text("path,start,end\na.mp4,0,0.4\nshort.mp4,5,6\n")
    metrics = vnpipe.evaluate(trained_run, videos="times.csv")
    assert metrics["false_alarms"] == 0
    assert (metrics["false_alarm_seconds"], metrics["false_alarm_share"]) == pytest.approx((1.6, 1))
    assert "line 3" in metrics["failures"]["short.mp4"]
