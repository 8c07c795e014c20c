"""The recipe options: frame selection, padding, trimming and validation."""

import subprocess
import sys

import numpy as np
import pytest
from synthetic_videos import (
    decode_frame_indices,
    extract_and_open,
    make_indexed_frames,
    make_panning_frames,
    read_file_contents,
    remux_video,
    write_video,
)

from vnpipe import InputError


def test_clips_are_trimmed_or_padded_to_the_mean(source):
    for name, frame_count in ("a", 6), ("b", 10), ("c", 16):
        write_video(source / f"{name}.mp4", make_indexed_frames(frame_count))
    _, store = extract_and_open(source, features="rgb,flow,pseudo_flow")
    assert store.recipe.frames == 11
    assert [clip.length for clip in store.clips] == [6, 10, 11]
    assert decode_frame_indices(store.read("rgb", 0)) == [0, 1, 2, 3, 4, 5, 5, 5, 5, 5, 5]
    assert decode_frame_indices(store.read("rgb", 2)) == list(range(11))
    assert store.read("pseudo_flow", 0).any(axis=(1, 2, 3)).tolist() == [True] * 5 + [False] * 5
    assert not store.read("flow", 0)[5:].any()


@pytest.mark.parametrize(
    ("options", "expected_indices", "expected_interval"),
    [
        ({"fit": "center"}, [48, 49, 50, 51, 52], 0.04),
        ({"fit": "spread"}, [0, 25, 50, 75, 100], 1),
        ({"fps": 5}, [0, 5, 10, 15, 20], 0.2),
        ({"fps": 10}, [0, 2, 5, 7, 10], 0.1),
        ({"fps": 60}, [0, 1, 2, 3, 4], 0.04),
        ({"fps": 5, "fit": "center"}, [40, 45, 50, 55, 60], 0.2),
    ],
)
def test_fit_and_fps_choose_the_frames(source, options, expected_indices, expected_interval):
    open_gop = {"x264-params": "keyint=12:open-gop=1:scenecut=0:b-adapt=0"}
    write_video(source / "clip.mp4", make_indexed_frames(101), options=open_gop)
    _, store = extract_and_open(source, features="rgb", frames=5, **options)
    assert decode_frame_indices(store.read("rgb", 0)) == expected_indices
    assert store.clips[0].frame_interval == pytest.approx(expected_interval)
    assert store.clips[0].frame_rate == pytest.approx(25)


def test_ranges_start_on_the_expected_frame_in_any_container(source, tmp_path):
    options = {"x264-params": "keyint=12:open-gop=1:scenecut=0:b-adapt=0"}
    write_video(source / "a.mp4", make_indexed_frames(60), options=options)
    remux_video(source / "a.mp4", source / "a.ts", trim_seconds=-8.3)
    remux_video(source / "a.mp4", source / "a.mkv")
    write_video(source / "a.mpg", make_indexed_frames(60), "mpeg2video", options={"bf": "2"})
    write_video(source / "a.avi", make_indexed_frames(60), "mpeg4")
    range_starts = [
        (path.name, start_index) for path in source.iterdir() for start_index in range(9, 40, 2)
    ]
    rows = [
        f"{name},{start_index / 25},{(start_index + 4) / 25}" for name, start_index in range_starts
    ]
    (source / "ranges.csv").write_text("\n".join(["path,start,end", *rows]))
    _, store = extract_and_open(source / "ranges.csv", tmp_path / "store.zarr", features="rgb")
    actual_indices = [decode_frame_indices(store.read("rgb", index)) for index in range(len(store))]
    assert actual_indices == [
        list(range(start_index, start_index + 4)) for _, start_index in range_starts
    ]


@pytest.mark.parametrize(
    "changed_options", [{"fps": 5}, {"size": 48}, {"frames": 4}, {"fit": "spread"}, {"flow": "dis"}]
)
def test_a_different_recipe_is_rejected_with_the_option_name(clips, changed_options):
    before = read_file_contents(store_path := extract_and_open(clips)[0].store)
    with pytest.raises(InputError, match=f"can't take --{next(iter(changed_options))}"):
        extract_and_open(clips, **changed_options)
    assert read_file_contents(store_path) == before


@pytest.mark.parametrize(
    "invalid_options",
    [
        {"size": 5000},
        {"size": 4},
        {"frames": 10**6},
        {"fps": 0},
        {"fps": float("nan")},
        {"fit": "tail"},
        {"workers": 0},
        {"time_limit": 0},
        {"source_fps": 0},
        {"window": 0},
    ],
)
def test_out_of_range_options_are_rejected(source, invalid_options):
    with pytest.raises(
        InputError, match=f"--{next(iter(invalid_options)).replace('_', '-')} (takes|must be)"
    ):
        extract_and_open(source, **invalid_options)


def test_long_videos_are_rejected_as_clips_and_leave_no_store(source, tmp_path):
    write_video(source / "long.mp4", make_indexed_frames(1001))
    with pytest.raises(InputError, match=r"average 1,001 frames.*--frames.*--fit.*time ranges"):
        extract_and_open(source)
    assert not (tmp_path / "store.zarr").exists()


def test_peak_memory_is_independent_of_video_length(source):
    script = (
        "import resource, sys, vnpipe\n"
        "vnpipe.extract(sys.argv[1], frames=64, size=64, fit='spread')\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    frames, peak_memory = make_panning_frames(30, size=(360, 640)), []
    for name, repeat_count in ("short", 3), ("long", 16):  # the long video is 330 MB of RGB
        path = write_video(
            source / f"{name}.mp4", frames * repeat_count, options={"preset": "ultrafast"}
        )
        peak_memory.append(int(subprocess.check_output([sys.executable, "-c", script, path])))
    assert np.divide(*peak_memory[::-1]) < 1.15
