"""Other tools' manifest formats. No video is decoded, so the videos are empty files."""

import json
import unicodedata
from pathlib import Path

import pytest

from vnpipe import InputError
from vnpipe.pipeline.datasets import find_clips

TIMELINE = [{"ranges": [{"start": 101, "end": 150}], "timelinelabels": ["Fight"]}]
TIMELINE_CELL = json.dumps(TIMELINE).replace('"', '""')
SECONDS_CLIP_ID, FRAMES_CLIP_ID = "a.mp4#t=4,6", "a.mp4#frames=100,150"


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def read_dataset(path, content, violent_names=(), encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return find_clips(path, None, violent_names)


def get_labels(dataset):
    return {clip.clip_id: clip.label for clip in dataset.clips}


@pytest.mark.parametrize(
    ("headings", "cells", "expected_id"),
    [
        ("time_start,time_end", "4,6", SECONDS_CLIP_ID),
        ("Start (s),Stop (s)", "4,6", SECONDS_CLIP_ID),
        ("tStart,tEnd", "4,6", SECONDS_CLIP_ID),
        ("from,to", "0:04,0:06", SECONDS_CLIP_ID),
        ("onset,offset", "4,6", SECONDS_CLIP_ID),
        ("start,duration", "4,2", SECONDS_CLIP_ID),
        ("start,end,duration", "4,6,8", SECONDS_CLIP_ID),
        ("start_ms,end_ms", "4000,6000", SECONDS_CLIP_ID),
        (
            "Begin Time - msec,Begin Time - ss.msec,End Time - hh:mm:ss.ms",
            "4000,4.0,0:00:06.000",
            SECONDS_CLIP_ID,
        ),
        ("start_frame,end_frame", "100,150", FRAMES_CLIP_ID),
        ("frame_start,frame_end", "100.0,150.0", FRAMES_CLIP_ID),
        ("start,end,start_frame,end_frame", ",,100,150", FRAMES_CLIP_ID),
        (
            "videoLabels,lead_time,created_at",
            f'"{TIMELINE_CELL}",9.1,2025-01-02T10:11Z',
            FRAMES_CLIP_ID,
        ),
    ],
)
def test_time_columns_are_read_under_other_headings(source, headings, cells, expected_id):
    dataset = read_dataset(source / "list.csv", f"video,label,{headings}\na.mp4,fight,{cells}")
    assert get_labels(dataset) == {expected_id: 1}


@pytest.mark.parametrize(
    ("headings", "cells", "column"),
    [
        ("inicio,fin", "4,6", "inicio"),
        ("wann", "0:04", "wann"),
        ("fights", "4-6", "fights"),
        ("segments", '"[[4, 6]]"', "segments"),
        ("timestamp", "4", "timestamp"),
        ("offset", "4", "offset"),
        ("first_frame,last_frame", "100,149", "first_frame"),
        ("start,end,start2,end2", "1,2,4,6", "start2"),
        ("start_frame,num_frames", "100,50", "num_frames"),
    ],
)
def test_an_unknown_column_that_may_contain_times_is_an_error(source, headings, cells, column):
    with pytest.raises(InputError, match=f"'{column}' may contain times.*put # before its heading"):
        read_dataset(source / "list.csv", f"path,label,{headings}\na.mp4,1,{cells}")
    ignored = ",".join(f"#{heading}" for heading in headings.split(","))
    dataset = read_dataset(source / "list.csv", f"path,label,{ignored}\na.mp4,1,{cells}")
    assert get_labels(dataset) == {"a.mp4": 1}


def test_other_columns_are_reported_and_ignored(source):
    headings = "height,width,duration,from,time_of_day,recorded"
    text = f"path,label,{headings}\na.mp4,1,480,640,8.0,youtube,night,2024-05-06 12:30"
    dataset = read_dataset(source / "list.csv", text)
    assert get_labels(dataset) == {"a.mp4": 1}
    assert dataset.notes == [f"Ignoring these columns of list.csv: {headings.replace(',', ', ')}."]
    assert dataset.annotation_fields == {"label"}


def test_class_names_under_another_heading_are_labels(source):
    text = "file,start,end,tier\na.mp4,0,4,normal\na.mp4,4,6,fight\n"
    assert get_labels(read_dataset(source / "list.csv", text)) == {
        "a.mp4#t=0,4": 0,
        SECONDS_CLIP_ID: 1,
    }
    with pytest.raises(InputError, match="'tier' may contain labels"):
        read_dataset(source / "list.csv", text + "a.mp4,6,8,walking")


CONTENTS_BY_FILE_NAME = {
    "mmaction2.txt": "a.mp4 1\nb c.mp4 0\n",
    "names.txt": "# clips\na.mp4 fight\nb c.mp4 normal\n",
    "headerless.csv": "a.mp4,1\nb c.mp4,0\n",
    "video_name.csv": "video_name,label\na,1\nb c.mp4,0\n",
    "totals.csv": "path,label\na.mp4,1\nb c.mp4,0\nTotal,1\n",
    "fenced.csv": "```csv\npath,label\na.mp4,1\nb c.mp4,0\n```\n",
    "markdown.txt": "| path | label |\n|---|---|\n| a.mp4 | 1 |\n| b c.mp4 | 0 |\n",
    "labels.json": {"a.mp4": 1, "b c.mp4": 0},
    "rows.json": [{"video": "a.mp4", "label": True}, {"video": "b c.mp4", "label": False}],
    "rows.jsonl": '{"path": "a.mp4", "label": 1}\n{"path": "b c.mp4", "label": 0}\n',
}


@pytest.mark.parametrize("name", CONTENTS_BY_FILE_NAME)
def test_list_formats_give_the_same_clips(source, name):
    create_files(source, "a.mp4", "b c.mp4")
    assert get_labels(read_dataset(source / name, CONTENTS_BY_FILE_NAME[name])) == {
        "a.mp4": 1,
        "b c.mp4": 0,
    }


def test_mmaction2_lists_omit_a_directory_prefix_and_may_count_frames(source):
    create_files(
        source, *(f"rawframes/{name}/img_{index}.jpg" for name in "ab" for index in (1, 2))
    )
    dataset = read_dataset(source / "list.txt", "a 2 1\nb 2 0")
    assert get_labels(dataset) == {"rawframes/a": 1, "rawframes/b": 0}


def test_class_indices_that_contradict_the_directories_require_the_violent_option(source):
    text = "Fight/a.mp4 0\nNonFight/b.mp4 1"
    with pytest.raises(InputError, match="--violent 0"):
        read_dataset(source / "list.txt", text)
    dataset = read_dataset(source / "list.txt", text, violent_names=["0"])
    assert get_labels(dataset) == {"Fight/a.mp4": 1, "NonFight/b.mp4": 0}


def test_activitynet_json_finds_videos_by_name(source):
    create_files(source, "training/a.mpeg", "b.mp4", "c.mp4")
    segments = [{"segment": [0.5, 1.5], "label": "Punch"}, {"segment": [2, 3], "label": "Walk"}]
    database = {
        "a": {"subset": "training", "duration": 8, "annotations": segments},
        "b": {"subset": "validation", "annotations": []},
        "c": {"subset": "testing", "annotations": []},
    }
    dataset = read_dataset(source / "truth.json", {"database": database}, violent_names=["punch"])
    assert [(clip.clip_id, clip.label, clip.split) for clip in dataset.clips] == [
        ("training/a.mpeg#t=0.5,1.5", 1, "train"),
        ("training/a.mpeg#t=2,3", 0, "train"),
        ("b.mp4", 0, "val"),
        ("c.mp4", -1, "test"),
    ]
    create_files(source, "testing/a.mp4")
    with pytest.raises(InputError, match=r"entry 1: 'a' may mean testing/a\.mp4, training/a\.mpeg"):
        find_clips(source / "truth.json", None, ["punch"])


@pytest.mark.parametrize(
    ("start", "end", "expected_frames"),
    [(101, 150, "100,150"), (100, 150, "99,150"), (1, 1, "0,1")],
)
def test_label_studio_frames_are_1_based_with_an_inclusive_end(source, start, end, expected_frames):
    create_files(source, "a.mp4")
    region = TIMELINE[0] | {"ranges": [{"start": start, "end": end}]}
    task = {
        "data": {"video": "/data/upload/3/0a1b2c3d-a.mp4"},
        "annotations": [{"result": [{"value": region}]}],
    }
    labels = get_labels(read_dataset(source / "export.json", [task]))
    assert labels == {f"a.mp4#frames={expected_frames}": 1}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("coco.json", '{"images": [], "annotations": []}', "JSON in a layout"),
        ("numbers.json", "[1, 2]", "JSON in a layout"),
        ("truncated.json", '{"database": {', "not valid JSON"),
        ("cvat.xml", "<annotations/>", "neither a video nor a manifest"),
        ("tiers.eaf", "<ANNOTATION_DOCUMENT/>", "neither a video nor a manifest"),
    ],
)
def test_an_unknown_format_is_not_reported_as_a_corrupt_video(source, name, text, message):
    with pytest.raises(InputError, match=message):
        read_dataset(source / name, text)


