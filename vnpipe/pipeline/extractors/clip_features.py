"""Decoding a dataset's clip once, to compute all of its features."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.extractors.base import StepWriter
from vnpipe.pipeline.extractors.clip_extractor import ClipExtractor
from vnpipe.pipeline.media.audio.samples import (
    TimedAudioFrame,
    read_audio_file_frames,
    read_track_frames,
)
from vnpipe.pipeline.media.notices import UNDECODABLE_AUDIO
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.pipeline.media.video.decoder import VideoDecoder
from vnpipe.pipeline.media.video.margins import measure_frame_margins
from vnpipe.pipeline.media.video.scaling import FrameScaler
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.records import AudioState


class ClipMetadata(TypedDict):
    """The fields of a `ClipRecord` that decoding determines."""

    length: int
    source_frames: int
    frame_rate: float
    frame_interval: float
    width: int
    height: int
    audio: AudioState
    concealed_frames: int
    skipped_packets: int
    margins: list[float]
    start_seconds: float
    end_seconds: float
    has_irregular_times: bool


@dataclass(frozen=True)
class ComputedClip:
    metadata: ClipMetadata
    notices: tuple[str, ...]  # for the user, from scanning and from decoding
    feature_errors: dict[str, str]  # by feature; its steps are incomplete


def compute_features(
    clip: Clip,
    timeline: Timeline,
    source_frame_count: int,
    extractor: ClipExtractor,
    writers: Mapping[str, StepWriter],
) -> ComputedClip:
    """Decode the frames of `timeline`, and write each feature's steps."""
    scaler = FrameScaler(extractor.recipe.size)
    keep_open = bool(clip.time_range)  # the next clip is probably a range of the same video
    decoder = VideoDecoder(clip.path, keep_open=keep_open)
    seconds = timeline.times - timeline.origin
    extractor.start_clip(len(timeline), writers, timeline.interval)
    for index, decoded in enumerate(decoder.decode_frames(timeline)):
        scaler.inspect_frame(decoded)
        frame = SourceFrame.from_decoded(seconds[index], decoded, scaler)
        extractor.process_frame(frame)
        if index == len(timeline) // 2:
            margins = measure_frame_margins(frame.rgb)

    start, notices = float(timeline.times[0]), {*timeline.notices, *scaler.notices}

    def read_audio_frames() -> Iterable[TimedAudioFrame] | None:
        if clip.audio is not None:
            return read_audio_file_frames(clip.audio, start, timeline.origin)
        if decoder.has_audio:
            return read_track_frames(clip.path, start, notices=notices, keep_open=keep_open)
        return None

    audio = extractor.process_audio(read_audio_frames, start, timeline.end, timeline.gaps)
    if audio == "silent" and UNDECODABLE_AUDIO in notices:
        audio = "absent"

    regular_seconds = seconds[0] + timeline.interval * np.arange(len(timeline))
    metadata = ClipMetadata(
        length=len(timeline),
        source_frames=source_frame_count,
        frame_rate=timeline.frame_rate,
        frame_interval=timeline.interval,
        width=scaler.width,
        height=scaler.height,
        audio=audio,
        concealed_frames=decoder.concealed_frames,
        skipped_packets=timeline.skipped_packets,
        margins=list(margins),
        start_seconds=float(seconds[0]),
        end_seconds=timeline.end - timeline.origin,
        has_irregular_times=bool(np.abs(seconds - regular_seconds).max() > timeline.interval),
    )
    return ComputedClip(metadata, tuple(sorted(notices)), extractor.finish_clip())
