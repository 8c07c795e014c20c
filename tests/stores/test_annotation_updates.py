"""An import in every store format, after a kill, and with damaged annotation files."""

import shutil
from itertools import count
from pathlib import Path

import pytest
import zarr
from annotated_stores import STORE, extract_keyframes, import_text, read_field
from inline_jobs import interrupt_after_clips, kill_after_writes, patch_executor
from synthetic_videos import make_panning_frames, write_video

import vnpipe

CHANGES = "path,label,category\nfight/0.mp4,0,hug\nnormal/0.mp4,1,kick\n"
RELEASED_ARCHIVE = Path(__file__).parents[1] / "released" / "release-0.2.0.tar.xz"


@pytest.fixture(autouse=True)
def _inline_executor(monkeypatch):
    patch_executor(monkeypatch)


def read_annotations(path):
    return [(clip.clip_id, clip.label, clip.category) for clip in vnpipe.open_store(path).clips]


def test_every_format_takes_an_import(clips, store_location):
    extract_keyframes(clips, store_location)
    import_text(CHANGES, store_location)
    assert list(read_field("label", store_location).values()) == [0, 1, 1, 0]
    assert vnpipe.verify(store_location, quiet=True).ok
    assert "fight/0.mp4,0,hug" in vnpipe.export_annotations(store_location, "a.csv").read_text()


@pytest.mark.parametrize("name", ["store.zarr", "store.zarr.zip", "store.h5"])
def test_a_released_store_takes_an_import(name):
    shutil.unpack_archive(RELEASED_ARCHIVE, filter="data")
    labels = read_field("label", name)
    clip_id = next(clip_id for clip_id in labels if labels[clip_id] == 1)
    assert not vnpipe.import_annotations(name, vnpipe.export_annotations(name, "a.csv")).changed
    assert vnpipe.open_store(name).info()["format_version"] == 1
    import_text(f'clip_id,label\n"{clip_id}",0\n', name)
    assert read_field("label", name) == labels | {clip_id: 0}
    assert vnpipe.verify(name, quiet=True).ok


def test_a_kill_at_any_write_leaves_the_old_or_the_new_annotations(clips):
    extract_keyframes(clips)
    import_text("path,category\nfight/1.mp4,push\n")
    old = read_annotations(STORE)
    import_text(CHANGES, shutil.copytree(STORE, "new.zarr"))
    new, outcomes = read_annotations("new.zarr"), []
    for index in count():
        path, result = shutil.copytree(STORE, f"{index}.zarr"), None
        with kill_after_writes(index):
            result = import_text(CHANGES, path)
        outcomes.append([old, new].index(read_annotations(path)))
        assert vnpipe.verify(path, quiet=True).ok
        import_text(CHANGES, path)
        assert zarr.open_array(f"{path}/label")[:].tolist() == [label for _, label, _ in new]
        if result:
            break
    assert outcomes == [0] + [1] * index


@pytest.mark.parametrize("name", ["annotations", "annotations.spare"])
@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(b"0" * 40)])
@pytest.mark.parametrize("repair", [vnpipe.verify, lambda path: import_text(CHANGES, path)])
def test_a_damaged_annotation_file_is_repaired_from_its_backup(clips, name, corrupt_file, repair):
    extract_keyframes(clips)
    import_text(CHANGES)
    expected = read_annotations(STORE)
    corrupt_file(Path(STORE, "catalog", name))
    assert vnpipe.verify(shutil.copytree(STORE, "b.zarr")).damaged_tables == [f"catalog/{name}"]
    repair(STORE)
    assert vnpipe.verify(STORE).ok
    assert read_annotations(STORE) == expected


def test_an_import_keeps_the_work_of_an_unfinished_job(clips):
    extract_keyframes(clips, "a.h5")
    for seed in 7, 8:
        write_video(clips / f"fight/{seed}.mp4", make_panning_frames(10, seed=seed))
    with interrupt_after_clips(1):
        extract_keyframes(clips, "a.h5")
    with pytest.raises(vnpipe.InputError, match="has not finished"):
        import_text(CHANGES, "a.h5")
    assert extract_keyframes(clips, "a.h5")[0].extracted == 1


@pytest.mark.parametrize("target", ["b.zarr", "b.h5"])
def test_a_copy_keeps_the_annotations_of_an_earlier_copy(clips, target):
    extract_keyframes(clips)
    vnpipe.copy(STORE, target)
    import_text(CHANGES, target)
    expected = read_annotations(target)
    with pytest.raises(vnpipe.InputError, match=r"fight/0.mp4, normal/0.mp4.*annotations export"):
        vnpipe.copy(STORE, target)
    vnpipe.import_annotations(STORE, vnpipe.export_annotations(target, "a.csv"))
    assert vnpipe.copy(STORE, target).ok
    assert read_annotations(target) == expected

    import_text("path,label\nfight/1.mp4,0\n")
    assert vnpipe.copy(STORE, target).digest == vnpipe.open_store(STORE).digest


@pytest.mark.parametrize(("overwrite", "expected"), [(False, (0, "hug")), (True, (1, ""))])
def test_only_overwrite_drops_the_annotations_of_a_replaced_video(clips, overwrite, expected):
    extract_keyframes(clips)
    import_text(CHANGES)
    write_video(clips / "fight/0.mp4", make_panning_frames(10, seed=9))
    vnpipe.extract(clips, out=STORE, overwrite=overwrite, quiet=True)
    annotations = {clip_id: tuple(values) for clip_id, *values in read_annotations(STORE)}
    assert (annotations["fight/0.mp4"], annotations["normal/0.mp4"]) == (expected, (1, "kick"))


def test_merge_takes_the_side_that_changed_an_annotation(clips):
    extract_keyframes(clips)
    import_text(CHANGES)
    vnpipe.copy(STORE, "sent.h5", quiet=True)
    import_text("path,label,category\nfight/0.mp4,1,push\n", "sent.h5")
    import_text("path,category\nnormal/0.mp4,punch\n")
    vnpipe.merge_stores([STORE, "sent.h5"], out=STORE, quiet=True)
    annotations = read_annotations(STORE)
    assert (annotations[0], annotations[2]) == (
        ("fight/0.mp4", 1, "push"),
        ("normal/0.mp4", 1, "punch"),
    )

    import_text("path,category\nnormal/0.mp4,slap\n", "sent.h5")
    with pytest.raises(vnpipe.InputError, match=r"(?s)normal/0\.mp4.*'punch' and 'slap'"):
        vnpipe.merge_stores([STORE, "sent.h5"], out=STORE, quiet=True)
