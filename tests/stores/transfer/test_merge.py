import shutil
from itertools import count
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
import zarr
from inline_jobs import kill_after_writes, run_cli_in_process
from numpy.testing import assert_allclose, assert_array_equal
from synthetic_videos import make_panning_frames, read_file_contents, write_video

import vnpipe
from vnpipe import DamagedStoreError, InputError
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.catalog.annotations import Annotation
from vnpipe.stores.catalog.catalog import Origin
from vnpipe.stores.formats import base
from vnpipe.stores.writer import lock_store, write_catalog

RELEASED = Path(__file__).parents[2] / "released/release-0.2.0.tar.xz"


def merge(*stores, out):
    assert vnpipe.merge_stores(stores, out=out, quiet=True).ok
    return vnpipe.open_store(out)


def edit_catalog(path, edit):
    with lock_store(backend := DirectoryBackend(Path(path))) as catalog:
        edit(catalog)
        write_catalog(backend, catalog)


def annotate(path, **values):
    def append_annotation(catalog):
        catalog.clips[0].annotations += (Annotation("import", **values),)

    edit_catalog(path, append_annotation)


def assert_conflict(*stores, match):
    expected = read_file_contents(Path())
    for out in "new.zarr", stores[0]:
        with pytest.raises(InputError, match=match):
            merge(*stores, out=out)
    assert read_file_contents(Path()) == expected


@pytest.mark.parametrize("is_in_place", [False, True])
def test_other_clips_give_the_store_of_one_extraction(extract, store_location, is_in_place):
    first = extract(store_location if is_in_place else "first.zarr.zip")
    extract("second.h5", "others")
    shutil.copytree("others", "videos", dirs_exist_ok=True)
    expected = extract("expected.zarr").digest
    for _ in range(2):
        assert merge(first, "second.h5", out=store_location).digest == expected


@pytest.mark.parametrize("out", ["a.zarr", "new.zarr.zip", "new.h5"])
def test_different_frame_counts_give_each_clip_its_length(extract, out, monkeypatch):
    monkeypatch.setattr(base, "_BLOCK_BYTES", 1)
    features = "flow,envelope,keyframes,pseudo_flow"
    padded = extract("a.zarr", features=features)
    envelope, times = padded.read("envelope", 0), padded.read_timestamps("envelope", 0)
    extract("b.h5", "others", frames=12, features=features)
    merged = merge("a.zarr", "b.h5", out=out)
    shutil.copytree("others", "videos", dirs_exist_ok=True)
    expected = extract("expected.zarr", frames="all", features=features)
    assert (merged.recipe, merged.features) == (expected.recipe, expected.features)
    for clip_id in expected.clip_ids:
        for name in "flow", "keyframes", "rgb", "timestamps", "fingerprint":
            assert_allclose(merged.read(name, clip_id), expected.read(name, clip_id), atol=1e-9)
    assert_array_equal(merged.read("envelope", 0), envelope)
    assert_allclose(merged.read_timestamps("envelope", 0), times)
    if out.endswith(".h5"):
        root = h5py.File(out)
    else:
        root = zarr.open_group(zarr.storage.ZipStore(out) if "zip" in out else out, mode="r")
    assert root["flow_steps"][:].tolist() == [5, 9, 7, 11, 6]
    assert_array_equal(root["flow"][0, :5] / 32, expected.read("flow", 0))
    assert vnpipe.extract("videos", out=out).extracted == 0


def test_an_irregular_clip_gets_no_invented_timestamps(extract):
    times = [0, 0.04, 0.08, 0.12, 2, 2.04, 2.08]
    write_video("others/normal/e.mp4", make_panning_frames(7, seed=7), times=times)
    merged = merge(extract("a.zarr"), extract("b.zarr", "others", frames=12), out="c.zarr")
    assert xarray.open_zarr("c.zarr")["status"].values.tolist() == [1, 1, 1, 1, 3]
    with pytest.raises(InputError, match="times are not stored"):
        merged.read_timestamps("flow", "normal/e.mp4")


