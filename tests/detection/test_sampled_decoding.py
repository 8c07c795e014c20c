"""Skipping frames and using frame threads give the pixels of sequential decoding."""

import av
import numpy as np
import pytest
from synthetic_videos import make_panning_frames, remux_video, write_video

from vnpipe.detection.sources import sampled_decoding
from vnpipe.pipeline.media.timing.scan import scan_timeline
from vnpipe.pipeline.media.video.decoder import VideoDecoder

B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:keyint=20:open-gop=1"}


def assert_same_frames(path):
    timeline = scan_timeline(path)
    positions = np.arange(1, len(timeline), 3)
    expected = [frame.to_ndarray() for frame in VideoDecoder(path).decode_frames(timeline)][1::3]
    frames = sampled_decoding.decode_sampled_frames(path, timeline, positions, 3)
    np.testing.assert_array_equal([frame.to_ndarray() for frame in frames], expected)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.mkv"])
def test_regular_h264_needs_no_sequential_decoder(name, monkeypatch):
    monkeypatch.delattr(sampled_decoding, "VideoDecoder")
    assert_same_frames(write_video(name, make_panning_frames(60), options=B_FRAMES))


@pytest.mark.parametrize("options", [{"skip_packets": 5}, {"trim_seconds": 0.3}])
def test_a_video_that_starts_after_a_keyframe(tmp_path, options):
    original = write_video("a.mp4", make_panning_frames(60), options=B_FRAMES)
    remux_video(original, tmp_path / "b.mp4", **options)
    assert_same_frames(tmp_path / "b.mp4")


def test_stalled_timestamps():
    times = [*np.arange(30) / 25, *(29 / 25 + np.arange(1, 6) / 6000), *np.arange(35, 60) / 25]
    assert_same_frames(write_video("a.mp4", make_panning_frames(60), times=times))


def test_a_corrupt_frame():
    path = write_video("a.mp4", make_panning_frames(60), options={"g": "20", "bf": "0"})
    with av.open(path) as container:
        packet = list(container.demux())[20]
    data, middle = bytearray(path.read_bytes()), packet.pos + packet.size // 2
    data[middle : middle + 40] = b"\xff" * 40
    path.write_bytes(data)
    assert_same_frames(path)
