"""Commands that read a corrupt `--frames all` store give a clear error or repair it, in any format.

A feature is corrupted with another clip's chunk, which only the digest detects, or with a bit flip.
"""

import os
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from annotated_stores import import_text
from inline_jobs import patch_executor, run_cli_in_process
from synthetic_videos import extract_and_open, make_panning_frames, write_video

import vnpipe
from vnpipe import DamagedStoreError
from vnpipe.stores.catalog.catalog import ANNOTATIONS_KEY
from vnpipe.stores.locations import create_format, create_writable_backend, parse_location

LOCAL_NAMES = ["a.zarr", "a.zarr.zip", "a.h5"]
OPTIONS = {"frames": "all", "size": 16, "features": ["keyframes", "pseudo_flow"]}


def add_codes(location, name="codes"):
    return vnpipe.open_store(location).add_feature(name, lambda index: [index + 1.5], quiet=True)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """Three videos, a store of the first two in each format, and `other.zarr` of the third."""
    root = tmp_path_factory.mktemp("corrupt")
    for seed, name in enumerate(["videos/0.mp4", "videos/1.mp4", "others/2.mp4"]):
        write_video(root / name, make_panning_frames(6, seed=seed))
    with pytest.MonkeyPatch.context() as patch:
        patch_executor(patch)
        extract_and_open(root / "others", root / "other.zarr", **OPTIONS)
        add_codes(extract_and_open(root / "videos", root / "intact.zarr", **OPTIONS)[0].store)
    for name in LOCAL_NAMES:
        vnpipe.copy(root / "intact.zarr", root / name, quiet=True)
    return root


@pytest.fixture(params=LOCAL_NAMES + ["s3"] * ("VNPIPE_TEST_EXAMPLES" in os.environ))
def location(template, tmp_path, request):
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    if request.param in LOCAL_NAMES:
        return request.param
    vnpipe.copy("intact.zarr", url := request.getfixturevalue("s3").url + "/a.zarr", quiet=True)
    return url


def flip_bit(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def write_member(location, key, data):
    """Replace one file of a Zarr store."""
    if not location.endswith(".zip"):
        with create_writable_backend(parse_location(location)).open_atomic_writer(key) as file:
            file.write(data)
        return
    with zipfile.ZipFile(location) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | {key: data}
    with zipfile.ZipFile(location, "w") as archive:
        for member in members.items():
            archive.writestr(*member)


def corrupt_feature(location, feature, kind):
    """Corrupt the first chunk of the first clip. `kind` is "swapped" or "altered"."""
    if location.endswith(".h5"):
        with h5py.File(location, "r+") as file:
            chunks, zeros = file[feature].id, (0,) * (file[feature].ndim - 1)
            own, other = (chunks.read_direct_chunk((row, *zeros))[1] for row in (0, 1))
            chunks.write_direct_chunk((0, *zeros), other if kind == "swapped" else flip_bit(own))
        return
    store = create_format(parse_location(location))
    key, other_key = (store.read_catalog().list_shard_keys(row, feature)[0] for row in (0, 1))
    own, other = map(store.backend.read, (key, other_key))
    if location.endswith(".zip") and kind == "altered":  # the member's CRC no longer matches
        Path(location).write_bytes(Path(location).read_bytes().replace(own, flip_bit(own)))
    else:
        write_member(location, key, other if kind == "swapped" else flip_bit(own))


def list_corrupt_features(location):
    return [(item.clip_id, item.feature) for item in vnpipe.verify(location, quiet=True).damaged]


def test_corrupt_values_reach_no_output_and_are_repaired(location):
    corrupt_feature(location, "keyframes", "swapped")
    corrupt_feature(location, "codes", "altered")
    other_digest = vnpipe.open_store("other.zarr").digest
    for features in "rgb", "codes":
        with pytest.raises(DamagedStoreError, match=r"0\.mp4.*vnpipe verify"):
            vnpipe.copy(location, "npy", format="npy", features=features, quiet=True)
    assert not Path("npy/0.npy").exists()
    for out in "other.zarr", "new.h5":
        with pytest.raises(DamagedStoreError, match=r"0\.mp4.*vnpipe verify"):
            vnpipe.merge_stores(["other.zarr", location], out=out, quiet=True)
    assert not Path("new.h5").exists()
    assert vnpipe.verify("other.zarr", quiet=True).digest == other_digest

    Path("videos/1.mp4").unlink()
    status, output = run_cli_in_process("extract", "videos", "--out", location, "--prune")
    assert status == 0
    assert "codes is missing or damaged for 1 clip" in output
    assert add_codes(location).added == 1
    assert vnpipe.verify(location, quiet=True).ok
    expected = vnpipe.open_store("intact.zarr").clips[0].digests
    assert [clip.digests for clip in vnpipe.open_store(location).clips] == [expected]


def test_an_update_neither_hides_corruption_nor_loses_data(location):
    corrupt_feature(location, "keyframes", "altered")
    updates = [
        lambda: add_codes(location, "more"),
        lambda: import_text("clip_id,label\n1.mp4,1\n", location, quiet=True),
        lambda: vnpipe.merge_stores([location, "other.zarr"], out=location, quiet=True),
    ]
    is_rejected = location.endswith((".h5", ".zip"))  # packing a single file reads every chunk
    for update in updates:
        if is_rejected:
            with pytest.raises(DamagedStoreError, match=r"0\.mp4.*vnpipe verify"):
                update()
        else:
            update()
    assert list_corrupt_features(location) == [("0.mp4", "keyframes")]

    extract_and_open("videos", location, **OPTIONS)
    for update in updates * is_rejected:
        update()
    store = vnpipe.open_store(location)
    assert store.labels.tolist() == [-1, 1, -1]
    assert store.read("more", 1).tolist() == [2.5]
    np.testing.assert_array_equal(
        store.read("rgb", 0), vnpipe.open_store("intact.zarr").read("rgb", 0)
    )


def test_add_feature_repairs_its_own_corrupt_values(location):
    corrupt_feature(location, "codes", "swapped")
    assert add_codes(location).added == 1
    verification = vnpipe.verify(location, quiet=True)
    assert verification.ok
    assert verification.digest == vnpipe.open_store("intact.zarr").digest


def test_corrupt_annotations_are_restored_from_their_backup_or_rejected(location):
    import_text("clip_id,label\n0.mp4,0\n", location, quiet=True)
    if location.endswith(".h5"):  # it has no backup
        with h5py.File(location, "r+") as file:
            file["catalog_annotations"][-1] ^= 1
        expected = Path(location).read_bytes()
        with pytest.raises(DamagedStoreError, match="catalog is damaged"):
            vnpipe.merge_stores([location, "other.zarr"], out=location, quiet=True)
        assert Path(location).read_bytes() == expected
        return
    write_member(location, ANNOTATIONS_KEY, b"corrupt")
    with pytest.raises(DamagedStoreError, match="annotations is missing or damaged"):
        vnpipe.merge_stores(["other.zarr", location], out="new.zarr", quiet=True)
    assert vnpipe.merge_stores([location, "other.zarr"], out=location, quiet=True).ok
    assert vnpipe.open_store(location).labels.tolist() == [0, -1, -1]