@pytest.mark.parametrize("out", ["own.zarr", "new.h5"])
def test_the_round_trip_survives_the_owners_later_changes(extract, out):
    extract("own.zarr")
    vnpipe.copy("own.zarr", "sent.zarr")
    vnpipe.open_store("sent.zarr").add_feature("score", lambda index: [index])
    annotate("sent.zarr", label=0, category="hug")
    vnpipe.copy("sent.zarr", "returned.zarr.zip")
    Path("videos/fight/b.mp4").rename("videos/normal/renamed.mp4")
    shutil.copy("others/fight/d.mp4", "videos/fight")
    extract("own.zarr")
    assert run_cli_in_process("merge", "returned.zarr.zip", "own.zarr", "--out", out)[0] == 0
    digest = vnpipe.open_store(out).digest
    assert vnpipe.extract("videos", out=out).extracted == 0
    merged = vnpipe.open_store(out)
    assert merged.digest == digest
    assert [(clip.clip_id, clip.label, clip.category) for clip in merged.clips] == [
        ("fight/a.mp4", 0, "hug"),
        ("normal/renamed.mp4", 0, ""),
        ("normal/c.mp4", 0, ""),
        ("fight/d.mp4", 1, ""),
    ]
    assert merged.read("score", "normal/renamed.mp4").tolist() == [1]


def test_extract_keeps_the_clips_of_another_source(extract):
    extract("a.zarr")
    extract("b.zarr", "others")
    edit_catalog("b.zarr", lambda catalog: catalog.clips[0].update_fields(is_external=True))
    expected = merge("a.zarr", "b.zarr", out="a.zarr").digest
    assert extract("a.zarr").digest == expected


def test_a_duplicate_file_stays_a_clip_of_its_own(extract):
    shutil.copy("videos/fight/a.mp4", "others/fight/copy.mp4")
    assert len(merge(extract("a.zarr"), extract("b.zarr", "others"), out="c.zarr")) == 6


def test_a_clip_that_failed_is_completed_by_another_store(extract):
    expected = extract("b.zarr").digest
    Path("videos/fight/a.mp4").write_bytes(b"truncated")
    assert len(extract("a.zarr")) == 2
    assert merge("a.zarr", "b.zarr", out="a.zarr").digest == expected


@pytest.mark.parametrize("name", ["store.zarr", "store.zarr.zip", "store.h5"])
def test_a_released_store_takes_a_collaborators_feature(name):
    shutil.unpack_archive(RELEASED, filter="data")
    vnpipe.copy(name, "sent.zarr.zip", features="flow")
    vnpipe.open_store("sent.zarr.zip").add_feature("score", float)
    merged = merge(name, "sent.zarr.zip", out=name)
    assert (merged.read("score", 7).tolist(), merged.info()["done"]) == ([7], 8)


def test_a_setting_matters_only_to_the_features_that_depend_on_it(extract):
    extract("a.zarr")
    extract("b.zarr", features="envelope", size=32, flow="farneback", fit="center", fps=30)
    merged = merge("b.zarr", "a.zarr", out="c.zarr")
    assert (merged.recipe.size, merged.recipe.flow) == (16, "dis")
    assert merged.complete_features == ("flow", "envelope", "fingerprint")
    extract("size.zarr", "others", features="keyframes", size=32)
    assert_conflict("a.zarr", "size.zarr", match="--size 16, .* flow; .*--size 32, .* keyframes")
    extract("fps.zarr", "others", fps=10)
    assert_conflict("a.zarr", "fps.zarr", match="no --fps.*--fps 10")


def test_other_videos_frames_values_and_specs_are_conflicts(extract):
    extract("a.zarr").add_feature("x", lambda index: index)
    extract("frames.zarr", frames=8)
    assert_conflict("a.zarr", "frames.zarr", match=r"fight/b.mp4 \(10 and 8 frames\)")
    extract("b.zarr").add_feature("x", lambda index: min(index, 1))
    assert_conflict("a.zarr", "b.zarr", match=r"normal/c.mp4 \(x\).*--features flow,fingerprint`")
    vnpipe.open_store("b.zarr").add_feature("x", float, overwrite=True)
    assert_conflict("a.zarr", "b.zarr", match="named x: its dtype is 'float64', not 'int64'")
    shutil.copy("others/fight/d.mp4", "videos/fight/a.mp4")
    extract("video.zarr")
    assert_conflict("a.zarr", "video.zarr", match="Different videos for 1 clip: fight/a.mp4")


