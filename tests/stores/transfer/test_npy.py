import shutil
import tracemalloc
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from inline_jobs import kill_after_writes, run_cli_in_process
from numpy.testing import assert_array_equal

import vnpipe
from vnpipe import DamagedStoreError, InputError
from vnpipe.stores.formats import base
from vnpipe.stores.transfer.npy.names import assign_stems


def export(source, **options):
    return vnpipe.copy(source, "out", format="npy", quiet=True, **options)


@pytest.mark.parametrize(("name", "frames"), [("a.zarr", 10), ("a.zarr.zip", "all"), ("a.h5", 10)])
def test_files_have_the_values_of_read_without_padding(extract, name, frames):
    store = extract(name, frames=frames, features="flow,envelope,keyframes,pseudo_flow")
    stored_frames = extract("rgb.zarr", features="rgb").read("rgb", 0)
    export(name, features="flow,envelope,rgb")
    assert_array_equal(np.load("out/flow/fight/a.npy"), store.read("flow", 0)[:5], strict=True)
    assert_array_equal(np.load("out/rgb/fight/a.npy"), stored_frames[:6], strict=True)
    envelope = store.read("envelope", 0)[: 12 if frames == 10 else 20]
    assert_array_equal(np.load("out/envelope/fight/a.npy"), envelope, strict=True)


def test_list_files_put_violent_clips_first_and_unlabelled_ones_apart(extract):
    extract("a.zarr")
    Path("labels.csv").write_text(
        "path,label,category,split\n"
        "fight/a.mp4,0,,train\nfight/b.mp4,-1,,train\nnormal/c.mp4,1,kick,train\n"
    )
    vnpipe.import_annotations("a.zarr", "labels.csv")
    status, output = run_cli_in_process("copy", "a.zarr", "out", "--format", "npy")
    assert (status, "flow of 3 clips" in output) == (0, True)
    paths = [str(Path("out", name).absolute()) for name in ("normal/c.npy", "fight/a.npy")]
    assert Path("out/split-train.list").read_text().splitlines() == paths
    table = pd.read_csv("out/labelled.csv")
    assert table.to_dict("list") == {"path": paths, "label": ["kick", "Normal"]}
    assert Path("out/unlabelled.list").read_text().endswith("fight/b.npy\n")
    assert list(export("a.zarr", label=0, split="train").files["flow"]) == ["fight/a.mp4"]


def test_any_ids_give_distinct_paths_inside_the_directory():
    expected = {
        "a/b.c.mp4": "a/b.c",
        "v.mp4#t=1.5,3.25": "v#t=1.5,3.25",
        "frames.001": "frames.001",
        "/etc/x.mp4": "etc/x",
        "../../y.mp4": "_./_./y",
        "same.mp4": "same.mp4",
        "same.avi": "same.avi",
        "line\nbreak.mp4": "line_break",
    }
    others = ["A.mp4", "a.mp4", "é" * 300 + "1", "é" * 300 + "2", "d/" * 900, "x.npy/z", "x", ".."]
    stems = assign_stems([*expected, *others])
    assert expected.items() <= stems.items()
    assert len({stem.lower() for stem in stems.values()}) == len(stems)
    for stem in stems.values():
        (path := Path("out", f"{stem}.npy")).parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    assert len(list(Path("out").rglob("*.npy"))) == len(stems)


def test_a_kill_at_any_write_resumes(extract):
    store = extract("a.zarr")
    for write_count in count():
        shutil.rmtree("out", ignore_errors=True)
        result = None
        with kill_after_writes(write_count):
            result = export(store)
        existing_count = len(list(Path("out").rglob("*.npy")))
        assert export(store).written == 3 - existing_count
        assert_array_equal(np.load("out/fight/b.npy"), store.read("flow", 1))
        if result:
            break


def test_only_its_own_unchanged_files_are_replaced(extract):
    store = extract("a.zarr")
    store.add_feature("x", lambda _: [1])
    export(store)
    shutil.copytree(Path("out").rename("moved"), "out", copy_function=shutil.copy)
    store.add_feature("x", lambda index: [index], overwrite=True)
    assert export(store).written == 2
    np.save("out/x/fight/a.npy", [5])
    with pytest.raises(InputError, match=r"x/fight/a\.npy, which vnpipe did not write"):
        export(store)
    assert np.load("out/x/fight/a.npy").tolist() == [5]


def test_a_damaged_clip_gets_no_file(extract):
    extract("a.zarr")
    shutil.copy("a.zarr/flow/c.1.0.0.0.0", "a.zarr/flow/c.0.0.0.0.0")
    with pytest.raises(DamagedStoreError, match=r"fight/a\.mp4"):
        export("a.zarr")
    assert not Path("out/fight/a.npy").exists()


def test_a_long_clip_is_streamed_with_the_sharing_warning(extract, monkeypatch, capsys):
    store = extract("a.zarr")
    store.add_feature("x", lambda index: np.ones((1 if index else 4000, 64, 64), np.uint8))
    monkeypatch.setattr(base, "_BLOCK_BYTES", 1 << 18)
    tracemalloc.start()
    try:
        vnpipe.copy(store, "out", format="npy", features="x")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < Path("out/fight/a.npy").stat().st_size / 4
    assert "contains video frames (x)" in capsys.readouterr().err
