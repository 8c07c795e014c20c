"""Cutting long videos into windows. The videos are synthetic, and scanned but not extracted."""

from fractions import Fraction

import av
import pytest
from synthetic_videos import extract_and_open, make_indexed_frames, write_video

from vnpipe import InputError
from vnpipe.console import Console
from vnpipe.errors import ClipError
from vnpipe.pipeline.datasets import discover_dataset
from vnpipe.pipeline.datasets.temporal_annotations import annotate_frames
from vnpipe.pipeline.datasets.windows import cut_video
from vnpipe.pipeline.media.timing.scan import scan_timeline


def write_timed_video(path, timestamps_ms):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, options={"bf": "0"})
        stream.codec_context.height, stream.codec_context.width = 48, 64
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        for pixels, pts in zip(make_indexed_frames(len(timestamps_ms)), timestamps_ms, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = pts, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """The path of an 8 s video at 25 fps."""
    return write_video(tmp_path_factory.mktemp("long") / "a.mp4", make_indexed_frames(200))


def find_video(path, text, **options):
    (manifest := path.with_name("times.csv")).write_text(text)
    (video,) = discover_dataset(
        manifest, None, [], Console(quiet=True), whole_videos=True, **options
    ).clips
    return video


def cut_windows(path, text, window_seconds=2):
    return cut_video(find_video(path, text), scan_timeline(path), window_seconds)


def list_ranges(windows):
    return [(clip.start or 0, clip.end, clip.label) for clip in windows.clips]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path,start_frame,end_frame\na.mp4,100,150", [0, 0, 1, 0]),
        ("path,start,end\na.mp4,,", [0, 0, 0, 0]),
        ("path,start,end\na.mp4,0,", [1, 1, 1, 1]),
        ("path\na.mp4", [-1, -1, -1, -1]),
        ("path,label,start,end\na.mp4,,,", [-1, -1, -1, -1]),
        ("path,label,start,end\na.mp4,,2,4\na.mp4,1,4,6", [0, -1, 1, 0]),
        ("path,label,start,end\na.mp4,0,0,2\na.mp4,1,,", [0, 1, 1, 1]),
        ("path,label,start,end\na.mp4,1,2,4\na.mp4,0,0,6", [0, 1, 0, 0]),
    ],
)
def test_each_window_has_the_label_that_the_manifest_gives(video, text, expected):
    assert list_ranges(cut_windows(video, text)) == [
        (2 * index, 2 * index + 2, label) for index, label in enumerate(expected)
    ]


def test_a_short_range_is_kept_and_dropped_remainders_are_counted(video):
    windows = cut_windows(video, "path,start,end\na.mp4,2.4,3.2")
    assert list_ranges(windows) == [(0, 2, 0), (2.4, 3.2, 1), (3.2, 5.2, 0), (5.2, 7.2, 0)]
    assert windows.dropped_seconds == pytest.approx(0.4 + 0.8)


def test_a_video_shorter_than_half_a_window_is_one_window(video):
    assert list_ranges(cut_windows(video, "path,label\na.mp4,0", window_seconds=60)) == [(0, 8, 0)]


def test_audio_labels_are_per_range_and_the_split_is_per_video(video):
    text = "path,label,start,end,audio_label,split\na.mp4,1,0,2,1,\na.mp4,1,2,4,0,test\n"
    clips = cut_windows(video, text).clips
    assert [clip.audio_label for clip in clips] == [1, 0, -1, -1]
    assert {clip.split for clip in clips} == {"test"}
    with pytest.raises(InputError, match=r"line 4: a\.mp4 has a different split at .*line 3"):
        cut_windows(video, text + "a.mp4,1,4,6,0,train")


def test_a_range_after_the_end_fails_and_unlisted_frames_are_omitted(video, tmp_path):
    (manifest := video.with_name("late.csv")).write_text(
        "path,start,end,split\na.mp4,2,4,test\na.mp4,100,150,test"
    )
    result, store = extract_and_open(manifest, tmp_path / "store.zarr", window=2, features="rgb")
    assert [(clip.clip_id, clip.label, clip.split) for clip in store.clips] == [
        ("a.mp4#t=2,4", 1, "test")
    ]
    assert list(result.failures) == ["a.mp4#t=100,150"]
    assert result.failures["a.mp4#t=100,150"].startswith("late.csv, line 3: its time range")


def test_a_range_that_ends_after_its_video_is_reported(video):
    assert cut_windows(video, "path,start,end\na.mp4,6,8.5").overrun_locations == []
    assert cut_windows(video, "path,start,end\na.mp4,6,8000").overrun_locations == [
        "times.csv, line 2"
    ]


def test_the_frame_mask_requires_labeled_ranges_inside_the_video(video):
    annotations = find_video(video, "path,time_start,time_end\na.mp4,4,6").temporal_annotations
    is_violent, _ = annotate_frames(annotations, scan_timeline(video))
    assert is_violent.nonzero()[0].tolist() == list(range(100, 150))
    annotations = find_video(
        video, "path,start_frame,end_frame\na.mp4,200,250"
    ).temporal_annotations
    with pytest.raises(ClipError, match="line 2: its range contains no frame"):
        annotate_frames(annotations, scan_timeline(video))
    with pytest.raises(InputError, match=r"No times are known for a\.mp4"):
        find_video(video, "path,label\na.mp4,", labeled_only=True)


def test_no_window_spans_a_timestamp_gap(source):
    path = write_timed_video(source / "a.mp4", [*range(0, 3000, 40), *range(120_000, 124_000, 40)])
    windows = cut_windows(path, "path,start,end\na.mp4,122,124")
    assert list_ranges(windows) == [(0, 2, 0), (2, 3, 0), (120, 122, 0), (122, 124, 1)]
    assert [len(clip.select_frames(scan_timeline(path))) for clip in windows.clips] == [
        50,
        25,
        50,
        50,
    ]


def test_windows_of_a_variable_rate_video_have_equal_durations(source):
    path = write_timed_video(source / "a.mp4", [*range(0, 4000, 80), *range(4000, 8000, 40)])
    windows = cut_windows(path, "path,label\na.mp4,0")
    assert [clip.start or 0 for clip in windows.clips] == [0, 2, 4, 6]
    assert [len(clip.select_frames(scan_timeline(path))) for clip in windows.clips] == [
        25,
        25,
        50,
        50,
    ]


def test_windows_of_a_constant_rate_video_have_equal_frame_counts(source):
    path = write_video(source / "a.mp4", make_indexed_frames(120), rate=Fraction(30000, 1001))
    clips = cut_windows(path, "path,label\na.mp4,0").clips
    assert [clip.clip_id for clip in clips] == ["a.mp4#t=0,2.002", "a.mp4#t=2.002,4.004"]
