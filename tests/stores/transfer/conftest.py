import shutil

import numpy as np
import pytest
from inline_jobs import patch_executor
from synthetic_videos import make_panning_frames, make_tone, write_video

import vnpipe

FRAME_COUNTS = {"fight/a.mp4": 6, "fight/b.mp4": 10, "normal/c.mp4": 8}
OTHER_FRAME_COUNTS = {"fight/d.mp4": 12, "normal/e.mp4": 7}


@pytest.fixture(autouse=True)
def _inline_executor(monkeypatch):
    patch_executor(monkeypatch)


@pytest.fixture(scope="session")
def video_template(tmp_path_factory):
    root = tmp_path_factory.mktemp("template")
    for directory, frame_counts in ("videos", FRAME_COUNTS), ("others", OTHER_FRAME_COUNTS):
        for clip_id, count in frame_counts.items():
            audio = make_tone(count / 25) * np.linspace(0, 1, count * 1920, dtype=np.float32)
            frames = make_panning_frames(count, seed=count)
            write_video(root / directory / clip_id, frames, audio=audio)
    return root


@pytest.fixture
def extract(video_template, tmp_path):
    """A function that extracts `videos/` (6, 10 and 8 frames) or `others/` (12 and 7)."""
    shutil.copytree(video_template, tmp_path, dirs_exist_ok=True)

    def extract_store(out, source="videos", **options):
        options = {"frames": 10, "size": 16, "features": "flow", "flow": "dis"} | options
        vnpipe.extract(source, out=out, quiet=True, **options)
        return vnpipe.open_store(out)

    return extract_store
