"""`videos.csv` and the ranked report of `predict --out`."""

import base64
import csv
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from fake_action_models import draw_shaking_patch, use_color_encoders
from synthetic_videos import write_video

import vnpipe
from vnpipe.detection.detector import Detector
from vnpipe.detection.results import Detection, Span
from vnpipe.pipeline.extractors.actions.layout import Region
from vnpipe.pipeline.media.timing.scan import scan_timeline
from vnpipe.pipeline.media.video.scaling import Crop
from vnpipe.reports.detections import report
from vnpipe.reports.detections.frames import render_peak_frame
from vnpipe.reports.text.detections import format_prediction_result


@pytest.fixture(autouse=True)
def _fake_encoders(monkeypatch):
    use_color_encoders(monkeypatch)


def write_patch_video(path, *colors):
    """Write four seconds for each of `colors`. The fake encoders score red as violent."""
    frames = [frame for color in colors for frame in draw_shaking_patch(40, color)]
    return write_video(path, frames, rate=10)


def read_rows():
    with Path("results/videos.csv").open(newline="") as file:
        return {Path(row["video"]).name: row for row in csv.DictReader(file)}


def decode_data_uri(uri):
    data = np.frombuffer(base64.b64decode(uri.partition(",")[2]), np.uint8)
    return cv2.imdecode(data, cv2.IMREAD_COLOR_RGB).astype(int)


def find_outline(image):
    """Return the bounds of the yellow pixels, as a region."""
    rows, columns = np.nonzero(image[..., :2].min(axis=2) - image[..., 2] > 100)
    height, width = image.shape[:2]
    return (
        columns.min() / width,
        rows.min() / height,
        np.ptp(columns) / width,
        np.ptp(rows) / height,
    )


def test_every_input_is_ranked_after_videos_are_added(visit, monkeypatch):
    monkeypatch.setattr(report, "_MAX_PAGE_VIDEOS", 1)
    write_patch_video("first/a.mp4", "blue")
    Path("first/bad.mp4").write_text("bad")
    vnpipe.predict("builtin", "first", out="results")
    video = write_patch_video("second/b.mp4", "blue", "red", "blue")
    (detection,) = vnpipe.predict("builtin", video, out="results")

    rows, (segment,) = read_rows(), detection.segments
    assert list(rows) == ["b.mp4", "a.mp4", "bad.mp4"]
    assert list(rows["b.mp4"]) == [
        *("video", "score", "peak_seconds", "flagged_seconds", "duration_seconds"),
        *("threshold", "error"),
    ]
    score, peak_seconds, *values = map(float, list(rows["b.mp4"].values())[1:-1])
    assert (score, *values) == (
        detection.score,
        segment.end - segment.start,
        12,
        detection.threshold,
    )
    assert 4 < peak_seconds < 8
    assert (rows["a.mp4"]["flagged_seconds"], rows["bad.mp4"]["score"]) == ("0.0", "")

    page = visit("results/report.html")
    assert "A person must check every alarm" in page.locator(".notice").inner_text()
    table_rows = page.locator("tbody tr").all_inner_texts()
    assert [re.search(r"\w+\.mp4", row)[0] for row in table_rows] == list(rows)
    assert rows["bad.mp4"]["error"] in table_rows[2]
    page.get_by_role("link", name="a.mp4").click()  # it has no segment, and is on the second page
    assert page.locator(":target h2").inner_text() == "first/a.mp4"
    x, y, width, height = find_outline(decode_data_uri(page.locator("img").get_attribute("src")))
    assert x < 56 / 128 < x + width and y < 36 / 96 < y + height  # the center of the patch

    Path("first/bad.mp4").unlink()
    write_patch_video("first/a.mp4", "red")
    vnpipe.predict("builtin", video, out="results")
    assert [row["error"] for row in read_rows().values()] == ["", "it changed after it was scored"]
    assert not list(Path("results/report-pages").iterdir())


def test_an_interrupted_command_lists_the_videos_that_it_did_not_score(monkeypatch):
    def interrupt_scoring(*_):
        raise KeyboardInterrupt

    video = write_patch_video("a.mp4", "blue")
    monkeypatch.setattr(Detector, "detect_videos", interrupt_scoring)
    with pytest.raises(KeyboardInterrupt):
        vnpipe.predict("builtin", video, out="results")
    assert read_rows()["a.mp4"]["error"] == "the command was interrupted"


def test_a_failure_is_no_formula_and_is_retried_with_other_settings():
    video = write_patch_video("a;=1.mp4", "blue")
    vnpipe.predict("builtin", video, out="results", crop="0,0,200,200")
    (row,) = read_rows().values()
    assert row["error"].startswith("'--crop extends")
    assert ";=" not in row["video"]
    assert vnpipe.predict("builtin", video, out="results")[0].error == ""


def test_the_peak_frame_is_upright_and_whole():
    frames = [np.full((64, 96, 3), 90, np.uint8) for _ in range(6)]
    frames[3][:8, -8:] = 255  # the top left corner, when upright
    path = write_video(
        "a.mp4", frames, rate=1, configure_stream=lambda _, video: video.set_display_rotation(90)
    )
    region = Region(0.5, 0.25, 0.25, 0.5)
    windows = [Span(0, 2, 0.1), Span(2, 4, 0.4), Span(4, 6, 0.2)]
    regions = [Region(0, 0, 1, 1), region, None]
    detection = Detection("a.mp4", 0.4, windows, timeline=scan_timeline(path), regions=regions)
    image = decode_data_uri(render_peak_frame(detection, Crop(0, 0, 64, 80)))
    assert image.shape[0] / image.shape[1] == pytest.approx(96 / 64, abs=0.01)
    assert find_outline(image) == pytest.approx(region, abs=0.015)
    assert image[[5, 200, -5], 5, 0] == pytest.approx([255, 90, 30], abs=8)


def test_the_terminal_output_of_many_videos_leads_to_the_report():
    detections = [Detection(f"{index}.mp4", index / 100, threshold=0.5) for index in range(30)]
    lines = format_prediction_result(detections, Path("results")).splitlines()
    assert [line.split()[0] for line in lines if ".mp4" in line] == [
        f"{index}.mp4" for index in range(29, 9, -1)
    ]
    assert lines[-3:-1] == [
        "0 of 30 videos reached the threshold of 0.5.",
        "Ranked report: results/report.html",
    ]
    output = format_prediction_result(detections, None)
    assert (output.count(".mp4"), "--out DIRECTORY" in output) == (30, True)
