"""`predict`, `watch` and `evaluate --videos` with the built-in run, on stand-in encoders."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_action_models import draw_shaking_patch, use_color_encoders
from inline_jobs import patch_executor
from standard_input import replace_stdin
from synthetic_videos import write_video
from typer.testing import CliRunner

import vnpipe
from vnpipe import InputError
from vnpipe.cli import app
from vnpipe.detection.scorers.torch_setup import set_local_thread_count
from vnpipe.models.actions import BUILTIN_DIRECTORY, head
from vnpipe.pipeline.extractors.actions.extractor import ActionEncoder, ActionExtractor
from vnpipe.pipeline.extractors.actions.layout import ACTION_FEATURE, get_region

PATCH_CENTER = 56 / 128, 36 / 96


@pytest.fixture(autouse=True)
def _color_encoders(monkeypatch):
    use_color_encoders(monkeypatch)


def draw_fight(rate, static_seconds=6):
    """Return a static scene, 4 s of a shaking red patch, and 4 s of a static scene."""
    fight = draw_shaking_patch(4 * rate)
    if rate < 10:  # reverse in every frame, so that the motion is as fast as at a higher rate
        fight = fight[2:8:5] * (2 * rate)
    return fight[:1] * (static_seconds * rate) + fight + fight[-1:] * (4 * rate)


def watch_file(path, **options):
    with Path(path).open("rb") as file, replace_stdin(file.fileno()):
        return list(vnpipe.watch("builtin", "-", **options))


def assert_contains_patch(x, y, width, height, scale=1):
    """`scale` is the frame's width in widths of the patch's image, which is at the right."""
    assert x < (scale - 1 + PATCH_CENTER[0]) / scale < x + width < x + 0.8 / scale
    assert y < PATCH_CENTER[1] < y + height


@pytest.mark.parametrize(
    ("name", "codec", "rate"), [("a.mp4", "libx264", 25), ("a.avi", "mpeg4", 7)]
)
def test_scores_are_those_of_the_stored_steps(source, monkeypatch, name, codec, rate):
    patch_executor(monkeypatch)
    frames = draw_fight(rate, 3) + draw_shaking_patch(rate + 3, "blue")
    video = write_video(source / name, frames, codec, rate=rate)
    features = [ActionExtractor.from_environment()]
    vnpipe.extract(source, out="a.zarr", features=features, frames="all", quiet=True)
    stored_steps = vnpipe.open_store("a.zarr").read(ACTION_FEATURE, 0)
    weights = head.ActionHead.from_file(BUILTIN_DIRECTORY / "fold-1.safetensors")
    steps, encode_views = [], ActionEncoder.encode_views

    def record_step(encoder, views):
        steps.append(step := encode_views(encoder, views))
        return step

    monkeypatch.setattr(ActionEncoder, "encode_views", record_step)
    (detection,) = vnpipe.predict("builtin", video)
    assert sorted(map(bytes, steps)) == sorted(map(bytes, stored_steps.astype(np.float16)))
    starts, ends, scores = np.array(detection.windows).T
    assert scores == pytest.approx(weights.compute_scores(stored_steps))
    edges = np.linspace(0, len(frames) / rate, len(scores) + 1)
    assert starts == pytest.approx(edges[:-1], abs=1 / rate)
    assert ends == pytest.approx(edges[1:], abs=1 / rate)
    assert detection.regions == list(map(get_region, stored_steps))


def test_windows_do_not_span_a_gap_and_black_bars_are_kept():
    frames = [np.pad(frame, ((24, 24), (0, 0), (0, 0))) for frame in draw_shaking_patch(20)]
    times = [*np.arange(20) / 10, *(10 + np.arange(20) / 10), 20]
    video = write_video("a.mp4", frames + frames[:1] * 21, rate=10, times=times)
    (detection,) = vnpipe.predict("builtin", video)
    assert [window[:2] for window in detection.windows] == [(0, 2), (10, 12), (20, 20.1)]
    assert detection.unscored == [(2, 10), (12, 20)]
    assert [region is None for region in detection.regions] == [False, True, True]
    assert not any("bars" in notice for notice in detection.notices)
    assert any("fewer than 3 frames" in notice for notice in detection.notices)


def test_regions_are_fractions_of_the_whole_upright_frame():
    pairs = zip(draw_shaking_patch(20, "blue"), draw_shaking_patch(20), strict=True)
    video = write_video(
        "a.mp4",
        [np.rot90(np.hstack(pair), -1).copy() for pair in pairs],
        rate=10,
        configure_stream=lambda _, stream: stream.set_display_rotation(90),
    )
    (detection,) = vnpipe.predict("builtin", video, crop="128,0,128,96")
    assert len(detection.segments) == 1
    assert_contains_patch(*detection.regions[0], scale=2)
    start, _ = watch_file(video, crop="128,0,128,96")
    assert start["region"] == detection.as_json()["regions"][0]
    (detection,) = vnpipe.predict("builtin", video, crop="200,0,128,96")
    assert detection.error == "--crop extends outside the 256x96 frame"


@pytest.mark.parametrize("rate", [2, 5, 25])
def test_a_live_source_gives_events_with_regions_at_any_frame_rate(rate, capsys):
    video = write_video("a.ts", draw_fight(rate), rate=rate)
    start, end = watch_file(video, threshold=0.6)
    assert (start["event"], end["event"]) == ("start", "end")
    assert (end["start"], end["end"]) == pytest.approx((6, 10), abs=2.1)
    assert_contains_patch(**end["region"])
    assert "Not scored" not in capsys.readouterr().err


@pytest.mark.parametrize(("frame_count", "end_seconds"), [(22, 2), (23, 2.3)])
def test_the_rest_of_a_live_sequence_is_a_step_if_it_has_three_frames(frame_count, end_seconds):
    video = write_video("a.ts", draw_shaking_patch(frame_count), rate=10)
    assert watch_file(video, threshold=1e-9)[-1]["end"] == end_seconds


def test_the_real_encoders_flag_an_unseen_fight_and_no_other_clip(real_data, monkeypatch):
    monkeypatch.undo()
    videos = [
        real_data / "rlvs" / name for name in ("Violence/V_995.mp4", "NonViolence/NV_564.mp4")
    ]
    assert [bool(result.segments) for result in vnpipe.predict("builtin", videos)] == [True, False]


def test_evaluate_scores_annotated_videos():
    write_video("a.mp4", draw_fight(10), rate=10)
    Path("times.csv").write_text("video,start,end\na.mp4,6,10\n")
    metrics = vnpipe.evaluate("builtin", videos="times.csv")
    assert metrics["roc_auc"] > 0.95
    assert (metrics["videos"], metrics["false_alarms"]) == (1, 0)


def test_a_static_video_imports_no_model_library():
    write_video("a.mp4", draw_shaking_patch(1) * 120, rate=10)
    script = (
        "import sys, vnpipe\n"
        "from vnpipe.pipeline.extractors.actions.extractor import ActionExtractor\n"
        "ActionExtractor.from_environment = lambda _: None\n"
        "(detection,) = vnpipe.predict('builtin', 'a.mp4', out='results', device='cpu')\n"
        "print(detection.score < 0.1, {'torch', 'scipy', 'sklearn', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True set()\n"


def test_invalid_options_are_rejected_before_any_video_is_read():
    Path("empty.mp4").touch()
    with pytest.raises(InputError, match="no device cuda:99"):
        vnpipe.predict("builtin", "empty.mp4", device="cuda:99")
    with pytest.raises(InputError, match="Remove --features"):
        vnpipe.predict("builtin", "empty.mp4", features="xclip")


def test_only_the_bare_name_means_the_builtin_run(monkeypatch):
    monkeypatch.setattr("vnpipe.cli.tuning.tune_process", lambda: None)
    video = str(write_video("a.mp4", draw_shaking_patch(1) * 5))
    for run in Path("builtin"), "./builtin":
        with pytest.raises(InputError, match="not a run directory"):
            vnpipe.predict(run, video)
    assert "not a run" in str(CliRunner().invoke(app, ["predict", "./builtin", video]).exception)
    result = CliRunner().invoke(app, ["predict", "builtin", video, "--json"])
    shutil.copytree(BUILTIN_DIRECTORY, "builtin")
    assert json.loads(result.stdout) == [vnpipe.predict("./builtin", video)[0].as_json()]


def test_export_rejects_the_builtin_run_and_writes_nothing():
    modified_time = BUILTIN_DIRECTORY.stat().st_mtime_ns
    with pytest.raises(InputError, match="Only ViolenceNet can be exported"):
        vnpipe.export("builtin")
    assert BUILTIN_DIRECTORY.stat().st_mtime_ns == modified_time


def test_a_local_thread_count_affects_no_other_thread():
    def get_new_thread_count():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(torch.get_num_threads).result()

    expected = torch.get_num_threads(), get_new_thread_count()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(set_local_thread_count, 7).result()
        assert (torch.get_num_threads(), get_new_thread_count()) == expected
        assert thread.submit(torch.get_num_threads).result() == 7
