"""Dividing a video file or a live sequence into the steps of `action_embeddings`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vnpipe.detection.sources.frames import Frame
from vnpipe.detection.sources.sampled_decoding import decode_sampled_frames
from vnpipe.pipeline.extractors.actions.layout import TIMING
from vnpipe.pipeline.extractors.actions.views import (
    MIN_STEP_FRAMES,
    list_step_bounds,
    sample_step_frames,
)
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.pipeline.media.video.scaling import FrameScaler
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.features.timing import FrameBounds


class StepFrames(NamedTuple):
    start: float  # seconds from the source's first frame
    end: float
    frames: Sequence[SourceFrame]  # only the sampled ones
    scaler: FrameScaler  # which converts `frames`


def list_section_bounds(section: Timeline) -> FrameBounds:
    """Return the bounds of the steps of a timeline that has no gap."""
    return list_step_bounds(len(section), section.interval)


def read_file_steps(
    path: Path, timeline: Timeline, scaler: FrameScaler, decoder_thread_count: int
) -> Iterator[StepFrames]:
    """Yield, for each section between gaps, the steps that `extract --frames all` would store."""
    is_sampled = np.zeros(len(timeline), bool)
    for _, _, positions in _plan_steps(timeline):
        is_sampled[positions] = True
    # As in `extract`, the first frame gives the orientation, and a missing last one is an error.
    is_sampled[[0, -1]] = True
    sampled_positions = np.flatnonzero(is_sampled)
    decoded_frames = decode_sampled_frames(path, timeline, sampled_positions, decoder_thread_count)
    numbered_frames = zip(sampled_positions, decoded_frames, strict=True)
    for start, end, positions in _plan_steps(timeline):
        frames = []
        for position, decoded in numbered_frames:
            scaler.inspect_frame(decoded)
            if position in positions:
                seconds = timeline.times[position] - timeline.origin
                frames.append(SourceFrame.from_decoded(seconds, decoded, scaler))
            if position == positions[-1]:
                break
        yield StepFrames(start, end, frames, scaler)
    next(numbered_frames, None)


def _plan_steps(timeline: Timeline) -> Iterator[tuple[float, float, list[int]]]:
    """Yield each step's start, end and sampled positions in `timeline`."""
    offset = 0
    for section in timeline.split_at_gaps():
        edges = np.append(section.times, section.end) - timeline.origin
        for first, stop in list_section_bounds(section).tolist():
            positions = [offset + index for index in sample_step_frames(first, stop)]
            yield float(edges[round(first)]), float(edges[round(stop)]), positions
        offset += len(section)


def group_live_steps(frames: Iterable[Frame]) -> Iterator[StepFrames]:
    """Yield each step when its last frame arrives. The rest is a step if it has enough frames."""
    step_frames: list[Frame] = []
    start = None
    for frame in frames:
        step_frames.append(frame)
        start = frame.start if start is None else start
        next_midpoint = frame.end + (frame.end - frame.start) / 2
        if next_midpoint - start > TIMING.seconds and len(step_frames) >= MIN_STEP_FRAMES:
            yield _create_live_step(start, step_frames)
            step_frames, start = [], frame.end
    if start is not None and len(step_frames) >= MIN_STEP_FRAMES:
        yield _create_live_step(start, step_frames)


def _create_live_step(start: float, frames: Sequence[Frame]) -> StepFrames:
    sources = []
    for index in sample_step_frames(0, len(frames)):
        decoded = frames[index].decoded
        assert decoded is not None
        sources.append(SourceFrame.from_decoded(frames[index].start, *decoded))
    assert decoded is not None
    return StepFrames(start, frames[-1].end, sources, decoded.scaler)
