import shutil
from pathlib import Path

import pytest
import zarr
from annotated_stores import STORE, extract_keyframes, import_text, read_field, write_table
from inline_jobs import run_cli_in_process
from synthetic_videos import read_file_contents

import vnpipe

SOURCE_LABELS = {"fight/0.mp4": 1, "fight/1.mp4": 1, "normal/0.mp4": 0, "normal/1.mp4": 0}


@pytest.fixture(autouse=True)
def _store(clips, _inline_executor):
    extract_keyframes(clips)


def test_import_changes_only_the_given_cells_and_needs_no_videos(clips):
    shutil.rmtree(clips)
    before = read_file_contents(Path(STORE))
    import_text("path,group,split,category\nfight/0.mp4,cam1,Test,kick\nfight/1.mp4,cam2,,\n")
    result = import_text("path,label,group\nfight/0.mp4,no,\nfight/1.mp4,,?\nnormal/0.mp4,?,\n")
    assert result.changed_fields == {"label": 2, "group": 1}
    arrays = zarr.open_group(STORE, mode="r")
    assert [arrays[name][:].tolist() for name in ("label", "group", "split", "category")] == [
        [0, 1, -1, 0],
        ["cam1", "", "", ""],
        ["test", "", "", ""],
        ["kick", "", "", ""],
    ]
    after = read_file_contents(Path(STORE))
    for path in Path(STORE, "catalog/c"), *Path(STORE, "keyframes").iterdir():
        assert after[path] == before[path]
    assert vnpipe.verify(STORE).ok


@pytest.mark.parametrize(
    "content",
    [
        b"Reviewed on Monday\n\nFile;Class\n;\nfight\\0.mp4;Non Violence\n",
        "video\tlabel\nD:\\data\\videos\\Fight\\0.MP4\tfalse\n".encode("utf-16"),
        b"path,label\n/mnt/videos/fight/0.mp4,0\n/mnt/videos/fight/0.mp4,0.0\n",
        b"clip_id,fold,label,score\n./fight/0.mp4,1,0,0.5\n",
        b"path,clip_id,label\nfight/0.mp4,17,0\n",
        b"fight/0 0\n",
    ],
)
def test_manifest_formats_are_imported(content):
    Path("a.txt").write_bytes(content)
    vnpipe.import_annotations(STORE, "a.txt")
    assert read_field() == SOURCE_LABELS | {"fight/0.mp4": 0}


def test_the_command_takes_violent_names():
    table = write_table("path,label\nnormal/0.mp4,pelea\nfight/0.mp4,paseo\n")
    status, output = run_cli_in_process("annotations", "import", STORE, table, "--violent", "pelea")
    assert (status, "changed 2 clips" in output) == (0, True)
    assert read_field() == SOURCE_LABELS | {"normal/0.mp4": 1, "fight/0.mp4": 0}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("fight/7.mp4,1,,", "no clip of 'fight/7.mp4'"),
        ("other/0.mp4,1,,", "no clip of 'other/0.mp4'"),
        ("0.mp4,1,,", "may mean fight/0.mp4, normal/0.mp4"),
        ("fight/1.mp4,perhaps,,", "is not a label"),
        ("fight/1.mp4,1,5,6", "holds no frame"),
        ("fight/1.mp4,1,0.3,0.1", "not after the start"),
        ("fight/1.mp4#t=5,1,,", "use the columns start and end"),
        ("Fight/0.mp4,1,,", "different label at line 2"),
    ],
)
def test_an_invalid_row_changes_nothing(row, message):
    before = read_file_contents(Path(STORE))
    with pytest.raises(vnpipe.InputError, match=f"line 3: .*{message}"):
        import_text(f"path,label,start,end\nfight/0.mp4,0,,\n{row}\n")
    assert read_file_contents(Path(STORE)) == before


def test_a_missing_store_or_a_file_without_annotations_is_an_error():
    with pytest.raises(vnpipe.InputError, match="does not exist"):
        import_text("path,label\nfight/0.mp4,0\n", "b.zarr")
    assert not Path("b.zarr").exists()
    with pytest.raises(vnpipe.InputError, match="nothing to import"):
        import_text("path,lable\nfight/0.mp4,0\n")


def test_only_the_corrected_rows_of_an_export_become_annotations():
    text = vnpipe.export_annotations(STORE, "all.csv").read_text()
    for label in 0, 1, 0:
        import_text(text.replace("fight/1.mp4,1", f"fight/1.mp4,{label}"))
    annotations = read_field("annotations")
    assert [item.values for item in annotations.pop("fight/1.mp4")] == [{"label": 0}]
    assert not any(annotations.values())


def test_extract_keeps_annotations_and_counts_visible_changes(clips, capsys):
    import_text("path,label,category\nfight/0.mp4,?,kick\n")
    (clips / "fight/0.mp4").rename(clips / "normal/moved.mp4")
    (clips / "fight/1.mp4").rename(clips / "normal/other.mp4")
    result, store = extract_keyframes(clips, quiet=False)
    assert (result.relabelled, result.extracted) == (1, 0)
    assert [(clip.clip_id, clip.label, clip.category) for clip in store.clips[:2]] == [
        ("normal/moved.mp4", -1, "kick"),
        ("normal/other.mp4", 0, ""),
    ]
    messages = capsys.readouterr().err
    assert "are kept: normal/moved.mp4." in messages
    assert "Changing the label of 1 clip." in messages


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path,category\n{0},fight\n{1},normal\n", [(1, ""), (0, "")]),  # as in release 0.2.0
        ("path,category\n{0},kick\n{1},fight\n", [(-1, "kick"), (-1, "fight")]),
        ("path,label,Category\n{0},1,fight\n{1},0,1-2\n", [(1, "fight"), (0, "1-2")]),
    ],
)
def test_a_manifest_has_categories_unless_they_are_its_labels(text, expected):
    manifest = write_table(text.format("videos/fight/0.mp4", "videos/fight/1.mp4"))
    extract_keyframes(manifest, "b.zarr")
    vnpipe.copy("b.zarr", "b.h5", quiet=True)
    assert [(clip.label, clip.category) for clip in vnpipe.open_store("b.h5").clips] == expected


def test_corrections_from_two_copies_merge_without_a_conflict():
    text = vnpipe.export_annotations(STORE, "all.csv").read_text()
    vnpipe.copy(STORE, "sent.zarr.zip")
    import_text(text.replace("fight/0.mp4,1", "fight/0.mp4,0"))
    import_text(text.replace("normal/0.mp4,0", "normal/0.mp4,1"), "sent.zarr.zip")
    vnpipe.merge_stores([STORE, "sent.zarr.zip"], out="merged.zarr")
    assert read_field(store="merged.zarr") == SOURCE_LABELS | {"fight/0.mp4": 0, "normal/0.mp4": 1}
