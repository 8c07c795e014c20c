"""CSV manifests: encodings, dialects and invalid rows."""

import pytest
from synthetic_videos import extract_and_open, make_panning_frames, write_video

from vnpipe import InputError
from vnpipe.pipeline.datasets import find_clips

MANIFEST_TEXT = "path,label,start,end,group\nrue/café.mp4,1,1.5,62,a\nb.mp4,0,,,\n"
EXPECTED_CLIPS = [("rue/café.mp4#t=1.5,62", 1, 1.5, 62, "a"), ("b.mp4", 0, None, None, "")]

ENCODED_VARIANTS = {
    "plain": MANIFEST_TEXT.encode(),
    "Excel's UTF-8": MANIFEST_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": MANIFEST_TEXT.replace("/", "\\").encode("cp1252"),
    "Unicode text": MANIFEST_TEXT.replace(",", "\t").encode("utf-16"),
    "old Mac": MANIFEST_TEXT.replace("\n", "\r").encode(),
    "semicolons": MANIFEST_TEXT.replace(",", ";").replace("1.5", "1,5").encode(),
    "separator hint": ("sep=;\n" + MANIFEST_TEXT.replace(",", ";")).encode(),
    "title": ("Clips, by day,,,\n\n" + MANIFEST_TEXT).encode(),
    "empty rows": MANIFEST_TEXT.replace("\n", "\n,,,,\n\n").encode(),
    "capitals and spaces": MANIFEST_TEXT.replace("path,label", " Path , LABEL")
    .replace(",", ", ")
    .encode(),
    "empty columns": MANIFEST_TEXT.replace("\n", ",,\n").encode(),
    "clock times": MANIFEST_TEXT.replace("1.5,62", "0:01.5,00:01:02").encode(),
    "text labels": MANIFEST_TEXT.replace(",1,", ",Violent,").replace(",0,", ",FALSE,").encode(),
    "floats": MANIFEST_TEXT.replace(",1,", ",1.0,").replace(",0,,", ",0.0,NaN,").encode(),
    "repeated header and rows": (MANIFEST_TEXT + MANIFEST_TEXT).encode(),
}


def read_clips(source, data):
    (source / "list.csv").write_bytes(data)
    return find_clips(source / "list.csv", None, ()).clips


@pytest.mark.parametrize("variant", ENCODED_VARIANTS)
def test_every_encoding_and_dialect_gives_the_same_clips(source, variant):
    clips = read_clips(source, ENCODED_VARIANTS[variant])
    assert [
        (clip.clip_id, clip.label, clip.start, clip.end, clip.group) for clip in clips
    ] == EXPECTED_CLIPS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.mp4,1\nb.mp4,maybe", "line 3: 'maybe' is not a label"),
        ("path;start\na.mp4;1,500", "line 2: '1,500' may mean 1.500 or 1500"),
        ("path,start,end\na.mp4,5,2", "line 2: the end, 2, is not after the start"),
        ("path,start\na.mp4,soon", "line 2: 'soon' is not a time"),
        ("path,split\na.mp4,tset", "line 2: 'tset' is not a split"),
        ("path,label\na.mp4,1\n./a.mp4,0", "line 3: a.mp4 is listed differently at .*line 2"),
        ("path,label\na,b.mp4,1", "line 2: more cells than the header"),
        ("path,label\n,1", "line 2: the path is empty"),
        ("path,label,Label\na.mp4,1,0", "two columns are the label"),
        ("where,what\nhall,fight", "no header row with a `path` column"),
        ("a.mp4,4,6", "line 1: expected a path and a label. Add a header"),
        ("path,label\n", "lists no clips"),
    ],
)
def test_an_invalid_or_ambiguous_row_is_reported_with_its_line_number(source, text, message):
    with pytest.raises(InputError, match=message):
        read_clips(source, text.encode())


def test_one_video_with_two_audio_files_is_two_clips(source):
    clips = read_clips(source, b"path,audio\na.mp4,1.wav\na.mp4,2.wav")
    assert [clip.clip_id for clip in clips] == ["a.mp4#audio=1.wav", "a.mp4#audio=2.wav"]


def test_manifest_fields_are_stored_and_failures_include_the_line_number(source):
    video = write_video(source / "a.mp4", make_panning_frames(50))
    (source / "list.csv").write_text(
        "path,label,split,start,end,audio_label,visual_label\n"
        f"{video},1,Training,0,1,0,1\nmissing.mp4,0\na.mp4,0,test,9,10"
    )
    result, store = extract_and_open(source)
    assert result.failures["missing.mp4"] == "list.csv, line 3: missing.mp4 does not exist"
    assert "line 4: its time range" in result.failures["a.mp4#t=9,10"]
    (clip,) = store.clips
    assert (clip.clip_id, clip.length, clip.group, clip.split) == (
        "a.mp4#t=0,1",
        25,
        "a.mp4",
        "train",
    )
    assert (clip.label, clip.audio_label, clip.visual_label) == (1, 0, 1)


@pytest.mark.parametrize("cell", ["1,234.5", "1.234,5", "1 234.5", "1\u00a0234,5", "1\u202f234,5"])
def test_a_time_may_have_a_thousands_separator(source, cell):
    assert read_clips(source, f"path;start\na.mp4;{cell}".encode())[0].start == 1234.5


def test_headings_and_cells_may_be_full_width(source):
    def convert_to_full_width(text):
        return "".join(chr(ord(character) + 0xFEE0) for character in text)

    headings = map(convert_to_full_width, ["path", "label", "split", "start", "end"])
    cells = map(convert_to_full_width, ["1", "test", "1.5", "1:02"])
    [clip] = read_clips(source, f"{','.join(headings)}\na.mp4,{','.join(cells)}".encode())
    assert (clip.label, clip.split, clip.start, clip.end) == (1, "test", 1.5, 62)


def test_a_name_that_the_locale_cannot_encode_is_an_input_error(source, monkeypatch):
    monkeypatch.setattr("os.fsencode", lambda name: str(name).encode("ascii"))
    with pytest.raises(InputError, match=r"line 2: .*UTF-8"):
        read_clips(source, "path,label\ncafé.mp4,1".encode())
