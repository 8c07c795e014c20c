import csv
import errno
import json
import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from scenes import make_scene
from synthetic_videos import (
    extract_and_open,
    make_tone,
    read_file_contents,
    run_cli_subprocess,
    write_video,
)

import vnpipe
from vnpipe import InputError, VnpipeError
from vnpipe.detection import detector
from vnpipe.reports.text.detections import format_detections


def write_fight(path, fight=(0, 1)):
    return write_video(path, make_scene(25, 0.6, fight))


def read_csv_videos(directory="results"):
    with Path(directory, "segments.csv").open(newline="") as file:
        return [Path(row["video"]).name for row in csv.DictReader(file)]


def list_outputs(pattern):
    return sorted(path.name for path in Path("results").glob(pattern))


@pytest.fixture
def scanned_names(monkeypatch):
    """The names of the videos that `predict` opens."""
    names, scan = [], detector.scan_timeline

    def record_scan(path, **options):
        names.append(path.name)
        return scan(path, **options)

    monkeypatch.setattr(detector, "scan_timeline", record_scan)
    return names


def test_all_output_formats_agree(trained_run, visit):
    write_video("=in/<b>a.mp4", make_scene(), audio=make_tone(6))
    Path("=in/bad.mp4").write_text("bad")
    process = run_cli_subprocess(
        "predict", trained_run.path, "=in", "--json", "--out", "results", "--cut"
    )
    readable, unreadable = json.loads(process.stdout)
    (segment,) = readable["segments"]
    assert (process.returncode, unreadable["score"], list(segment)) == (
        3,
        None,
        ["start", "end", "score"],
    )
    with Path("results/segments.csv").open() as file:
        assert list(csv.reader(file))[1] == [
            str(Path("=in/<b>a.mp4").absolute()),
            *map(str, segment.values()),
        ]
    with av.open("results/<b>a.vtt") as subtitles:
        assert next(subtitles.demux()).pts == round(1000 * segment["start"])
    with av.open(next(Path("results").glob("*.mp4"))) as clip:
        assert clip.streams.audio
        assert len(list(clip.decode(video=0))) == round(25 * (segment["end"] - segment["start"]))
    page = visit("results/report.html")
    assert page.locator("h2").all_inner_texts() == ["=in/<b>a.mp4"]
    assert (page.locator("svg rect").count(), page.locator(".segment img").count()) == (1, 1)
    with pytest.raises(InputError, match="not empty"):
        vnpipe.predict(trained_run.path, "=in", out="=in")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_an_interrupted_command_resumes(trained_run, monkeypatch, scanned_names, error):
    videos, replace = [write_fight(f"{name}.mp4") for name in "abc"], Path.replace

    def replace_until_second_video(source, target):
        if target.name == "b.vtt":
            raise error
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_second_video)
        with pytest.raises((KeyboardInterrupt, VnpipeError)):
            vnpipe.predict(trained_run, videos, out="results")
    assert (read_csv_videos(), list_outputs("*.vtt")) == (["a.mp4"], ["a.vtt"])

    scanned_names.clear()
    resumed = vnpipe.predict(trained_run, videos, out="results")
    assert sorted(scanned_names) == ["b.mp4", "c.mp4"]
    assert resumed == vnpipe.predict(trained_run, videos, out="fresh")
    for name in "segments.csv", "videos.csv", "report.html":
        assert Path("results", name).read_bytes() == Path("fresh", name).read_bytes()


