"""Seeking to I-frames gives the same values as decoding sequentially from the start."""

from dataclasses import replace

import av
import numpy as np
import pytest
from synthetic_videos import (
    FRAME_RATE,
    decode_frame_indices,
    extract_and_open,
    make_indexed_frames,
    make_panning_frames,
    make_tone,
    write_video,
)

from vnpipe.pipeline.media.audio import tracks
from vnpipe.pipeline.media.audio.samples import read_track_frames, split_audio_segments
from vnpipe.pipeline.media.containers import demuxing
from vnpipe.pipeline.media.timing.scan import scan_timeline
from vnpipe.pipeline.media.video import decoder
from vnpipe.pipeline.media.video.decoder import VideoDecoder
from vnpipe.stores.catalog.recipe import Recipe

OPEN_GOP = {"x264-params": "keyint=20:open-gop=1:scenecut=0:b-adapt=0"}
ENCODINGS = {
    "open-gop.mp4": ("libx264", OPEN_GOP),
    "open-gop.mkv": ("libx264", OPEN_GOP),
    "open-gop.ts": ("libx264", OPEN_GOP),
    "intra-refresh.mp4": ("libx264", {"x264-params": "keyint=20:intra-refresh=1:scenecut=0"}),
    "intra-refresh.avi": (
        "libx264",
        {"x264-params": "keyint=20:intra-refresh=1:scenecut=0:bframes=0"},
    ),
    "hevc.mov": ("libx265", {"x265-params": "keyint=20:log-level=none", "preset": "ultrafast"}),
    "vp9.webm": ("libvpx-vp9", {"g": "20", "deadline": "realtime", "cpu-used": "8"}),
    "mpeg4.avi": ("mpeg4", {"g": "20"}),
}


def decode_sequentially(path):
    with av.open(path) as video:
        return np.array([frame.to_ndarray() for frame in video.decode(video=0)])


def decode_timeline(path, timeline, keep_open=False, **array_options):
    frames = VideoDecoder(path, keep_open=keep_open).decode_frames(timeline)
    return np.array([frame.to_ndarray(**array_options) for frame in frames])


def corrupt_seek_positions(timeline):
    """Return `timeline` with seek timestamps beyond its end, as a wrong index would give."""
    first, *others = timeline.keyframes
    others = [replace(other, seek_position=(10**6, other.seek_position[1])) for other in others]
    return replace(timeline, keyframes=(first, *others))


@pytest.mark.parametrize("name", ENCODINGS)
def test_frames_after_a_seek_match_sequential_decoding(tmp_path, name):
    codec, options = ENCODINGS[name]
    path = write_video(tmp_path / name, make_panning_frames(700, 1, 1), codec, options=options)
    timeline, expected = scan_timeline(path), decode_sequentially(path)
    selections = [
        timeline.limit_frame_count(Recipe(count, fit="spread")) for count in (2, 3, 17, 200)
    ]
    for selection in [
        *selections,
        timeline.select_time_range(15.1, 16),
        timeline.select_time_range(27.6, None),
    ]:
        np.testing.assert_array_equal(
            decode_timeline(path, selection), expected[selection.frame_indices]
        )


@pytest.mark.parametrize("name", ["open-gop.mp4", "open-gop.mkv", "mpeg4.avi"])
def test_the_end_of_a_long_video_is_reached_without_reading_the_rest(tmp_path, monkeypatch, name):
    codec, options = ENCODINGS[name]
    path = write_video(tmp_path / name, make_indexed_frames(1500), codec, options=options)
    selection, heartbeats = scan_timeline(path).select_time_range(58, 59), []
    monkeypatch.setattr(demuxing, "send_heartbeat", lambda: heartbeats.append(1))
    assert len(list(VideoDecoder(path).decode_frames(selection))) == FRAME_RATE
    assert len(heartbeats) < 100


def test_wrong_index_falls_back_to_sequential_decoding(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_panning_frames(400), options=OPEN_GOP)
    selection = scan_timeline(path).select_time_range(13, 14)
    actual = decode_timeline(path, corrupt_seek_positions(selection))
    np.testing.assert_array_equal(actual, decode_sequentially(path)[selection.frame_indices])


@pytest.mark.parametrize("name", ["aac.mp4", "aac.mkv", "mp2.avi", "pcm_s16le.avi", "aac.avi"])
def test_audio_after_a_seek_matches_sequential_decoding(tmp_path, monkeypatch, name):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 40 * 16_000).astype(np.float32)
    options = {"audio": noise, "audio_codec": name[:-4], "audio_sample_rate": 16_000}
    path = write_video(tmp_path / name, make_indexed_frames(80), "mpeg4", rate=2, **options)

    def read_samples():
        return next(split_audio_segments(read_track_frames(path, 36), 36, 38, [0, 96_000]))

    after_seek = read_samples()
    monkeypatch.setattr(tracks, "is_indexed", lambda _: False)
    np.testing.assert_array_equal(after_seek, read_samples())
    assert after_seek.std() > 0.1


