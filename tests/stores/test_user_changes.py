"""Stores that users modify with zarr or h5py, and how updates and copies treat the changes."""

import shutil
import struct
import tracemalloc
from compression import zstd
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from inline_jobs import patch_executor, run_cli_in_process
from synthetic_videos import extract_and_open, make_panning_frames, read_file_contents, write_video

import vnpipe
from vnpipe import DamagedStoreError, InputError
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.catalog.catalog import Origin
from vnpipe.stores.files import compute_crc
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.writer import CatalogWriter, write_catalog

STORE = Path("a.zarr")
SCORES = [0.5, 1.5, 2.5, 3.5]

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")


@pytest.fixture(autouse=True)
def create_store(clips, monkeypatch):
    patch_executor(monkeypatch)
    update_store()


def update_store(out=STORE):
    return extract_and_open("videos", out, size=16, features="rgb,pseudo_flow")


def add_clip(out=STORE):
    write_video("videos/normal/new.mp4", make_panning_frames(10, seed=50))
    assert update_store(out)[0].extracted == 1


def update_array(path, name, index, value):
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file[name][index] = value
    else:
        zarr.open_group(path)[name][index] = value


@pytest.mark.parametrize("name", ["a.zarr", "a.h5"])
@pytest.mark.parametrize(("action", "expected"), [("keep", 0), ("discard", 1)])
def test_an_edited_label_is_reported_until_it_is_kept_or_discarded(name, action, expected):
    update_store(path := Path(name))
    update_array(path, "label", slice(None), 0)
    update_array(path, "group", 3, "cam1")
    before = read_file_contents(Path())
    status, output = run_cli_in_process("verify", path)
    assert status == 1
    assert "Edited: fight/1.mp4: label 1 -> 0" in output
    for operation in vnpipe.open_store, update_store, lambda _: vnpipe.copy(path, "b.zarr"):
        with pytest.raises(DamagedStoreError, match=r"`label` of 2 clips.*--edits keep"):
            operation(path)
    assert read_file_contents(Path()) == before

    assert run_cli_in_process("verify", path, "--edits", action)[0] == 0
    store = vnpipe.open_store(path)
    assert store.labels.tolist() == [expected, expected, 0, 0]
    assert store.clips[3].group == ("cam1" if action == "keep" else "")


def test_an_edit_after_a_killed_job_is_reported_and_an_invalid_one_is_not_kept():
    CatalogWriter(
        DirectoryBackend(STORE), ZarrFormat(DirectoryBackend(STORE)).read_catalog()
    ).commit_catalog()
    update_array(STORE, "label", 0, 7)
    with pytest.raises(DamagedStoreError, match="edited outside vnpipe"):
        update_store()
    with pytest.raises(InputError, match="set to 7"):
        vnpipe.verify(STORE, edits="keep")


def test_files_that_arrive_after_verify_are_readable():
    missing = [*STORE.glob("rgb/c*"), STORE / "status/c.0", STORE / "label/c.0"]
    contents = {path: path.read_bytes() for path in missing}
    for path in missing:
        path.unlink()
    assert len(vnpipe.verify(STORE, quiet=True).damaged) == 4
    assert len(vnpipe.torch_dataset(STORE, "pseudo_flow")) == 4
    with pytest.raises(InputError, match="no clip with rgb"):
        vnpipe.torch_dataset(STORE, "rgb")
    for path, content in contents.items():
        path.write_bytes(content)
    assert len(list(vnpipe.torch_dataset(STORE, "rgb"))) == 4


def test_an_edited_readme_stays_and_one_with_crlf_is_still_updated():
    readme = STORE / "README.md"
    readme.write_bytes(readme.read_bytes().replace(b"\n", b"\r\n"))
    assert vnpipe.verify(STORE, quiet=True).ok
    add_clip()
    assert "5 of 5" in readme.read_text()

    readme.write_text(text := readme.read_text() + "Ask Ann before you share this.\n")
    (STORE / "status/c.0").unlink()
    vnpipe.verify(STORE, quiet=True)
    vnpipe.copy(vnpipe.open_store(STORE), "b.zarr", quiet=True)
    assert readme.read_text() == Path("b.zarr/README.md").read_text() == text
    with pytest.warns(UserWarning, match=r"not copied: README\.md"):
        vnpipe.copy(STORE, "c.h5", quiet=True)


@pytest.mark.filterwarnings("error:These additions")
def test_added_arrays_and_attributes_survive_copies_and_updates():
    root = zarr.open_group(STORE)
    root.create_array("score", data=np.array(SCORES), attributes={"unit": "dB"})
    root.create_array("note", shape=4, dtype=str)[:] = list("abcd")
    root.attrs["owner"] = "Ann"
    assert vnpipe.verify(STORE, quiet=True).ok
    zarr.consolidate_metadata(STORE)
    assert len(vnpipe.open_store(STORE)) == 4
    for source, target in (STORE, "b.zarr.zip"), ("b.zarr.zip", "c.h5"), ("c.h5", "d.zarr"):
        vnpipe.copy(source, target, quiet=True)
    for name in STORE, "b.zarr.zip", "c.h5":
        add_clip(name)
    with h5py.File("c.h5") as file, zarr.storage.ZipStore("b.zarr.zip", mode="r") as archive:
        assert file["note"].asstr()[:].tolist() == list("abcd")
        for root in (
            file,
            *(zarr.open_group(store, mode="r") for store in (STORE, archive, "d.zarr")),
        ):
            assert (root["score"][:].tolist(), root["score"].attrs["unit"]) == (SCORES, "dB")
            assert root.attrs["owner"] == "Ann"


