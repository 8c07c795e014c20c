"""Output of release 0.1.0, which every later release must open. Never regenerate the archive.

It holds synthetic videos, their store as zip and HDF5, a run of each model, and the values that
0.1.0 computed from them. To keep it small, ViolenceNet's weights are quantized to their signs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from scores import compute_raw_scores
from synthetic_videos import extract_and_open, make_panning_frames, write_video

import vnpipe


@pytest.fixture
def expected():
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.xz"), filter="data")
    shutil.unpack_archive("store.zarr.zip", "store.zarr")
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["store.zarr", "store.zarr.zip", "store.h5"])
def test_a_store_is_intact_and_accepts_new_clips(expected, name):
    verification = vnpipe.verify(name, quiet=True)
    assert (verification.ok, verification.intact, verification.failed, verification.digest) == (
        True,
        4,
        1,
        expected["digest"],
    )
    original_clips = vnpipe.open_store(name).clips

    write_video("videos/fight/new.mp4", make_panning_frames(4))
    result, store = extract_and_open("videos", name, size=16)
    assert result.extracted == 1
    assert [clip.digests for clip in store.clips[:4]] == [clip.digests for clip in original_clips]
    assert vnpipe.verify(name, quiet=True).ok


def test_the_same_videos_still_give_the_same_values(expected):
    old_group = zarr.open_group("store.zarr", mode="r")
    extract_and_open("videos", "new.zarr", size=16, features=old_group.attrs["features"])
    new_group = zarr.open_group("new.zarr", mode="r")
    for name in "clip_id", "label", "length", "status":
        np.testing.assert_array_equal(new_group[name][:], old_group[name][:], name)
    # FFmpeg and the flow kernel may round differently on another CPU.
    for name in "flow", "pseudo_flow", "envelope", "keyframes", "rgb":
        assert abs(new_group[name][:].astype(int) - old_group[name][:]).mean() < 0.25, name


@pytest.mark.parametrize("model", ["violencenet", "fusion", "probe"])
def test_a_run_gives_the_same_scores(expected, model):
    scores = compute_raw_scores(model, vnpipe.open_store("store.h5"))
    assert [scores["normal/0.mp4"], scores["normal/2.mp4"]] == pytest.approx(
        expected["scores"][model], abs=0.002
    )
    assert vnpipe.evaluate(model, "store.h5", quiet=True)["clips"] == 2
