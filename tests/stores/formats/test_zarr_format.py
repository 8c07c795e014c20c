"""The Zarr layout: compatibility with zarr and xarray, partial reads and format versions."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray
import xxhash
import zarr
from hypothesis import given
from hypothesis import strategies as st
from synthetic_videos import extract_and_open, make_panning_frames, write_video

import vnpipe
from vnpipe import InputError
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.formats.base import read_steps
from vnpipe.stores.formats.shards import FeatureWriter
from vnpipe.stores.formats.zarr_format import ZarrFormat


@pytest.mark.filterwarnings("error")
def test_plain_zarr_and_xarray_read_what_vnpipe_reads(clips, tmp_path):
    (clips / "fight/bad.mp4").write_text("bad")
    write_video(clips / "long.mp4", make_panning_frames(300))
    _, store = extract_and_open(
        clips, frames=270, size=48, features="flow,pseudo_flow,envelope,keyframes"
    )
    root, dataset = zarr.open_group(store.path, mode="r"), xarray.open_zarr(store.path)

    assert {name: (root[name].dtype, root[name].shape) for name in store.features} == {
        "flow": ("int16", (6, 269, 2, 48, 48)),
        "pseudo_flow": ("int16", (6, 269, 3, 48, 48)),
        "envelope": ("uint8", (6, 20, 227, 227)),
        "keyframes": ("uint8", (6, 8, 3, 48, 48)),
        "fingerprint": ("uint8", (6, 64, 32)),
    }
    assert root["status"][:].tolist() == [1, 1, 2, 1, 1, 1]
    assert root["label"][:].tolist() == [1, 1, 1, -1, 0, 0]
    assert root["length"][:].tolist() == [10, 10, 0, 270, 10, 10]
    assert root.attrs["recipe"]["frames"] == 270
    for index, row in enumerate([0, 1, 3, 4, 5]):
        assert root["clip_id"][row] == store.clip_ids[index]
        for name in store.features:
            np.testing.assert_array_equal(dataset[name][row], store.read(name, index))
            assert (
                xxhash.xxh3_128_hexdigest(root[name][row].tobytes()) == root[f"{name}_digest"][row]
            )
    assert str(tmp_path) not in str(root["catalog"][()])


@given(st.integers(1, 600), st.integers(1, 70), st.sampled_from(["int16", "float16"]), st.data())
def test_any_range_of_steps_reads_back(tmp_path_factory, steps, size, dtype, data):
    root, layout = (
        DirectoryBackend(tmp_path_factory.mktemp("shards")),
        FeatureLayout(
            vnpipe.FeatureSpec("a", dtype, (size, size)), steps, data.draw(st.booleans())
        ),
    )
    values = np.random.default_rng(steps).integers(0, 9, layout.shape).astype(dtype)
    values[(written_count := data.draw(st.integers(0, steps))) :] = 0
    with FeatureWriter(root, layout, 3) as writer:
        for step in values[:written_count]:
            writer.allocate_step()[:] = step
        writer.finish_feature()
    start = data.draw(st.integers(0, steps - 1))
    stop = data.draw(st.integers(start + 1, steps))
    np.testing.assert_array_equal(
        read_steps(ZarrFormat(root), layout, 3, start, stop), values[start:stop]
    )


def test_steps_are_sliced_as_numpy_slices_them(learnable_store):
    all_steps = learnable_store.read("flow", -1)
    for steps in np.s_[1:4], np.s_[::-2], np.s_[4:99], np.s_[3:3], np.s_[-2:]:
        np.testing.assert_array_equal(learnable_store.read("flow", -1, steps), all_steps[steps])


def test_reading_imports_no_video_or_training_library(learnable_store):
    script = (
        "import sys, vnpipe; vnpipe.open_store(sys.argv[1]).read('flow', 0); print(*sys.modules)"
    )
    modules = subprocess.check_output(
        [sys.executable, "-c", script, learnable_store.path], text=True
    )
    assert not {"ray", "av", "cv2", "numba", "torch"} & set(modules.split())


def test_an_unreadable_location_raises_with_the_reason(clips):
    with pytest.raises(InputError, match="does not exist"):
        vnpipe.open_store("nothing.zarr")
    for path in clips, clips / "fight/0.mp4":
        with pytest.raises(InputError, match="not a vnpipe store"):
            vnpipe.open_store(path)

    metadata = extract_and_open(clips)[0].store / "zarr.json"
    document = json.loads(metadata.read_text())
    document["attributes"]["format_version"] = 99
    metadata.write_text(json.dumps(document))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        vnpipe.open_store(metadata.parent)


def test_a_newer_store_is_rejected_before_it_is_locked(clips):
    root = Path("newer.zarr")
    root.mkdir()
    attributes = {"format": "vnpipe", "format_version": 99}
    (root / "zarr.json").write_text(json.dumps({"attributes": attributes}))
    with pytest.raises(vnpipe.InputError, match="format version 99"):
        extract_and_open(clips, root)
    assert [path.name for path in root.iterdir()] == ["zarr.json"]
