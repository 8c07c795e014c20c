"""Reading a video file as frame sequences."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import av

from vnpipe.detection.sources.frames import AudioBuffer, Frame, FrameSampling, FrameSequence
from vnpipe.pipeline.media.audio.samples import read_track_frames
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.pipeline.media.timing.timestamps import is_above_rate
from vnpipe.pipeline.media.video.decoder import VideoDecoder
from vnpipe.pipeline.media.video.scaling import FrameScaler
from vnpipe.pipeline.media.video.source_frame import SourceFrame


def limit_frame_rate(timeline: Timeline, sampling: FrameSampling) -> Timeline:
    """Return `timeline` at the training clips' frame rate if it exceeds `sampling.max_fps`."""
    is_too_fast = is_above_rate(timeline.times, timeline.interval, sampling.max_fps)
    return timeline.limit_fps(1 / sampling.interval) if is_too_fast else timeline


def read_sequences(
    path: Path, timeline: Timeline, scaler: FrameScaler, audio_notices: set[str]
) -> Iterator[FrameSequence]:
    """Decode the frames of `timeline` in one pass, and split them at its gaps.

    Reading a sequence's audio adds to `audio_notices`.
    """

    def create_frame(start: float, end: float, decoded: av.VideoFrame) -> Frame:
        source = SourceFrame.from_decoded(start, decoded, scaler)
        return Frame(start, end, source.rgb, source=source)

    decoded_frames = VideoDecoder(path).decode_frames(timeline)
    audio = AudioBuffer(read_track_frames(path, timeline.origin, notices=audio_notices))
    for section in timeline.split_at_gaps():
        ends = chain(map(float, section.times[1:]), [section.end])
        frames = map(create_frame, map(float, section.times), ends, decoded_frames, strict=False)
        yield FrameSequence(frames, section.interval, audio)
