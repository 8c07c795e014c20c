"""Single-file stores: HDF5 and zip."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from synthetic_videos import extract_and_open, make_panning_frames, run_cli_subprocess, write_video

import vnpipe
from vnpipe import DamagedStoreError, InputError
from vnpipe.stores.transfer import packing
from vnpipe.stores.transfer.staging_directory import get_staging_directory

FILE_NAMES = ["a.h5", "a.zarr.zip"]


def test_plain_h5py_and_zarr_read_the_arrays_and_the_card(clips):
    reference = extract_and_open(clips, size=128, frames=24)[1]
    for name in FILE_NAMES:
        vnpipe.copy(reference.path, name, quiet=True)
    with h5py.File("a.h5") as file, zarr.storage.ZipStore("a.zarr.zip", mode="r") as archive:
        for root in file, zarr.open_group(archive, mode="r"):
            for name in reference.features:
                np.testing.assert_array_equal(root[name][3], reference.read_stored(name, 3))
            assert root["flow"].attrs["scale_factor"] == 1 / 32
            assert (root["label"][:].tolist(), root.attrs["digest"]) == (
                [1, 1, 0, 0],
                reference.digest,
            )
        assert file["clip_id"].asstr()[:].tolist() == reference.clip_ids
        assert json.loads(file.attrs["recipe"])["frames"] == 24
        assert (
            file.attrs["card"]
            == zipfile.Path("a.zarr.zip", "README.md").read_text()
            == reference.card
        )
    assert f"Content digest: {reference.digest}" in reference.card
    assert "2 violent, 2 non-violent" in reference.card


def test_a_directory_zipped_with_shutil_opens(clips):
    reference = extract_and_open(clips)[1]
    store = vnpipe.open_store(
        shutil.make_archive("archive", "zip", reference.path.parent, reference.path.name)
    )
    np.testing.assert_array_equal(store.read("flow", 1), reference.read("flow", 1))


@pytest.mark.parametrize("name", FILE_NAMES)
def test_corruption_is_reported_rejected_and_repaired(clips, name):
    digest = extract_and_open(clips, name)[1].digest
    if name == "a.h5":
        with h5py.File(name) as file:
            offset = file["flow"].id.get_chunk_info_by_coord((1, 0, 0, 0, 0)).byte_offset
    else:
        with zipfile.ZipFile(name) as archive:
            offset = archive.getinfo("flow/c.1.0.0.0.0").header_offset
    data = bytearray(Path(name).read_bytes())
    data[offset + 200] ^= 4
    Path(name).write_bytes(data)

    with pytest.raises(DamagedStoreError, match=r"fight/1\.mp4"):
        vnpipe.open_store(name).read("flow", 1)
    with pytest.raises(DamagedStoreError, match=r"fight/1\.mp4 failed verification"):
        vnpipe.copy(name, "b.zarr", quiet=True)
    assert [corrupt.clip_id for corrupt in vnpipe.verify(name, quiet=True).damaged] == [
        "fight/1.mp4"
    ]
    assert extract_and_open(clips, name)[0].extracted == 1
    assert vnpipe.copy(name, "b.zarr", quiet=True).digest == digest


@pytest.mark.parametrize("name", FILE_NAMES)
def test_a_crash_while_packing_keeps_the_old_file_and_the_staged_features(clips, name, monkeypatch):
    extract_and_open(clips, name)
    before = Path(name).read_bytes()
    write_video(clips / "fight/new.mp4", make_panning_frames(10, seed=5))
    with monkeypatch.context() as patch:
        patch.setattr(
            packing.os,
            "fsync",
            lambda fd: Path(f"/dev/fd/{fd}").resolve().stem == "job.draft" and 1 / 0,
        )
        with pytest.raises(ZeroDivisionError):
            extract_and_open(clips, name)
    assert Path(name).read_bytes() == before
    result, store = extract_and_open(clips, name)
    assert (result.extracted, len(store)) == (0, 5)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_a_second_writer_is_rejected(clips, name):
    with get_staging_directory(Path(name)).acquire_lock():
        assert (
            f"Another process is writing {name}"
            in run_cli_subprocess("extract", clips, "--out", name).stderr
        )


@pytest.mark.parametrize("name", FILE_NAMES)
def test_a_truncated_newer_or_unrelated_file_is_rejected_and_unchanged(clips, name):
    extract_and_open(clips, name)
    Path(f"truncated-{name}").write_bytes(Path(name).read_bytes()[:-2000])
    for prefix, attributes in ("new", {"format": "vnpipe", "format_version": 99}), ("other", {}):
        if name == "a.h5":
            with h5py.File(f"{prefix}-{name}", "w") as file:
                file.attrs.update(attributes)
        else:
            with zipfile.ZipFile(f"{prefix}-{name}", "w") as archive:
                archive.writestr("zarr.json", json.dumps({"attributes": attributes}))
    for prefix, message in (
        ("truncated", "is truncated"),
        ("new", "version 99"),
        ("other", "a (vnpipe )?store"),
    ):
        before = Path(f"{prefix}-{name}").read_bytes()
        for operation in (
            vnpipe.open_store,
            lambda out: extract_and_open(clips, out),
            lambda out: vnpipe.copy(name, out),
        ):
            with pytest.raises(InputError, match=message):
                operation(f"{prefix}-{name}")
        assert Path(f"{prefix}-{name}").read_bytes() == before


def test_copy_prints_privacy_and_licence_warnings(source):
    for class_name in "Fight", "NonFight":
        write_video(
            source / f"RWF-2000/train/{class_name}/a_0.avi", make_panning_frames(3), "mpeg4"
        )
    store = extract_and_open(source)[0].store
    full_copy, flow_copy = (
        run_cli_subprocess("copy", store, "a.h5"),
        run_cli_subprocess("copy", store, "b.h5", "--features", "flow"),
    )
    assert "contains video frames" in full_copy.stderr
    assert "contains video frames" not in flow_copy.stderr
    assert "forbids redistribution" in flow_copy.stderr
    assert "2 clips intact" in flow_copy.stdout


@pytest.mark.parametrize("name", FILE_NAMES)
def test_a_copy_that_was_killed_while_packing_runs_again(clips, name):
    reference = extract_and_open(clips)[1]
    script = "import os, sys, vnpipe; os.fsync = lambda _: os._exit(9); vnpipe.copy(*sys.argv[1:])"
    assert subprocess.run([sys.executable, "-c", script, reference.path, name]).returncode == 9
    assert not Path(name).exists()
    assert vnpipe.copy(reference.path, name, quiet=True).digest == reference.digest