def test_contradictory_labels_are_conflicts_until_an_annotation_decides(extract):
    extract("a.zarr")
    extract("b.zarr", violent="normal")
    edit_catalog("b.zarr", lambda catalog: catalog.clips[0].update_fields(label=0))
    vnpipe.copy("b.zarr", "c.zarr", label=0)
    assert_conflict("a.zarr", "c.zarr", match=r"fight/a.mp4 \(its label is 1 and 0\)")

    vnpipe.copy("a.zarr", "d.zarr")
    annotate("a.zarr", category="kick")
    annotate("d.zarr", category="punch")
    assert_conflict("a.zarr", "d.zarr", match="fight/a.mp4 .*'kick' and 'punch'")
    annotate("d.zarr", category="kick")
    assert merge("a.zarr", "d.zarr", out="a.zarr").clips[0].category == "kick"

    annotate("a.zarr", start=0, end=0.1, label=1)
    annotate("d.zarr", start=0.05, end=0.2, label=0)
    assert_conflict("a.zarr", "d.zarr", match="fight/a.mp4 .*label at 0.05 s")


def test_credits_licences_and_groups_are_kept_and_reported(extract):
    origins = Origin("one", "Ada", "MIT"), Origin("two", "Bo", "Private", forbids_sharing=True)
    for path, source, origin in zip(
        ["a.zarr", "b.zarr"], ["videos", "others"], origins, strict=True
    ):
        extract(path, source)
        edit_catalog(path, lambda catalog, origin=origin: setattr(catalog, "origin", origin))
        annotate(path, group="camera")
    with pytest.warns(UserWarning, match="forbids"), pytest.warns(UserWarning, match="camera"):
        merge("a.zarr", "b.zarr", out="a.zarr")
    with pytest.warns(UserWarning, match="forbids"):
        merged = merge("a.zarr", "b.zarr", out="a.zarr")
    expected = Origin("one + two", "one: Ada | two: Bo", "one: MIT | two: Private", True)
    assert merged.origin == expected


@pytest.mark.parametrize("out", ["a.zarr", "new.zarr", "new.h5"])
def test_user_arrays_are_kept_or_reported(extract, out):
    extract("a.zarr")
    vnpipe.copy("a.zarr", "b.zarr")
    extract("c.zarr", "others")
    for path, values in {
        "a.zarr/mine": [1, 2, 3],
        "b.zarr/mine": [1, 2, 4],
        "b.zarr/theirs": [5, 6, 7],
        "c.zarr/unaligned": [8, 9],
    }.items():
        zarr.create_array(path, data=np.array(values))
    with pytest.warns(UserWarning, match="not copied") as caught:
        merge("a.zarr", "b.zarr", "c.zarr", out=out)
    assert [str(warning.message).partition("to ")[2] for warning in caught] == [
        "b.zarr were not copied: mine.",
        "c.zarr were not copied: unaligned.",
    ]
    root = h5py.File(out) if out.endswith(".h5") else zarr.open_group(out, mode="r")
    assert (root["mine"][:].tolist(), root["theirs"][:].tolist()) == ([1, 2, 3], [5, 6, 7])


@pytest.mark.parametrize("name", ["a.zarr", "a.zarr.zip"])
def test_a_damaged_input_does_not_reach_the_owners_store(extract, name):
    expected = extract(name).digest
    extract("b.zarr", "others")
    shutil.copy("b.zarr/flow/c.0.0.0.0.0", "b.zarr/flow/c.1.0.0.0.0")
    with pytest.raises(DamagedStoreError, match=r"normal/e\.mp4.*verify b\.zarr"):
        merge(name, "b.zarr", out=name)
    assert vnpipe.verify(name).digest == expected


def test_an_existing_store_that_is_not_an_input_is_not_overwritten(extract):
    extract("a.zarr")
    extract("b.zarr", "others")
    with pytest.raises(InputError, match="contains a different store"):
        merge("a.zarr", out="b.zarr")


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_kill_at_any_write_is_completed_by_the_same_command(extract, is_in_place):
    before = extract("a.zarr").digest
    extract("b.zarr", "others", frames=12)
    expected = merge("a.zarr", "b.zarr", out="expected.zarr").digest
    # All shards, the journal and the catalog are in the first writes. The others are tables.
    for write_count in count():
        out, is_finished = f"{write_count}.zarr", False
        first = shutil.copytree("a.zarr", out) if is_in_place else "a.zarr"
        if write_count > (36 if is_in_place else 4) and write_count % 20:
            continue
        with kill_after_writes(write_count):
            is_finished = bool(merge(first, "b.zarr", out=out))
        if is_in_place:
            result = vnpipe.verify(out, quiet=True)
            assert result.ok
            assert result.digest in (before, expected)
        assert merge(first, "b.zarr", out=out).digest == expected
        assert zarr.open_group(out, mode="r")["flow_steps"][:].tolist() == [5, 9, 7, 11, 6]
        if is_finished:
            break