@pytest.mark.parametrize("name", ["5€.mp4", "№1.mp4", "riña/año.mp4"])
@pytest.mark.parametrize(("disk_form", "text_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_utf8_names_are_found_in_either_normal_form(source, name, disk_form, text_form):
    create_files(source, unicodedata.normalize(disk_form, name))
    text = unicodedata.normalize(text_form, f"path,label\n{name},1")
    (clip,) = read_dataset(source / "list.csv", text).clips
    assert clip.path.samefile(source / unicodedata.normalize(disk_form, name))


def test_an_unsupported_encoding_error_recommends_utf8(source):
    create_files(source, "走廊.mp4")
    (clip,) = read_dataset(source / "list.csv", "path\n走廊.mp4", encoding="gbk").clips
    assert clip.error.startswith("list.csv, line 2")
    assert clip.error.endswith("save it as UTF-8")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_dataset(source / "list.csv", "path\n「a」.mp4", encoding="shift_jis")


def test_parent_directories_resolve_through_a_symlink_as_the_os_does(source):
    create_files(source, "disk/videos/a.mp4", "videos/a.mp4", "disk/lists/list.csv")
    (source / "lists").symlink_to(source / "disk/lists")
    (clip,) = read_dataset(source / "lists/list.csv", "path\n../videos/a.mp4").clips
    assert (clip.clip_id, clip.path) == ("../videos/a.mp4", source / "disk/videos/a.mp4")
    (clip,) = find_clips(source / "lists/../videos", None, ()).clips
    assert clip.path == source / "disk/videos/a.mp4"


@pytest.mark.parametrize("directory", ["lists", ".", "home/ann/videos"])
def test_ids_of_absolute_paths_start_at_their_common_directory(source, directory):
    videos = source / "home/ann/videos"
    rows = "".join(
        f"{videos}/{name}.mp4,{videos}/{index}.wav\n" for name in ("x/a", "y/b") for index in "12"
    )
    dataset = read_dataset(source / directory / "list.csv", f"path,audio\n{rows}")
    assert list(get_labels(dataset))[1:3] == ["x/a.mp4#audio=2.wav", "y/b.mp4#audio=1.wav"]
    assert all(dataset.root / clip.video_id == clip.path for clip in dataset.clips)


def test_absolute_and_relative_paths_get_distinct_ids(source):
    dataset = read_dataset(source / "x/list.csv", f"path,label\na.mp4,1\n{source}/y/a.mp4,0")
    assert get_labels(dataset) == {"x/a.mp4": 1, "y/a.mp4": 0}


@pytest.mark.parametrize("is_absolute", [True, False])
def test_paths_in_segments_csv_resolve_to_their_videos(source, is_absolute):
    create_files(source, "cctv/a\nb.mp4")
    name = Path(source if is_absolute else "", "cctv/a\nb.mp4")
    text = f'video,start,end,score\n"{name}",4.0,6.0,0.9'
    (clip,) = read_dataset(source / "results/segments.csv", text).clips
    assert (clip.path, clip.start, clip.end, clip.label) == (source / "cctv/a\nb.mp4", 4, 6, -1)
