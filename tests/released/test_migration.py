"""A store of format 1 takes a new feature, and loses nothing if its migration is killed."""

import shutil
from itertools import count
from pathlib import Path

import pytest
import zarr
from example_extractors import FrameIndices
from inline_jobs import kill_after_writes, patch_executor

import vnpipe


@pytest.fixture(autouse=True)
def _released_files(monkeypatch):
    patch_executor(monkeypatch)
    shutil.unpack_archive(Path(__file__).with_name("release-0.2.0.tar.xz"), filter="data")


def read_content(path, features):
    store = vnpipe.open_store(path)
    return {
        clip.clip_id: [clip.label, *(store.read(name, clip.clip_id).tobytes() for name in features)]
        for clip in store.clips
    }


def add_indices(path):
    return vnpipe.extract("videos", out=path, features=[FrameIndices()], quiet=True)


@pytest.mark.parametrize("name", ["store.zarr", "store.zarr.zip", "store.h5"])
def test_a_released_store_takes_a_new_feature(name):
    released = vnpipe.open_store(name)
    assert released.info()["format_version"] == 1
    expected = read_content(name, released.features)
    assert list(add_indices(name).failures) == ["fight/broken.mp4"]
    store = vnpipe.open_store(name)
    assert (store.info()["format_version"], store.complete_features[-1]) == (2, "indices")
    assert read_content(name, released.features) == expected
    assert vnpipe.verify(name, quiet=True).ok


def test_a_kill_at_any_write_of_a_migration_loses_nothing():
    features = vnpipe.open_store("store.zarr").features
    expected = read_content("store.zarr", features)
    labels = zarr.open_array("store.zarr/label")[:].tolist()
    for index in count():
        shutil.copytree("store.zarr", path := f"{index}.zarr")
        result = None
        # The catalog and the annotations are written first and last, and tables in between.
        with kill_after_writes(index if index < 5 else 5 + 13 * (index - 5)):
            result = add_indices(path)
        assert read_content(path, features) == expected
        assert zarr.open_group(path, mode="r")["label"][:].tolist() == labels
        if result:
            break
        add_indices(path)
        assert vnpipe.verify(path, quiet=True).intact == len(expected)
    assert index > 10


def test_a_users_array_is_not_overwritten_by_a_new_column():
    zarr.create_array("store.zarr/category", shape=(8,), dtype="int8")[:] = 7
    with pytest.raises(vnpipe.InputError, match="has category, which vnpipe did not write"):
        add_indices("store.zarr")
    assert zarr.open_array("store.zarr/category")[:].tolist() == [7] * 8
