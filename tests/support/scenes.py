"""Synthetic videos of a panning texture. The `trained_run` fixture scores fast pans as violent."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from synthetic_videos import make_texture


def make_scene(rate=25, seconds=6, fight=(2, 4)):
    """Return RGB frames that pan four times as fast during `fight`, a range in seconds."""
    times = np.arange(round(seconds * rate)) / rate
    shifts = np.rint(25 * times + 75 * (times.clip(*fight) - fight[0])).astype(int)
    texture = make_texture(64, 64, seed=999)
    return [np.roll(texture, shift, 1) for shift in shifts]


def add_black_bars(frames, rows=32, columns=0):
    return [np.pad(frame, ((rows, rows), (columns, columns), (0, 0))) for frame in frames]


def write_timed_video(path, frames, times):
    """Write H.264 whose frames have the timestamps `times`, in seconds."""
    time_base = Fraction(1, 90_000)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"bf": "0", "qp": "10"}, time_base=time_base)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for image, seconds in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = round(seconds / time_base), time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)


def assert_one_segment(segments, start=2, end=4):
    assert [segment[:2] for segment in segments] == [pytest.approx((start, end), abs=0.35)]
