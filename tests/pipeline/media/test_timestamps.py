"""Frame times come from the timestamps, even if a header declares another rate."""

import re
from fractions import Fraction

import av
import numpy as np
import pytest
from stored_clips import compute_clip
from synthetic_videos import (
    FRAME_RATE,
    decode_frame_indices,
    make_indexed_frames,
    make_panning_frames,
    write_video,
)

from vnpipe.errors import ClipError
from vnpipe.pipeline.media import notices
from vnpipe.pipeline.media.timing.scan import scan_timeline
from vnpipe.pipeline.media.timing.timestamps import (
    RateLimiter,
    estimate_interval,
    repair_stalls,
    select_frames_at_rate,
)

NO_B_FRAMES = {"bf": "0", "g": "20"}
TICK_SECONDS = 1 / 60_000


def scan_with_times(path, times, options=NO_B_FRAMES):
    return scan_timeline(
        write_video(path, make_indexed_frames(len(times)), times=times, options=options)
    )


def replace_timestamps(source, target, get_timestamp):
    """Copy the video, with each frame at `get_timestamp(frame_index)` seconds."""
    with av.open(source) as original, av.open(target, "w") as copy:
        stream = copy.add_stream_from_template(original.streams.video[0])
        packets = (packet for packet in original.demux(video=0) if packet.size)
        for index, packet in enumerate(packets):
            packet.time_base, packet.stream = Fraction(1, 90_000), stream
            packet.pts = packet.dts = round(get_timestamp(index) * 90_000)
            copy.mux(packet)
    return target


@pytest.mark.parametrize("gap_seconds", [1, 120])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
def test_a_gap_changes_no_rate_and_splits_the_timeline(tmp_path, name, gap_seconds):
    times = np.arange(150) / FRAME_RATE + gap_seconds * (np.arange(150) >= 50)
    timeline = scan_with_times(tmp_path / name, times, {"g": "20"})
    assert (timeline.frame_rate, timeline.interval) == pytest.approx((25, 0.04))
    assert (timeline.notices, timeline.min_revision) == ((notices.TIMESTAMP_GAPS,), 2)
    runs = [(len(run), run.end - run.origin) for run in timeline.split_at_gaps()]
    assert runs == [(50, pytest.approx(2)), (100, pytest.approx(6 + gap_seconds))]

    limited = timeline.limit_fps(10)
    assert [len(run) for run in limited.split_at_gaps()] == [20, 40]
    assert limited.interval == pytest.approx(0.1, rel=0.02)
    after_gap = timeline.select_time_range(2 + gap_seconds, 4 + gap_seconds)
    _, frames = compute_clip(tmp_path / name, timeline=after_gap)
    assert decode_frame_indices(frames) == list(range(50, 100))
    with pytest.raises(ClipError, match=f"has a gap from 2 to {2 + gap_seconds} s"):
        timeline.select_time_range(2.2, 2.8)


@pytest.mark.parametrize(
    "times",
    [np.arange(20) * 5.0, np.r_[0:20, 30:50] / FRAME_RATE, np.r_[np.arange(50) / FRAME_RATE, 2:12]],
    ids=["time lapse", "dropped frames", "idle at 1 fps"],
)
def test_low_frame_rate_is_not_a_gap(tmp_path, times):
    timeline = scan_with_times(tmp_path / "a.mkv", times)
    assert len(timeline.split_at_gaps()) == 1
    np.testing.assert_allclose(timeline.times, times)


def test_a_variable_rate_is_limited_where_it_is_fast(tmp_path):
    timeline = scan_with_times(
        tmp_path / "a.mp4", np.r_[np.arange(100) / 50, 2 + np.arange(50) / 5]
    )
    assert timeline.frame_rate < 25
    limited = timeline.limit_fps(25)
    assert (len(limited.select_time_range(0, 2)), len(limited.select_time_range(2, None))) == (
        50,
        50,
    )


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
@pytest.mark.parametrize(
    "times",
    [
        np.r_[np.arange(50) / FRAME_RATE, 1.96 + np.arange(1, 151) * TICK_SECONDS],
        np.r_[np.arange(150) * TICK_SECONDS, 149 * TICK_SECONDS + np.arange(1, 51) / FRAME_RATE],
        np.arange(200) * TICK_SECONDS,
        np.r_[
            np.arange(50) / FRAME_RATE,
            2 + np.arange(50) * TICK_SECONDS,
            np.arange(100, 200) / FRAME_RATE,
        ],
        np.r_[
            np.arange(50) / FRAME_RATE,
            3.96 + np.arange(50) * TICK_SECONDS,
            np.arange(100, 200) / FRAME_RATE,
        ],
    ],
    ids=["at the end", "at the start", "throughout", "then catching up", "burst after a pause"],
)
def test_stalled_timestamps_are_replaced_at_the_frame_rate(tmp_path, name, times):
    timeline = scan_with_times(tmp_path / name, times)
    np.testing.assert_allclose(
        timeline.times - timeline.origin, np.arange(200) / FRAME_RATE, atol=0.005
    )
    assert (timeline.notices[-1], timeline.min_revision) == (notices.STALLED_TIMESTAMPS, 2)
    selection = timeline.select_time_range(2.98, 3.38)
    _, frames = compute_clip(tmp_path / name, timeline=selection)
    assert decode_frame_indices(frames) == list(range(75, 85))


