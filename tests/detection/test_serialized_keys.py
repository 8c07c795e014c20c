"""Users' programs and saved results depend on these keys, so they are written as literals."""

import json
from pathlib import Path

import numpy as np
from scenes import make_scene
from synthetic_videos import write_video

import vnpipe
from vnpipe.detection.results import Detection, Interval, Span
from vnpipe.pipeline.extractors.actions.layout import Region

DETECTION_KEYS = [
    "video",
    "score",
    "windows",
    "segments",
    "unscored",
    "notices",
    "error",
    "regions",
    "threshold",
]


def test_detection_json():
    window, segment, gap = Span(0, 1, 0.5), Span(0, 2, 0.9), Interval(2, 3)
    detection = Detection("a.mp4", 0.9, [window], [segment], unscored=[gap], notices=["notice"])
    assert list(detection.as_json()) == DETECTION_KEYS
    assert detection.as_json() == {
        "video": "a.mp4",
        "score": 0.9,
        "windows": [{"start": 0, "end": 1, "score": 0.5}],
        "segments": [{"start": 0, "end": 2, "score": 0.9}],
        "unscored": [{"start": 2, "end": 3}],
        "notices": ["notice"],
        "error": None,
        "regions": [],
        "threshold": None,
    }
    assert Detection.from_schema(detection.to_schema()) == detection


def test_regions_json():
    windows, regions = [Span(0, 4, 0.1), Span(2, 6, 0.9)], [None, Region(0, 0.5, 0.2, 0.4)]
    detection = Detection("a.mp4", 0.9, windows, regions=regions)
    assert detection.as_json()["regions"] == [None, {"x": 0, "y": 0.5, "width": 0.2, "height": 0.4}]
    assert Detection.from_schema(detection.to_schema()) == detection


def test_saved_result_json_and_csv_header(trained_run):
    video = write_video("a.mp4", make_scene(25, 0.6, (0, 1)))
    options = {"threshold": np.float64(0.6), "crop": "0,0,64,64", "source_fps": 8}
    vnpipe.predict(trained_run, video, out="results", **options)
    (path,) = Path("results/.results").glob("*.json")
    saved = json.loads(path.read_text())
    assert list(saved) == ["path", "detection", "settings", "stamp", "name", "filmstrips"]
    assert (saved["path"], saved["name"]) == ("../a.mp4", "a")
    assert list(saved["detection"]) == DETECTION_KEYS
    assert len(saved["settings"].pop("run")) == 3
    assert saved["settings"] == {"--threshold": 0.6, "--crop": [0, 0, 64, 64], "--source-fps": 8}
    assert Path("results/segments.csv").read_text().startswith("video,start,end,score\n")