def test_attributes_added_to_built_in_arrays_survive_copies_and_updates():
    for name in "rgb", "label":
        zarr.open_group(STORE)[name].attrs["note"] = f"checked {name}"
    assert len(vnpipe.open_store(STORE)) == 4
    assert vnpipe.verify(STORE, quiet=True).ok
    for source, target in (STORE, "b.zarr.zip"), ("b.zarr.zip", "c.h5"), ("c.h5", "d.zarr"):
        vnpipe.copy(source, target, quiet=True)
    for name in STORE, "b.zarr.zip", "c.h5":
        add_clip(name)
    with h5py.File("c.h5") as file, zarr.storage.ZipStore("b.zarr.zip", mode="r") as archive:
        for root in (
            file,
            *(zarr.open_group(store, mode="r") for store in (STORE, archive, "d.zarr")),
        ):
            assert root["rgb"].attrs["note"] == "checked rgb"
            assert root["label"].attrs["note"] == "checked label"
    assert dict(zarr.open_array("d.zarr/label", mode="r").attrs) == {"note": "checked label"}


def test_a_copy_contains_finished_clips_only_and_lists_the_others():
    shutil.rmtree(STORE)
    Path("videos/fight/00.mp4").write_text("corrupt")
    update_store()
    zarr.open_group(STORE).create_array("row", data=np.arange(5))
    status, output = run_cli_in_process("copy", STORE, "b.zarr")
    assert (status, "Not copied: fight/00.mp4" in output) == (0, True)
    root = zarr.open_group("b.zarr", mode="r")
    assert (root["status"][:].tolist(), root["row"][:].tolist()) == ([1] * 4, [0, 2, 3, 4])
    assert root["rgb"][:].any(axis=(1, 2, 3, 4)).all()
    assert "fight/00.mp4" in Path("b.zarr/README.md").read_text()

    write_video("videos/fight/00.mp4", make_panning_frames(10, seed=50))
    digest = update_store()[1].digest
    with pytest.warns(UserWarning, match="not copied: row"):
        result = vnpipe.copy(STORE, "b.zarr", quiet=True)
    assert (result.intact, result.omitted, result.digest) == (5, {}, digest)


def test_a_filtered_copy_contains_only_the_selected_features():
    zarr.open_group(STORE).create_array("thumbnail", data=np.ones((4, 2)))
    with pytest.warns(UserWarning, match="not copied: thumbnail"):
        vnpipe.copy(STORE, "b.h5", features="pseudo_flow", quiet=True)
    with h5py.File("b.h5") as file:
        assert not {"fingerprint", "rgb", "thumbnail"} & file.keys()


def test_a_quiet_copy_warns_of_a_licence_that_forbids_sharing():
    catalog = ZarrFormat(DirectoryBackend(STORE)).read_catalog()
    catalog.origin = Origin("private", forbids_sharing=True)
    write_catalog(DirectoryBackend(STORE), catalog)
    with pytest.warns(UserWarning, match="forbids redistribution") as caught:
        vnpipe.copy(STORE, "b.zarr", quiet=True)
    assert caught[0].filename == __file__


def test_copy_repairs_its_target_or_says_to_delete_it():
    vnpipe.copy(STORE, "b.zarr", quiet=True)
    Path("b.zarr/rgb/c.1.0.0.0.0").unlink()
    assert vnpipe.copy(STORE, "b.zarr", quiet=True).intact == 4
    for target in Path("b.h5"), Path("b.zarr.zip"):
        vnpipe.copy(STORE, target, quiet=True)
        target.write_bytes(target.read_bytes()[:-2000])
        with pytest.raises(InputError, match=rf"is truncated.*To write {target}, delete it"):
            vnpipe.copy(STORE, target, quiet=True)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_opens_in_h5py_and_vnpipe_at_once(mode):
    vnpipe.copy(STORE, "b.h5", quiet=True)
    with h5py.File("b.h5", mode) as file:
        store = vnpipe.open_store("b.h5")
        np.testing.assert_array_equal(store.read("rgb", 1), file["rgb"][1])
    with h5py.File("b.h5", mode) as file:
        np.testing.assert_array_equal(store.read("rgb", 2), file["rgb"][2])


def test_a_catalog_that_expands_to_a_huge_size_is_rejected_with_bounded_memory():
    compressor = zstd.ZstdCompressor()
    blocks = [struct.pack("<II", 1, 200 << 20), *[b" " * (1 << 20)] * 200]
    data = b"".join(map(compressor.compress, blocks)) + compressor.flush()
    (STORE / "catalog/c").write_bytes(data + compute_crc(data))
    tracemalloc.start()
    with pytest.raises(DamagedStoreError, match="catalog/c"):
        vnpipe.open_store(STORE)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50 << 20


def test_an_open_store_is_a_store_argument_and_read_validates_its_arguments():
    store = vnpipe.open_store(STORE)
    assert vnpipe.verify(store, quiet=True).digest == store.digest
    assert vnpipe.extract("videos", out=store, quiet=True).clips == 4
    for arguments in [slice(0, 2)], ["fight/9.mp4"], [np.arange(2)], [0, 1]:
        with pytest.raises(InputError, match=r"integer index|has no clip fight/9|takes a slice"):
            store.read("rgb", *arguments)
    with pytest.raises(InputError, match="Can't write"):
        vnpipe.preview(store, out="videos/fight/0.mp4/page.html")
