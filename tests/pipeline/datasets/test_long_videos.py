"""The public datasets of long videos."""

import pytest
from synthetic_videos import (
    decode_frame_indices,
    extract_and_open,
    make_indexed_frames,
    write_video,
)

from vnpipe import InputError
from vnpipe.pipeline.datasets.public.long_videos import ucf_crime, xd_violence

# Frames 50 to 89 of the first video are violent, and the second video is non-violent.
LAYOUTS = {
    "ucf-crime": (
        ["Part-1/Fighting/Fighting003_x264.mp4", "Testing_Normal/Normal_Videos_003_x264.mp4"],
        [
            "Part-1/Shoplifting/Shoplifting001_x264.mp4",
            "Part-1/Fighting/Fighting004_x264.mp4",
            "again/Normal_Videos_003_x264.mp4",
        ],
        {
            "Temporal_Anomaly_Annotation.txt": "Fighting003_x264.mp4  Fighting  51  90  -1  -1  \n"
            "Shoplifting001_x264.mp4  Shoplifting  5  9  -1  -1  \n"
        },
    ),
    "xd-violence": (
        ["A.Film,II.2001__#00-01_00-02_label_B1-0-0.mp4", "v=x__#1_label_A.mp4"],
        ["v=y__#1_label_G-0-0.mp4"],
        {"annotations.txt": "A.Film,II.2001__#00-01_00-02_label_B1-0-0 50 70 70 90"},
    ),
    "ubi-fights": (
        ["UBI_FIGHTS/videos/fight/F_0_1_0_0_0.mp4", "UBI_FIGHTS/videos/normal/N_0_0_0_1_0.mp4"],
        [],
        {
            "UBI_FIGHTS/annotation/F_0_1_0_0_0.csv": "0\n" * 50 + "1\n" * 40 + "0\n" * 10,
            "UBI_FIGHTS/annotation/N_0_0_0_1_0.csv": "0\n" * 100,
        },
    ),
    "manifest": (["a.mp4", "b.mp4"], [], {"times.csv": "path,start,end\na.mp4,2,3.6\nb.mp4,,\n"}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_long_videos_are_cut_into_labeled_windows_grouped_by_video(source, name):
    videos, omitted_videos, annotations = LAYOUTS[name]
    for video in videos + omitted_videos:
        write_video(source / video, make_indexed_frames(100))
    for path, text in annotations.items():
        (source / path).parent.mkdir(parents=True, exist_ok=True)
        (source / path).write_text(text)
    _, store = extract_and_open(source, window=1, features="rgb")
    assert store.origin.dataset == name
    actual = [
        (decode_frame_indices(store.read("rgb", index))[0], clip.source_frames, clip.label)
        for index, clip in enumerate(store.clips)
    ]
    non_violent = [(start_index, 25, 0) for start_index in (0, 25, 50, 75)]
    assert sorted(actual) == sorted([*non_violent[:2], (50, 25, 1), (75, 15, 1), *non_violent])
    assert len({clip.group for clip in store.clips}) == 2


def test_an_invalid_annotation_is_reported_with_its_line_number(tmp_path):
    (path := tmp_path / "annotations.txt").write_text(
        "a__#1_label_G-0-0 1 2\nb__#1_label_G-0-0 5\n"
    )
    with pytest.raises(InputError, match="line 2: expected pairs"):
        xd_violence.read_annotations(path)


def test_the_real_annotation_files_parse_completely(real_data):
    ucf = ucf_crime.read_annotations(
        real_data / "annotations/ucf_crime/Temporal_Anomaly_Annotation.txt"
    )
    xd = xd_violence.read_annotations(real_data / "annotations/xd_violence/annotations.txt")
    assert (len(ucf), sum(bool(annotations.ranges) for annotations in ucf.values()), len(xd)) == (
        290,
        140,
        500,
    )
    assert all(annotations.ranges for annotations in xd.values())
