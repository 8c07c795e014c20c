import pickle
import shutil
import tracemalloc
from itertools import count
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
import zarr
from inline_jobs import kill_after_writes
from numpy.testing import assert_allclose, assert_array_equal
from synthetic_videos import read_file_contents

import vnpipe
from vnpipe import InputError, VnpipeError

RELEASED = Path(__file__).parents[2] / "released/release-0.2.0.tar.xz"


def read_all(store, name):
    return [store.read(name, index).tolist() for index in range(len(store))]


def test_the_same_object_and_a_new_one_read_the_feature(extract, store_location):
    store = extract(store_location)

    def compute_motion(index):
        return store.read("flow", index).mean((2, 3))

    result = store.add_feature("motion", compute_motion)
    assert (result.added, result.failures) == (3, {})
    for reader in store, vnpipe.open_store(store_location), pickle.loads(pickle.dumps(store)):
        for index in range(3):
            assert_array_equal(reader.read("motion", index), compute_motion(index), strict=True)
            expected_times = reader.read_timestamps("flow", index)
            assert_array_equal(reader.read_timestamps("motion", index), expected_times)
    assert vnpipe.verify(store_location).ok
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("name", ["store.zarr", "store.zarr.zip", "store.h5"])
def test_a_released_store_takes_a_feature(name):
    shutil.unpack_archive(RELEASED, filter="data")
    shutil.rmtree("videos")
    store = vnpipe.open_store(name)
    expected = read_all(store, "flow")
    store.add_feature("ramp", lambda index: np.arange(index + 1, dtype=np.int16))
    assert read_all(store, "flow") == expected
    assert vnpipe.verify(name).ok
    if name.endswith(".h5"):
        root = h5py.File(name)
    else:
        root = zarr.open_group(zarr.storage.ZipStore(name) if "zip" in name else name, mode="r")
    assert root["ramp"][2].tolist() == [0, 1, 2, 0, 0, 0, 0, 0]
    assert root["ramp_steps"][:].tolist() == [1, 2, 3, 4, 0, 5, 6, 7, 8]  # one clip failed


def test_the_type_and_shape_come_from_the_results(extract):
    import torch

    store = extract("a.zarr")
    weights = torch.arange(6.0, requires_grad=True).reshape(3, 2)
    cases = {
        "number": (lambda index: index / 2 if index else 0, np.array([1.0])),
        "flag": (lambda index: index > 1, np.array([True])),
        "nested": (lambda index: [[index, 2**60 + 1]], np.array([[2, 2**60 + 1]])),
        "swapped": (lambda _: np.arange(4, dtype=">u2")[::2], np.uint16([0, 2])),
        "half": (lambda _: weights.half(), np.float16([[0, 1], [2, 3], [4, 5]])),
        "tensors": (lambda _: list(weights.bfloat16()), np.float32([[0, 1], [2, 3], [4, 5]])),
    }
    for name, (function, expected) in cases.items():
        store.add_feature(name, function)
        assert_array_equal(store.read(name, 2), expected, strict=True)
        assert_array_equal(xarray.open_zarr("a.zarr")[name][2], expected)


def test_timing_is_adopted_only_from_evidence(extract):
    store = extract("a.zarr", frames=9, features="flow,keyframes")  # both have 8 steps
    store.add_feature("vector", lambda _: np.ones(9))
    store.add_feature("ambiguous", lambda _: np.ones((8, 2)))
    store.add_feature("brightness", lambda index: store.read("keyframes", index).mean((1, 2, 3)))
    store.add_feature("named", lambda index: np.ones(store.clips[index].length - 1), timing="flow")
    assert_allclose(store.read_timestamps("vector", 0), np.arange(9) * 6 / 9 / 25)
    assert_allclose(store.read_timestamps("ambiguous", 0), np.arange(8) * 6 / 8 / 25)
    assert_allclose(store.read_timestamps("brightness", 0), np.array([0, 1, 1, 2, 3, 4, 4, 5]) / 25)
    assert_allclose(store.read_timestamps("named", 0) * 25, [0, 1, 2, 3, 4, *[np.nan] * 3])
    assert store.read("named", 0).tolist() == [1] * 5 + [0] * 3
    with pytest.raises(InputError, match=r"shape \(3,\), not \(8,\)"):
        store.add_feature("short", lambda _: np.ones(3), timing="flow")

    store = extract("b.zarr", frames="all")
    store.add_feature("pairs", lambda index: np.ones(store.clips[index].length - 1))
    assert_allclose(store.read_timestamps("pairs", 0), np.arange(5) / 25)


@pytest.mark.parametrize(
    ("compute_invalid", "message"),
    [
        (lambda: Path("private").read_text(), "raised FileNotFoundError"),
        (lambda: np.full((2, 2), np.nan), "NaN"),
        (lambda: np.ones((2, 3)), r"shape \(2, 3\), not \(2, 2\)"),
        (lambda: np.ones((0, 2)), r"shape \(0, 2\)"),
        (lambda: [[1], [1, 2]], "no array"),
        (lambda: "text", "not real numbers"),
        (lambda: None, "None"),
    ],
)
def test_an_invalid_result_fails_its_clip_alone(extract, compute_invalid, message):
    store = extract("a.zarr")
    with pytest.warns(UserWarning, match=f"fight/a.mp4: .*{message}"):
        result = store.add_feature(
            "x", lambda index: np.ones((2, 2)) if index else compute_invalid(), quiet=True
        )
    assert list(result.failures) == ["fight/a.mp4"]
    assert store.select_clips(["x"]).clip_ids == ["fight/b.mp4", "normal/c.mp4"]
    assert "private" not in str(store.info())
    assert vnpipe.copy(store, "b.h5").intact == 3
    assert store.add_feature("x", lambda _: np.ones((2, 2))).added == 1
    assert store.info()["done"] == 3


