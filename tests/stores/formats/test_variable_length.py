"""`--frames all`, timestamps and derived frames, in every store form."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
import xxhash
import zarr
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
from vnpipe import InputError
from vnpipe.stores.backends.directory import DirectoryBackend

FEATURES = ["flow", "pseudo_flow", "envelope", "keyframes", FrameIndices()]
FRAME_COUNTS = [600, 20, 1]
IRREGULAR_TIMES = np.r_[0:0.4:0.04, 0.4:2:0.16]


@pytest.fixture(autouse=True)
def _inline_executor(monkeypatch):
    patch_executor(monkeypatch)


@pytest.fixture
def videos(source):
    for index, frame_count in enumerate(FRAME_COUNTS):
        write_video(source / f"{index}.mp4", make_indexed_frames(frame_count))
    return source


def open_plain_store(location):
    if location.endswith(".h5"):
        return h5py.File(location)
    is_zip = location.endswith(".zip")
    return zarr.open_group(zarr.storage.ZipStore(location) if is_zip else location, mode="r")


def test_each_clip_keeps_its_own_steps(videos, store_location):
    store = extract_and_open(videos, store_location, features=FEATURES, frames="all", size=16)[1]
    assert {name: [len(store.read(name, row)) for row in range(3)] for name in store.features} == {
        "flow": [599, 19, 1],
        "pseudo_flow": [599, 19, 1],
        "envelope": [40, 20, 20],
        "keyframes": [16, 8, 8],
        "fingerprint": [64, 64, 64],
        "timestamps": [600, 20, 1],
        "indices": [38, 2, 1],
    }
    assert decode_frame_indices(store.read("rgb", 0)) == [index % 256 for index in range(600)]
    np.testing.assert_allclose(store.read_timestamps("flow", 0), np.arange(599) / 25, atol=1e-9)
    np.testing.assert_allclose(store.read_timestamps("envelope", 0), np.arange(40) * 0.6, atol=1e-9)
    keyframe_indices = np.rint(store.read_timestamps("keyframes", 0) * 25) % 256
    assert keyframe_indices.tolist() == decode_frame_indices(store.read("keyframes", 0))
    assert vnpipe.copy(store, "copy.zarr", quiet=True).digest == store.digest
    vnpipe.copy(store, "subset.h5", features="indices", quiet=True)
    np.testing.assert_allclose(
        vnpipe.open_store("subset.h5").read_timestamps("indices", 1), [0, 0.64]
    )


@pytest.mark.parametrize("location", ["a.zarr", "a.zarr.zip", "a.h5"])
def test_plain_libraries_read_every_array(videos, location):
    store = extract_and_open(videos, location, features=FEATURES, frames="all", size=16)[1]
    root = open_plain_store(location)
    is_zarr = "zarr" in location
    dataset = (
        xarray.open_zarr(root.store)
        if is_zarr
        else xarray.open_dataset(location, engine="h5netcdf", phony_dims="sort")
    )
    for name in store.features:
        for row, step_count in enumerate(root[f"{name}_steps"][:]):
            values = root[name][row, :step_count]
            np.testing.assert_array_equal(values, store.read_stored(name, row), strict=True)
            assert xxhash.xxh3_128_hexdigest(values.tobytes()) == store.clips[row].digests[name]
            np.testing.assert_array_equal(dataset[name][row, :step_count], store.read(name, row))
    assert np.isnan(root["indices"][1, 2:]).all()


def test_a_clip_has_the_values_that_a_store_of_its_length_has(source):
    write_video(
        source / "a.mp4",
        make_panning_frames(30),
        audio=make_tone(1.2) * np.hanning(57_600).astype("f4"),
    )
    fixed, variable = (
        extract_and_open(source, f"{frames}.zarr", features=FEATURES, frames=frames)[1]
        for frames in (30, "all")
    )
    assert fixed.clips[0].digests.items() < variable.clips[0].digests.items()


def test_timestamps_follow_a_variable_frame_rate(source):
    write_video(source / "a.mp4", make_indexed_frames(20), times=IRREGULAR_TIMES)
    store = extract_and_open(source, "all.zarr", frames="all")[1]
    np.testing.assert_allclose(store.read_timestamps("rgb", 0), IRREGULAR_TIMES, atol=1e-4)
    with pytest.raises(InputError, match="--features timestamps"):
        extract_and_open(source)[1].read_timestamps("flow", 0)
    store = extract_and_open(source, features="timestamps")[1]
    np.testing.assert_allclose(store.read_timestamps("flow", 0), IRREGULAR_TIMES[:-1], atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"frames": "all"}, {"frames": 8, "fit": "center"}, {"frames": 9, "fps": 12.5}]
)
def test_a_timestamp_is_the_time_of_its_frame_in_the_video(source, options):
    write_video(source / "a.mp4", make_indexed_frames(60))
    (source / "list.csv").write_text("path,label,start,end\na.mp4,1,1,2\n")
    store = extract_and_open(source / "list.csv", **options)[1]
    expected = np.array(decode_frame_indices(store.read("rgb", 0))) / 25
    np.testing.assert_allclose(store.read_timestamps("rgb", 0), expected, atol=1e-9)


@pytest.mark.parametrize("frames", [12, 50, "all"])
def test_derived_frames_equal_stored_frames(source, frames):
    write_video(source / "a.mp4", make_panning_frames(40))
    derived = extract_and_open(source, "a.zarr", frames=frames)[1]
    stored = extract_and_open(source, "b.zarr", frames=frames, features="rgb")[1].read("rgb", 0)
    for steps in np.s_[:], np.s_[:1], np.s_[7:11], np.s_[-1:], np.s_[30:2:-3], np.s_[5:5]:
        np.testing.assert_array_equal(
            derived.read("rgb", "a.mp4", steps), stored[steps], strict=True
        )
    with pytest.raises(InputError, match="has no rgb"):
        extract_and_open(source, "c.zarr", features="pseudo_flow")[1].read("rgb", 0)


def test_a_range_of_a_long_clip_reads_only_nearby_chunks(source, monkeypatch):
    write_video(source / "a.mp4", make_panning_frames(600))
    store = extract_and_open(source, features="flow", frames="all", size=48)[1]
    read, sizes = DirectoryBackend.read, []

    def record_size(*arguments):
        sizes.append(len(data := read(*arguments)))
        return data

    monkeypatch.setattr(DirectoryBackend, "read", record_size)
    store.read("flow", 0, slice(300, 316))
    assert sum(sizes) < store.clips[0].sizes["flow"] / 10


def test_a_shorter_video_leaves_no_steps_of_the_one_that_it_replaces(videos):
    extract_and_open(videos, "a.zarr", frames="all", size=48)
    write_video(videos / "0.mp4", make_indexed_frames(30, first_index=9))
    store = extract_and_open(videos, "a.zarr", size=48)[1]
    assert store.digest == extract_and_open(videos, "b.zarr", frames="all", size=48)[1].digest
    assert len(list(Path("a.zarr").rglob("c.*"))) == len(list(Path("b.zarr").rglob("c.*")))


def test_the_clip_table_has_a_row_for_each_readable_clip(clips):
    (clips / "fight/bad.mp4").write_text("bad")
    store = extract_and_open(clips, frames="all")[1]
    table = store.to_pandas()
    assert table[["clip_id", "label", "flow_steps"]].to_numpy().tolist() == [
        [clip_id, label, 9] for clip_id, label in zip(store.clip_ids, [1, 1, 0, 0], strict=True)
    ]