def test_new_videos_are_added_and_changed_ones_are_scored_again(trained_run, scanned_names):
    def run_predict(videos="in", **options):
        scanned_names.clear()
        vnpipe.predict(trained_run, videos, out="in/results", **options)
        return sorted(scanned_names), read_csv_videos("in/results")

    first_video = write_fight("in/a.mp4")
    assert run_predict() == (["a.mp4"], ["a.mp4"])
    assert run_predict(cut=True) == (["a.mp4"], ["a.mp4"])
    assert run_predict(cut=True) == ([], ["a.mp4"])  # the clip from `cut` is not scored
    assert run_predict(write_fight("in/b/a.mkv")) == (["a.mkv"], ["a.mp4", "a.mkv"])
    stat = first_video.stat()
    os.utime(write_fight(first_video, (0, 0)), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert run_predict() == (["a.mp4"], ["a.mkv"])
    assert not list(Path("in/results").glob("*.mp4"))
    assert "Violence" not in Path("in/results/a.vtt").read_text()
    assert "Violence" in Path("in/results/2-a.vtt").read_text()


def test_results_of_other_settings_are_neither_reused_nor_replaced(trained_run):
    run = shutil.copytree(trained_run.path, "run")
    vnpipe.predict(run, write_fight("a.mp4"), out="results")
    original_contents = read_file_contents(Path("results"))
    for name, value in ("threshold", 0.6), ("crop", "0,0,32,32"), ("source_fps", 8):
        with pytest.raises(InputError, match=f"another --{name.replace('_', '-')}"):
            vnpipe.predict(run, "a.mp4", out="results", **{name: value})
    shutil.copy("run/fold-2.safetensors", "run/fold-1.safetensors")
    with pytest.raises(InputError, match="another run"):
        vnpipe.predict(run, "a.mp4", out="results")
    assert read_file_contents(Path("results")) == original_contents


def test_file_names_are_escaped_in_every_output(trained_run, visit):
    multiline_name, long_name = "a\nb.mp4  00:00:01.000 --> 00:00:02.000.mp4", "é" * 123 + ".mp4"
    videos = [write_fight(name).name for name in (multiline_name, long_name)]
    Path("bad\nFailed.mp4").write_text("bad")
    detections = vnpipe.predict(trained_run, [*videos, "bad\nFailed.mp4"], out="results", cut=True)
    assert len(format_detections(detections).splitlines()) == 4
    assert read_csv_videos() == [multiline_name, long_name]
    assert [path.read_text().count("-->") for path in Path("results").glob("*.vtt")] == [1, 1]
    assert len(list_outputs("*.mp4")) == 2
    assert visit("results/report.html").locator("h2", has_text=r"a\nb.mp4").count() == 1


def test_a_result_is_reused_if_its_file_name_is_not_utf8(trained_run, scanned_names):
    video = write_fight("a.mp4").rename(os.fsdecode(b"\xff.mp4"))
    expected = vnpipe.predict(trained_run, video, out="results")
    assert vnpipe.predict(trained_run, video, out="results") == expected
    assert (len(scanned_names), expected[0].error) == (1, "")


def test_a_video_that_cannot_be_cut_does_not_stop_the_others(trained_run):
    pixel = [np.full((1, 1, 3), 40 * index, np.uint8) for index in range(7)]
    videos = [write_video("pixel.mkv", pixel, "ffv1"), write_fight("a.mp4")]
    single_pixel, other = vnpipe.predict(
        trained_run, videos, threshold=1e-6, out="results", cut=True
    )
    assert single_pixel.segments
    assert bool(single_pixel.error) != Path("results/pixel-0.0s.mp4").exists()
    assert (other.error, list_outputs("a-*")) == ("", ["a-0.0s.mp4"])


def test_an_unwritable_directory_is_rejected_before_scoring(trained_run, scanned_names):
    with pytest.raises(InputError, match=r"Can(no|')t write"):
        vnpipe.predict(trained_run, write_fight("a.mp4"), out="a.mp4/results")
    assert not scanned_names


def test_extract_reads_the_segments_from_any_directory(trained_run, monkeypatch):
    write_fight("site/videos/a.mp4")
    monkeypatch.chdir("site")
    vnpipe.predict(trained_run, "videos", out="../elsewhere/results")
    monkeypatch.chdir("..")
    result, store = extract_and_open("elsewhere/results/segments.csv", "segments.zarr")
    assert (result.extracted, store.clips[0].source_frames) == (1, 15)