@pytest.mark.parametrize("name", ["intra-refresh.mp4", "intra-refresh.avi"])
def test_center_of_an_intra_refresh_video_has_the_expected_frames(source, name):
    background, stripes = make_panning_frames(201, size=(48, 64)), make_indexed_frames(201)
    frames = list(np.array(background) // 4 + np.array(stripes) // 4 * 3)
    write_video(source / name, frames, options=ENCODINGS[name][1])
    _, store = extract_and_open(source, features="rgb", frames=5, fit="center")
    assert decode_frame_indices(store.read("rgb", 0)) == [98, 99, 100, 101, 102]


def test_concealed_frames_are_counted_once_when_decoding_restarts(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_panning_frames(400), options=OPEN_GOP)
    with av.open(path) as video:
        packet_offset = list(video.demux(video=0))[1].pos
    with path.open("r+b") as file:
        file.seek(packet_offset)
        file.write(b"\xff" * 4)  # the NAL unit's length, so that the decoder rejects it
    selection = scan_timeline(path).select_time_range(0, 15).select_frames(np.array([10, 350]))
    restarted, sequential = VideoDecoder(path), VideoDecoder(path)
    list(restarted.decode_frames(corrupt_seek_positions(selection)))
    list(sequential.decode_frames(replace(selection, keyframes=selection.keyframes[:1])))
    assert restarted.concealed_frames == sequential.concealed_frames > 0


def read_range(path, selection, keep_open):
    """Return the pixels and the audio samples of a time range."""
    pixels, start = decode_timeline(path, selection, keep_open), selection.times[0]
    audio = read_track_frames(path, start, keep_open=keep_open)
    edges = [0, round((selection.end - start) * 48_000)]
    return pixels, next(split_audio_segments(audio, start, selection.end, edges))


@pytest.mark.parametrize(
    ("name", "audio_codec"),
    [("open-gop.mp4", "aac"), ("open-gop.ts", "mp2"), ("intra-refresh.avi", "pcm_s16le")],
)
def test_ranges_of_an_open_video_equal_those_of_a_reopened_one(tmp_path, name, audio_codec):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 80 * 16_000).astype(np.float32)
    audio_options = {"audio": noise, "audio_codec": audio_codec, "audio_sample_rate": 16_000}
    codec, options = ENCODINGS[name]
    path = write_video(
        tmp_path / name,
        make_panning_frames(400, 1, 1),
        codec,
        rate=5,
        options=options,
        **audio_options,
    )
    timeline = scan_timeline(path)
    for start in (
        0,
        2,
        3,
        9,
        70,
        72,
        78,
        40,
        1,
        77,
        0,
    ):  # adjacent, overlapping, forward and backward
        selection = timeline.select_time_range(start, start + 2)
        reused, reopened = (read_range(path, selection, keep_open) for keep_open in (True, False))
        np.testing.assert_array_equal(reused[0], reopened[0])
        np.testing.assert_array_equal(reused[1], reopened[1])
        assert reused[1].std() > 0.1


@pytest.mark.parametrize("name", ["open-gop.mp4", "open-gop.ts", "intra-refresh.mp4"])
def test_consecutive_ranges_read_each_packet_about_once(tmp_path, monkeypatch, name):
    codec, options = ENCODINGS[name]
    audio_options = {"audio": make_tone(20, rate=8000), "audio_sample_rate": 8000}
    path = write_video(
        tmp_path / name, make_panning_frames(500), codec, options=options, **audio_options
    )
    timeline, open_calls, heartbeats = scan_timeline(path), [], []

    def open_input(*arguments, **keywords):
        open_calls.append(1)
        return demuxing.open_input(*arguments, **keywords)

    for module in decoder, tracks:
        monkeypatch.setattr(module, "open_input", open_input)
    monkeypatch.setattr(demuxing, "send_heartbeat", lambda: heartbeats.append(1))
    for start in range(20):
        read_range(path, timeline.select_time_range(start, start + 1), keep_open=True)
    assert len(open_calls) == 2
    assert len(heartbeats) < 700  # 500 of video, and 157 of audio


def test_a_replaced_file_is_opened_again(tmp_path):
    for first_index in 0, 100:
        path = write_video(tmp_path / "a.mp4", make_indexed_frames(20, first_index=first_index))
        selection = scan_timeline(path).slice_frames(5, 6)
        images = decode_timeline(path, selection, keep_open=True, format="rgb24")
        assert decode_frame_indices(images.transpose(0, 3, 1, 2)) == [first_index + 5]


@pytest.mark.parametrize(
    ("name", "x264_options", "revision"),
    [
        ("a.mp4", "intra-refresh=1", 1),
        ("a.ts", "intra-refresh=1", 1),
        ("a.mp4", "intra-refresh=0", 0),
        ("a.ts", "intra-refresh=0", 0),
    ],
)
def test_only_intra_refresh_raises_min_revision(tmp_path, name, x264_options, revision):
    options = {"x264-params": f"keyint=10:scenecut=0:{x264_options}"}
    path = write_video(tmp_path / name, make_panning_frames(30), options=options)
    assert scan_timeline(path).min_revision == revision
