"""Synthetic videos with known content, and helpers that run vnpipe on them."""

import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

import vnpipe

FRAME_RATE = 25
SAMPLE_RATE = 48_000
TIME_BASE = Fraction(1, 60_000)
CLI_COMMAND = [sys.executable, "-m", "vnpipe"]


def make_texture(height, width, seed=0):
    """Return a smooth random RGB image (height, width, 3)."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6, width // 6, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def make_panning_frames(count, dx=1, dy=0, size=(64, 64), seed=0):
    """Return frames (H, W, 3) of a texture that moves `dx` right and `dy` down in each frame."""
    texture = make_texture(*size, seed)
    return [np.roll(texture, (index * dy, index * dx), (0, 1)) for index in range(count)]


def make_indexed_frames(count, size=(48, 64), first_index=0):
    """Return frames (H, W, 3) that encode their index as eight black or white stripes."""
    indices = np.arange(first_index, first_index + count).astype(np.uint8)
    bits = np.unpackbits(indices[:, None], axis=1)
    rows = np.repeat(bits * np.uint8(255), size[1] // 8, axis=1)
    return [np.broadcast_to(row[None, :, None], (*size, 3)).copy() for row in rows]


def decode_frame_indices(frames):
    """Return the indices encoded in stored frames (T, 3, H, W) of `make_indexed_frames`."""
    stripes = frames.mean((1, 2)).reshape(len(frames), 8, -1).mean(2)
    return np.packbits(stripes > 127, axis=1).ravel().tolist()


def make_tone(seconds, amplitude=0.5, frequency_hz=3000, rate=SAMPLE_RATE):
    """Return the float32 samples of a sine wave."""
    indices = np.arange(round(seconds * rate))
    return np.float32(amplitude * np.sin(2 * np.pi * frequency_hz * indices / rate))


def write_video(
    path,
    frames,
    codec="libx264",
    *,
    rate=FRAME_RATE,
    options=None,
    format=None,
    muxer_options=None,
    audio=None,
    audio_start_seconds=0,
    audio_codec="aac",
    audio_sample_rate=SAMPLE_RATE,
    times=None,
    configure_stream=lambda container, stream: None,
):
    """Encode RGB `frames` and `audio`. `times` (seconds) replaces the constant `rate`."""
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format, container_options=muxer_options) as container:
        if frames:
            video = container.add_stream(codec, rate, options=options, bit_rate=2_000_000)
            video.codec_context.height, video.codec_context.width = frames[0].shape[:2]
            video.codec_context.thread_count = 1
            if times is not None:
                video.time_base = video.codec_context.time_base = TIME_BASE
            configure_stream(container, video)
        if audio is not None:
            channels = np.atleast_2d(audio)
            layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
            audio_stream = container.add_stream(audio_codec, audio_sample_rate, layout=layout)
            block = av.AudioFrame.from_ndarray(channels, "fltp", layout)
            block.sample_rate, block.time_base = audio_sample_rate, Fraction(1, audio_sample_rate)
            block.pts = round(audio_start_seconds * audio_sample_rate)
        packets = [] if audio is None else [*audio_stream.encode(block), *audio_stream.encode()]
        if frames:
            video_frames = [av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames]
            for frame, seconds in zip(video_frames, [] if times is None else times, strict=False):
                frame.pts, frame.time_base = round(seconds / TIME_BASE), TIME_BASE
            packets += [packet for frame in [*video_frames, None] for packet in video.encode(frame)]
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def remux_video(source, target, *, skip_packets=0, trim_seconds=0):
    """Copy the video without decoding it. In MP4, an edit list hides the first `trim_seconds`."""
    with av.open(str(source)) as original, av.open(str(target), "w") as copy:
        stream = copy.add_stream_from_template(original.streams.video[0])
        packets = [packet for packet in original.demux(video=0) if packet.size]
        for packet in packets[skip_packets:]:
            shift = round(trim_seconds / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            copy.mux(packet)


def write_class_directories(root, clips_per_class=2, frames=10):
    """Write a dataset of `normal` and `fight` clips of `frames` frames. Fights pan faster."""
    for label, name in enumerate(["normal", "fight"]):
        for index in range(clips_per_class):
            clip_frames = make_panning_frames(frames, 1 + 2 * label, seed=100 * label + index)
            write_video(root / name / f"{index}.mp4", clip_frames)
    return root


def extract_and_open(source, out=None, **options):
    """Extract `source` quietly at a small size, and return the result and the opened store."""
    out = out or Path(source).parent / "store.zarr"
    result = vnpipe.extract(source, out=out, **{"size": 32, "workers": 1, "quiet": True, **options})
    return result, vnpipe.open_store(out)


def run_cli_subprocess(*arguments, **options):
    arguments = [*CLI_COMMAND, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, check=False, **options)


def read_file_contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