def test_frames_that_arrive_in_bursts_keep_their_rate():
    timestamps = np.arange(200) // 5 * 0.2
    corrected = repair_stalls(timestamps, estimate_interval(timestamps))
    np.testing.assert_allclose(corrected, np.arange(200) / FRAME_RATE, atol=0.01)


def test_occasional_extra_frames_do_not_delay_the_rest():
    timestamps = np.sort(np.r_[np.arange(1000), np.arange(5, 990, 20)] / FRAME_RATE)
    corrected = repair_stalls(timestamps, estimate_interval(timestamps))
    assert (np.diff(corrected) > 0.01).all()
    assert corrected[-1] == pytest.approx(timestamps[-1])


def test_a_high_frame_rate_is_not_a_stall(tmp_path):
    timeline = scan_timeline(write_video(tmp_path / "a.mkv", make_indexed_frames(200), rate=480))
    assert timeline.frame_rate == pytest.approx(480, rel=0.01)
    assert not timeline.notices


@pytest.mark.parametrize(("rate", "gap_seconds"), [(10, 0), (50, 0), (25, 30)])
def test_program_stream_timestamps_override_the_declared_rate(tmp_path, rate, gap_seconds):
    noise = list(np.random.default_rng(0).integers(0, 256, (80, 48, 64, 3), np.uint8))
    source = write_video(tmp_path / "a.mp4", noise, options=NO_B_FRAMES)
    times = np.arange(80) / rate + gap_seconds * (np.arange(80) >= 40)
    replace_timestamps(source, tmp_path / "a.ts", times.__getitem__)  # adds start codes
    timeline = scan_timeline(
        replace_timestamps(tmp_path / "a.ts", tmp_path / "a.vob", times.__getitem__)
    )
    np.testing.assert_allclose(timeline.times - timeline.origin, times, atol=1e-3)
    assert timeline.min_revision == 2


def test_one_corrupt_timestamp_in_a_transport_stream_is_not_a_gap(tmp_path):
    path = write_video(tmp_path / "a.ts", make_panning_frames(30), options=NO_B_FRAMES)
    data = bytearray(path.read_bytes())
    pes_offsets = [match.start() for match in re.finditer(b"\0\0\1\xe0", data)]
    data[pes_offsets[15] + 10] = 0x10  # high bits of the timestamp: 12 minutes later
    path.write_bytes(data)
    timeline = scan_timeline(path)
    np.testing.assert_allclose(
        timeline.times - timeline.origin, np.arange(30) / FRAME_RATE, atol=1e-6
    )


def test_missing_frame_rate_is_reported_unless_a_default_is_passed(tmp_path):
    path = write_video(
        tmp_path / "a.mjpeg",
        make_indexed_frames(25),
        "mjpeg",
        configure_stream=lambda _, video: setattr(video.codec_context, "pix_fmt", "yuvj420p"),
    )
    assumed, explicit = scan_timeline(path), scan_timeline(path, default_fps=8)
    assert (assumed.frame_rate, assumed.notices) == (25, (notices.NO_FRAME_RATE,))
    assert (explicit.frame_rate, explicit.end, explicit.notices) == (8, 25 / 8, ())
    assert decode_frame_indices(compute_clip(path, timeline=explicit)[1]) == list(range(25))


@pytest.mark.parametrize("name", ["a.h264", "a.mp4", "a.mpg"])
def test_declared_frame_rate_overrides_the_default(tmp_path, name):
    timeline = scan_timeline(
        write_video(tmp_path / name, make_panning_frames(30), rate=10), default_fps=8
    )
    assert (timeline.frame_rate, timeline.notices, timeline.min_revision) == (
        pytest.approx(10),
        (),
        0,
    )


@pytest.mark.parametrize(("rate", "fps"), [(25, 10), (30_000 / 1001, 12), (60, 25), (30, 7.5)])
def test_files_and_streams_keep_the_frames_nearest_each_tick(rate, fps):
    times, limiter = 3 + np.arange(301) / rate, RateLimiter(fps)
    ticks = np.arange(times[0], times[-1] + 0.49 / rate, 1 / fps)
    nearest = np.abs(times - ticks[:, None]).round(6).argmin(axis=1).tolist()
    assert select_frames_at_rate(times, 1 / rate, fps).tolist() == nearest
    assert (
        np.flatnonzero([limiter.keep_frame(time, 1 / rate) for time in times]).tolist() == nearest
    )
