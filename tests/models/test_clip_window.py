"""A window of a stored clip, compared with the extraction of a video of only those frames."""

import numpy as np
import pytest
from inline_jobs import patch_executor
from synthetic_videos import (
    FRAME_RATE,
    SAMPLE_RATE,
    extract_and_open,
    make_panning_frames,
    make_tone,
    write_video,
)

from vnpipe.models.data.clip_window import ClipWindow

FEATURES = "flow,pseudo_flow,keyframes,envelope,spectrogram"
FRAMES = make_panning_frames(500, size=(36, 36))
AUDIO = make_tone(20) * (np.arange(20 * SAMPLE_RATE) // SAMPLE_RATE % 2).astype(np.float32)


def extract_range(directory, start, stop, frames, features=FEATURES):
    samples = slice(start * SAMPLE_RATE // FRAME_RATE, stop * SAMPLE_RATE // FRAME_RATE)
    path = directory / "videos" / "a.mkv"
    write_video(path, FRAMES[start:stop], "ffv1", audio=AUDIO[samples], audio_codec="pcm_f32le")
    with pytest.MonkeyPatch.context() as patch:
        patch_executor(patch)
        return extract_and_open(path.parent, frames=frames, features=features, size=16)[1]


@pytest.fixture(scope="module")
def long_store(tmp_path_factory):
    return extract_range(tmp_path_factory.mktemp("long"), 0, 500, "all")


@pytest.mark.parametrize(("start", "frame_count"), [(0, 50), (137, 50), (470, 50), (100, 256)])
def test_a_window_equals_a_clip_of_its_frames(long_store, tmp_path, start, frame_count):
    window, stop = ClipWindow(long_store, 0, start, frame_count), min(500, start + frame_count)
    expected = extract_range(tmp_path, start, stop, frame_count, f"{FEATURES},rgb")
    assert window.recipe == expected.recipe
    assert window.clips[0].length == expected.clips[0].length
    for feature in "flow", "pseudo_flow", "keyframes", "rgb":
        np.testing.assert_array_equal(window.read(feature, 0), expected.read(feature, 0))
        steps = slice(3, None, 2)
        np.testing.assert_array_equal(
            window.read(feature, 0, steps), expected.read(feature, 0, steps)
        )
    actual_columns, expected_columns = (
        (reader.read("envelope", 0) > 0).sum(axis=1) > 1 for reader in (window, expected)
    )
    assert (actual_columns == expected_columns).mean() > 0.99
    assert window.read("spectrogram", 0).shape == expected.read("spectrogram", 0).shape


def test_each_window_has_its_own_digests(long_store):
    windows = [ClipWindow(long_store, 0, *bounds) for bounds in [(0, 50), (1, 50), (0, 51)]]
    digests = {reader.clips[0].digests["flow"] for reader in [long_store, *windows]}
    assert len(digests) == 4
    assert ClipWindow(long_store, 0, 1, 50).clips == windows[1].clips
