import pytest
from annotated_stores import (
    STORE,
    extract_keyframes,
    import_text,
    read_field,
    read_span_labels,
    write_long_videos,
    write_table,
)

import vnpipe


@pytest.fixture
def _whole_videos():
    write_long_videos("videos/a.mp4", "videos/b.mp4")
    extract_keyframes("videos", frames="all")


@pytest.fixture
def _windows():
    write_long_videos("a.mp4", "b.mp4")
    extract_keyframes(write_table("path,start,end\na.mp4,2,4\nb.mp4,0,2\n", "times.csv"), window=2)


def read_window_labels():
    return list(read_field().values())[:5]


@pytest.mark.usefixtures("_whole_videos")
def test_a_corrected_range_replaces_the_old_one():
    import_text("path,start,end,category\na.mp4,2,4,kick\na.mp4,0:08,,push\nb.mp4,,,\n")
    assert read_span_labels() == [0, 0, 1, 1, 0, 0, 0, 0, 1, 1]
    assert read_field() == {"a.mp4": 1, "b.mp4": 0}
    result = import_text("path,label,start_frame,end_frame,category\na.mp4,1,15,25,kick\n")
    assert (result.added_ranges, result.removed_ranges) == (1, 2)
    assert read_span_labels() == [0, 0, 0, 1, 1, 0, 0, 0, 0, 0]
    assert read_field("category") == {"a.mp4": "kick", "b.mp4": ""}


@pytest.mark.usefixtures("_whole_videos")
def test_only_a_new_label_removes_ranges_without_time_columns():
    import_text("path,start,end\na.mp4,2,4\n")
    assert not import_text("path,label\na.mp4,1\n").changed
    assert import_text("path,label\na.mp4,0\n").removed_ranges == 1
    assert read_span_labels() == [0] * 10


@pytest.mark.usefixtures("_whole_videos")
def test_ranges_survive_an_export(capsys):
    import_text("path,label,start,end,category\na.mp4,1,2,4,kick\na.mp4,?,8,,\nb.mp4,0,0,5,\n")
    expected = [[0, 0, 1, 1, 0, 0, 0, 0, -1, -1], [0] * 5 + [-1] * 5]
    text = vnpipe.export_annotations(STORE, "all.csv").read_text()
    assert not import_text(text).changed
    import_text(text.replace("a.mp4,1", "a.mp4,0", 1))
    assert "Violent ranges keep 1 clip violent: line 2" in capsys.readouterr().err

    extract_keyframes("videos", "imported.zarr", frames="all")
    import_text(text, "imported.zarr")
    extract_keyframes("all.csv", "extracted.zarr", frames="all")
    for store in STORE, "imported.zarr", "extracted.zarr":
        assert [read_span_labels(store, index) for index in (0, 1)] == expected
        assert vnpipe.open_store(store).digest == vnpipe.open_store(STORE).digest
    _, windows = extract_keyframes("all.csv", "windows.zarr", window=1)
    assert windows.labels.tolist() == [*expected[0], *expected[1]]
    assert [clip.category for clip in windows.clips[1:5]] == ["", "kick", "kick", ""]


@pytest.mark.usefixtures("_windows")
def test_windows_get_the_labels_of_a_new_extraction():
    for rows in "a.mp4,6,10\n", "a.mp4,0,2\na.mp4,4,6\n", "a.mp4,,\n", "a.mp4,2,4\n":
        import_text(text := f"path,start,end\n{rows}b.mp4,0,2\n")
        extract_keyframes(write_table(text), "expected.zarr", window=2)
        assert read_field() == read_field(store="expected.zarr")
    assert not any(read_field("annotations").values())


@pytest.mark.usefixtures("_windows")
def test_labeled_ranges_change_only_the_windows_that_they_cover():
    import_text('clip_id,label\n"a.mp4#t=0,2",?\n')
    import_text("path,label,start,end,category,split\na.mp4,1,5.6,9,kick,test\n")
    assert read_window_labels() == [-1, 1, -1, 1, 1]
    assert list(read_field("split").values()) == ["test"] * 5 + [""] * 5
    import_text("path,label,start,end,category\na.mp4,1,4,6,push\n")
    assert read_window_labels() == [-1, 1, 1, 0, 0]
    assert list(read_field("category").values())[:5] == ["", "", "push", "", ""]
    assert not vnpipe.import_annotations(STORE, vnpipe.export_annotations(STORE, "a.csv")).changed
    with pytest.raises(vnpipe.InputError, match="line 2: the range holds no frame"):
        import_text("path,start,end\na.mp4,20,22\n")


@pytest.mark.usefixtures("_windows")
def test_times_that_identify_a_clip_imply_no_label():
    import_text("path,start,end,split\na.mp4,0,2,test\n")
    assert read_window_labels() == [0, 1, 0, 0, 0]
    assert list(read_field("split").values()) == ["test"] + [""] * 9