@pytest.mark.parametrize("name", ["a.zarr", "a.h5"])
def test_a_function_that_always_fails_changes_nothing(extract, name):
    store = extract(name)
    expected = read_file_contents(Path())
    with pytest.raises(InputError, match="ZeroDivisionError") as caught:
        store.add_feature("x", lambda _: 1 / 0)
    assert caught.value.__cause__.__traceback__.tb_next.tb_frame.f_code.co_name == "<lambda>"
    assert read_file_contents(Path()) == expected


def test_names_that_are_taken_are_refused_before_any_call(extract):
    store, calls = extract("a.zarr"), []
    zarr.create_array("a.zarr/mine", data=np.arange(3))
    for name in "flow", "rgb", "label", "flow_digest", "../x", "mine":
        with pytest.raises(InputError, match="name"):
            store.add_feature(name, calls.append, overwrite=True)
    assert calls == []


@pytest.mark.parametrize("name", ["a.zarr", "a.zarr.zip"])
def test_an_interrupted_call_resumes_unless_the_function_differs(extract, name):
    extract(name)
    store, calls, state = extract(name, source="."), [], {"stop": 4, "offset": 0}

    def compute(index):
        calls.append(index)
        if index == state["stop"]:
            raise KeyboardInterrupt
        return index + state["offset"]

    for feature, offset, expected_calls in ("x", 0, [0, 3, 4]), ("y", 1, [0, 0, 1, 2, 3, 4]):
        state.update(stop=4, offset=0)
        with pytest.raises(KeyboardInterrupt):
            store.add_feature(feature, compute)
        assert feature not in vnpipe.open_store(name).features
        with next(Path().glob(".*.results/log")).open("ab") as file:
            file.write(b'{"job_key": "trunc')
        calls.clear()
        state.update(stop=None, offset=offset)
        store.add_feature(feature, compute)
        assert calls == expected_calls
        assert read_all(store, feature) == [[index + offset] for index in range(5)]


@pytest.mark.parametrize("store_location", ["a.zarr", "a.h5"])
def test_an_existing_name_needs_the_same_values_or_overwrite(extract, store_location):
    store = extract(store_location)
    store.add_feature("x", lambda index: [index, 0])
    assert store.add_feature("x", lambda index: np.array([index, 0])).added == 0
    with pytest.raises(InputError, match=r"other values for fight/b\.mp4.*overwrite=True"):
        store.add_feature("x", lambda index: [index, int(index == 1)])
    store.add_feature("x", lambda index: store.read("x", index)[None] / 2, overwrite=True)
    assert read_all(store, "x") == [[[0, 0]], [[0.5, 0]], [[1, 0]]]
    assert vnpipe.verify(store_location).ok


def test_a_view_adds_to_its_clips_and_updates_its_parent(extract):
    store = extract("a.h5")
    store.add_feature("y", lambda _: 7)
    store.add_feature("x", lambda index: 2 // index)
    view = store.select_clips(["x"])
    view.add_feature("y", lambda index: view.read("x", index) * 10, overwrite=True)
    assert read_all(view, "y") == [[20], [10]]
    assert store.read("y", "normal/c.mp4").tolist() == [10]
    with pytest.raises(InputError, match="has no y"):
        store.read("y", 0)


@pytest.mark.parametrize("name", ["a.zarr", "a.zarr.zip"])
def test_a_kill_at_any_write_leaves_the_old_or_the_new_values(extract, name):
    extract("template.zarr").add_feature("x", lambda _: np.zeros(6))
    old, new = [[0] * 6] * 3, [[[0] * 3] * 2] * 3  # the same bytes, in another layout
    for write_count in count():
        vnpipe.copy("template.zarr", path := f"{write_count}{name}", quiet=True)
        is_finished = False
        with kill_after_writes(write_count):
            vnpipe.open_store(path).add_feature("x", lambda _: np.zeros((2, 3)), overwrite=True)
            is_finished = True
        store = vnpipe.open_store(path)
        assert read_all(store, "x") in (old, new)
        store.add_feature("x", lambda _: np.zeros((2, 3)), overwrite=True)
        assert read_all(store, "x") == new
        assert vnpipe.verify(path).ok
        if is_finished or write_count > 12:  # the later writes are tables
            break


def test_clips_that_changed_since_opening_are_refused(extract):
    store = extract("a.zarr")
    shutil.copy("others/fight/d.mp4", "videos/fight/a.mp4")
    extract("a.zarr")
    with pytest.raises(VnpipeError, match="Open it again"):
        store.add_feature("x", lambda _: 1)


def test_extract_keeps_the_feature_and_images_are_marked(extract):
    store = extract("a.zarr")
    store.add_feature("vectors", lambda _: np.ones((16, 768)))
    assert "video frames" not in store.card
    store.add_feature("image", lambda _: np.ones((32, 32, 3), np.uint8))
    assert "video frames (image)" in store.card
    assert vnpipe.extract("videos", out="a.zarr").extracted == 0
    assert vnpipe.open_store("a.zarr").digest == store.digest


def test_results_are_not_kept_in_memory(extract):
    store, sizes = extract("a.zarr"), []

    def compute(_):
        sizes.append(tracemalloc.get_traced_memory()[0])
        return np.zeros((8, 1 << 20), np.uint8)

    tracemalloc.start()
    try:
        store.add_feature("x", compute)
    finally:
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 1 << 20
