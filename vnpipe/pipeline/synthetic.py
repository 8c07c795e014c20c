"""Generates a small synthetic dataset with audio: two stick figures that walk or fight."""

from pathlib import Path

import av
import cv2
import numpy as np
from numpy.typing import NDArray

_FRAME_SIZE, _FPS, _SAMPLE_RATE = 128, 24, 16_000
# Each limb's joint offset and length in pixels, and its rest angle in radians.
_LIMBS = [((0, -10), 14, -1.0), ((0, -10), 14, 1.0), ((0, 10), 20, -0.3), ((0, 10), 20, 0.3)]


def generate_synthetic_dataset(directory: Path, clips_per_class: int) -> None:
    """Write deterministic clips to class directories under `directory`. Existing files are kept."""
    for is_fight, class_name in enumerate(["non-violence", "violence"]):
        (directory / class_name).mkdir(parents=True, exist_ok=True)
        for clip_index in range(clips_per_class):
            if not (path := directory / class_name / f"synthetic-{clip_index:02}.mp4").exists():
                temporary_path = path.with_name(f".{path.name}")
                _write_clip(
                    temporary_path, bool(is_fight), np.random.default_rng([is_fight, clip_index])
                )
                temporary_path.replace(path)


def _write_clip(path: Path, is_fight: bool, rng: np.random.Generator) -> None:
    frames = _render_frames(int(rng.integers(20, 29)), is_fight, rng)
    samples = _synthesize_audio(len(frames) * _SAMPLE_RATE // _FPS, is_fight, rng)
    with av.open(path, "w") as container:
        video_stream = container.add_stream(
            "mpeg4", _FPS, width=_FRAME_SIZE, height=_FRAME_SIZE, bit_rate=500_000
        )
        audio_stream = container.add_stream("aac", _SAMPLE_RATE, layout="mono")
        for frame in frames:
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        audio_frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        audio_frame.sample_rate, audio_frame.pts = _SAMPLE_RATE, 0
        container.mux(
            [*video_stream.encode(), *audio_stream.encode(audio_frame), *audio_stream.encode()]
        )


def _render_frames(
    frame_count: int, is_fight: bool, rng: np.random.Generator
) -> list[NDArray[np.uint8]]:
    """Return `frame_count` RGB frames, each of shape (128, 128, 3)."""
    background = cv2.resize(rng.integers(110, 230, (8, 8, 3), np.uint8), (_FRAME_SIZE, _FRAME_SIZE))
    frames = np.array([background] * frame_count, np.uint8)
    for direction in -1, 1:
        color = rng.integers(0, 100, 3).tolist()
        position = np.array([64 + direction * rng.uniform(10, 36), rng.uniform(55, 75)])
        velocity = rng.uniform(-1.5, 1.5)
        for frame_index, frame in enumerate(frames):
            if is_fight:
                position += rng.normal(0, 2, 2) + 0.15 * ([64 + direction * 10, 64] - position)
                swing_angles = rng.normal(0, 0.6, 4)
            else:
                position[0] += velocity
                swing_angles = 0.3 * np.sin(frame_index / 3) * np.array([1, -1, -1, 1])
            cv2.circle(frame, _to_pixel(position - (0, 20)), 6, color, -1, cv2.LINE_AA)
            cv2.line(frame, _to_pixel(position - (0, 14)), _to_pixel(position + (0, 10)), color, 5)  # noqa: RUF005
            for (joint_offset, length, rest_angle), swing_angle in zip(
                _LIMBS, swing_angles, strict=True
            ):
                limb_vector = length * np.array(
                    [np.sin(rest_angle + swing_angle), np.cos(rest_angle + swing_angle)]
                )
                endpoints = (
                    _to_pixel(position + joint_offset),
                    _to_pixel(position + joint_offset + limb_vector),
                )
                cv2.line(frame, *endpoints, color, 3, cv2.LINE_AA)
    return list(frames)


def _to_pixel(position: NDArray[np.float64]) -> tuple[int, int]:
    return round(position[0]), round(position[1])


def _synthesize_audio(
    sample_count: int, is_fight: bool, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Return mono samples: a sine tone, plus four decaying noise bursts in a fight."""
    times = np.arange(sample_count) / _SAMPLE_RATE
    samples = 0.05 * np.sin(2 * np.pi * rng.uniform(100, 300) * times)
    for impact_time in rng.uniform(0, times[-1], 4 * is_fight):
        samples += (
            rng.normal(0, 0.3, sample_count)
            * (times > impact_time)
            * np.exp(-25 * abs(times - impact_time))
        )
    return samples.clip(-1, 1).astype(np.float32)
