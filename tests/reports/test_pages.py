"""The HTML reports and the text output."""

import base64
import csv
import os
import subprocess
import sys

import cv2
import numpy as np
from example_extractors import FrameIndices
from inline_jobs import patch_executor
from synthetic_videos import (
    decode_frame_indices,
    extract_and_open,
    make_indexed_frames,
    make_panning_frames,
    make_tone,
    write_video,
)

import vnpipe
from vnpipe.reports.text.runs import format_audit_findings, format_evaluation_result

MARKUP = "=<img src=x onerror=alert(1)>"


def test_a_run_report_shows_metrics_and_plots(trained_run, visit):
    page = visit(trained_run.path / "report.html")
    assert "Split: grouped" in page.inner_text("body")
    assert f"{100 * trained_run.metrics['accuracy']:.1f}" in page.inner_text(".metrics")
    assert sum(map(int, page.locator(".confusion td").all_inner_texts())) == 80
    assert page.locator(".columns img").count() == 4


def test_clip_names_are_escaped_in_the_report_and_the_csv(source, visit, blank_curves):
    rows = ["path,label,split"]
    for index in range(6):  # the two test clips are identical, so one is misclassified
        write_video(source / f"{MARKUP}{index}.mp4", make_panning_frames(4, seed=min(index, 4)))
        rows.append(f"{MARKUP}{index}.mp4,{index % 2},{'train' if index < 4 else 'test'}")
    (source / "clips.csv").write_text("\n".join(rows))
    options = {"epochs": 1, "size": 16, "quiet": True}
    run = vnpipe.train("violencenet", store_path := extract_and_open(source)[0].store, **options)
    assert "image/jpeg" not in (run.path / "report.html").read_text()
    vnpipe.train("violencenet", store_path, report_frames=True, **options)
    page = visit(run.path / "report.html")
    assert page.inner_text(".misclassified figcaption").startswith(MARKUP)
    assert page.locator(".misclassified img").count() == 1
    with (run.path / "predictions.csv").open() as file:
        assert {row["clip_id"][:3] for row in csv.DictReader(file)} == {"./="}


def test_a_preview_plays_and_escapes_clip_names(source, visit):
    write_video(source / f"{MARKUP}.mp4", make_panning_frames(12, 3), audio=make_tone(0.5))
    (source / f"{MARKUP}-bad.mp4").write_text("bad")
    page = visit(vnpipe.preview(extract_and_open(source)[0].store))
    assert page.inner_text(".clip figcaption").startswith(MARKUP)
    assert page.locator("img").count() == 1
    assert page.locator(".panels span").all_inner_texts()[1:] == ["flow", "pseudo_flow", "envelope"]
    assert "1 done, 1 failed" in page.inner_text(".statistics")
    seek_script = (
        "time => { const [animation] = document.getAnimations();"
        "animation.pause(); animation.currentTime = time }"
    )
    screenshots = [
        page.evaluate(seek_script, time) or page.locator(".viewport").screenshot()
        for time in (1, 20, 300)
    ]
    assert screenshots[0] == screenshots[1] != screenshots[2]


def test_plots_ignore_an_inherited_matplotlib_backend():
    program = (
        "import os, numpy; from vnpipe.reports import plots;"
        "print(plots.plot_roc_curve(numpy.arange(2), numpy.arange(2))[:14],"
        "os.environ['MPLBACKEND'])"
    )
    environment = os.environ | {"MPLBACKEND": "not_installed"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output == "data:image/svg not_installed\n"


def test_a_newline_in_a_name_is_escaped():
    name = "a\n  accuracy  100%"
    evaluation = {"accuracy": 0.5, "videos": 1, "frames": 9, "failures": {name: name}}
    finding_names = "duplicates", "near_duplicates", "opposite_labels", "split_leaks"
    findings = dict.fromkeys(finding_names, ([name],)) | {
        "clips": 2,
        "clips_without_fingerprint": 0,
        "shortcuts": {name: {}, f"{name}!": {"size": 0.5}},
    }
    for output in format_evaluation_result(evaluation), format_audit_findings(findings):
        assert name not in output
        assert "a\\n  accuracy" in output


def read_sprite_sheets(page):
    """Return each animation as RGB (steps, 3, 160, 160 for each panel)."""
    sources = page.eval_on_selector_all(".viewport img", "images => images.map(image => image.src)")
    data = (np.frombuffer(base64.b64decode(source.split(",")[1]), np.uint8) for source in sources)
    sheets = (cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB) for jpeg in data)
    return [sheet.reshape(-1, 160, *sheet.shape[1:]).transpose(0, 3, 1, 2) for sheet in sheets]


def test_a_preview_reads_and_plays_an_excerpt_of_a_long_clip(source, visit, monkeypatch):
    patch_executor(monkeypatch)
    write_video(source / "long.mp4", make_indexed_frames(768, (16, 64)))
    store = extract_and_open(source, frames="all", features="rgb", size=64)[1]
    step_counts, read_stored = [], store.read_stored

    def count_read_steps(feature, *arguments):
        values = read_stored(feature, *arguments)
        step_counts.append(len(values) * (feature == "rgb"))
        return values

    monkeypatch.setattr(store, "read_stored", count_read_steps)
    page = visit(vnpipe.preview(store))
    assert page.inner_text(".clip figcaption").endswith("10 s from 00:00:10.240")
    (frames,) = read_sprite_sheets(page)
    assert decode_frame_indices(frames) == np.linspace(0, 254, 48).round().tolist()
    assert 0 < sum(step_counts) <= 256


def test_a_preview_shows_embeddings_and_names_missing_features(source, visit, monkeypatch):
    patch_executor(monkeypatch)
    write_video(source / "a.mp4", make_indexed_frames(64))
    write_video(source / "b.mp4", make_indexed_frames(10, first_index=100))
    extractors = [FrameIndices(), FrameIndices(name="other", fault="raise", faulty_index=105)]
    page = visit(vnpipe.preview(extract_and_open(source, frames="all", features=extractors)[1]))
    captions = page.locator(".panels span").all_inner_texts()
    assert captions == ["indices", "other", "indices", "no other"]
    green_levels = read_sprite_sheets(page)[0][0, 1, 80, 30:160:40]
    assert (np.diff(green_levels.astype(int)) > 0).all()  # the indices increase over time
